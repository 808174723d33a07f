from typing import Any

from jax import lax

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.lowering.primitives import like_lax
from jax_rocm_ar._src.model import Call, Groups, register


def ppermute(x: Any, axis_name: Any, perm: Any) -> Any:
    """`jax.lax.ppermute`: sends `x` along each `(source, target)` of `perm`. Others get zeros."""
    return like_lax(lambda v: lax.ppermute(v, axis_name, perm), x)


def _read(ctx: Any, call: Call, params: dict[str, Any]) -> dict[str, Any]:
    return {"pairs": compat.partition_pairs(ctx, params["axis_name"], params["perm"])}


def _shift(function: Any, x: Any, axis_name: str, groups: Groups) -> Any:
    return function(x, axis_name, [(g[i - 1], g[i]) for g in groups for i in range(len(g))])


register(
    "ppermute",
    primitives=("ppermute",),
    read_primitive=_read,
    opcode="collective-permute",
    example=_shift,
    expected=lambda inputs, rank: lax.select_n((rank - 1) % len(inputs), *inputs),
)
