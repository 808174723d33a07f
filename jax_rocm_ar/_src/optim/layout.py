"""How leaves are packed into buckets, and buckets cut into a shard for each rank.

Each leaf is flattened, padded with zeros and cut into equal slices. A rank's shard is its slices of
the bucket's leaves, one after the other. xla_ffi/runtime/launch_bucket.cc cuts in the same way.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_rocm_ar._src.model import LIMITS
from jax_rocm_ar._src.optim.settings import DTYPES, FLOAT32, Settings


@dataclasses.dataclass(frozen=True)
class Leaf:
    index: int
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Leaves of one dtype. None is empty."""

    leaves: tuple[Leaf, ...]
    ranks: int
    has_master: bool

    @property
    def dtype(self) -> np.dtype:
        return self.leaves[0].dtype

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def slices(self) -> list[int]:
        unit = LIMITS["slice_unit"]
        return [-(-leaf.size // (self.ranks * unit)) * unit for leaf in self.leaves]

    @property
    def shard_size(self) -> int:
        return sum(self.slices)

    def select(self, of_all_leaves: Sequence[Any]) -> list[Any]:
        return [of_all_leaves[leaf.index] for leaf in self.leaves]

    def cut(self, arrays: Sequence[Any], xp: Any) -> Iterator[Any]:
        """Each leaf's array, with a row for each rank. `xp` is numpy or jax.numpy."""
        for array, size in zip(arrays, self.slices, strict=True):
            padded = xp.pad(array.reshape(-1), (0, self.ranks * size - array.size))
            yield padded.reshape(self.ranks, size)

    def pack(self, arrays: Sequence[Any], xp: Any) -> Any:
        """Row r is the shard of rank r."""
        return xp.concatenate(list(self.cut(arrays, xp)), axis=1)

    def split(self, shards: Any) -> list[Any]:
        """Each leaf's part of the last dimension."""
        offsets = itertools.accumulate(self.slices, initial=0)
        return [shards[..., start:end] for start, end in itertools.pairwise(offsets)]

    def unpack(self, shards: Any) -> list[Any]:
        parts = self.split(shards.reshape(self.ranks, -1))
        return [
            part.reshape(-1)[: leaf.size].reshape(leaf.shape)
            for leaf, part in zip(self.leaves, parts, strict=True)
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    structure: Any
    leaves: tuple[Leaf, ...]
    ranks: int
    buckets: tuple[Bucket, ...]

    @classmethod
    def of(cls, params: Any, ranks: int, settings: Settings) -> "Layout":
        found, structure = jax.tree.flatten_with_path(params)
        leaves = []
        for index, (path, array) in enumerate(found):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            dtype: Any = getattr(array, "dtype", type(array).__name__)
            if not hasattr(array, "shape") or dtype not in DTYPES:
                raise TypeError(
                    f"Parameter {name!r} is {dtype}, and must be an array of float32, bfloat16 or "
                    "float16. Convert it, or leave it out of the tree."
                )
            leaves.append(Leaf(index, name, tuple(array.shape), dtype))
        return cls(structure, tuple(leaves), ranks, buckets_of(leaves, ranks, settings))

    def flatten(self, tree: Any, what: str) -> list[Any]:
        """The leaves of a tree that must be shaped like the parameters."""
        arrays, structure = jax.tree.flatten(tree)
        if structure != self.structure:
            raise ValueError(
                f"{what} must have the structure of the parameters that the state was made for, "
                f"{self.structure}, not {structure}."
            )
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if np.shape(array) != leaf.shape:
                raise ValueError(
                    f"{what} has the shape {np.shape(array)} at {leaf.name!r}, and the state was "
                    f"made for {leaf.shape}. Every rank must hold each leaf whole."
                )
        return arrays

    def flatten_params(self, params: Any) -> list[Any]:
        arrays = self.flatten(params, "params")
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if (dtype := jax.dtypes.result_type(array)) != leaf.dtype:
                raise TypeError(
                    f"Parameter {leaf.name!r} is {dtype}, and the state was made for {leaf.dtype}. "
                    "Give init the parameters in the dtypes that they train in."
                )
        return arrays

    def merge(self, of_buckets: Sequence[Sequence[Any]], xp: Any, dtype: Any = None) -> list[Any]:
        """An array for every leaf, also for the empty ones, from those of each bucket's leaves."""
        found = {
            leaf.index: array
            for bucket, arrays in zip(self.buckets, of_buckets, strict=True)
            for leaf, array in zip(bucket.leaves, arrays, strict=True)
        }
        return [
            found[leaf.index] if leaf.size else xp.zeros(leaf.shape, dtype or leaf.dtype)
            for leaf in self.leaves
        ]

    def __repr__(self) -> str:
        return f"Layout({len(self.leaves)} leaves, {len(self.buckets)} buckets, {self.ranks} ranks)"


def buckets_of(leaves: Sequence[Leaf], ranks: int, settings: Settings) -> tuple[Bucket, ...]:
    """A leaf that is larger than a bucket gets one of its own."""
    capacity = min(settings.bucket_bytes, LIMITS["buffer_bytes"]) // FLOAT32.itemsize
    groups: list[list[Leaf]] = []
    for dtype in DTYPES:
        room = 0
        for leaf in leaves:
            if leaf.dtype != dtype or not leaf.size:
                continue
            if leaf.size > room or len(groups[-1]) == LIMITS["bucket_leaves"]:
                groups.append([])
                room = capacity
            groups[-1].append(leaf)
            room -= leaf.size
    return tuple(Bucket(tuple(g), ranks, settings.needs_master(g[0].dtype)) for g in groups)
