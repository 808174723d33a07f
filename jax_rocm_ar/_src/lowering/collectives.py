"""Lowers a collective to one of our FFI calls, or to what `jax.lax` would have made of it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.lowering import trees
from jax_rocm_ar._src.lowering.origin import Origin, as_fallback
from jax_rocm_ar._src.lowering.placement import FfiCall, as_axes, place
from jax_rocm_ar._src.model import Call, Operation, Unsuitable
from jax_rocm_ar._src.planning import planner


def plan_call(
    ctx: mlir.LoweringRuleContext, call: Call, axes: tuple[Any, ...], origin: Origin
) -> FfiCall:
    """`call` is on partitions. Raises `Unsuitable` if it is to stay with `jax.lax`."""
    if not all(isinstance(size, int) for aval in _avals(ctx) for size in aval.shape):
        raise Unsuitable("its shape is symbolic")
    placement = place(ctx)
    if sorted(p for group in call.groups for p in group) != list(range(len(placement.ids))):
        raise Unsuitable("axis_index_groups does not hold every index once")
    step = planner.plan(call.on_devices(placement.ids), placement.topology, origin.options)
    return placement.ffi_call(step, axes, origin)


def lower_call(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
    call: Call,
    axes: tuple[Any, ...],
    origin: Origin,
    with_lax: Callable[..., Sequence[Any]],
    *,
    aliases: Mapping[int, int] | None = None,
    unread: int = 0,
) -> Sequence[ir.Value]:
    """For a primitive that is one kernel, which takes all operands but the first `unread`."""
    if call.ranks == 1 or any(0 in aval.shape for aval in _avals(ctx)):
        return mlir.lower_fun(with_lax)(ctx, *operands)
    try:
        ffi_call = plan_call(ctx, call, axes, origin)
    except Unsuitable as reason:
        return mlir.lower_fun(as_fallback(with_lax, call, origin, reason))(ctx, *operands)
    results = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
    if aliases:
        return ffi_call.emit_in_place(operands[unread:], results, aliases)
    return ffi_call.emit(operands[unread:], results)


def _avals(ctx: mlir.LoweringRuleContext) -> list[Any]:
    return [*ctx.avals_in, *ctx.avals_out]


def _with_dtype(tensor: ir.Type, dtype: np.dtype) -> ir.Type:
    return ir.RankedTensorType.get(ir.RankedTensorType(tensor).shape, mlir.dtype_to_ir_type(dtype))


def _emit_on_carrier(
    emit: Callable[[ir.Value, ir.Type], ir.Value], call: Call, x: ir.Value, result: ir.Type
) -> ir.Value:
    if call.carrier == call.dtype:
        return emit(x, result)
    # Data that is only moved goes by its bits, which a conversion of a small float might change.
    bits = call.dtype
    if not call.operation.reduction and jax.numpy.issubdtype(bits, jax.numpy.floating):
        bits = np.dtype(jax.numpy.uint4)
    x = stablehlo.bitcast_convert(_with_dtype(x.type, bits), x)
    x = stablehlo.convert(_with_dtype(x.type, call.carrier), x)
    y = emit(x, _with_dtype(result, call.carrier))
    return stablehlo.bitcast_convert(result, stablehlo.convert(_with_dtype(result, bits), y))


def _as_stored(aval: Any) -> Any:
    """The shape and dtype of the array that stands for `aval` in a program."""
    if aval.dtype == jax.dtypes.float0:
        return jax.ShapeDtypeStruct(aval.shape, np.bool_)
    return compat.physical_aval(aval)


def _has_meaning(operation: Operation, dtype: Any) -> bool:
    """If not, the rule of `jax.lax` raises its own error."""
    if not operation.reduction or jax.dtypes.issubdtype(dtype, np.number):
        return True
    return dtype == np.bool_ and operation.reduction != "sum"


def lower_collective(
    original: Primitive,
    operation: Operation | None,
    ctx: mlir.LoweringRuleContext,
    x: ir.Value,
    *,
    origin: Origin,
    **params: Any,
) -> Sequence[ir.Value]:
    def lower(function: Callable[..., Any]) -> Any:
        return mlir.lower_fun(function, multiple_results=False)(ctx, x)

    with_lax = functools.partial((operation and operation.with_lax) or original.bind, **params)
    axes = as_axes(params.get("axes", params.get("axis_name")))
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    aval: Any = ctx.avals_in[0]
    if operation is None or not named or 0 in aval.shape:
        return lower(with_lax)

    stored = _as_stored(aval)
    groups = compat.partition_groups(ctx, named, params.get("axis_index_groups"))
    call = Call(operation, stored.dtype, stored.shape, groups)
    call = dataclasses.replace(call, **operation.read_primitive(ctx, call, params))
    if call.ranks == 1 or not _has_meaning(operation, aval.dtype):
        return lower(with_lax)
    try:
        if named != axes:
            raise Unsuitable("it also reduces over an axis of vmap")
        ffi_call = plan_call(ctx, call, axes, origin)
    except Unsuitable as reason:
        return lower(as_fallback(with_lax, call, origin, reason))
    result = mlir.aval_to_ir_type(ctx.module_context, ctx.avals_out[0])
    emit = functools.partial(trees.emit_leaf, ctx.module_context.module, ffi_call, origin)
    return [_emit_on_carrier(emit, call, x, result)]
