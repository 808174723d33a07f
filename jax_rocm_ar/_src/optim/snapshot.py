"""A state as whole arrays in host memory, which depend on neither ranks nor buckets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_rocm_ar._src.optim import checks
from jax_rocm_ar._src.optim.layout import Bucket, Layout
from jax_rocm_ar._src.optim.settings import FLOAT32, Settings
from jax_rocm_ar._src.optim.state import OptimizerState, Shards, new_state
from jax_rocm_ar._src.runtime import lifecycle


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The lists have a float32 array for each leaf."""

    count: int
    weights: list[np.ndarray]
    mu: list[np.ndarray]
    nu: list[np.ndarray]
    micro_step: int
    accumulated: list[np.ndarray] | None  # None if and only if micro_step is 0


def needs_other_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: Any) -> np.ndarray:
    if needs_other_processes(array):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def floats_on_host(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [to_host(array).astype(FLOAT32) for array in arrays]


def on_mesh(array: np.ndarray, mesh: Mesh, *spec: Any) -> jax.Array:
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].copy())


def check(settings: Settings, state: OptimizerState, params: Any) -> None:
    """It comes before `take`, in which a process that raised would leave the others waiting."""
    layout = checks.check_state_fits(settings, state)
    if settings.gather_params and params is None and layout.leaves:
        raise ValueError("params is needed, unless the optimizer has gather_params=False.")
    parameters = layout.flatten_params(params) if settings.gather_params else []
    # What a fault has filled with NaN must not become the newest checkpoint.
    jax.block_until_ready((state, parameters))
    lifecycle.check()


def take(settings: Settings, state: OptimizerState, params: Any) -> Snapshot:
    """Every process calls it. A device holds one more array of one bucket meanwhile."""
    layout, parameters = state._layout, jax.tree.leaves(params)

    def of_bucket(bucket: Bucket, shards: Any) -> list[np.ndarray]:
        if shards is None:
            return floats_on_host(bucket.select(parameters))
        return bucket.unpack(to_host(shards).astype(FLOAT32))

    def whole(role: str) -> list[np.ndarray]:
        pairs = zip(layout.buckets, state._shards, strict=True)
        return layout.merge([of_bucket(b, getattr(s, role)) for b, s in pairs], np, FLOAT32)

    micro_step = int(to_host(state._micro_step)) if settings.accumulates else 0
    accumulated = whole("accumulated") if micro_step else None
    count = int(to_host(state.count))
    return Snapshot(count, whole("master"), whole("mu"), whole("nu"), micro_step, accumulated)


def spread(settings: Settings, snapshot: Snapshot, layout: Layout, mesh: Mesh) -> OptimizerState:
    if snapshot.micro_step >= settings.accumulation_steps:
        raise ValueError(
            f"The state holds the gradients of {snapshot.micro_step} steps that have yet to be "
            f"applied. Set accumulation_steps above that, not to {settings.accumulation_steps}."
        )

    def sharded(bucket: Bucket, arrays: list[np.ndarray] | None, dtype: np.dtype) -> jax.Array:
        if arrays is None:
            rows = np.zeros((bucket.ranks, bucket.shard_size), dtype)
        else:
            rows = bucket.pack(bucket.select(arrays), np).astype(dtype)
        return on_mesh(rows.reshape(-1), mesh, settings.axes)

    def scalar(value: Any, dtype: Any) -> jax.Array:
        return on_mesh(np.asarray(value, dtype), mesh)

    shards = [
        Shards(
            sharded(bucket, snapshot.mu, settings.state_dtype),
            sharded(bucket, snapshot.nu, settings.state_dtype),
            sharded(bucket, snapshot.weights, FLOAT32) if bucket.has_master else None,
            sharded(bucket, snapshot.accumulated, FLOAT32) if settings.accumulates else None,
        )
        for bucket in layout.buckets
    ]
    return new_state(settings, layout, shards, snapshot.count, snapshot.micro_step, scalar)


def parameters_of(settings: Settings, snapshot: Snapshot, layout: Layout, mesh: Mesh) -> Any:
    """As the last update left them on every rank."""
    arrays = []
    for leaf, weights in zip(layout.leaves, snapshot.weights, strict=True):
        wire = settings.parameter_wire(leaf.dtype) if snapshot.count else leaf.dtype
        arrays.append(on_mesh(weights.astype(wire).astype(leaf.dtype), mesh))
    return layout.structure.unflatten(arrays)
