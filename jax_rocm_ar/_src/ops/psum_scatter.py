import dataclasses
from typing import Any

from jax import lax
from jax.interpreters import mlir

from jax_rocm_ar._src.collective import Collective
from jax_rocm_ar._src.ops import lowering, twins


def psum_scatter(
    x: Any,
    axis_name: Any,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: Any = None,
    tiled: bool = False,
) -> Any:
    """`jax.lax.psum_scatter`, with the bits of our `psum`."""
    keywords: Any = dict(
        scatter_dimension=scatter_dimension, axis_index_groups=axis_index_groups, tiled=tiled
    )
    return twins.like_lax(lambda v: lax.psum_scatter(v, axis_name, **keywords), x)


@twins.takes_over("reduce_scatter", "unreduced_reduce_scatter")
def _describe(ctx: mlir.LoweringRuleContext, x: Collective, params: dict[str, Any]) -> Collective:
    return dataclasses.replace(
        x,
        op="psum_scatter",
        groups=lowering.groups_of(ctx, params),
        split_dimension=params["scatter_dimension"] % len(x.shape),
    )
