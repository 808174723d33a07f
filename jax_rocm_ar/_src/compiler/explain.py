"""Says what each collective of a compiled program runs on, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir

from jax_rocm_ar._src.compiler import hlo, marker, reading, schema, swapping
from jax_rocm_ar._src.lowering.origin import FALLBACK_LABEL
from jax_rocm_ar._src.model import OPERATIONS, Unsuitable, catalogue

LAX = "jax.lax"


@dataclasses.dataclass(frozen=True)
class Record:
    """One collective of a compiled program."""

    op: str  # its name in jax.lax
    nbytes: int  # of its operand, on one rank
    algorithm: str  # one of `algorithms(op)`, or "jax.lax"
    reason: str
    source: str  # "file:line", or empty if XLA has kept none

    def __str__(self) -> str:
        place = self.source and f" at {self.source}"
        return f"{self.op} of {self.nbytes} bytes{place}: {self.algorithm} ({self.reason})"


class Records(list[Record]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no collectives"


def _our_record(module: Any, instruction: Any) -> Record:
    with ir.Context():
        config = ir.DictAttr(ir.Attribute.parse(hlo.backend_config(module, instruction).decode()))
        algorithm, reason = ir.StringAttr(config["choice"]).value.split(": ", 1)
        _, found, source = ir.StringAttr(config["description"]).value.rpartition(" at ")
        plan: Any = config["plan"]  # an array, or after XLA's GPU passes a tensor
        head = dict(zip(catalogue.RECORDS["PlanHead"], map(int, plan), strict=False))
    target = instruction.custom_call_target
    op = max((op for op in OPERATIONS if target.endswith("_" + op)), key=len)
    return Record(op, head["nbytes"], algorithm, reason, source if found else "")


def _why_not_swapped(module: Any, part: reading.Part, marked: marker.Marker) -> str:
    """Asks the pass again, since XLA drops or merges whatever note it might have left."""
    try:
        swapping.plan(module, part, marked)
    except Unsuitable as reason:
        return str(reason)
    return f"{swapping.ASYNCHRONOUS}, or XLA made it after our pass"


def _xla_records(module: Any, instruction: Any, operands: list[Any]) -> Iterator[Record]:
    op = hlo.xla_collectives()[instruction.opcode.removesuffix("-start")]
    if op == "psum":
        op = reading.reduction_of(module, instruction) or op
    marked = marker.marker_of(module)
    parts = reading.parts_of(instruction, operands)
    labels = [
        Record(name, int(size), LAX, reason, source)
        for name, size, reason, source in FALLBACK_LABEL.findall(instruction.metadata.op_name)
    ]
    # Of the calls that it combines, XLA keeps the label of one.
    by_size = {label.nbytes: label for label in labels}
    other = "XLA combined it with another" if labels else "it comes from jax.lax or from XLA itself"
    for index, part in enumerate(parts):
        size = sum(hlo.byte_size(operand.shape) for operand in part.operands)
        record = labels[index] if len(labels) == len(parts) else by_size.get(size)
        record = record or Record(op, size, LAX, other, part.source(module))
        if marked:
            record = dataclasses.replace(record, reason=_why_not_swapped(module, part, marked))
        yield record


def records_of(compiled: jax.stages.Compiled) -> Records:
    executable: Any = compiled.runtime_executable()
    module = schema.Module.FromString(executable.hlo_modules()[0].as_serialized_hlo_module_proto())
    records = Records()
    for editor in hlo.editors(module):
        for instruction in editor.computation.instructions:
            if hlo.is_our_collective(instruction):
                records.append(_our_record(module, instruction))
            elif hlo.is_xla_collective(instruction):
                records.extend(_xla_records(module, instruction, editor.operands(instruction)))
    return records


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Records:
    """Compiles `f` for these arguments, and returns a record for each collective in the program.

    A record has `op`, `nbytes`, `algorithm`, `reason` and `source`; the list prints one on each
    line. A call inside a loop appears once. `f` is not run, and need not be jitted already.
    """
    jitted: Any = f if hasattr(f, "lower") else jax.jit(f)
    return records_of(jitted.lower(*args, **kwargs).compile())
