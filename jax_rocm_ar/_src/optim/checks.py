"""Refuses arguments that would give a wrong update, or an error far from its cause."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rocm_ar._src.optim.layout import Layout, buckets_of
from jax_rocm_ar._src.optim.settings import DTYPES, Settings
from jax_rocm_ar._src.optim.state import OptimizerState


def tracks_types(settings: Settings) -> bool:
    """Whether the enclosing shard_map has check_vma on."""
    return bool(jax.typeof(lax.axis_index(settings.axes)).mat.varying)


def check_state_fits(settings: Settings, state: Any) -> Layout:
    if not isinstance(state, OptimizerState):
        raise TypeError(f"state must come from the optimizer's init, not be a {type(state)}.")
    layout = state._layout
    if (
        layout.buckets != buckets_of(layout.leaves, layout.ranks, settings)
        or any(shards.mu.dtype != settings.state_dtype for shards in state._shards)
        or (state._micro_step is not None) != settings.accumulates
        or (state.grad_norm is not None) != settings.clips_after_reduction
    ):
        raise ValueError(
            "The state was made by an optimizer with other options. Carry it over with to_optax "
            "and from_optax, or with save and restore."
        )
    return layout


def check_state_on_rank(settings: Settings, state: Any) -> Layout:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for name in (*settings.axes, *settings.replica_axes):
        if name not in manual:
            raise ValueError(f"Call this inside a shard_map over the axis {name!r}.")
    layout = check_state_fits(settings, state)
    if (ranks := lax.axis_size(settings.axes)) != layout.ranks:
        raise ValueError(
            f"The state was made for {layout.ranks} ranks, and there are {ranks}. Carry it over "
            "with to_optax and from_optax, or with save and restore."
        )
    for bucket, shards in zip(layout.buckets, state._shards, strict=True):
        if shards.mu.shape != (bucket.shard_size,):
            raise ValueError(
                "The state is not split among the ranks. Give shard_map "
                "optimizer.partition_specs(state) for it, in in_specs and out_specs."
            )
    return layout


def flatten_grads(settings: Settings, layout: Layout, grads: Any) -> list[jax.Array]:
    arrays = [jnp.asarray(x) for x in layout.flatten(grads, "grads")]
    sizes = jax.sharding.get_abstract_mesh().shape
    ours = {name for name in (*settings.axes, *settings.replica_axes) if sizes[name] > 1}
    has_types = tracks_types(settings)
    for leaf, array in zip(layout.leaves, arrays, strict=True):
        if array.dtype not in DTYPES:
            raise TypeError(
                f"The gradient of {leaf.name!r} is {array.dtype}. Convert it to float32, bfloat16 "
                "or float16."
            )
        varying = {name for name in jax.typeof(array).mat.varying if sizes[name] > 1}
        if has_types and leaf.size and (summed := ours - varying):
            raise ValueError(
                f"The gradient of {leaf.name!r} does not vary over {sorted(summed, key=str)}, so "
                "it has been summed already, as jax.grad does for parameters that do not vary. "
                "The step needs each rank's own: differentiate with respect to "
                f"jax.lax.pcast(params, {(*settings.axes, *settings.replica_axes)}, to='varying')."
            )
        if others := varying - ours:
            raise ValueError(
                f"The gradient of {leaf.name!r} varies over {sorted(others, key=str)}. Name such "
                "an axis in axis_name or replica_axis_name; parameters that are themselves sharded "
                "are not supported."
            )
    return arrays
