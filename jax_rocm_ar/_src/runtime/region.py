"""The memory of a symmetric pool: an allocation on each device, which its group maps.

Each step ends with a meeting of the pool's processes, so that a failure in one is an error in all.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax

from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.model import Groups
from jax_rocm_ar._src.runtime import draining, handles
from jax_rocm_ar._src.runtime.neighbours import with_cure
from jax_rocm_ar._src.runtime.session import Session

_numbers = itertools.count()
_SAME_CALLS = "Every process must create, allocate and free symmetric memory alike, in one order."


class Region:
    def __init__(self, session: Session, groups: Groups) -> None:
        self.module = session.module
        self._session = session
        self._platform = session.topology.platform
        self._number = next(_numbers)
        members, here = session.topology.members, jax.process_index(self._platform)
        processes = tuple(sorted({members[device].process for group in groups for device in group}))
        if here not in processes:
            raise CollectiveError(
                f"Process {here} has none of the pool's devices. Create it only in {processes}."
            )
        self._exchange = session.exchange_among(processes)
        slots = {member.id: slot for slot, member in enumerate(session.host)}
        # For each of this process's devices, by slot.
        self._groups = {
            slots[device]: [slots[peer] for peer in group]
            for group in groups
            for device in group
            if members[device].process == here
        }
        self._scratch_bytes = self.module.SCRATCH_BYTES if len(groups[0]) > 1 else 0

    def meet(self, step: str, value: Any = None, problem: str = "") -> list[Any]:
        """Every process's value. Raises in all if one takes another step or has a problem."""
        reports = self._exchange.gather(
            (step, problem, value), self._session.meeting_seconds, f"while it {step}. {_SAME_CALLS}"
        )
        first = self._exchange.processes[0]
        for process, (other, _, _) in zip(self._exchange.processes, reports, strict=True):
            if other != reports[0][0]:
                raise CollectiveError(
                    f"Process {first} {reports[0][0]}, but process {process} {other}. {_SAME_CALLS}"
                )
        if problems := [problem for _, problem, _ in reports if problem]:
            raise CollectiveError(problems[0])
        return [value for _, _, value in reports]

    @contextlib.contextmanager
    def _together(self, step: str) -> Iterator[None]:
        problem = ""
        try:
            yield
        except RuntimeError as error:
            problem = with_cure(f"Process {self._exchange.process} failed while it {step}: {error}")
        self.meet(step, problem=problem)

    def map(self, nbytes: int) -> None:
        self.module.add_pool(self._number, self._scratch_bytes + nbytes)
        self._session.pools.add(self._number)
        exported = {}
        try:
            with self._together(f"allocates {nbytes} bytes for a pool"):
                # Allocating behind a kernel that waits could keep its peer from launching.
                self._drain()
                for slot, group in self._groups.items():
                    self.module.allocate_pool(self._number, slot)
                    if not self._groups.keys() >= set(group):
                        exported[slot] = self.module.export_pool(self._number, slot)
            with self._together("maps its peers' pools"):
                self._import(exported)
        except CollectiveError:
            # If a process is missing, shutdown() does this.
            with contextlib.suppress(CollectiveError):
                self.unmap()
            raise

    def _import(self, exported: handles.Handles) -> None:
        neighbours, host = self._session.neighbours, self._session.host
        assert neighbours
        pairs = [(slot, peer) for slot, group in self._groups.items() for peer in group]
        pairs = [(slot, peer) for slot, peer in pairs if peer not in self._groups]
        others = sorted({host[peer].process for _, peer in pairs})
        with handles.swapped(neighbours, others, exported) as received:
            for slot, peer in pairs:
                if peer not in received.get(host[peer].process, {}):
                    raise RuntimeError(f"no handle came from {host[peer]}")
                self.module.import_pool(
                    self._number, slot, peer, *received[host[peer].process][peer]
                )

    def unmap(self) -> None:
        with self._together("unmaps its peers' pools"):
            self.module.close_imports(self._number)
        self.module.remove_pool(self._number)
        self._session.pools.remove(self._number)

    def publish(self, index: int, key: int, start: int, lead: int, size: int) -> None:
        """Zeroes `size` bytes and lists the buffer whose data follows the first `lead` of them."""
        begin = self._scratch_bytes + start
        # Each process works out its peers' addresses, so they must agree on the place.
        with self._together(f"zeroes a buffer at byte {start} of its pool"):
            for slot, group in self._groups.items():
                place = (begin, begin + lead, begin + size)
                self.module.publish(self._number, slot, index, key, *place, group)

    def revoke(self, indices: list[int]) -> None:
        """After this no rank's kernel uses these buffers, or ever will."""
        with self._together("waits for the work on a buffer"):
            self._drain()
            for slot, index in itertools.product(self._groups, indices):
                self.module.revoke(slot, index)
            if self._platform != "cpu":  # Another thread may just have launched one.
                draining.wait_for(draining.queue_fences(self._platform))

    def _drain(self) -> None:
        draining.wait_for(draining.pending(self._platform))
