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


class Anatomy:
    """The instructions of a kernel that matter to the memory model, as sets of indices."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.words = kernel.name.split()
        self.flow = Flow(kernel.instructions)
        self.loads = self.find(lambda i: i.opcode.startswith("global_load"))
        self.stores = self.find(lambda i: i.opcode.startswith("global_store"))
        self.barriers = self.find(lambda i: i.opcode == "s_barrier")
        self.drains = self.find(lambda i: i.opcode == "s_waitcnt" and "vmcnt(0)" in i.operands)
        self.clocks = self.find(lambda i: i.opcode == "s_memrealtime")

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
        return {clock for clock, polls in self.polls.items() if len(polls) == 1}

    @functools.cached_property
    def headers(self) -> set[int]:
        """Of a bulk kernel, whose data has a barrier between it and the wait."""
        return self.sends & self.flow.before(self.header_waits, avoiding=self.barriers)

    @functools.cached_property
    def sends(self) -> set[int]:
        before = self.flow.before(self.clocks, avoiding=self.barriers)
        return (self.stores & before) - self.flow.after(self.clocks, avoiding=self.barriers)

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
    elif "Packets" in code.words:
        # After a barrier, a store before a wait may also be a result of the round before.
        flags = code.sends & code.flow.after([0], avoiding=code.barriers)
        everything = set(range(len(code.kernel.instructions)))
        copying = [c for c in code.flow.cycles(everything - code.barriers) if c & code.loads]
        packets = (set().union(*copying) & code.stores).difference(*code.waits.values())
        found, expected = sum(map(code.is_flag, packets)), 2 * code.peers * code.hops
        if found < expected:
            yield f"it has {found} packet stores at system scope, and needs {expected}"
    else:
        flags = code.headers
    if not flags:
        yield "it sends no flag"
    for store in sorted(flags):
        if not code.is_flag(store):
            yield f"the flag {code[store]} is not 8 bytes at system scope"


def waits_for_write_backs(code: Anatomy) -> Iterator[str]:
    ends = code.find(lambda i: i.opcode == "s_endpgm")
    for write_back in sorted(code.find(lambda i: i.opcode == "buffer_wbl2")):
        met = code.flow.first_after([write_back], code.drains | code.stores | code.barriers | ends)
        for early in sorted(met - code.drains):
            yield f"{code[early]} does not wait for {code[write_back]}"


def releases_before_bulk_headers(code: Anatomy) -> Iterator[str]:
    """Every path to a header has, after its last store: a write-back, a wait and a barrier."""
    if "Bulk" not in code.words:
        return
    steps = {
        "barrier": code.barriers,
        "wait before the barrier": code.drains,
        "system-scope write-back before the wait": code.at_system_scope("buffer_wbl2"),
    }
    if len(code.header_waits) < code.hops:
        yield f"it waits for {len(code.header_waits)} headers, and needs {code.hops}"
    too_far = (code.stores - code.headers) | {0}
    for header in sorted(code.headers):
        places = {header}
        for name, step in steps.items():
            places = code.flow.last_before(places, step | too_far)
            if places - step:
                yield f"the header {code[header]} has no {name}"
                break


def acquires_after_bulk_headers(code: Anatomy) -> Iterator[str]:
    """Every path from a wait invalidates the caches, and waits for that, before the barrier."""
    if "Bulk" not in code.words:
        return
    old = code.kernel.architecture == "gfx90a"
    opcodes = ("buffer_invl2", "buffer_wbinvl1_vol") if old else ("buffer_inv",)
    steps = {opcode: code.at_system_scope(opcode) for opcode in opcodes}
    steps["wait for the invalidation"] = code.drains
    for clock in sorted(code.header_waits):
        places = {clock}
        for name, step in steps.items():
            places = code.flow.first_after(places, step | code.barriers)
            if places - step:
                yield f"the wait around {code[clock]} reaches a barrier with no {name}"
                break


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
    has_no_flat_access,
    has_no_scratch,
    has_no_spills,
    fits_a_compute_unit,
)


def violations(kernel: Kernel) -> dict[str, list[str]]:
    """What is wrong with a kernel, by the name of the rule."""
    if kernel.architecture not in ARCHITECTURES:
        return {"architecture": [f"there are no rules for {kernel.architecture}"]}
    code = Anatomy(kernel)
    return {rule.__name__: found for rule in RULES if (found := list(rule(code)))}
