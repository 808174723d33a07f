"""Gives each local device an arena, maps its peers' arenas, and tests every pair.

A step that fails closes the pairs that it concerns, and never raises: the other processes are
waiting for this one's next `gather`.
"""

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jax_rocm_ar._src.model import Member, Pair
from jax_rocm_ar._src.runtime import handles
from jax_rocm_ar._src.runtime.neighbours import Neighbours, with_cure

_UNREACHABLE = "their processes cannot connect; they need one user and one network namespace"
_FAULT_BOARD = -1  # in place of a slot


def hardware_ordinal(device: jax.Device) -> int:
    # tools/several_devices.c shows the first GPU to XLA as that many devices.
    return 0 if os.environ.get("JRA_TEST_DEVICES") else device.local_hardware_id


def _xla_ordinal(device: jax.Device) -> int:
    """What a handler gets as its DeviceOrdinal."""
    return device.id if device.platform == "cpu" else device.local_hardware_id


class Arenas:
    def __init__(self, module: Any, host: list[Member], local: list[jax.Device]) -> None:
        """`host` lists this host's devices in the order of their slots."""
        self._module = module
        self._host = host
        self._slots = {member.id: slot for slot, member in enumerate(host)}
        self._local = {self._slots[device.id]: device for device in local}
        self._failures: dict[Pair, str] = {}

    def connect(
        self, neighbours: Neighbours, gather: Callable[[Any], list[Any]]
    ) -> dict[Pair, str]:
        """Returns the pairs of all hosts that do not work, each with the first cause found."""
        self._module.set_members([(member.id, str(member)) for member in self._host])
        for slot, device in self._local.items():
            with self._closing([slot], self._peers(slot), "allocating an arena"):
                self._module.add_device(slot, _xla_ordinal(device), hardware_ordinal(device))
                self._module.reset(slot)
        self._map_local_peers()
        self._map_other_processes(neighbours)

        # Each gather is also a barrier: all arenas are clean before the first greeting is written.
        greeting = gather(secrets.randbits(63) + 1)[0]
        for slot, peer in self._open_pairs():
            with self._closing([slot], [peer], "a test write"):
                self._module.greet(slot, peer, greeting)
        closed = self._gather_failures(gather)
        for slot in self._local:
            self._check_greetings(slot, greeting)
        closed = self._gather_failures(gather) | closed
        return {pair: cause or _UNREACHABLE for pair, cause in closed.items()}

    def _peers(self, slot: int) -> list[int]:
        return [peer for peer in range(len(self._host)) if peer != slot]

    def _pair(self, slot: int, peer: int) -> Pair:
        low, high = sorted((self._host[slot].id, self._host[peer].id))
        return low, high

    def _open_pairs(self) -> list[tuple[int, int]]:
        pairs = ((slot, peer) for slot in self._local for peer in self._peers(slot))
        return [pair for pair in pairs if self._pair(*pair) not in self._failures]

    def _close(self, slot: int, peer: int, cause: str) -> None:
        self._failures.setdefault(self._pair(slot, peer), cause)

    @contextlib.contextmanager
    def _closing(self, slots: Iterable[int], peers: list[int], step: str) -> Iterator[None]:
        """`slots` are those of this process's devices that need the step."""
        try:
            yield
        except RuntimeError as error:
            for slot, peer in itertools.product(slots, peers):
                self._close(slot, peer, with_cure(f"{step} failed on {self._host[slot]}: {error}"))

    def _gather_failures(self, gather: Callable[[Any], list[Any]]) -> dict[Pair, str]:
        closed: dict[Pair, str] = {}
        for failures in gather(list(self._failures.items())):
            for (low, high), cause in failures:
                closed[low, high] = closed.get((low, high)) or cause
        return closed

    def _map_local_peers(self) -> None:
        for slot, peer in self._open_pairs():
            if peer in self._local:
                with self._closing([slot], [peer], "enabling peer access"):
                    self._module.connect(slot, peer)

    def _map_other_processes(self, neighbours: Neighbours) -> None:
        remote = [slot for slot in range(len(self._host)) if slot not in self._local]
        if not remote:
            return
        exported = {}
        for slot in self._local:
            with self._closing([slot], remote, "exporting the arena"):
                exported[slot] = self._module.export_arena(slot)
        with self._closing(self._local, remote, "exporting the fault board"):
            exported[_FAULT_BOARD] = b"", self._module.export_fault_board()
        others = sorted({self._host[slot].process for slot in remote})
        with (
            self._closing(self._local, remote, "receiving handles"),
            handles.swapped(neighbours, others, exported) as received,
        ):
            for theirs in received.values():
                if _FAULT_BOARD in theirs:
                    self._module.import_fault_board(theirs[_FAULT_BOARD][1])
            for slot, peer in self._open_pairs():
                process = self._host[peer].process
                if peer in received.get(process, {}):
                    with self._closing([slot], [peer], "opening a peer's arena"):
                        self._module.import_arena(slot, peer, *received[process][peer])
                elif process in others:
                    # With no cause here, the other process may know one and report it.
                    self._close(slot, peer, neighbours.problem)

    def _check_greetings(self, slot: int, greeting: int) -> None:
        with self._closing([slot], self._peers(slot), "reading the test writes"):
            for peer, received in enumerate(self._module.greetings(slot)):
                if peer != slot and received != greeting:
                    self._close(
                        slot,
                        peer,
                        f"a test write from {self._host[peer]} never arrived at "
                        f"{self._host[slot]}; check the PCIe ACS and IOMMU settings",
                    )
