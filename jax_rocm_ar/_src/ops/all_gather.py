from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import examples, register


def all_gather(
    x: Any,
    axis_name: Any,
    *,
    axis_index_groups: Any = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """`jax.lax.all_gather`: each rank's `x`, stacked at `axis`, or with `tiled` joined there."""
    keywords: Any = dict(axis_index_groups=axis_index_groups, axis=axis, tiled=tiled, to=to)
    return like_lax(lambda v: lax.all_gather(v, axis_name, **keywords), x)


register(
    "all_gather",
    concatenates=True,
    primitives=("all_gather", "all_gather_invariant", "all_gather_reduced"),
    read_primitive=lambda ctx, call, params: {"concat_dimension": params["all_gather_dimension"]},
    opcode="all-gather",
    example=examples.over_groups(axis=None, tiled=True),
    expected=lambda inputs, rank: jnp.concatenate(inputs, axis=-1),
)
