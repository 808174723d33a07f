"""Lowers a collective to one of our FFI calls, or to what `jax.lax` would have made of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_rocm_ar._src import calls, compat, options, selection, sites
from jax_rocm_ar._src.collective import ALL_REDUCES, REDUCTIONS, Collective
from jax_rocm_ar._src.errors import CollectiveError
from jax_rocm_ar._src.explain import fallback_label
from jax_rocm_ar._src.ops.placement import KernelCall, place
from jax_rocm_ar._src.selection import Unsuitable

# From the operand's description, which has no groups yet, and a primitive's parameters.
Describer = Callable[[mlir.LoweringRuleContext, Collective, dict[str, Any]], Collective]


@dataclasses.dataclass(frozen=True)
class Origin:
    """What was true where the user called. A `with` block has ended by the time of lowering."""

    options: options.Options
    line: str
    stack: sites.Stack


def as_axes(axis_name: Any) -> tuple[Any, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def axes_of(params: dict[str, Any]) -> tuple[Any, ...]:
    return as_axes(params.get("axes", params.get("axis_name")))


def groups_of(ctx: mlir.LoweringRuleContext, params: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    """The call's groups of partitions."""
    return compat.partition_groups(ctx, axes_of(params), params.get("axis_index_groups"))


def plan_call(
    ctx: mlir.LoweringRuleContext,
    collective: Collective,
    axes: tuple[Any, ...],
    origin: Origin,
    pinned: bool,
    norm: tuple[int, ...] = (),
) -> KernelCall:
    """Raises `Unsuitable` for a call that is to stay with `jax.lax`."""
    if not isinstance(math.prod(collective.shape), int):
        raise Unsuitable("its shape is symbolic")
    placement = place(ctx, pinned)
    if sorted(p for group in collective.groups for p in group) != list(range(len(placement.ids))):
        raise Unsuitable("axis_index_groups does not hold every index once")
    collective = collective.on_devices(placement.ids)
    choice = selection.choose(collective, placement.topology, origin.options)
    return placement.call(
        collective.op, calls.launch_of(collective, choice, norm), axes, origin.line, origin.stack
    )


def as_fallback(
    function: Callable[..., Any],
    subject: str,
    collective: Collective,
    origin: Origin,
    reason: Unsuitable,
) -> Callable[..., Any]:
    """`function`, labelled so that `explain` finds the reason. Raises if the options forbid it."""
    if origin.options.fallback == "never" and not options.disabled():
        raise CollectiveError(
            f"{subject} at {origin.line} cannot run on our kernels: {reason}. "
            "With options(fallback='auto') it runs on jax.lax."
        ) from None
    return jax.named_scope(fallback_label(collective, str(reason), origin.line))(function)


def lower_to_lax(
    ctx: mlir.LoweringRuleContext,
    function: Callable[..., Any],
    operands: Sequence[ir.Value],
    collective: Collective,
    origin: Origin,
    reason: Unsuitable,
) -> Sequence[ir.Value]:
    """Lowers `function` in the call's place."""
    labelled = as_fallback(function, str(collective), collective, origin, reason)
    return mlir.lower_fun(labelled, multiple_results=len(ctx.avals_out) > 1)(ctx, *operands)


def _with_dtype(tensor: ir.Type, dtype: np.dtype) -> ir.Type:
    return ir.RankedTensorType.get(ir.RankedTensorType(tensor).shape, mlir.dtype_to_ir_type(dtype))


def _emit_on_carrier(
    call: KernelCall, collective: Collective, x: ir.Value, result: ir.Type
) -> ir.Value:
    # In place, it takes half as much of a core's cache. XLA copies an operand that is still needed.
    aliases = {0: 0} if call.platform == "cpu" and collective.op in ALL_REDUCES else None
    if collective.carrier == collective.dtype:
        return call.emit([x], [result], aliases)[0]
    # Data that is only moved goes by its bits, which a conversion of a small float might change.
    bits = collective.dtype
    if collective.op not in REDUCTIONS and jax.numpy.issubdtype(bits, jax.numpy.floating):
        bits = np.dtype(jax.numpy.uint4)
    x = stablehlo.bitcast_convert(_with_dtype(x.type, bits), x)
    x = stablehlo.convert(_with_dtype(x.type, collective.carrier), x)
    (y,) = call.emit([x], [_with_dtype(result, collective.carrier)], aliases)
    return stablehlo.bitcast_convert(result, stablehlo.convert(_with_dtype(result, bits), y))


def _as_stored(aval: Any) -> Any:
    """The shape and dtype of the array that stands for `aval` in a program."""
    if aval.dtype == jax.dtypes.float0:
        return jax.ShapeDtypeStruct(aval.shape, np.bool_)
    return compat.physical_aval(aval)


def _has_meaning(op: str, dtype: Any) -> bool:
    """If not, the rule of `jax.lax` raises its own error."""
    if op not in REDUCTIONS or jax.dtypes.issubdtype(dtype, np.number):
        return True
    return dtype == np.bool_ and op in ("pmax", "pmin")


def lower_twin(
    original: Primitive,
    describer: Describer | None,
    pinned: bool,
    ctx: mlir.LoweringRuleContext,
    x: ir.Value,
    *,
    origin: Origin,
    **params: Any,
) -> Sequence[ir.Value]:
    lax_function = functools.partial(original.bind, **params)
    axes = axes_of(params)
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    aval: Any = ctx.avals_in[0]
    if describer is None or not named or 0 in aval.shape:
        return mlir.lower_fun(lax_function, multiple_results=False)(ctx, x)

    stored = _as_stored(aval)
    operand = Collective("", stored.dtype, stored.shape, groups=())
    collective = describer(ctx, operand, {**params, "axes": named})
    if collective.ranks == 1 or not _has_meaning(collective.op, aval.dtype):
        return mlir.lower_fun(lax_function, multiple_results=False)(ctx, x)
    try:
        if named != axes:
            raise Unsuitable("it also reduces over an axis of vmap")
        if collective.op not in ALL_REDUCES and len(set(map(len, collective.groups))) > 1:
            raise Unsuitable("its groups differ in size")
        call = plan_call(ctx, collective, axes, origin, pinned)
    except Unsuitable as reason:
        return lower_to_lax(ctx, lax_function, [x], collective, origin, reason)
    result = mlir.aval_to_ir_type(ctx.module_context, ctx.avals_out[0])
    return [_emit_on_carrier(call, collective, x, result)]
