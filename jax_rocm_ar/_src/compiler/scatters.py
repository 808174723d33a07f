"""Finds the all-reduces of which each rank keeps only its own shard.

XLA's partitioner writes a reduce-scatter as an all-reduce and a dynamic slice. For a GPU it merges
the two after our pass has run, which it could not do with our call in the all-reduce's place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_rocm_ar._src.compiler import groups, hlo

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "and": np.bitwise_and,
    "shift-right-logical": np.right_shift,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert": lambda x: x,
}


class _Unknown(Exception):
    """The value does not follow from the partition's number in a way that is known here."""


def _require_integers(value: Any) -> None:
    dtype, shape = hlo.DTYPES.get(value.shape.element_type), tuple(value.shape.dimensions)
    if (
        dtype is None
        or dtype.kind not in "iu"
        or dtype.itemsize < 4
        or sum(n > 1 for n in shape) > 1
    ):
        raise _Unknown


def _compute(value: Any, operands: list[np.ndarray], partition: int) -> np.ndarray:
    """Only for integers that are not negative, on which XLA and NumPy agree."""
    shape = tuple(value.shape.dimensions)
    result: Any
    if value.opcode == "partition-id":
        result = partition
    elif value.opcode == "constant":
        literal = value.literal
        result = [*literal.s32s, *literal.u32s, *literal.s64s, *literal.u64s]
    elif value.opcode == "iota" and len(shape) == 1:
        result = range(shape[0])
    elif value.opcode == "reshape":
        (result,) = operands
    elif value.opcode == "dynamic-slice" and shape == (1,):
        table, index = operands
        result = table[min(index.item(), len(table) - 1)]
    elif value.opcode in _ARITHMETIC:
        with np.errstate(divide="raise"):
            result = _ARITHMETIC[value.opcode](*operands)
    else:
        raise _Unknown
    result = np.array(result, np.float64).reshape(shape)
    if not np.all((result >= 0) & (result < 2**31)):
        raise _Unknown
    return result.astype(np.int64)


def _evaluate(editor: hlo.Editor, partition: int, wanted: Any) -> np.ndarray:
    """Computes each instruction once, however many paths lead to it and however long they are."""
    known: dict[int, np.ndarray] = {}
    stack = [wanted]
    while stack:
        value = stack.pop()
        if value.id in known:
            continue
        _require_integers(value)
        if missing := [operand for operand in editor.operands(value) if operand.id not in known]:
            stack += [value, *missing]
        else:
            known[value.id] = _compute(value, [known[i] for i in value.operand_ids], partition)
    return known[wanted.id]


def scattered_dimension(editor: hlo.Editor, user: Any, members: groups.Groups) -> int | None:
    """The dimension along which `user` cuts out the shard that a reduce-scatter would deliver."""
    if user.opcode != "dynamic-slice":
        return None
    whole, *starts = editor.operands(user)
    sizes = list(zip(whole.shape.dimensions, user.shape.dimensions, strict=True))
    cut = [dimension for dimension, (size, kept) in enumerate(sizes) if size != kept]
    if len(cut) != 1:
        return None
    # Along the other dimensions, XLA clamps any start to zero.
    (size, kept), start = sizes[cut[0]], starts[cut[0]]
    try:
        matches = all(
            size == kept * len(group) and _evaluate(editor, partition, start) == rank * kept
            for group in members
            for rank, partition in enumerate(group)
        )
    except (_Unknown, FloatingPointError):
        return None
    return cut[0] if matches else None
