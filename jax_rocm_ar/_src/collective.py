"""One collective call, in terms that depend on neither JAX's primitives nor XLA's instructions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

ALL_REDUCES = ("psum", "pmax", "pmin")
REDUCTIONS = (*ALL_REDUCES, "psum_scatter", "psum_rms_norm")


def carrier_dtype(op: str, dtype: np.dtype) -> np.dtype:
    """The type that a kernel sees. Others are converted to it and back, which loses nothing."""
    if op not in REDUCTIONS:
        return np.dtype(np.uint8) if jax.dtypes.itemsize_bits(dtype) < 8 else dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype if dtype.itemsize > 1 else np.dtype(np.float32)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class Collective:
    op: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of the operand on one rank
    groups: tuple[tuple[int, ...], ...]  # in rank order
    split_dimension: int | None = None  # of the operand, into a shard for each rank
    concat_dimension: int | None = None  # of a shard; the result has the ranks just before it
    pairs: tuple[tuple[int, int], ...] = ()  # of a permute: source and target

    def on_devices(self, ids: tuple[int, ...]) -> "Collective":
        """Turns partition numbers into global device ids."""
        return dataclasses.replace(
            self,
            groups=tuple(tuple(ids[p] for p in group) for group in self.groups),
            pairs=tuple((ids[source], ids[target]) for source, target in self.pairs),
        )

    @property
    def ranks(self) -> int:
        return max(map(len, self.groups))

    @property
    def leaves_a_rank_out(self) -> bool:
        """Whether it is a permute in which some rank receives nothing, and so gets zeros."""
        return self.op == "ppermute" and len(self.pairs) < sum(map(len, self.groups))

    @property
    def carrier(self) -> np.dtype:
        return carrier_dtype(self.op, self.dtype)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(
            size // self.ranks if dimension == self.split_dimension else size
            for dimension, size in enumerate(self.shape)
        )

    @property
    def shard_bytes(self) -> int:
        """What one rank has for one peer. Thresholds are stated in it."""
        return self.run_bytes(0)

    @property
    def largest_buffer_bytes(self) -> int:
        whole = self.split_dimension is None and self.concat_dimension is None
        return self.shard_bytes * (1 if whole else self.ranks)

    def run_bytes(self, dimension: int | None) -> int:
        """How much of a shard is contiguous in a buffer that is split along `dimension`."""
        if dimension is None:
            return 0
        return math.prod(self.shard_shape[dimension:]) * self.carrier.itemsize

    def __str__(self) -> str:
        return f"{self.op} of {jax.core.ShapedArray(self.shape, self.dtype).str_short(True)}"
