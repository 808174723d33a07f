from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import Call, examples, register


def all_to_all(
    x: Any,
    axis_name: Any,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Any = None,
    tiled: bool = False,
) -> Any:
    """`jax.lax.all_to_all`: rank r gets part r of each rank's `split_axis`, along `concat_axis`."""
    keywords: Any = dict(axis_index_groups=axis_index_groups, tiled=tiled)
    return like_lax(lambda v: lax.all_to_all(v, axis_name, split_axis, concat_axis, **keywords), x)


def _read(ctx: Any, call: Call, params: dict[str, Any]) -> dict[str, Any]:
    return {"split_dimension": params["split_axis"], "concat_dimension": params["concat_axis"]}


register(
    "all_to_all",
    splits=True,
    concatenates=True,
    primitives=("all_to_all",),
    read_primitive=_read,
    opcode="all-to-all",
    example=examples.over_groups(split_axis=None, concat_axis=0, tiled=True),
    expected=lambda inputs, rank: jnp.concatenate(examples.shards(inputs, rank)),
)
