import dataclasses
from typing import Any

from jax import lax
from jax.interpreters import mlir

from jax_rocm_ar._src import compat
from jax_rocm_ar._src.collective import Collective
from jax_rocm_ar._src.ops import lowering, twins


def ppermute(x: Any, axis_name: Any, perm: Any) -> Any:
    """`jax.lax.ppermute`."""
    return twins.like_lax(lambda v: lax.ppermute(v, axis_name, perm), x)


@twins.takes_over("ppermute")
def _describe(ctx: mlir.LoweringRuleContext, x: Collective, params: dict[str, Any]) -> Collective:
    return dataclasses.replace(
        x,
        op="ppermute",
        groups=lowering.groups_of(ctx, params),
        pairs=compat.partition_pairs(ctx, lowering.axes_of(params), params["perm"]),
    )
