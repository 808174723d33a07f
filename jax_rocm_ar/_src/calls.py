"""The attributes of our FFI calls. xla_ffi/ffi/attributes.h reads them.

They hold global device ids and static parameters, never pointers or numbers in order of creation,
so that cached and serialised programs stay valid in another process.
"""

import dataclasses
import enum
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rocm_ar._src.collective import REDUCTIONS, Collective
from jax_rocm_ar._src.selection import Choice

CALL_FORMAT = 2

Attributes = dict[str, str | list[int]]
Groups = tuple[tuple[int, ...], ...]


class Family(enum.IntEnum):
    """Which file of xla_ffi/ffi reads a call's plan."""

    COLLECTIVE = 0
    SYMMETRIC = 1
    OPTIMIZER = 2


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a call runs, wherever in a program it stands."""

    family: Family
    kernel: str
    plan: tuple[int, ...]
    choice: Choice
    subject: str  # says what it does, and to what, such as "psum of f32[8]"
    groups: Groups  # of global device ids
    pairs: tuple[tuple[int, int], ...] = ()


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
ELEMENTS = {
    "float8_e4m3fn": 0x10,
    "float8_e4m3fnuz": 0x11,
    "bfloat16": 0x20,
    "float16": 0x21,
    "float32": 0x40,
}


def norm_plan(hidden: int, dtypes: Sequence[np.dtype], eps: float) -> tuple[int, ...]:
    """`dtypes` are those of the operand, the weight and the normed result."""
    return (hidden, *(ELEMENTS[dtype.name] for dtype in dtypes), _bits(eps, np.dtype(np.float32)))


def scalar_dtype(dtype: np.dtype) -> np.dtype:
    return np.empty((), dtype).real.dtype if dtype.kind == "c" else dtype


def _bits(value: float, dtype: np.dtype) -> int:
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def reduction_of(op: str, dtype: np.dtype) -> Reduction:
    if op not in ("pmax", "pmin"):
        summed = _FLOAT_SUMS.get(dtype.name)
        return Reduction(_INTEGER_SUMS[dtype.itemsize] if summed is None else summed)
    every_bit = 2 ** (8 * dtype.itemsize) - 1
    magnitude = every_bit >> 1
    flip = (0 if dtype.kind == "u" else magnitude + 1) ^ (every_bit if op == "pmin" else 0)
    if jnp.issubdtype(dtype, jnp.floating):
        return Reduction(_EXTREMES[dtype.itemsize], flip, magnitude, _bits(np.inf, dtype))
    return Reduction(_EXTREMES[dtype.itemsize], flip, 0, every_bit)


def poison_of(dtype: np.dtype, carrier: np.dtype) -> int:
    """Eight bytes of the carrier that stand for NaN, or for the largest integer of `dtype`."""
    if jnp.issubdtype(carrier, jnp.floating):
        value = np.nan
    else:
        value = jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else True
    return int.from_bytes(np.full(8 // carrier.itemsize, value, carrier).tobytes(), "little")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def launch_of(collective: Collective, choice: Choice, norm: tuple[int, ...] = ()) -> Launch:
    """`collective` is on global device ids. `norm` comes from `norm_plan`."""
    shots, _, transport = choice.algorithm.rpartition("_")
    prefix = "pulled" if transport == "pull" else shots
    dtype = scalar_dtype(collective.carrier)
    reduction = reduction_of(collective.op, dtype) if collective.op in REDUCTIONS else Reduction()
    plan = (
        transport != "packets",
        choice.max_blocks,
        collective.run_bytes(collective.split_dimension),
        collective.run_bytes(collective.concat_dimension),
        poison_of(collective.dtype, dtype),
        *reduction,
        *(norm or (0,) * 5),
    )
    kernel = "_".join(filter(None, (prefix, _KERNELS.get(collective.op, "all_reduce"))))
    return Launch(
        Family.COLLECTIVE,
        kernel,
        plan,
        choice,
        str(collective),
        collective.groups,
        collective.pairs,
    )


def attributes(
    launch: Launch, *, description: str, site: object, partitions: tuple[int, ...] = ()
) -> Attributes:
    """The call's attributes.

    Args:
      launch: what it runs.
      description: names it in error messages.
      site: tells it from other calls of the same shape. Its repr is equal in all processes.
      partitions: each partition's device, if the call has a partition id to check that against.
    """
    plan = [_signed(int(value)) for value in launch.plan]
    identity = (launch.subject, launch.kernel, launch.groups, launch.pairs, plan, site)
    signature = zlib.crc32(repr(identity).encode()) or 1
    return {
        "choice": f"{launch.choice.algorithm}: {launch.choice.reason}",
        "description": description,
        "groups": [number for group in launch.groups for number in (len(group), *group)],
        "kernel": launch.kernel,
        "pairs": [device for pair in launch.pairs for device in pair],
        "partitions": list(partitions),
        "plan": [CALL_FORMAT, signature, int(launch.family), *plan],
    }
