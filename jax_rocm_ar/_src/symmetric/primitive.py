"""The primitive behind every call on a symmetric buffer.

An ordered effect keeps the calls in program order. A `jax.Ref` in each handle would order only the
calls on one buffer, so that a read of one could pass the wait on another.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.lowering.origin import Origin
from jax_rocm_ar._src.lowering.placement import Placement, place, placed_primitive, unfused
from jax_rocm_ar._src.model import ENUMS, Call, Choice, Groups, Step, Unsuitable, register
from jax_rocm_ar._src.planning import planner
from jax_rocm_ar._src.symmetric.spec import Spec

# The operands of a transfer are the buffer's id, five scalars, and then its arrays.
_FIRST_ARRAY = 6
_DESCRIPTIONS: dict[str, dict[str, Any]] = {
    **{op: {"kernels_of": "symmetric_put"} for op in ("write", "put", "signal", "in_order")},
    **{op: {"kernels_of": "symmetric_get"} for op in ("read", "get", "wait")},
    "barrier": {},
    "call": {},
    "psum": {"reduction": "sum"},
    "all_gather": {"concatenates": True},
}
OPERATIONS = {op: register(f"symmetric_{op}", **given) for op, given in _DESCRIPTIONS.items()}
_POSTPONED = (
    "linearized or transposed: its operand is a tangent, so JAX would part it from the calls "
    "around it. Give what is differentiated a jax.custom_vjp, whose backward function makes them"
)


@dataclasses.dataclass(frozen=True)
class Request:
    """The static part of a call."""

    op: str
    spec: Spec
    origin: Origin
    axes: tuple[Any, ...] = ()  # along which its peers count; none for those of the pool
    rows: int = 0  # of its array
    has_peer: bool = False
    has_traced_rows: bool = False  # whether an operand says how many of those move
    result: jax.ShapeDtypeStruct | None = None
    signalling: str = "none"  # These two name enumerators of the catalogue.
    until: str = "next"
    first_row: int = 0  # of a collective; the others have an operand for it
    concat_dimension: int = 0
    is_postponed: bool = False  # see `_leave_refusal`

    @property
    def nbytes(self) -> int:
        return self.rows * self.spec.row_bytes

    @property
    def with_line(self) -> str:
        return f"{self} at {self.origin.line}"

    def __str__(self) -> str:
        return f"{self.op} on symmetric buffer {self.spec}"


@dataclasses.dataclass(frozen=True)
class _Order(Effect):
    """One for each set of devices, so that their programs do not wait for those of others."""

    devices: frozenset[int]


@dataclasses.dataclass(frozen=True)
class _NoFastPath(Effect):
    """From its second run on, a program from `compile()` would take a path that has no tokens."""

    call: str = ""  # for messages about the loop or the function that holds it


compat.register_effect(_Order, ordered=True)
compat.register_effect(_NoFastPath, ordered=False)


@functools.cache
def adapt_jax() -> None:
    """For the first pool, so that a process without symmetric memory keeps JAX as it is."""
    compat.pass_tokens_on_without_waiting(_Order)
    compat.keep_inside_scans(_Order)
    compat.keep_inside_transposed_solves(_Order)
    compat.before_differentiating_checkpoint(_refuse_recomputing)
    compat.before_linearizing_while_loop(_warn_of_repeating)


def forget_order() -> None:
    """After a failed program, its token would fail every later one."""
    compat.drop_tokens(_Order)


def bind(request: Request, *operands: Any) -> list[jax.Array]:
    return _primitive().bind(*operands, request=request)


def _abstract_eval(*avals: Any, request: Request) -> Any:
    result = request.result
    results = list(avals[_FIRST_ARRAY:]) if request.op == "in_order" else []
    if result is not None:
        whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*[None] * result.ndim))
        results.append(jax.core.ShapedArray(result.shape, result.dtype, sharding=whole))
    return results, {_Order(request.spec.devices), _NoFastPath(request.with_line)}


def _groups(ctx: mlir.LoweringRuleContext, placement: Placement, request: Request) -> Groups:
    spec = request.spec
    if not spec.devices >= set(placement.ids):
        raise Unsuitable(
            f"its pool is on devices {sorted(spec.devices)}, and the mesh on "
            f"{sorted(placement.ids)}. Allocate it from a jra.symmetric.Pool of this mesh"
        )
    if not request.axes:
        return spec.groups
    groups = placement.on_devices(compat.partition_groups(ctx, request.axes, None))
    for group in groups:
        if not any(set(group) <= set(shared) for shared in spec.groups):
            raise Unsuitable(
                f"devices {list(group)} do not share it, only each of {list(spec.groups)}. "
                "Allocate it from a jra.symmetric.Pool over these axes"
            )
    return groups


def _plan(request: Request, groups: Groups, placement: Placement) -> Step:
    spec = request.spec
    is_whole_group = set(map(frozenset, groups)) <= set(map(frozenset, spec.groups))
    call = Call(
        OPERATIONS[request.op],
        spec.dtype,
        (request.rows, *spec.shape[1:]),
        groups,
        concat_dimension=request.concat_dimension,
        subject=str(request),
        fields={
            "fingerprint": spec.fingerprint,
            "buffer_bytes": spec.nbytes,
            "row_bytes": spec.row_bytes,
            "signals": spec.signals,
            "has_peer": request.has_peer,
            "has_rows": request.has_traced_rows,
            "signalling": ENUMS["Signalling"][request.signalling],
            "until": ENUMS["Until"][request.until],
            "offset": request.first_row * spec.row_bytes,
            "is_whole_group": is_whole_group,
        },
    )
    step = planner.plan(call, placement.topology, request.origin.options)
    if step.choice.algorithm != "two_shot_bulk" or is_whole_group:
        return step
    choice = Choice("two_shot_packets", "two_shot_bulk needs the whole of the pool's group")
    return planner.plan(
        dataclasses.replace(call, choice=choice), placement.topology, request.origin.options
    )


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value, request: Request
) -> Sequence[ir.Value]:
    if request.is_postponed:
        _refuse(_POSTPONED, request=request)
    try:
        placement = place(ctx)
        step = _plan(request, _groups(ctx, placement, request), placement)
    except Unsuitable as reason:
        raise CollectiveError(f"{request.with_line} cannot run: {reason}.") from None
    call = placement.ffi_call(step, request.axes, request.origin)
    order = _Order(request.spec.devices)
    types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
    kept = range(1, len(types) + 1) if request.op == "in_order" else ()
    token, *results = call.emit(
        [ctx.tokens_in.get(order), *map(_unfused, operands)],
        [mlir.token_type(), *types],
        aliases={_FIRST_ARRAY + result: result for result in kept},
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({order: token})))
    return list(map(_unfused, results))


def _unfused(value: ir.Value) -> ir.Value:
    """XLA's GPU compiler fuses a call with the slices around it, and aborts if it has a token."""
    is_small = math.prod(ir.RankedTensorType(value.type).shape) <= 2  # a scalar, or the id
    return value if is_small else unfused([value])[0]


def _refuse(cure: str, *_: Any, request: Request) -> None:
    raise TypeError(f"{request.with_line} cannot be {cure}.")


def _in_order(request: Request, scalars: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Of tangents or cotangents, some of which are symbolic zeros."""
    present = [value for value in values if not isinstance(value, ad.Zero)]
    ordered = iter(bind(request, *scalars, *present) if present else ())
    return [value if isinstance(value, ad.Zero) else next(ordered) for value in values]


def _jvp(primals: Any, tangents: Any, *, request: Request) -> Any:
    if request.op != "in_order":
        cure = "differentiated. Use lax.stop_gradient on its operand, or a jax.custom_vjp"
        _refuse(cure, request=request)
    results = bind(request, *primals)
    return results, _in_order(request, primals[:_FIRST_ARRAY], tangents[_FIRST_ARRAY:])


def _transpose(cotangents: Any, *operands: Any, request: Request) -> list[Any]:
    """So a collective of the backward pass keeps the place that it has in the forward pass."""
    if request.op != "in_order":
        _refuse(_POSTPONED, request=request)
    ordered = _in_order(request, operands[:_FIRST_ARRAY], cotangents)
    pairs = zip(operands, [None] * _FIRST_ARRAY + ordered, strict=True)
    return [value if ad.is_undefined_primal(operand) else None for operand, value in pairs]


def _leave_refusal(*, request: Request) -> None:
    """For a call on a tangent, which JAX parts from the calls around it, or drops.

    The error waits for lowering, because `gmres` and others trace a transpose that only their
    derivative runs.
    """
    if request.op != "in_order":
        refusal = dataclasses.replace(request, is_postponed=True, result=None)
        bind(refusal, np.zeros(2, np.uint32))


def _a_call_among(effects: Iterable[Effect]) -> str | None:
    return min((e.call for e in effects if isinstance(e, _NoFastPath)), default=None)


def _refuse_recomputing(effects: Iterable[Effect]) -> None:
    if call := _a_call_among(effects):
        raise TypeError(
            f"{call} cannot be differentiated inside jax.checkpoint, whose backward pass would "
            "make the call again. Make the symmetric calls outside the checkpointed function, and "
            "pass it their results."
        )


def _warn_of_repeating(effects: Iterable[Effect]) -> None:
    if call := _a_call_among(effects):
        compat.warn_at_calling_line(
            f"{call} is in a while_loop that is being linearized. The linear function runs the "
            "whole loop again, with its symmetric calls, and is wrong if they then read other "
            "values. Use jax.jvp, or a scan, or lax.stop_gradient on what enters the loop."
        )


@functools.cache
def _primitive() -> Primitive:
    primitive = placed_primitive("jra_symmetric", _lower)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = functools.partial(
        _refuse, "batched by vmap. Move the whole batch in one call"
    )
    compat.before_postponing(primitive, _leave_refusal)
    return primitive
