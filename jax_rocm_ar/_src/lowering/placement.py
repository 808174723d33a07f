"""Finds the devices that a call is lowered for, and writes the FFI call for them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_rocm_ar._src.base import compat, sites
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.lowering.attributes import Attributes, attributes_of, signed
from jax_rocm_ar._src.lowering.origin import Origin
from jax_rocm_ar._src.model import Groups, Step, Topology, Unsuitable, options
from jax_rocm_ar._src.runtime import discovery, lifecycle, native

_CALL_COUNT = "jax_rocm_ar.calls"
_DEVICES = "jax_rocm_ar.devices"


def as_axes(axis_name: Any) -> tuple[Any, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _mesh(ctx: mlir.LoweringRuleContext) -> jax.sharding.Mesh:
    context = ctx.module_context.axis_context
    assert isinstance(context, mlir.SPMDAxisContext)
    mesh = context.mesh
    if not isinstance(mesh, jax.sharding.Mesh):
        raise Unsuitable("the mesh is abstract; give shard_map a Mesh, or trace under jax.set_mesh")
    if any(size > 1 and name not in context.manual_axes for name, size in mesh.shape.items()):
        raise Unsuitable("shard_map is manual over only some axes of the mesh")
    return mesh


def _next_call_number(module: ir.Module) -> int:
    attributes = module.operation.attributes
    count = ir.IntegerAttr(attributes[_CALL_COUNT]).value if _CALL_COUNT in attributes else 0
    attributes[_CALL_COUNT] = mlir.i64_attr(count + 1)
    return count


@dataclasses.dataclass(frozen=True)
class FfiCall:
    """A call that our kernels will take."""

    topology: Topology
    step: Step
    attributes: Attributes

    @property
    def target(self) -> str:
        return native.backend(self.topology.platform).target_prefix + self.step.call.operation.name

    def emit_collective(
        self, operands: Sequence[ir.Value], results: Sequence[ir.Type], carried: Iterable[int] = ()
    ) -> Sequence[ir.Value]:
        """`carried` are the operands that a loop replaces by their results, which saves a copy."""
        call = self.step.call
        if not call.operation.reduction or call.is_sharded or self.step.reads_operands:
            return self.emit(operands, results)
        # In place takes half as much of a core's cache. XLA copies an operand that is still needed.
        in_place = range(len(operands)) if self.topology.platform == "cpu" else carried
        return self.emit(operands, results, {index: index for index in in_place})

    def emit_in_place(
        self, operands: Sequence[ir.Value], results: Sequence[ir.Type], aliases: Mapping[int, int]
    ) -> list[ir.Value]:
        """XLA's GPU compiler would fuse the call with the slices around it, and drop `aliases`."""
        return unfused(self.emit(unfused(operands), results, aliases))

    def emit(
        self,
        operands: Sequence[ir.Value],
        results: Sequence[ir.Type],
        aliases: Mapping[int, int] | None = None,
    ) -> Sequence[ir.Value]:
        """`aliases` has, for each operand that is updated in place, the index of its result."""
        if self.attributes["partitions"]:
            operands = [*operands, stablehlo.partition_id()]
        config: dict[str, ir.Attribute] = {
            name: ir.StringAttr.get(value)
            if isinstance(value, str)
            else ir.DenseI64ArrayAttr.get(value)
            for name, value in self.attributes.items()
        }
        call = stablehlo.CustomCallOp(
            results,
            operands,
            call_target_name=self.target,
            backend_config=ir.StringAttr.get(""),
            api_version=mlir.i32_attr(1),
            operand_layouts=_row_major([operand.type for operand in operands]),
            result_layouts=_row_major(results),
            output_operand_aliases=_aliases(aliases, len(results)) if aliases else None,
        )
        # The spelling of a typed FFI call that jax.ffi uses, which every serialiser takes.
        call.operation.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
        return call.results


def unfused(values: Sequence[ir.Value]) -> list[ir.Value]:
    return list(stablehlo.OptimizationBarrierOp(values).results)


def _aliases(aliases: Mapping[int, int], results: int) -> ir.ArrayAttr:
    alias: Any = stablehlo.OutputOperandAlias.get
    return ir.ArrayAttr.get(
        [alias([result] if results > 1 else [], operand, []) for operand, result in aliases.items()]
    )


def _row_major(types: Sequence[ir.Type]) -> ir.ArrayAttr:
    ranks = (t.rank if isinstance(t, ir.RankedTensorType) else 0 for t in types)  # or a token
    orders = (np.arange(rank, dtype=np.int64)[::-1].copy() for rank in ranks)
    return ir.ArrayAttr.get(
        [ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders]
    )


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the program that is being lowered will run."""

    topology: Topology
    ids: tuple[int, ...]  # each partition's global device id
    module: ir.Module
    may_move: bool

    def on_devices(self, groups: Groups) -> Groups:
        return tuple(tuple(self.ids[partition] for partition in group) for group in groups)

    def ffi_call(self, step: Step, axes: tuple[Any, ...], origin: Origin) -> FfiCall:
        # An exported program can be handed its devices in another order. Its calls check the order,
        # at the cost of a second launch. Any other is checked when it is compiled.
        if not self.may_move:
            self.module.operation.attributes[_DEVICES] = ir.DenseI64ArrayAttr.get(self.ids)
        program = ir.StringAttr(self.module.operation.attributes["sym_name"]).value
        stack = origin.stack, sites.enclosing_stack()
        partitions = self.ids if self.may_move else ()
        attributes = signed(
            attributes_of(step, axes=axes, source=origin.line, partitions=partitions),
            site=(program, origin.line, stack, _next_call_number(self.module)),
        )
        return FfiCall(self.topology, step, attributes)


def topology_for(platform: str, devices: list[jax.Device]) -> Topology:
    if options.disabled():
        return Topology(platform, problem=discovery.DISABLED)
    if platform not in native.EXTENSIONS:
        return Topology(platform, problem=native.backend(platform).problem)
    if compat.platform_of(devices[0]) != platform:
        return Topology.assumed(platform, [device.id for device in devices])
    return lifecycle.start_if_alone(platform)


def place(ctx: mlir.LoweringRuleContext) -> Placement:
    """Raises `Unsuitable` if no kernel can run there."""
    if options.disabled():
        raise Unsuitable(discovery.DISABLED)
    mesh, (platform, *others) = _mesh(ctx), ctx.platforms or ctx.module_context.platforms
    if others:
        raise Unsuitable("the program is lowered for several platforms at once")
    devices = list(mesh.devices.flat)
    topology, ids = topology_for(platform, devices), tuple(device.id for device in devices)
    module = ctx.module_context.module
    for_export = ctx.module_context.lowering_parameters.for_export
    if for_export:  # It may come to run in several processes.
        topology = dataclasses.replace(topology, shares_operands=False)
    return Placement(topology, ids, module, may_move=for_export)


def require_named_devices(module: ir.Module, devices: list[jax.Device]) -> None:
    if _DEVICES not in module.operation.attributes:
        return
    named: Any = module.operation.attributes[_DEVICES]
    if list(named) != (ids := [device.id for device in devices]):
        raise CollectiveError(
            f"This program was lowered for devices {list(named)}, which its calls of jax_rocm_ar "
            f"name, and cannot be compiled for {ids}. Trace and lower it under a mesh of those."
        )


def placed_primitive(name: str, lower: Callable[..., Any]) -> Primitive:
    """A primitive with several results, whose rule `lower` may call `place`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    compat.lower_again_for_other_devices(primitive)
    # Not cacheable: each call gets a number of its own.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive
