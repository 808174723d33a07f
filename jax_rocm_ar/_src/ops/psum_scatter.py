from typing import Any

from jax import lax

from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import Call, examples, register


def psum_scatter(
    x: Any,
    axis_name: Any,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: Any = None,
    tiled: bool = False,
) -> Any:
    """`jax.lax.psum_scatter`: rank r gets part r of our `psum`, cut along `scatter_dimension`."""
    keywords: Any = dict(
        scatter_dimension=scatter_dimension, axis_index_groups=axis_index_groups, tiled=tiled
    )
    return like_lax(lambda v: lax.psum_scatter(v, axis_name, **keywords), x)


def _read(ctx: Any, call: Call, params: dict[str, Any]) -> dict[str, Any]:
    return {"split_dimension": params["scatter_dimension"] % len(call.shape)}


register(
    "psum_scatter",
    reduction="sum",
    splits=True,
    primitives=("reduce_scatter", "unreduced_reduce_scatter"),
    read_primitive=_read,
    opcode="reduce-scatter",
    example=examples.over_groups(scatter_dimension=None, tiled=True),
    expected=lambda inputs, rank: examples.total(examples.shards(inputs, rank)),
)
