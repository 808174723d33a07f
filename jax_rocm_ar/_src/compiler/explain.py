"""Says what each collective of a compiled program runs on, and why."""

import contextlib
import dataclasses
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.compiler import (
    donation,
    groups,
    hlo,
    marker,
    meshes,
    reading,
    schema,
    staying,
    swapping,
)
from jax_rocm_ar._src.compiler.matching import Graph
from jax_rocm_ar._src.compiler.records import LAX, Record, Records
from jax_rocm_ar._src.lowering.origin import FALLBACK_KEY, FALLBACK_LABEL
from jax_rocm_ar._src.model import Unsuitable


class _Reader:
    def __init__(self, executable: Any, known_meshes: Iterable[meshes.Mesh]) -> None:
        serialized = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        self._module = schema.Module.FromString(serialized)
        self._reductions = reading.reductions(self._module)
        self._marker = marker.marker_of(self._module)
        self._meshes = (*known_meshes, *(self._marker.meshes if self._marker else ()))
        self._partitions = max((meshes.size_of(mesh) for mesh in self._meshes), default=0)
        self._objection = self._marker and donation.objection(self._module, self._marker.topology)

    def _ours(self, instruction: Any) -> Iterator[Record]:
        text = hlo.backend_config(self._module, instruction).decode()
        config = ir.DictAttr(ir.Attribute.parse(text))
        for facts in json.loads(ir.StringAttr(config["records"]).value):
            facts |= {name: tuple(facts[name]) for name in ("shape", "axes")}
            facts |= {"dtype": jnp.dtype(facts["dtype"])}
            facts.setdefault("scope", hlo.scope_of(instruction))
            yield Record(hlo.our_operation(instruction), **facts)

    @functools.cached_property
    def _starts(self) -> dict[int, tuple[Graph, Any]]:
        """XLA moves an asynchronous collective into a computation. By its id, what starts that."""
        return {
            instruction.called_computation_ids[0]: (Graph(editor), instruction)
            for editor in hlo.editors(self._module)
            for instruction in editor.computation.instructions
            if instruction.opcode == "async-start"
        }

    def _why_not_swapped(self, graph: Graph, part: reading.Part, marked: marker.Marker) -> str:
        """Asks the pass again, since XLA drops or merges whatever note it might have left."""
        try:
            swapping.plan(self._reductions, part, marked)
        except Unsuitable as reason:
            return str(reason)
        may_gain = staying.applies(marked) and not swapping.is_annotated(part.instruction)
        caller = self._starts.get(graph.computation.id, (graph, part.instruction))
        return (
            self._objection
            or (may_gain and staying.reason_in_compiled(*caller))
            or f"{swapping.ASYNCHRONOUS}, or XLA made it after our pass"
        )

    def _axes(self, instruction: Any) -> meshes.Axes:
        with contextlib.suppress(Unsuitable):
            if self._partitions:
                return meshes.axes_of(groups.groups_of(instruction, self._partitions), self._meshes)
        return ()

    def _xlas(self, graph: Graph, instruction: Any) -> Iterator[Record]:
        operands = graph.operands(instruction)
        op = hlo.xla_collectives()[instruction.opcode.removesuffix("-start")]
        if op == "psum":
            op = reading.reduction_of(self._reductions, instruction) or op
        parts, axes = reading.parts_of(instruction, operands), self._axes(instruction)
        written = instruction.metadata.op_name or hlo.frontend_attributes(instruction).get(
            FALLBACK_KEY, ""
        )
        labels = [
            Record(name, int(size), LAX, reason, source)
            for name, size, reason, source in FALLBACK_LABEL.findall(written)
        ]
        # Of the calls that it combines, XLA keeps the label of one.
        by_size = {label.nbytes: label for label in labels}
        other = "it comes from jax.lax or from XLA itself"
        other = "XLA combined it with another" if labels else other
        for index, part in enumerate(parts):
            size = sum(hlo.byte_size(operand.shape) for operand in part.operands)
            record = labels[index] if len(labels) == len(parts) else by_size.get(size)
            record = record or Record(op, size, LAX, other, part.source(self._module))
            reason = self._marker and self._why_not_swapped(graph, part, self._marker)
            yield dataclasses.replace(
                record,
                reason=reason or record.reason,
                shape=part.shape,
                dtype=hlo.DTYPES.get(part.operands[0].shape.element_type),
                axes=axes,
                scope=hlo.scope_of(*part.witnesses),
            )

    def records(self) -> Records:
        records = Records()
        with ir.Context():
            for editor in hlo.editors(self._module):
                for instruction in editor.computation.instructions:
                    if hlo.is_our_collective(instruction):
                        records.extend(self._ours(instruction))
                    elif hlo.is_xla_collective(instruction):
                        records.extend(self._xlas(Graph(editor), instruction))
        return records


def records_of(compiled: jax.stages.Compiled) -> Records:
    shardings = compat.shardings_of(compiled)
    named = (sharding for sharding in shardings if isinstance(sharding, jax.NamedSharding))
    known = dict.fromkeys(sharding.mesh.shape_tuple for sharding in named)
    return _Reader(compiled.runtime_executable(), known).records()


def _show(message: str, *args: Any) -> None:
    """As a warning, like JAX's `jax_log_compiles`, since only that is shown by default."""
    logger = logging.getLogger("jax_rocm_ar")
    if logger.isEnabledFor(logging.WARNING):
        logger.warning(message, *args)
    else:  # A framework has silenced the log, but the user has asked for this.
        print(message % args, file=sys.stderr, flush=True)


def log(name: str, module: ir.Module, executable: Any) -> None:
    try:
        records = _Reader(executable, meshes.declared_in(module).values()).records()
    except Exception as error:  # The program itself is fine.
        _show("jax_rocm_ar: cannot explain %s: %r", name, error)
    else:
        _show("jax_rocm_ar: %s:%s%s", name, "\n" if records else " ", records)


def explain(
    f: Callable[..., Any] | jax.stages.Lowered | jax.stages.Compiled, *args: Any, **kwargs: Any
) -> Records:
    """Returns a record for each collective of a program. Printing the list groups repeats.

    `f` is a lowered or compiled program, or a function with its arguments, which is compiled but
    not run, and need not be jitted already. A record has `op`, `nbytes`, `shape`, `dtype`, `axes`,
    `scope`, `source`, `algorithm` and `reason`. A call inside a loop appears once.
    """
    program: Any = f
    if not isinstance(f, jax.stages.Lowered | jax.stages.Compiled):
        if not hasattr(f, "lower") and not callable(f):
            wanted = "a function, or a lowered or compiled program"
            raise TypeError(f"explain takes {wanted}, not {type(f).__name__}.")
        program = (f if hasattr(f, "lower") else jax.jit(f)).lower(*args, **kwargs)
    return records_of(program if isinstance(program, jax.stages.Compiled) else program.compile())
