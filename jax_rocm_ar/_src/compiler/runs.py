"""Adds the calls in which the threads of a process's GPUs meet: see xla_ffi/ffi/runs.cc.

They go into the finished module, so that exported programs get them too. Nothing depends on them,
and XLA schedules such a call as early as it can. Our compiler pass could place them exactly, but
on JAX 0.10 it would cost the program its donation.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jax_rocm_ar._src.compiler import marker, meshes
from jax_rocm_ar._src.runtime import native

_OFF_THE_MAIN_STREAM = ("_xla_compute_type", "_xla_stream_annotation")


@dataclasses.dataclass(frozen=True)
class _Scope:
    """XLA runs a call with a side effect on every device only where all axes are manual."""

    mesh: str
    manual_axes: frozenset[str] = frozenset()


def is_needed(devices: list[jax.Device]) -> bool:
    """The answer is the same in all processes, which must compile one module."""
    return len({device.process_index for device in devices}) < len(devices)


def _scalar_type() -> ir.Type:
    return ir.Type.parse("tensor<i32>")


def _call(target: str, operands: Sequence[ir.Value], config: dict[str, ir.Attribute]) -> Any:
    call = stablehlo.CustomCallOp(
        [_scalar_type()],
        operands,
        call_target_name=target,
        has_side_effect=True,
        backend_config=ir.StringAttr.get(""),
    )
    call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return call


def _carry_a_scalar(loop: Any) -> ir.Value:
    """Replaces the loop by one with another result, which is ready only when it ends.

    Its counter would not do, since XLA works out the last value of that.
    """
    with ir.InsertionPoint(loop):
        start = mlir.ir_constant(np.int32(0))
        types = [*(result.type for result in loop.results), _scalar_type()]
        longer = stablehlo.WhileOp(types, [*loop.operands, start])
    for name in loop.attributes:
        longer.attributes[name] = loop.attributes[name]
    for region, new_region in zip(loop.regions, longer.regions, strict=True):
        region.blocks[0].append_to(new_region)
        carried = new_region.blocks[0].add_argument(_scalar_type(), loop.location)
    end = longer.body.blocks[0].operations[-1]
    with ir.InsertionPoint(end):
        stablehlo.return_([*end.operands, *stablehlo.OptimizationBarrierOp([carried]).results])
    end.erase()
    for result, new_result in zip(loop.results, longer.results, strict=False):
        result.replace_all_uses_with(new_result)
    loop.erase()
    return longer.results[-1]


def _operands_of(kind: str, value: Any) -> list[Any]:
    is_that = (
        isinstance(value.owner, ir.Operation | ir.OpView) and value.owner.operation.name == kind
    )
    return list(value.owner.operands) if is_that else []


def _is_constant(value: Any, number: int) -> bool:
    attribute = getattr(value.owner, "attributes", {})
    if "value" not in attribute or value.owner.operation.name != "stablehlo.constant":
        return False
    return attribute["value"].get_splat_value().value == number


def _is_scan_of_one(loop: Any) -> bool:
    """XLA puts the body of such a loop in its place, unless that has a call with a side effect."""
    condition, body = (region.blocks[0] for region in loop.regions)
    (verdict,) = condition.operations[-1].operands
    compared = _operands_of("stablehlo.compare", verdict)
    counters = zip(
        loop.operands,
        condition.arguments,
        body.arguments,
        body.operations[-1].operands,
        strict=True,
    )
    for start, tested, counter, following in counters:
        match compared, _operands_of("stablehlo.add", following):
            case [left, bound], [before, step] if left == tested and before == counter:
                is_less = "LT" in str(verdict.owner.attributes["comparison_direction"])
                return is_less and all(map(_is_constant, (start, step, bound), (0, 1, 1)))
    return False


class _Meetings:
    def __init__(self, module: ir.Module) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._may_gain_calls = marker.marker_on(module) is not None
        self._communicating: dict[str, bool] = {}  # by function
        self.meshes = {name: dict(mesh) for name, mesh in meshes.declared_in(module).items()}

    def add(
        self, scope: _Scope, target: str, operands: Sequence[ir.Value], **config: ir.Attribute
    ) -> None:
        sizes = self.meshes[scope.mesh]
        automatic = [axis for axis in sizes if axis not in scope.manual_axes]
        if all(sizes[axis] == 1 for axis in automatic):
            _call(target, operands, config)
            return
        replicated = sdy.TensorShardingAttr.get(scope.mesh, [])
        manual = sdy.ManualComputationOp(
            [_scalar_type()],
            operands,
            sdy.TensorShardingPerValueAttr.get([replicated] * len(operands)),
            sdy.TensorShardingPerValueAttr.get([replicated]),
            sdy.ManualAxesAttr.get([ir.StringAttr.get(axis) for axis in automatic]),
        )
        body = ir.Block.create_at_start(manual.body, [operand.type for operand in operands])
        with ir.InsertionPoint(body):
            sdy.return_(_call(target, list(body.arguments), config).results)

    def add_after_loops(self, parent: Any, scope: _Scope) -> bool:
        """Returns whether `parent` holds our calls, or may come to."""
        operations = [op for region in parent.regions for block in region for op in block]
        return (
            sum(self._visit(operation, scope) for operation in operations) > 0
            or self._may_gain_calls
        )

    def _visit(self, operation: Any, scope: _Scope) -> bool:
        kind = operation.operation.name
        if kind == "stablehlo.custom_call":
            return operation.call_target_name.value.startswith(native.TARGET_PREFIX)
        if kind == "sdy.manual_computation":
            inner = _scope_inside(operation, scope)
            return inner is not None and self.add_after_loops(operation, inner)
        if kind not in ("func.call", "stablehlo.case", "stablehlo.if", "stablehlo.while"):
            return False
        if any(key in marker.frontend_attributes(operation) for key in _OFF_THE_MAIN_STREAM):
            return False
        if kind == "func.call":
            name = operation.callee.value
            if name not in self._communicating:
                self._communicating[name] = self.add_after_loops(self._symbols[name], scope)
            return self._communicating[name]
        communicates = self.add_after_loops(operation, scope)
        if communicates and kind == "stablehlo.while":
            if not _is_scan_of_one(operation):
                with ir.InsertionPoint.at_block_begin(operation.regions[1].blocks[0]):
                    self.add(scope, native.ITERATION_TARGET, [])
            end: Any = _carry_a_scalar(operation)
            with ir.InsertionPoint.after(end.owner):
                self.add(scope, native.LOOP_END_TARGET, [end])
        return communicates


def _scope_inside(manual: Any, outer: _Scope) -> _Scope | None:
    """None for a `shard_map` with no arguments or results, which does not name its mesh."""
    for shardings in (manual.in_shardings, manual.out_shardings):
        for sharding in sdy.TensorShardingPerValueAttr(shardings).shardings:
            mesh = ir.FlatSymbolRefAttr(sdy.TensorShardingAttr(sharding).mesh_or_ref).value
            return _Scope(mesh, outer.manual_axes | set(sdy.ManualAxesAttr(manual.manual_axes)))
    return None


def add_meetings(module: ir.Module, devices: list[jax.Device]) -> None:
    with module.context, ir.Location.unknown():
        main = ir.SymbolTable(module.operation)["main"]
        body = main.regions[0].blocks[0]
        ids = ir.DenseI64ArrayAttr.get([device.id for device in devices])
        meetings = _Meetings(module)
        # A mesh of our own would take the place of the user's in the program's shardings.
        whole = (
            m for m, axes in meetings.meshes.items() if math.prod(axes.values()) == len(devices)
        )
        if mesh := next(whole, None):
            meetings.add_after_loops(main, _Scope(mesh))
            with ir.InsertionPoint.at_block_begin(body):
                meetings.add(_Scope(mesh), native.RUN_TARGET, [], devices=ids)
        else:
            with ir.InsertionPoint.at_block_begin(body):  # GSPMD does not show a loop's scope.
                call = _call(native.RUN_TARGET, [], {"devices": ids})
                call.attributes["mhlo.sharding"] = ir.StringAttr.get("{manual}")
