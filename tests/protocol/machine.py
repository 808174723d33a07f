"""A machine with weakly ordered stores, and a search through everything that it can do.

A store stays in flight for any length of time, and stores land in any order, even at one address.
Only a release makes a thread wait for them. Loads happen in program order.

Two shortcuts keep the search small and hide no outcome. A thread issues its stores and passes its
barriers as early as it can, since the stores may still land late. And stores land only just before
a load of their address or a release, since nothing else could tell.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Store:
    thread: int
    address: str
    flag: int | None
    value: str


@dataclass(frozen=True)
class Load:
    """Polls until it sees `flag`, if it has one. What it then reads must be `value`."""

    address: str
    flag: int | None
    value: str


@dataclass(frozen=True)
class Release:
    """Waits until the stores of `threads` have landed."""

    threads: Sequence[int]


@dataclass(frozen=True)
class Barrier:
    """Waits for `threads`, but not for their stores."""

    threads: Sequence[int]


Instruction = Store | Load | Release | Barrier


class WrongValue(Exception):
    pass


class Deadlock(Exception):
    pass


class State(NamedTuple):
    counters: tuple[int, ...]  # of each thread's next instruction
    memory: tuple[Store, ...]  # at each address, the store that landed last
    in_flight: frozenset[Store]


_ZERO = Store(thread=-1, address="", flag=0, value="zero")


def _orders(stores: list[Store]) -> Iterator[tuple[Store, ...]]:
    """Every choice among `stores`, in every order."""
    for count in range(len(stores) + 1):
        yield from itertools.permutations(stores, count)


class Machine:
    def __init__(self, threads: Sequence[Sequence[Instruction]]) -> None:
        self._code = [[*thread, None] for thread in threads]
        accesses = (i for thread in threads for i in thread if isinstance(i, Store | Load))
        addresses = sorted({access.address for access in accesses})
        self._cells = {address: cell for cell, address in enumerate(addresses)}

    def explore(self) -> int:
        """Visits every state and returns their number, or raises `WrongValue` or `Deadlock`."""
        start = State((0,) * len(self._code), (_ZERO,) * len(self._cells), frozenset())
        for thread in range(len(self._code)):
            start = self._run_on(start, thread)
        seen, stack = {start}, [start]
        while stack:
            state = stack.pop()
            successors = set(self._successors(state))
            if not successors and (stuck := self._unfinished(state)):
                raise Deadlock(f"waiting for ever at {stuck}")
            stack += successors - seen
            seen |= successors
        return len(seen)

    def _unfinished(self, state: State) -> list[Instruction]:
        waiting = (code[counter] for code, counter in zip(self._code, state.counters, strict=True))
        return [instruction for instruction in waiting if instruction]

    def _successors(self, state: State) -> Iterator[State]:
        for thread, counter in enumerate(state.counters):
            instruction = self._code[thread][counter]
            if isinstance(instruction, Load):
                yield from self._load(state, thread, instruction)
            elif isinstance(instruction, Release):
                yield from self._release(state, thread, instruction)

    def _load(self, state: State, thread: int, load: Load) -> Iterator[State]:
        for order in _orders([s for s in state.in_flight if s.address == load.address]):
            after = self._land(state, order)
            found = after.memory[self._cells[load.address]]
            if load.flag is None or found.flag == load.flag:
                if found.value != load.value:
                    raise WrongValue(f"{load.address} holds {found.value}, not {load.value}")
                yield self._run_on(after, thread, skip=1)
            elif order:
                yield after

    def _release(self, state: State, thread: int, release: Release) -> Iterator[State]:
        own = {store for store in state.in_flight if store.thread in release.threads}
        choices = []
        for address in {store.address for store in own}:
            rivals = [store for store in state.in_flight if store.address == address]
            due = own.intersection(rivals)
            choices.append([order for order in _orders(rivals) if due.issubset(order)])
        for orders in itertools.product(*choices):
            yield self._run_on(self._land(state, sum(orders, ())), thread, skip=1)

    def _land(self, state: State, stores: Sequence[Store]) -> State:
        if not stores:
            return state
        memory = list(state.memory)
        for store in stores:
            memory[self._cells[store.address]] = store
        return State(state.counters, tuple(memory), state.in_flight.difference(stores))

    def _run_on(self, state: State, thread: int, skip: int = 0) -> State:
        """Runs a thread, and those that it frees from a barrier, until each has to wait."""
        counters, issued, running = list(state.counters), [], [thread]
        counters[thread] += skip
        while running:
            thread = running.pop()
            while isinstance(instruction := self._code[thread][counters[thread]], Store):
                issued.append(instruction)
                counters[thread] += 1
            if isinstance(instruction, Barrier) and all(
                self._code[other][counters[other]] is instruction for other in instruction.threads
            ):
                for other in instruction.threads:
                    counters[other] += 1
                running += instruction.threads
        return State(tuple(counters), state.memory, state.in_flight.union(issued))
