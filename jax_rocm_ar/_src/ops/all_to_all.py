import dataclasses
from typing import Any

from jax import lax
from jax.interpreters import mlir

from jax_rocm_ar._src.collective import Collective
from jax_rocm_ar._src.ops import lowering, twins


def all_to_all(
    x: Any,
    axis_name: Any,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Any = None,
    tiled: bool = False,
) -> Any:
    """`jax.lax.all_to_all`."""
    keywords: Any = dict(axis_index_groups=axis_index_groups, tiled=tiled)
    return twins.like_lax(
        lambda v: lax.all_to_all(v, axis_name, split_axis, concat_axis, **keywords), x
    )


@twins.takes_over("all_to_all")
def _describe(ctx: mlir.LoweringRuleContext, x: Collective, params: dict[str, Any]) -> Collective:
    return dataclasses.replace(
        x,
        op="all_to_all",
        groups=lowering.groups_of(ctx, params),
        split_dimension=params["split_axis"],
        concat_dimension=params["concat_axis"],
    )
