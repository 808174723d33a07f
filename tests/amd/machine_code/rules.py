"""What the machine code of every kernel must satisfy. docs/amd.md gives the reasons.

Machine code has no names, so its parts are known by their places. A wait is the innermost loop
around a read of the clock. A send is a store that leads to a wait with no barrier in between, and
does not follow one.
"""

import functools
import re
from collections.abc import Callable, Iterator

from amd.machine_code.flow import Flow
from amd.machine_code.kernels import Instruction, Kernel

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
MAX_THREADS = 512
MAX_PEERS = 7
# A compute unit has 4 SIMDs with 512 registers a lane, so a block puts 2 waves on each.
MAX_REGISTERS = 512 // (MAX_THREADS // 64 // 4)
MAX_LDS_BYTES = 64 << 10
# All other kernels must wait for their peers.
SET_UP_KERNELS = ("WriteWord", "CheckPlacement")
ROUTING_KERNELS = ("RaggedAllToAll", "Dispatch", "Combine")


class Anatomy:
    """The instructions of a kernel that matter to the memory model, as sets of indices."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.words = kernel.name.split()
        self.flow = Flow(kernel.instructions)
        self.loads = self.find(lambda i: i.opcode.startswith("global_load"))
        self.stores = self.find(lambda i: i.opcode.startswith("global_store"))
        self.bulk_reads = self.find(lambda i: i.opcode == "global_load_dwordx4")
        self.barriers = self.find(lambda i: i.opcode == "s_barrier")
        self.drains = self.find(lambda i: i.opcode == "s_waitcnt" and "vmcnt(0)" in i.operands)
        self.clocks = self.find(lambda i: i.opcode == "s_memrealtime")
        self.ends = self.find(lambda i: i.opcode == "s_endpgm")
        self.is_bulk = bool({"Bulk", "Pull", "TwoShotBulkSum", *ROUTING_KERNELS} & set(self.words))
        self.reads_operands = self.words[0] == "ReadOperands"
        self.has_opening_round = self.reads_operands or self.words[0] in ("DirectRead", "Barrier")
        self.has_closing_round = self.reads_operands or "Pull" in self.words

    def find(self, matches: Callable[[Instruction], bool]) -> set[int]:
        return {index for index, i in enumerate(self.kernel.instructions) if matches(i)}

    def __getitem__(self, index: int) -> Instruction:
        return self.kernel.instructions[index]

    def has_system_scope(self, index: int) -> bool:
        operands = self[index].operands
        if self.kernel.architecture == "gfx90a":  # Only its loads have a bit for it.
            return index not in self.loads or "glc" in operands.split()
        return {"sc0", "sc1"} <= set(operands.split())

    def is_flag(self, index: int) -> bool:
        """Whether it accesses 8 bytes at system scope."""
        return self[index].opcode.endswith("_dwordx2") and self.has_system_scope(index)

    def at_system_scope(self, opcode: str) -> set[int]:
        return set(filter(self.has_system_scope, self.find(lambda i: i.opcode == opcode)))

    @functools.cached_property
    def write_backs(self) -> set[int]:
        return self.at_system_scope("buffer_wbl2")

    @functools.cached_property
    def waits(self) -> dict[int, set[int]]:
        """Each wait's loop, by its read of the clock."""
        return {clock: self.flow.innermost_loop(clock) for clock in sorted(self.clocks)}

    @functools.cached_property
    def polls(self) -> dict[int, set[int]]:
        """The loads that each wait repeats between its looks at the clock."""
        return {
            clock: set().union(*self.flow.cycles(loop - {clock})) & self.loads
            for clock, loop in self.waits.items()
        }

    @functools.cached_property
    def header_waits(self) -> set[int]:
        """A header is one word, and packets come in pairs."""
        waits = {clock for clock, polls in self.polls.items() if len(polls) == 1}
        # Combine opens with a packet round, whose header vouches for nothing.
        return waits - self.beginning if self.kernel.name == "Combine" else waits

    @functools.cached_property
    def headers(self) -> set[int]:
        """Of a bulk kernel, whose data has a barrier between it and the wait."""
        return self.sends & self.flow.before(self.header_waits, avoiding=self.barriers)

    @functools.cached_property
    def sends(self) -> set[int]:
        before = self.flow.before(self.clocks, avoiding=self.barriers)
        return (self.stores & before) - self.flow.after(self.clocks, avoiding=self.barriers)

    @functools.cached_property
    def beginning(self) -> set[int]:
        """What can run before the first barrier."""
        return self.flow.after([0], avoiding=self.barriers)

    @functools.cached_property
    def opening_waits(self) -> set[int]:
        """For the headers which say that every rank's earlier kernels have ended."""
        return self.header_waits & self.beginning if self.has_opening_round else set()

    @functools.cached_property
    def closing_waits(self) -> set[int]:
        """For the headers after which no data is read."""
        if not self.has_closing_round:
            return set()
        return self.header_waits - self.flow.before(self.bulk_reads, avoiding=set())

    @functools.cached_property
    def data(self) -> set[int]:
        """The stores that are no flags."""
        return {store for store in self.stores if not self.is_flag(store)}

    @functools.cached_property
    def signals(self) -> set[int]:
        """Of a put: what it stores straight after the barrier that follows its data."""
        barriers = self.flow.first_after(self.data, self.barriers)
        return self.stores & self.flow.after(barriers, avoiding=self.loads)

    @functools.cached_property
    def copying(self) -> set[int]:
        """The loops that load, and have no barrier."""
        everything = set(range(len(self.kernel.instructions)))
        loops = self.flow.cycles(everything - self.barriers)
        return set().union(*(loop for loop in loops if loop & self.loads))

    @functools.cached_property
    def acquire_steps(self) -> dict[str, set[int]]:
        old = self.kernel.architecture == "gfx90a"
        opcodes = ("buffer_invl2", "buffer_wbinvl1_vol") if old else ("buffer_inv",)
        steps = {opcode: self.at_system_scope(opcode) for opcode in opcodes}
        return steps | {"wait for the invalidation": self.drains}

    def first_missing(
        self, starts: set[int], steps: dict[str, set[int]], too_far: set[int]
    ) -> str | None:
        """A step that some path from `starts` does not take, in its turn, before `too_far`."""
        for name, step in steps.items():
            starts = self.flow.first_after(starts, step | too_far)
            if starts - step:
                return name
        return None

    @property
    def peers(self) -> int:
        """How many a thread sends to."""
        if "Permute" in self.words:
            return 1
        exactly = re.search(r"Exactly (\d)", self.kernel.name)
        return int(exactly[1]) - 1 if exactly else MAX_PEERS

    @property
    def hops(self) -> int:
        return 2 if "TwoShot" in self.kernel.name else 1


def polls_at_system_scope(code: Anatomy) -> Iterator[str]:
    if code.kernel.name in SET_UP_KERNELS:
        return
    # A hop waits for headers, and for packets if it has any.
    expected = code.hops * (2 if "Packets" in code.words else 1)
    if "DirectRead" in code.words:  # The opening round, and one more.
        expected = 3 if "TwoShotPacketsSum" in code.words else 2
    if code.reads_operands:  # A header and addresses, the second shot's header, the closing one.
        expected = code.hops + 2
    if code.kernel.name == "Combine":  # The opening header, the weights, the header of the sums.
        expected = 3
    if len(code.waits) < expected:
        yield f"it has {len(code.waits)} bounded waits, and needs {expected}"
    for clock, loop in code.waits.items():
        polls = code.polls[clock]
        if not polls:
            yield f"the wait around {code[clock]} loads nothing between its looks at the clock"
        for poll in sorted(polls):
            if not code.is_flag(poll):
                yield f"the poll {code[poll]} is not 8 bytes at system scope"
        if not any(map(code.is_flag, (loop & code.loads) - polls)):
            yield f"the wait around {code[clock]} never looks at the abort word"


def sends_flags_at_system_scope(code: Anatomy) -> Iterator[str]:
    if code.kernel.name in SET_UP_KERNELS:
        flags = code.stores
    elif code.kernel.name == "Put":
        flags = code.signals and code.signals | (code.stores & code.beginning)
    elif code.kernel.name in ("Get", "FillTable"):  # Faults, and what a wait was for.
        flags = code.stores & code.beginning
    elif "TwoShotPacketsSum" in code.words:
        # One loop stores each sum as a pair of packets for every peer, and once as a result.
        flags, stores = code.headers - code.copying, code.headers & code.copying
        found = sum(map(code.is_flag, stores))
        expected = max(2 * code.peers, len(stores) // 2 + 1)
        if found < expected:
            yield f"it has {found} packet stores at system scope, and needs {expected}"
    elif "Packets" in code.words:
        # After a barrier, a store before a wait may also be a result of the round before.
        flags = code.sends & code.beginning
        packets = (code.copying & code.stores).difference(*code.waits.values())
        found, expected = sum(map(code.is_flag, packets)), 2 * code.peers * code.hops
        if found < expected:
            yield f"it has {found} packet stores at system scope, and needs {expected}"
    elif code.kernel.name == "Combine":
        flags = code.headers and code.headers | (code.sends & code.beginning)
    else:
        flags = code.headers
    if not flags:
        yield "it sends no flag"
    for store in sorted(flags):
        if not code.is_flag(store):
            yield f"the flag {code[store]} is not 8 bytes at system scope"


def waits_for_write_backs(code: Anatomy) -> Iterator[str]:
    too_far = code.stores | code.barriers | code.ends
    for write_back in sorted(code.find(lambda i: i.opcode == "buffer_wbl2")):
        met = code.flow.first_after([write_back], code.drains | too_far)
        for early in sorted(met - code.drains):
            yield f"{code[early]} does not wait for {code[write_back]}"


def _releases_before(code: Anatomy, flags: set[int], too_far: set[int]) -> Iterator[str]:
    """Every path to a flag ends with: a wait, a barrier, a write-back and another wait.

    All waves come to the barrier, so the first wait is every wave's.
    """
    steps_backwards = {
        "wait after the write-back": code.drains,
        "system-scope write-back after the barrier": code.write_backs,
        "barrier before the write-back": code.barriers,
        "wait before the barrier": code.drains,
    }
    for flag in sorted(flags):
        places = {flag}
        for name, step in steps_backwards.items():
            is_past_the_barrier = name == "wait before the barrier"
            limits = too_far if is_past_the_barrier else too_far | code.barriers
            places = code.flow.last_before(places, step | limits)
            if places - step:
                yield f"the flag {code[flag]} has no {name}"
                break


def releases_before_bulk_headers(code: Anatomy) -> Iterator[str]:
    if not code.is_bulk:
        return
    if len(waits := code.header_waits - code.closing_waits) < code.hops:
        yield f"it waits for {len(waits)} headers, and needs {code.hops}"
    opening = code.beginning if code.has_opening_round else set()
    # Only the last store before a wait: an earlier one reports a fault, and vouches for nothing.
    headers = code.flow.last_before(waits, code.headers | code.barriers) - code.barriers - opening
    if len(headers) < (needed := code.hops - code.has_opening_round):
        yield f"it sends {len(headers)} headers after its data, and needs {needed}"
    yield from _releases_before(code, headers, (code.stores - code.headers) | {0})


def _acquires_after(code: Anatomy, clocks: set[int]) -> Iterator[str]:
    """Every path from a wait invalidates the caches, and waits for that, before the barrier."""
    for clock in sorted(clocks):
        starts = {clock, *code.polls[clock]}
        if step := code.first_missing(starts, code.acquire_steps, code.barriers):
            yield f"the wait around {code[clock]} reaches a barrier with no {step}"


def acquires_after_bulk_headers(code: Anatomy) -> Iterator[str]:
    if code.is_bulk:
        yield from _acquires_after(
            code, code.header_waits - code.opening_waits - code.closing_waits
        )


def acquires_after_the_opening_round(code: Anatomy) -> Iterator[str]:
    if code.has_opening_round and not code.opening_waits:
        yield "it waits for no header before its first barrier"
    yield from _acquires_after(code, code.opening_waits)


def closes_after_pulling(code: Anatomy) -> Iterator[str]:
    """Its last header says that the whole block has read, so a barrier comes first."""
    if not code.has_closing_round:
        return
    if not code.closing_waits:
        yield "it waits for no header after its last read"
    unguarded = code.flow.after(code.bulk_reads, avoiding=code.barriers)
    for clock in sorted(code.closing_waits & unguarded):
        yield f"the wait around {code[clock]} has no barrier after the reading"


def releases_operands_before_the_opening_header(code: Anatomy) -> Iterator[str]:
    """XLA's kernels have written them, and have not released them to other GPUs."""
    if not code.reads_operands:
        return
    for clock in sorted(code.opening_waits & code.flow.after([0], avoiding=code.write_backs)):
        yield f"the wait around {code[clock]} follows no system-scope write-back"


def looks_for_faults_after_reading_operands(code: Anatomy) -> Iterator[str]:
    """A peer that has given up no longer keeps them as they were."""
    if not code.reads_operands:
        return
    closing = code.flow.before(code.closing_waits, avoiding=code.barriers | code.closing_waits)
    # The look takes half of the word, unlike a poll that the compiler has put before its loop.
    if not (closing & code.at_system_scope("global_load_dword")).difference(*code.waits.values()):
        yield "it does not load the abort word between its reading and its closing round"


def releases_before_signals(code: Anatomy) -> Iterator[str]:
    """A put that sends no signal releases too, for the flag of a later kernel."""
    if code.kernel.name != "Put":
        return
    steps = {"wait after its data": code.drains, "barrier after the wait": code.barriers}
    if step := code.first_missing(code.data, steps, code.signals | code.barriers | code.ends):
        yield f"a path from its data to its signal or its end has no {step}"
    yield from _releases_before(code, code.signals, code.data | {0})
    barriers = code.flow.first_after(code.data, code.barriers)
    write_backs = code.flow.first_after(barriers, code.write_backs)
    if not code.ends & code.flow.after(write_backs, avoiding=code.signals):
        yield "without a signal it has no system-scope write-back"


def acquires_after_signals(code: Anatomy) -> Iterator[str]:
    """A signal has several words, so the wait also acquires between two readings of them."""
    if code.kernel.name != "Get":
        return
    yield from _acquires_after(code, code.clocks)
    for clock, loop in code.waits.items():
        for name, step in code.acquire_steps.items():
            if not step & loop:
                yield f"the wait around {code[clock]} has no {name} between its readings"


def sends_receipts_after_reading(code: Anatomy) -> Iterator[str]:
    """A one-shot pull tells each peer, with three flags, that its whole block has finished."""
    if not {"OneShotSum", "Concatenation"} & set(code.words):
        return
    results = code.find(lambda i: i.opcode in ("global_store_dwordx4", "global_store_byte"))
    words = code.find(lambda i: i.opcode == "global_store_dwordx2")
    for store in sorted(words & code.flow.after(results, avoiding=code.barriers)):
        yield f"{code[store]} has no barrier after the reading"
    barriers = code.flow.first_after(results, code.barriers)
    receipts = words & code.flow.after(barriers, avoiding=code.loads | code.barriers)
    if len(receipts) < 3:
        yield f"it has {len(receipts)} stores for a receipt, and needs 3"
    for store in sorted(receipts - set(filter(code.is_flag, receipts))):
        yield f"the receipt {code[store]} is not at system scope"


def loads_its_input_at_once(code: Anatomy) -> Iterator[str]:
    """A wait for the epochs before that would be a second trip to memory in every small call."""
    if "Exactly" not in code.words or code.has_opening_round:
        return
    stalls = code.find(lambda i: i.opcode == "s_waitcnt" and "vmcnt" in i.operands)
    plain = {load for load in code.loads if not code.has_system_scope(load)}
    first = code.flow.first_after([0], plain | stalls | code.barriers) & plain
    if not first:
        yield "every path waits for memory before it loads the input"
    on_the_way = code.flow.after([0], avoiding=first) & code.flow.before(first, code.barriers)
    for stall in sorted(stalls & on_the_way):
        yield f"{code[stall]} waits for memory before it loads the input"


def has_no_flat_access(code: Anatomy) -> Iterator[str]:
    for index in sorted(code.find(lambda i: i.opcode.startswith("flat_"))):
        yield f"{code[index]} is a flat access"


def has_no_scratch(code: Anatomy) -> Iterator[str]:
    if size := code.kernel.resources["private_segment_fixed_size"]:
        yield f"it uses {size} bytes of scratch"
    for index in sorted(code.find(lambda i: i.opcode in ("s_swappc_b64", "s_setpc_b64"))):
        yield f"{code[index]} leaves the kernel's own code, which needs a stack"


def has_no_spills(code: Anatomy) -> Iterator[str]:
    for kind in ("sgpr", "vgpr"):
        if count := code.kernel.resources[f"{kind}_spill_count"]:
            yield f"it spills {count} {kind.upper()}s"


def fits_a_compute_unit(code: Anatomy) -> Iterator[str]:
    """The grid has at most one block for each compute unit, so then all of it is resident."""
    resources = code.kernel.resources
    if resources["wavefront_size"] != 64:
        yield "its waves do not have 64 lanes"
    if resources["max_flat_workgroup_size"] < MAX_THREADS:
        yield f"it allows only {resources['max_flat_workgroup_size']} threads"
    if resources["vgpr_count"] > MAX_REGISTERS:  # That includes the accumulation registers.
        yield f"it needs {resources['vgpr_count']} registers, and {MAX_REGISTERS} fit"
    if resources["group_segment_fixed_size"] > MAX_LDS_BYTES:
        yield f"it needs {resources['group_segment_fixed_size']} bytes of LDS"


RULES = (
    polls_at_system_scope,
    sends_flags_at_system_scope,
    waits_for_write_backs,
    releases_before_bulk_headers,
    acquires_after_bulk_headers,
    acquires_after_the_opening_round,
    closes_after_pulling,
    releases_operands_before_the_opening_header,
    looks_for_faults_after_reading_operands,
    releases_before_signals,
    acquires_after_signals,
    sends_receipts_after_reading,
    loads_its_input_at_once,
    has_no_flat_access,
    has_no_scratch,
    has_no_spills,
    fits_a_compute_unit,
)
# A kernel that breaks these is slower, and still right.
SPEED_RULES = {
    rule.__name__
    for rule in (loads_its_input_at_once, has_no_flat_access, has_no_scratch, has_no_spills)
}


def violations(kernel: Kernel) -> dict[str, list[str]]:
    """What is wrong with a kernel, by the name of the rule."""
    if kernel.architecture not in ARCHITECTURES:
        return {"architecture": [f"there are no rules for {kernel.architecture}"]}
    code = Anatomy(kernel)
    return {rule.__name__: found for rule in RULES if (found := list(rule(code)))}
