"""The attributes of our FFI calls. xla_ffi/ffi/handlers.cc reads them.

They hold global device ids and static parameters, never pointers or numbers in order of creation,
so that cached and serialised programs stay valid in another process.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rocm_ar._src.collective import REDUCTIONS, Collective
from jax_rocm_ar._src.selection import Choice

CALL_FORMAT = 1

_KERNELS = {
    "all_gather": "all_gather",
    "psum_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "ppermute": "permute",
    "psum_rms_norm": "rms_norm",
}
_FLOAT_SUMS = {"bfloat16": 0, "float16": 1, "float32": 2, "float64": 3}
_INTEGER_SUMS = {4: 4, 8: 5}
_EXTREMES = {2: 6, 4: 7, 8: 8}


class Reduction(NamedTuple):
    """`Combiner` and `Ordering` of xla_ffi/kernels/arguments.h."""

    combiner: int = 0
    flip: int = 0
    flip_if_negative: int = 0
    infinity: int = 0


# `Element` of xla_ffi/kernels/arguments.h.
_ELEMENTS = {
    "float8_e4m3fn": 0x10,
    "float8_e4m3fnuz": 0x11,
    "bfloat16": 0x20,
    "float16": 0x21,
    "float32": 0x40,
}


def norm_plan(hidden: int, dtypes: Sequence[np.dtype], eps: float) -> tuple[int, ...]:
    """`dtypes` are those of the operand, the weight and the normed result."""
    return (hidden, *(_ELEMENTS[dtype.name] for dtype in dtypes), _bits(eps, np.dtype(np.float32)))


def _scalar_dtype(dtype: np.dtype) -> np.dtype:
    return np.empty((), dtype).real.dtype if dtype.kind == "c" else dtype


def _bits(value: float, dtype: np.dtype) -> int:
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def _reduction(op: str, dtype: np.dtype) -> Reduction:
    if op not in ("pmax", "pmin"):
        summed = _FLOAT_SUMS.get(dtype.name)
        return Reduction(_INTEGER_SUMS[dtype.itemsize] if summed is None else summed)
    every_bit = 2 ** (8 * dtype.itemsize) - 1
    magnitude = every_bit >> 1
    flip = (0 if dtype.kind == "u" else magnitude + 1) ^ (every_bit if op == "pmin" else 0)
    if jnp.issubdtype(dtype, jnp.floating):
        return Reduction(_EXTREMES[dtype.itemsize], flip, magnitude, _bits(np.inf, dtype))
    return Reduction(_EXTREMES[dtype.itemsize], flip, 0, every_bit)


def _poison(dtype: np.dtype, carrier: np.dtype) -> int:
    """Eight bytes of the carrier that stand for NaN, or for the largest integer of `dtype`."""
    if jnp.issubdtype(carrier, jnp.floating):
        value = np.nan
    else:
        value = jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else True
    return int.from_bytes(np.full(8 // carrier.itemsize, value, carrier).tobytes(), "little")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def attributes(
    collective: Collective,
    choice: Choice,
    *,
    description: str,
    site: object,
    partitions: tuple[int, ...] = (),
    norm: tuple[int, ...] = (),
) -> dict[str, str | list[int]]:
    """The call's attributes.

    Args:
      collective: the call, on global device ids.
      choice: its kernel.
      description: names it in error messages.
      site: tells it from other calls of the same shape. Its repr is equal in all processes.
      partitions: each partition's device, if the call has a partition id to check that against.
      norm: from `norm_plan`, for psum_rms_norm.
    """
    shots, _, transport = choice.algorithm.rpartition("_")
    bulk = transport == "bulk"
    dtype = _scalar_dtype(collective.carrier)
    reduction = _reduction(collective.op, dtype) if collective.op in REDUCTIONS else Reduction()
    plan = [
        bulk,
        choice.max_blocks,
        0,  # The launch code knows how few words a block should have.
        collective.run_bytes(collective.split_dimension),
        collective.run_bytes(collective.concat_dimension),
        _poison(collective.dtype, dtype),
        *reduction,
        *(norm or (0,) * 5),
    ]
    identity = (str(collective), collective.groups, collective.pairs, choice.algorithm, plan, site)
    signature = zlib.crc32(repr(identity).encode()) or 1
    return {
        "choice": f"{choice.algorithm}: {choice.reason}",
        "description": description,
        "groups": [number for group in collective.groups for number in (len(group), *group)],
        "kernel": "_".join(filter(None, (shots, _KERNELS.get(collective.op, "all_reduce")))),
        "pairs": [device for pair in collective.pairs for device in pair],
        "partitions": list(partitions),
        "plan": [_signed(int(value)) for value in (CALL_FORMAT, signature, *plan)],
    }
