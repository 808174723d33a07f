"""psum, pmean, pmax and pmin."""

import functools
from typing import Any

from jax import lax

from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import examples, register


def psum(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.psum`: the sum of `x`, an array or a pytree, over the ranks along `axis_name`.

    Call it inside `jax.shard_map`. Floats are summed in rank order, in float32 or wider, and
    rounded once. With `axis_index_groups`, each list of indices has a sum of its own.
    """
    return like_lax(lambda v: lax.psum(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmean`: our `psum`, divided by the group's size."""
    return like_lax(lambda v: lax.pmean(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmax(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmax`: the maximum over the ranks along `axis_name`. A NaN on any rank gives NaN."""
    return like_lax(lambda v: lax.pmax(v, axis_name, axis_index_groups=axis_index_groups), x)


def pmin(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.pmin`: the minimum over the ranks along `axis_name`. A NaN on any rank gives NaN."""
    return like_lax(lambda v: lax.pmin(v, axis_name, axis_index_groups=axis_index_groups), x)


register(
    "psum",
    reduction="sum",
    primitives=("psum", "psum_invariant", "unreduced_psum"),
    opcode="all-reduce",
    example=examples.over_groups(),
    expected=examples.total,
)
_register_like_psum = functools.partial(
    register, kernels_of="psum", thresholds_of="psum", example=examples.over_groups()
)
_register_like_psum("pmean", reduction="sum")
_register_like_psum(
    "pmax",
    reduction="max",
    primitives=("pmax", "unreduced_pmax"),
    expected=lambda inputs, rank: functools.reduce(lax.max, inputs),
)
_register_like_psum(
    "pmin",
    reduction="min",
    primitives=("pmin", "unreduced_pmin"),
    expected=lambda inputs, rank: functools.reduce(lax.min, inputs),
)
