"""Writes one of our FFI calls into a computation."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_rocm_ar._src.compiler import hlo
from jax_rocm_ar._src.compiler.reading import Part, index_dtype
from jax_rocm_ar._src.lowering.attributes import Attributes
from jax_rocm_ar._src.model import Call, Step


@functools.lru_cache(maxsize=1024)
def _quoted(text: str) -> bytes:
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%02X" % match[0][0], text.encode())


def _mlir_text(value: str | list[int]) -> bytes:
    if isinstance(value, str):
        return _quoted(value)
    return f"array<i64: {', '.join(map(str, value))}>".encode() if value else b"array<i64>"


def _backend_config(attributes: Attributes) -> bytes:
    entries = (b"%s = %s" % (name.encode(), _mlir_text(v)) for name, v in attributes.items())
    return b"{%s}" % b", ".join(entries)


class _Emitter:
    def __init__(self, editor: hlo.Editor, part: Part, call: Call) -> None:
        self._editor, self._part, self._call, self._dtype = editor, part, call, call.dtype

    def _add(self, opcode: str, shape: Any, operands: list[Any], **fields: Any) -> Any:
        original = self._part.instruction
        fields.update(
            metadata=original.metadata, control_predecessor_ids=original.control_predecessor_ids
        )
        return self._editor.add(opcode, shape, operands, **fields)

    def convert(self, value: Any, dtype: np.dtype) -> Any:
        if hlo.DTYPES[value.shape.element_type] == dtype:
            return value
        shape = hlo.array_shape(dtype, value.shape.dimensions, hlo.major_to_minor(value.shape))
        return self._add("convert", shape, [value])

    def lay_out(self, value: Any, order: list[int]) -> Any:
        if hlo.major_to_minor(value.shape) == order:
            return value
        shape = hlo.array_shape(self._dtype, value.shape.dimensions, order)
        return self._add("copy", shape, [value])

    def join(self, pieces: list[Any]) -> Any:
        order = self._part.order
        if not order:
            order, one = [0], hlo.array_shape(self._dtype, [1], [0])
            pieces = [self._add("reshape", one, [piece]) for piece in pieces]
        dimensions = list(pieces[0].shape.dimensions)
        dimensions[order[0]] *= len(pieces)
        shape = hlo.array_shape(self._dtype, dimensions, order)
        return self._add("concatenate", shape, pieces, dimensions=order[:1])

    def piece(self, whole: Any, index: int) -> Any:
        result, order = self._part.results[index], hlo.major_to_minor(whole.shape)
        dimensions = list(result.dimensions) or [1]
        starts = [index * size * (d == order[0]) for d, size in enumerate(dimensions)]
        bounds = [
            {"start": start, "limit": start + size, "stride": 1}
            for start, size in zip(starts, dimensions, strict=True)
        ]
        shape = hlo.array_shape(self._dtype, dimensions, order)
        piece = self._add("slice", shape, [whole], slice_dimensions=bounds)
        if not result.dimensions:
            return self._add("reshape", result, [piece])
        return self.lay_out(piece, hlo.major_to_minor(result))

    def operand(self) -> Any:
        """What the kernel reads."""
        operands = [self.lay_out(operand, self._part.order) for operand in self._part.operands]
        x = operands[0] if len(operands) == 1 else self.join(operands)
        return self.convert(x, self._call.carrier)

    def result_shape(self, x: Any) -> Any:
        like = self._part.results[0] if len(self._part.results) == 1 else x.shape
        return hlo.array_shape(self._call.carrier, like.dimensions, hlo.major_to_minor(x.shape))

    def results(self, y: Any) -> list[Any]:
        """The values that stand for the part's results."""
        whole, count = self.convert(y, self._dtype), len(self._part.results)
        return [whole] if count == 1 else [self.piece(whole, index) for index in range(count)]


def add_call(
    editor: hlo.Editor,
    part: Part,
    target: str,
    attributes: Attributes,
    operands: Sequence[Any],
    shapes: list[Any],
    **fields: Any,
) -> list[Any]:
    """Returns its results. It takes its name and its place from `part`."""
    call = editor.add(
        "custom-call",
        shapes[0] if len(shapes) == 1 else hlo.tuple_shape(shapes),
        list(operands),
        custom_call_target=target,
        custom_call_api_version=hlo.TYPED_FFI,
        backend_config=_backend_config(attributes),
        # For a GPU, XLA has yet to assign layouts.
        constrain_layout=True,
        operand_shapes_with_layout=[with_layout(operand.shape) for operand in operands],
        metadata=part.instruction.metadata,
        control_predecessor_ids=part.instruction.control_predecessor_ids,
        **fields,
    )
    # It is that of the operation for whose sake XLA has inserted the collective.
    names = (witness.metadata.op_name for witness in part.witnesses)
    path = next(filter(None, names), "").partition(";")[0].rpartition("/")[0]
    call.metadata.op_name = f"{path}/jra_{hlo.our_operation(call)}"
    hlo.name_for_profiles(call)
    return editor.leaves(call)


def with_layout(shape: Any) -> Any:
    dtype = hlo.DTYPES[shape.element_type]
    return hlo.array_shape(dtype, shape.dimensions, hlo.major_to_minor(shape))


def emit(
    editor: hlo.Editor, parts: Sequence[Part], step: Step, target: str, attributes: Attributes
) -> list[list[Any]]:
    """Returns, for each part, the values that stand for its results."""
    calls = (step.call, *step.others)
    emitters = [_Emitter(editor, *pair) for pair in zip(parts, calls, strict=True)]
    operands = [emitter.operand() for emitter in emitters]
    shapes = [emitter.result_shape(x) for emitter, x in zip(emitters, operands, strict=True)]
    results = add_call(editor, parts[0], target, attributes, operands, shapes)
    return [emitter.results(y) for emitter, y in zip(emitters, results, strict=True)]


def emit_ragged(
    editor: hlo.Editor, part: Part, step: Step, target: str, attributes: Attributes, in_place: bool
) -> Any:
    """Returns its result. Unless that is `in_place`, the call first copies the output."""
    emitter = _Emitter(editor, part, step.call)
    operand, output = (emitter.lay_out(x, part.order) for x in part.operands[:2])
    indices = (emitter.convert(x, index_dtype(part)) for x in part.operands[2:])
    operands, shapes = [operand, output, *indices], [with_layout(output.shape)]

    def unfused(value: Any) -> Any:
        """See `FfiCall.emit_in_place`."""
        return editor.add("opt-barrier", value.shape, [value]) if in_place else value

    operands, aliases = list(map(unfused, operands)), [{"operand_index": 1}] * in_place
    (result,) = add_call(
        editor, part, target, attributes, operands, shapes, output_operand_aliasing=aliases
    )
    return emitter.lay_out(unfused(result), hlo.major_to_minor(part.results[0]))


def substitute(editor: hlo.Editor, parts: list[Part], outcomes: list[list[Any] | None]) -> None:
    """Puts our results in the place of an instruction. Parts that have none stay with XLA."""
    instruction = parts[0].instruction
    if not any(outcomes):
        return
    if parts[0].slice and outcomes[0]:
        editor.substitute(instruction, outcomes[0][0])
        editor.substitute(parts[0].slice, outcomes[0][0])
        return
    rest: Any = None
    if left := [part for part, values in zip(parts, outcomes, strict=True) if not values]:
        rest = editor.add_copy(instruction)
        rest.operand_ids[:] = [part.operands[0].id for part in left]
        shapes = [part.results[0] for part in left]
        rest.shape.CopyFrom(hlo.tuple_shape(shapes) if len(left) > 1 else shapes[0])
    from_xla = iter(editor.leaves(rest) if rest else [])
    values = (value for values in outcomes for value in values or [next(from_xla)])
    editor.substitute(instruction, editor.assemble(instruction.shape, values))
