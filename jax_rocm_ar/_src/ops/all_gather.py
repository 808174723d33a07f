import dataclasses
from typing import Any

from jax import lax
from jax.interpreters import mlir

from jax_rocm_ar._src.collective import Collective
from jax_rocm_ar._src.ops import lowering, twins


def all_gather(
    x: Any,
    axis_name: Any,
    *,
    axis_index_groups: Any = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """`jax.lax.all_gather`."""
    keywords: Any = dict(axis_index_groups=axis_index_groups, axis=axis, tiled=tiled, to=to)
    return twins.like_lax(lambda v: lax.all_gather(v, axis_name, **keywords), x)


@twins.takes_over("all_gather", "all_gather_invariant", "all_gather_reduced")
def _describe(ctx: mlir.LoweringRuleContext, x: Collective, params: dict[str, Any]) -> Collective:
    return dataclasses.replace(
        x,
        op="all_gather",
        groups=lowering.groups_of(ctx, params),
        concat_dimension=params["all_gather_dimension"],
    )
