"""An all-to-all whose sizes only the device knows.

It has the types and derivatives of jax 0.12.2 on every version, since earlier ones had faults.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.lowering.collectives import lower_call
from jax_rocm_ar._src.lowering.origin import Origin
from jax_rocm_ar._src.lowering.placement import as_axes, placed_primitive
from jax_rocm_ar._src.lowering.primitives import redirect
from jax_rocm_ar._src.model import LIMITS, Call, Groups, Unsuitable, examples, register
from jax_rocm_ar._src.ops import ragged_on_lax as on_lax
from jax_rocm_ar._src.planning import planner
from jax_rocm_ar._src.planning.fields import ragged_fields


@dataclasses.dataclass(frozen=True)
class _Settings:
    axes: tuple[Any, ...]
    groups: Groups | None
    origin: Origin

    @property
    def keywords(self) -> dict[str, Any]:
        return {"axis_name": self.axes, "axis_index_groups": self.groups}


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Any,
    axis_index_groups: Any = None,
) -> jax.Array:
    """`jax.lax.ragged_all_to_all`: sends slices of rows whose sizes only the device knows.

    The four index arrays have equally many slices for each rank, in rank order. Slice `i` is
    `send_sizes[i]` rows of `operand` from `input_offsets[i]`, and lands at `output_offsets[i]` of
    the receiver's `output`. `recv_sizes` has the sizes of the slices that this rank gets.

    Returns `output`, with the received rows in their places.
    """
    groups = None if axis_index_groups is None else tuple(map(tuple, axis_index_groups))
    settings = _Settings(as_axes(axis_name), groups, Origin.current())
    given = operand, output, input_offsets, send_sizes, output_offsets, recv_sizes
    arrays = list(map(jnp.asarray, given))
    alike = redirect(lambda: compat.varying_alike(settings.axes, *arrays), settings.origin)
    _check_arguments(settings, *alike)
    index = np.int64 if any(each.dtype.itemsize == 8 for each in alike[2:]) else np.int32
    return _exchange(settings, *alike[:2], *(each.astype(index) for each in alike[2:]))


def _check_arguments(settings: _Settings, operand: Any, output: Any, *indices: Any) -> None:
    _abstract_eval(*map(jax.typeof, (operand, output, *indices)), settings=settings)
    if operand.dtype != output.dtype:
        raise TypeError(
            f"operand and output must have one dtype; they have {operand.dtype} and {output.dtype}."
        )
    if 0 in (operand.ndim, output.ndim) or operand.shape[1:] != output.shape[1:]:
        raise ValueError(
            "operand and output must have a first dimension, and differ in no other; they have the "
            f"shapes {operand.shape} and {output.shape}."
        )
    ranks, *others = set(map(len, settings.groups or [range(lax.axis_size(settings.axes))]))
    if others:
        raise ValueError(f"axis_index_groups must be of one size, not {settings.groups}.")
    lengths = [len(each) for each in indices]
    if len(set(lengths)) > 1 or lengths[0] % ranks:
        raise ValueError(
            f"The offsets and sizes must have one length, a multiple of the {ranks} ranks; they "
            f"have the lengths {lengths}."
        )


def _exchange(settings: _Settings, *arrays: Any) -> jax.Array:
    return _primitive().bind(*arrays, settings=settings)[0]


def _with_lax(*arrays: Any, settings: _Settings) -> list[jax.Array]:
    return [on_lax.ragged_all_to_all(*arrays, **settings.keywords)]


def _abstract_eval(*avals: Any, settings: _Settings) -> Any:
    traced = jax.make_jaxpr(functools.partial(lax.ragged_all_to_all, **settings.keywords))(*avals)
    return traced.out_avals, traced.effects


def _jvp(primals: Any, tangents: Any, *, settings: _Settings) -> Any:
    dots = map(ad.instantiate_zeros, tangents[:2])
    return [_exchange(settings, *primals)], [_exchange(settings, *dots, *primals[2:])]


def _transpose(
    cotangents: Any, operand: Any, output: Any, *indices: Any, settings: _Settings
) -> Any:
    """The rows go back the way that they came. Those of `output` that they replaced get none."""
    cotangent = ad.instantiate_zeros(*cotangents)
    input_offsets, send_sizes, output_offsets, recv_sizes = indices
    offsets = jnp.stack([input_offsets, output_offsets])
    from_senders = functools.partial(lax.all_to_all, split_axis=1, concat_axis=1, tiled=True)
    origins, places = redirect(lambda: from_senders(offsets, **settings.keywords), settings.origin)
    results: list[Any] = [None] * 6
    if ad.is_undefined_primal(operand):
        zeros = ad.zeros_like_aval(operand.aval)
        results[0] = _exchange(settings, cotangent, zeros, places, recv_sizes, origins, send_sizes)
    if ad.is_undefined_primal(output):
        is_replaced = on_lax.rows_of_slices(cotangent.shape[0], places, recv_sizes).any(axis=1)
        results[1] = on_lax.by_rows(is_replaced, jnp.zeros_like(cotangent), cotangent)
    return results


def _batch(axis: Any, arrays: Any, dims: Any, *, settings: _Settings) -> Any:
    """One call, on the rows of all members one after the other."""
    if axis.name in settings.axes:
        raise NotImplementedError(
            f"ragged_all_to_all cannot exchange over {axis.name!r}, which is an axis of vmap. Use "
            "an axis of shard_map."
        )
    if all(dim is None for dim in dims):
        return [_exchange(settings, *arrays)], [None]
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes = (
        batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(arrays, dims, strict=True)
    )

    def shifted(offsets: jax.Array, rows: int) -> jax.Array:
        member = jnp.arange(axis.size, dtype=offsets.dtype)[:, None]
        # A slice that leaves its member's rows must still be a fault.
        return jnp.where(on_lax.lie_in(rows, offsets, send_sizes), offsets + member * rows, -1)

    starts, places = (
        shifted(input_offsets, operand.shape[1]),
        shifted(output_offsets, output.shape[1]),
    )
    indices = starts, send_sizes, places, recv_sizes
    joined = (lax.collapse(each, 0, 2) for each in (operand, output))
    result = _exchange(settings, *joined, *(each.T.reshape(-1) for each in indices))
    return [result.reshape(output.shape)], [0]


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value, settings: _Settings
) -> Sequence[ir.Value]:
    operand, output, offsets, *_ = map(compat.physical_aval, ctx.avals_in)
    groups = compat.partition_groups(ctx, settings.axes, settings.groups)
    fields = ragged_fields(output.shape, output.dtype, offsets.size, offsets.dtype)
    call = Call(_OPERATION, operand.dtype, operand.shape, groups, fields=fields)
    with_lax = functools.partial(_with_lax, settings=settings)
    return lower_call(ctx, operands, call, settings.axes, settings.origin, with_lax, aliases={1: 0})


def _require(call: Call) -> None:
    planner.require_whole_bytes(call.dtype)
    planner.require_size(call.operation, call.fields["output_rows"] * call.fields["row_bytes"])
    if max(call.shape[0], call.fields["output_rows"], call.fields["row_bytes"]) >= 2**31:
        raise Unsuitable("it has 2**31 rows or more, or as many bytes in one")
    if (slices := call.fields["slices"]) > LIMITS["slices"]:
        raise Unsuitable(f"{slices} slices are more than {LIMITS['slices']}")


@functools.cache
def _primitive() -> Primitive:
    primitive = placed_primitive("jra_ragged_all_to_all", _lower)
    primitive.def_impl(_with_lax)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive


def _as_rows(x: jax.Array, ranks: int) -> jax.Array:
    return x.reshape(-1, math.gcd(x.size, max(x.size // ranks, 1), 256))


def _example_sizes(rank: jax.Array, ranks: int, share: int) -> jax.Array:
    """Every other pair of ranks leaves out its last row."""
    return jnp.maximum(share - (rank + jnp.arange(ranks, dtype=jnp.int32)) % 2, 0)


def _example(function: Any, x: jax.Array, axis_name: str, groups: Groups) -> jax.Array:
    ranks = len(groups[0])
    rank = jnp.asarray(np.argsort(groups, axis=None) % ranks, jnp.int32)[lax.axis_index(axis_name)]
    rows = _as_rows(x, ranks)
    share = len(rows) // ranks
    starts, sizes = share * jnp.arange(ranks, dtype=jnp.int32), _example_sizes(rank, ranks, share)
    indices = starts, sizes, jnp.full_like(sizes, share * rank), sizes
    group = {"axis_name": axis_name, "axis_index_groups": examples.unless_whole_axis(groups)}
    return function(rows, jnp.zeros_like(rows), *indices, **group).reshape(x.shape)


def _expected(inputs: Sequence[jax.Array], rank: jax.Array) -> jax.Array:
    rows = [_as_rows(x, len(inputs)) for x in inputs]
    share, left_over = divmod(len(rows[0]), len(inputs))
    is_sent = jnp.arange(share)[None] < _example_sizes(rank, len(inputs), share)[:, None]
    sent = jnp.concatenate([lax.dynamic_slice_in_dim(x, share * rank, share) for x in rows])
    sent = jnp.where(is_sent.reshape(-1, 1), sent, 0)
    return jnp.pad(sent, ((0, left_over), (0, 0))).reshape(inputs[0].shape)


_OPERATION = register(
    "ragged_all_to_all",
    thresholds_of="all_to_all",
    substitutes={"packets": "bulk"},
    size_limit="routed_bytes",
    require=_require,
    with_lax=on_lax.ragged_all_to_all,
    opcode="ragged-all-to-all",
    loses_its_name=True,
    example=_example,
    expected=_expected,
)
