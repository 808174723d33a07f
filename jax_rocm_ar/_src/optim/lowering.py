"""The primitive of a pass, which is lowered to a kernel where one can run."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.lowering.origin import as_fallback
from jax_rocm_ar._src.lowering.placement import place, placed_primitive
from jax_rocm_ar._src.model import (
    ENUMS,
    LIMITS,
    RECORDS,
    Call,
    Choice,
    Groups,
    Unsuitable,
    register,
)
from jax_rocm_ar._src.optim import on_lax
from jax_rocm_ar._src.optim.passes import Buffers, Pass
from jax_rocm_ar._src.optim.settings import FLOAT32, Axes
from jax_rocm_ar._src.planning import planner

_OPERATION = register("optimizer")
_FEWEST_FOR_A_BLOCK = 1024  # elements of a shard


def run(spec: Pass, given: Buffers) -> Buffers:
    operands, structure = jax.tree.flatten(given)
    primitive = _primitive()
    results = primitive.bind(*operands, spec=spec, structure=structure)
    types = _result_types(spec, jax.tree.map(jax.typeof, given))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _array_type(like: Any, shape: tuple[int, ...], dtype: np.dtype, varying: Axes = ()) -> Any:
    return like.update(
        shape=shape,
        dtype=dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=PartitionSpec()),
        manual_axis_type=like.mat.update(varying=frozenset(varying)),
    )


def _result_types(spec: Pass, given: Buffers) -> Buffers:
    def typed(shape: tuple[int, ...], dtype: np.dtype, varying: Axes) -> Any:
        varying = (*varying, *bucket.split_axes) if spec.has_types else ()
        return _array_type(given["factors"], shape, dtype, varying)

    bucket = spec.bucket
    unreduced = spec.replica_axes if "gradients" in given else ()

    def of(role: str) -> Any:
        if role == "parameters":
            return [typed(leaf.shape, leaf.dtype, ()) for leaf in bucket.leaves]
        if role == "sums":
            own = bucket.axes if spec.kernel == "inspect" else ()
            return [typed((len(bucket.leaves),), FLOAT32, v) for v in (own + unreduced, unreduced)]
        dtype = given[role].dtype if role in given else FLOAT32
        return typed((bucket.shard_size,), dtype, bucket.axes + unreduced)

    return {role: of(role) for role in spec.returns}


def _abstract_eval(*avals: Any, spec: Pass, structure: Any) -> Any:
    return jax.tree.leaves(_result_types(spec, structure.unflatten(avals)))


def _with_lax(*operands: Any, spec: Pass, structure: Any) -> Any:
    return jax.tree.leaves(on_lax.run(spec, structure.unflatten(operands)))


def _positions(buffers: Buffers) -> dict[str, list[int]]:
    """Where each role's arrays are in the flattened dictionary."""
    counter = itertools.count()
    numbered = jax.tree.map(lambda _: next(counter), buffers)
    return {role: jax.tree.leaves(numbers) for role, numbers in numbered.items()}


def _bare_call(spec: Pass) -> Call:
    return Call(_OPERATION, spec.bucket.dtype, (spec.bucket.size,), (), subject=repr(spec))


def _call(spec: Pass, groups: Groups, blocks: int, given: Buffers, made: Buffers) -> Call:
    dtypes = {
        "gradient": given["gradients"][0].dtype if "gradients" in given else FLOAT32,
        "gradient_wire": spec.gradient_wire,
        "parameter": spec.bucket.dtype,
        "parameter_wire": spec.parameter_wire,
        "moment": given["mu"].dtype if "mu" in given else FLOAT32,
    }
    sides = _positions(given), _positions(made)
    leaves = zip((leaf.size for leaf in spec.bucket.leaves), spec.decayed, strict=True)
    return dataclasses.replace(
        _bare_call(spec),
        groups=groups,
        choice=Choice(spec.kernel, f"a bucket with {len(spec.bucket.leaves)} of the leaves"),
        fields={"blocks": blocks} | {name: ENUMS["Element"][t.name] for name, t in dtypes.items()},
        tail=(
            *(side.get(role, [-1])[0] for side in sides for role in RECORDS["BucketRoles"]),
            *itertools.chain.from_iterable(leaves),
        ),
    )


def _lower_to_kernel(
    ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value], spec: Pass, given: Any
) -> Sequence[ir.Value]:
    """Raises `Unsuitable`. `given` has the operands' types."""
    bucket = spec.bucket
    if max(leaf.size for leaf in bucket.leaves) * FLOAT32.itemsize > LIMITS["buffer_bytes"]:
        raise Unsuitable("a leaf is larger than 2 GiB in float32")
    placement = place(ctx)
    groups = placement.on_devices(compat.partition_groups(ctx, bucket.axes, None))
    planner.require_group(groups, placement.topology)
    worthwhile = len(bucket.leaves) + bucket.shard_size // _FEWEST_FOR_A_BLOCK
    blocks = min(placement.topology.resident_blocks(groups), LIMITS["blocks"], worthwhile)

    made = _result_types(spec, given)
    if "sums" in made:
        made["sums"] = _array_type(given["factors"], (blocks, len(bucket.leaves), 2), FLOAT32)
    call = _call(spec, groups, blocks, given, made)
    step = planner.plan(call, placement.topology, spec.origin.options)
    ins, outs = _positions(given), _positions(made)
    aliases = {
        operand: result
        for role in spec.returns
        for operand, result in zip(ins.get(role, []), outs[role], strict=False)
    }
    types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in jax.tree.leaves(made)]
    ffi_call = placement.ffi_call(step, bucket.axes, spec.origin)
    results = ffi_call.emit_in_place(operands, types, aliases)
    if "sums" in made:
        (index,) = outs["sums"]
        inner = ctx.replace(avals_in=[made["sums"]], avals_out=ctx.avals_out[index : index + 2])
        over_blocks = mlir.lower_fun(lambda sums: [sums[..., 0].sum(0), sums[..., 1].sum(0)])
        results[index : index + 1] = over_blocks(inner, results[index])
    return results


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value, spec: Pass, structure: Any
) -> Sequence[ir.Value]:
    with_lax: Any = functools.partial(_with_lax, spec=spec, structure=structure)
    if spec.bucket.ranks == 1:
        return mlir.lower_fun(with_lax)(ctx, *operands)
    avals: Any = ctx.avals_in
    try:
        return _lower_to_kernel(ctx, operands, spec, structure.unflatten(avals))
    except Unsuitable as reason:
        labelled = as_fallback(with_lax, _bare_call(spec), spec.origin, reason)
    return mlir.lower_fun(labelled)(ctx, *operands)


@functools.cache
def _primitive() -> Primitive:
    primitive = placed_primitive("jra_optimizer_pass", _lower)
    primitive.def_impl(_with_lax)
    primitive.def_abstract_eval(_abstract_eval)
    return primitive
