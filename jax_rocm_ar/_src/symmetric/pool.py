"""Pools of symmetric memory, and the steps that their processes take together."""

import contextlib
import dataclasses
import functools
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.lowering.placement import as_axes
from jax_rocm_ar._src.model import LIMITS, Groups, Unsuitable
from jax_rocm_ar._src.planning import planner
from jax_rocm_ar._src.runtime import lifecycle
from jax_rocm_ar._src.runtime.region import Region
from jax_rocm_ar._src.symmetric import buffer, primitive
from jax_rocm_ar._src.symmetric.buffer import Buffer
from jax_rocm_ar._src.symmetric.space import Space, aligned
from jax_rocm_ar._src.symmetric.spec import Spec

DEFAULT_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Usage:
    """Bytes on each device."""

    capacity: int
    used: int
    largest_free: int  # in one piece
    buffers: dict[str, int]  # what each takes with its signals, by name


@dataclasses.dataclass(frozen=True)
class _Allocation:
    index: int  # in the directory
    serial: int
    start: int
    size: int


_open: list["Pool"] = []
_last_serial = 0


def _mesh_of(devices: Mesh | Sequence[jax.Device] | None) -> Mesh:
    if devices is None:
        devices = compat.context_mesh() or jax.devices()
    if isinstance(devices, Mesh):
        return devices
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    if not all(isinstance(d, jax.Device) for d in listed) or not 0 < len(set(listed)) == len(
        listed
    ):
        raise TypeError(f"devices must be a Mesh or a list of distinct devices, not {devices!r}.")
    return Mesh(np.array(listed), ("devices",))


def _groups_of(mesh: Mesh, axis_name: Any) -> Groups:
    names = as_axes(mesh.axis_names if axis_name is None else axis_name)
    if not set(names) <= set(mesh.axis_names) or len(set(names)) != len(names):
        raise ValueError(f"axis_name must name some of {mesh.axis_names}, not {axis_name!r}.")
    dimensions = [mesh.axis_names.index(name) for name in names]
    ids = np.moveaxis(mesh.device_ids, dimensions, range(-len(names), 0))
    rows = ids.reshape(-1, int(np.prod([mesh.shape[name] for name in names])))
    return tuple(tuple(map(int, row)) for row in rows)


def _require_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a string that is equal in all processes, not {name!r}.")


def _require_no_trace() -> None:
    if compat.is_tracing():
        raise TypeError(
            "Symmetric memory is allocated and freed outside jit and shard_map. Do that first, and "
            "pass the buffer in."
        )


def _require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) < 2**62:
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}.")


class Pool:
    """Memory on each of some devices, which its peers map once, for many symmetric buffers.

    Every process that has one of the devices makes the same calls on it, in the same order, and
    outside `jit`.

    Args:
      devices: a mesh, or a list. By default the mesh of `jax.set_mesh`, or else all devices.
      axis_name: the mesh's axes along which devices are peers; by default all. Peers must be on one
        host, and 8 at most.
      name: equal in all processes.
      nbytes: the room for buffers on each device.
    """

    def __init__(
        self,
        devices: Mesh | Sequence[jax.Device] | None = None,
        axis_name: Any = None,
        *,
        name: str,
        nbytes: int = DEFAULT_BYTES,
    ) -> None:
        _require_no_trace()
        _require_name(name)
        _require_count("nbytes", nbytes, 1)
        mesh = _mesh_of(devices)
        self._name = name
        self._groups = _groups_of(mesh, axis_name)
        self._devices = set(mesh.devices.flat)
        self._space = Space(aligned(int(nbytes)))
        self._allocations: dict[str, _Allocation] = {}
        with lifecycle.holding(compat.platform_of(mesh.devices.flat[0])) as session:
            try:
                planner.require_group(self._groups, session.topology)
            except Unsuitable as reason:
                raise CollectiveError(
                    f"There can be no symmetric memory on these devices: {reason}. It has no "
                    "fallback; a Pool(mesh, axis_name) needs only the peers along some axes."
                ) from None
            primitive.adapt_jax()
            self._region = Region(session, self._groups)
            taken = _find(name, self._devices) is not None
            self._region.meet(
                f"creates the pool {name!r} of {nbytes} bytes on {self._groups}",
                problem=f"These devices have an open pool named {name!r} already." * taken,
            )
            self._region.map(self._space.capacity)
            session.on_stop.append(self._forget)
            _open.append(self)

    def __repr__(self) -> str:
        return f"<symmetric pool {self._name!r}: {self.usage()}>"

    def usage(self) -> Usage:
        """Has `capacity`, `used` and `largest_free`, and `buffers`: each one's bytes, by name."""
        sizes = {name: allocation.size for name, allocation in self._allocations.items()}
        return Usage(self._space.capacity, self._space.used, self._space.largest_gap, sizes)

    def empty(
        self, shape: int | Sequence[int], dtype: Any, *, name: str, signals: int = 0
    ) -> Buffer:
        """Allocates a buffer on every device. It and its signals start as zeros."""
        global _last_serial
        spec = self._spec(shape, dtype, name, signals)
        with self._holding():
            lead = aligned(signals * LIMITS["signal_bytes"])
            size = lead + aligned(spec.nbytes)
            in_use = sum(1 << a.index for pool in _open for a in pool._allocations.values())
            states = self._region.meet(
                f"allocates {spec} with {signals} signals from the pool {self._name!r}",
                (in_use, _last_serial),
                problem=self._why_not(spec, size),
            )
            # A process may have buffers in other pools, of which the rest know nothing.
            in_use = functools.reduce(operator.or_, (mask for mask, _ in states))
            index = (~in_use & in_use + 1).bit_length() - 1
            if index >= (most := LIMITS["symmetric_buffers"]):
                raise CollectiveError(
                    f"There are {most} symmetric buffers already. Free some, or use "
                    "the rows of a larger one."
                )
            _last_serial = max(serial for _, serial in states) + 1
            allocation = _Allocation(index, _last_serial, self._space.take(size), size)
            try:
                key = allocation.serial << 32 | spec.fingerprint
                self._region.publish(index, key, allocation.start, lead, size)
            except BaseException:
                self._space.give_back(allocation.start)
                raise
            self._allocations[name] = allocation
            buffer.live[allocation.serial] = functools.partial(self._free, name)
        return Buffer(spec, np.array([index, allocation.serial], np.uint32))

    def close(self) -> None:
        """Frees its buffers and its memory, once every rank's queued work has finished."""
        if self not in _open:
            return
        with self._holding():
            self._revoke(f"closes the pool {self._name!r}", list(self._allocations))
            _open.remove(self)
            self._region.unmap()

    def _spec(self, shape: Any, dtype: Any, name: str, signals: int) -> Spec:
        _require_name(name)
        _require_count("signals", signals, 0)
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not sizes or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in sizes):
            raise ValueError(f"shape must be one or more positive integers, not {shape!r}.")
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
        is_number = jnp.issubdtype(dtype, jnp.number) and jax.dtypes.itemsize_bits(dtype) >= 8
        if not is_number and dtype != np.bool_:
            raise TypeError(f"dtype must be bool or a number of 8 bits or more, not {dtype}.")
        spec = Spec(name, self._name, tuple(map(int, sizes)), dtype, int(signals), self._groups)
        if spec.nbytes > LIMITS["buffer_bytes"]:
            raise ValueError(f"The buffer {spec} would be larger than 2 GiB. Split it.")
        return spec

    def _why_not(self, spec: Spec, size: int) -> str:
        if spec.name in self._allocations:
            return (
                f"The pool {self._name!r} has a buffer named {spec.name!r} already. Free that one, "
                "or choose another name."
            )
        if size > self._space.largest_gap:
            usage = self.usage()
            return (
                f"The pool {self._name!r} has no room for {spec}, which takes {size} bytes: "
                f"{usage.used} of its {usage.capacity} are used, and {usage.largest_free} are free "
                "in one piece. Free a buffer, or allocate from a jra.symmetric.Pool(nbytes=...)."
            )
        return ""

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        _require_no_trace()
        with lifecycle.lock:
            if self not in _open:
                raise CollectiveError(
                    f"The pool {self._name!r} has been closed, by close() or shutdown(). "
                    "Create a new one."
                )
            yield

    def _free(self, name: str) -> None:
        with self._holding():
            self._revoke(f"frees {name!r} of the pool {self._name!r}", [name])

    def _revoke(self, step: str, names: list[str]) -> None:
        self._region.meet(step)
        self._region.revoke([self._allocations[name].index for name in names])
        self._drop(names)

    def _drop(self, names: list[str]) -> None:
        for allocation in map(self._allocations.pop, names):
            self._space.give_back(allocation.start)
            del buffer.live[allocation.serial]

    def _forget(self) -> None:
        """At shutdown, which unmaps the memory itself."""
        primitive.forget_order()
        self._drop(list(self._allocations))
        if self in _open:
            _open.remove(self)


def _find(name: str, devices: set[jax.Device]) -> Pool | None:
    return next((pool for pool in _open if (pool._name, pool._devices) == (name, devices)), None)


def empty(shape: int | Sequence[int], dtype: Any, *, name: str, signals: int = 0) -> Buffer:
    """`Pool.empty` on the pool named "default" of the mesh of `jax.set_mesh`, or of all devices.

    Unless you have created that pool, the first call does, with 64 MiB.
    """
    with lifecycle.lock:
        mesh = _mesh_of(None)
        pool = _find("default", set(mesh.devices.flat)) or Pool(mesh, name="default")
        return pool.empty(shape, dtype, name=name, signals=signals)
