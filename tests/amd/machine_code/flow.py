"""A kernel's control flow. Nodes are indices of its instructions."""

from collections.abc import Callable, Iterable, Iterator

from amd.machine_code.kernels import Instruction

Edges = list[list[int]]


def _successors(instructions: list[Instruction]) -> Edges:
    index_of = {instruction.address: index for index, instruction in enumerate(instructions)}
    edges: Edges = []
    for index, (address, opcode, operands) in enumerate(instructions):
        falls_through = opcode not in ("s_branch", "s_endpgm") and index + 1 < len(instructions)
        edges.append([index + 1] if falls_through else [])
        if opcode.startswith(("s_branch", "s_cbranch")):
            words = (int(operands) ^ 0x8000) - 0x8000
            edges[-1].append(index_of[address + 4 + 4 * words])
    return edges


def _reach(edges: Edges, starts: Iterable[int], enters: Callable[[int], bool]) -> set[int]:
    found: set[int] = set()
    pending = list(starts)
    while pending:
        for node in edges[pending.pop()]:
            if node not in found and enters(node):
                found.add(node)
                pending.append(node)
    return found


class Flow:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.successors = _successors(instructions)
        self.predecessors: Edges = [[] for _ in instructions]
        for node, targets in enumerate(self.successors):
            for target in targets:
                self.predecessors[target].append(node)

    def after(self, starts: Iterable[int], avoiding: set[int]) -> set[int]:
        """What can run after one of `starts`, before anything in `avoiding` does."""
        return _reach(self.successors, starts, lambda node: node not in avoiding)

    def before(self, starts: Iterable[int], avoiding: set[int]) -> set[int]:
        """What can run before one of `starts`, with nothing in `avoiding` between them."""
        return _reach(self.predecessors, starts, lambda node: node not in avoiding)

    def first_after(self, starts: Iterable[int], among: set[int]) -> set[int]:
        """The members of `among` that some path from `starts` meets first."""
        passed = {*starts, *self.after(starts, among)}
        return {target for node in passed for target in self.successors[node]} & among

    def last_before(self, starts: Iterable[int], among: set[int]) -> set[int]:
        """The members of `among` that some path to `starts` meets last."""
        passed = {*starts, *self.before(starts, among)}
        return {source for node in passed for source in self.predecessors[node]} & among

    def cycle_through(self, node: int, within: set[int]) -> set[int]:
        """Everything on a path from `node` back to it that stays `within`."""
        onward = _reach(self.successors, [node], within.__contains__)
        return _reach(self.predecessors, [node], onward.__contains__) if node in onward else set()

    def cycles(self, within: set[int]) -> Iterator[set[int]]:
        """The outermost loops that stay `within`."""
        left = set(within)
        # Every cycle holds the target of a backward branch.
        for node in sorted(n for n in within if any(p >= n for p in self.predecessors[n])):
            if node in left and (cycle := self.cycle_through(node, left)):
                left -= cycle
                yield cycle

    def innermost_loop(self, node: int) -> set[int]:
        """Peels loops from the outside, each by its entries. Empty if `node` is in none."""
        loop, within = set[int](), set(range(len(self.successors)))
        while inner := self.cycle_through(node, within):
            loop = inner
            within = {n for n in loop if n > 0 and loop.issuperset(self.predecessors[n])}
        return loop
