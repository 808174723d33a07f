"""What a program knows of a symmetric buffer. Where it lies is no part of that."""

import dataclasses
import math
import zlib

import jax
import numpy as np

from jax_rocm_ar._src.model import Groups


@dataclasses.dataclass(frozen=True)
class Spec:
    name: str
    pool: str
    shape: tuple[int, ...]
    dtype: np.dtype
    signals: int
    groups: Groups  # of global device ids, which map each other's copies

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def devices(self) -> frozenset[int]:
        return frozenset(device for group in self.groups for device in group)

    @property
    def fingerprint(self) -> int:
        """A kernel refuses the id of a buffer with another."""
        return zlib.crc32(repr(self).encode()) or 1

    def __str__(self) -> str:
        return f"{self.name!r} ({jax.core.ShapedArray(self.shape, self.dtype).str_short(True)})"
