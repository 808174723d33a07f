"""psum, pmean, pmax and pmin."""

import dataclasses
import functools
from typing import Any

from jax import lax
from jax.interpreters import mlir

from jax_rocm_ar._src.collective import Collective
from jax_rocm_ar._src.ops import lowering, twins


def psum(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.psum`. Floats are summed in rank order, in float32 or wider, and rounded once."""
    return twins.like_lax(lambda v: lax.psum(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmean`: our `psum`, divided by the group's size."""
    return twins.like_lax(lambda v: lax.pmean(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmax(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmax`. A NaN on any rank gives NaN."""
    return twins.like_lax(lambda v: lax.pmax(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmin(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmin`. A NaN on any rank gives NaN."""
    return twins.like_lax(lambda v: lax.pmin(v, axis_name, axis_index_groups=axis_index_groups), x)


def _describe(
    op: str, ctx: mlir.LoweringRuleContext, x: Collective, params: dict[str, Any]
) -> Collective:
    return dataclasses.replace(x, op=op, groups=lowering.groups_of(ctx, params))


twins.takes_over("psum", "psum_invariant", "unreduced_psum")(functools.partial(_describe, "psum"))
twins.takes_over("pmax", "unreduced_pmax")(functools.partial(_describe, "pmax"))
twins.takes_over("pmin", "unreduced_pmin")(functools.partial(_describe, "pmin"))
