"""pbroadcast. Its kernel and XLA's instruction both send from the first rank of a group."""

import operator
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_rocm_ar._src.lowering.placement import as_axes
from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import Call, register


def pbroadcast(x: Any, axis_name: Any, source: int) -> Any:
    """`jax.lax.pbroadcast`: every rank gets the `x` of the rank with the static index `source`.

    Unlike that, it runs on the CPU too, and has a gradient for arrays as well as scalars.
    """
    # jax.lax would take a name for a tuple of letters, and a NumPy integer for a traced one.
    axes, source = as_axes(axis_name), operator.index(source)
    return like_lax(lambda v: lax.pbroadcast(v, axes, source), x)


def _with_lax(x: Any, axis_name: Any, source: int) -> Any:
    """XLA has no broadcast on the CPU."""
    return lax.platform_dependent(
        x,
        cpu=lambda x: lax.all_gather(x, axis_name)[source],
        default=lambda x: lax.pbroadcast(x, as_axes(axis_name), source),
    )


def _transpose(cotangent: Any, x: Any, *, axis_name: Any, source: int) -> list[Any]:
    """That of `jax.lax` takes only scalars."""
    return [jnp.where(lax.axis_index(axis_name) == source, lax.psum(cotangent, axis_name), 0)]


def _read(ctx: Any, call: Call, params: dict[str, Any]) -> dict[str, Any]:
    source = params["source"]
    if not 0 <= source < call.ranks:
        raise IndexError(f"source={source} is out of range: there are {call.ranks} ranks.")
    return {"groups": tuple((g[source], *g[:source], *g[source + 1 :]) for g in call.groups)}


register(
    "pbroadcast",
    thresholds_of="all_gather",
    primitives=("pbroadcast",),
    read_primitive=_read,
    with_lax=_with_lax,
    transpose=_transpose,
    opcode="collective-broadcast",
    example=lambda function, x, axis_name, groups: function(x, axis_name, 1),
    expected=lambda inputs, rank: inputs[1],
    takes_groups=False,
)
