"""Collective calls that check themselves on the device: what `soak` and `doctor` run.

An input is a hash of the step, the rank and the position, so that every rank can work out what the
others sent, and with it the exact result.
"""

import dataclasses
import functools
import math
import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar.cli._ranks import AXIS

OPERATIONS = ("psum", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "ppermute")
_DTYPES = ("bfloat16", "float16", "float32", "int32", "uint32", "int8")


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def _sum_where_norm_is_right(normed: jax.Array, total: jax.Array) -> jax.Array:
    wide = total.astype(jnp.float32)
    expected = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True))
    return jnp.where(jnp.isclose(normed.astype(jnp.float32), expected, 0.01), total, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    algorithm: str
    dtype: str
    shape: tuple[int, int]  # Scatters split the second dimension.
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def draw(
        cls, rng: random.Random, group_sizes: list[int], ranks: int, most_bytes: int
    ) -> "Case":
        op, dtype, size = rng.choice(OPERATIONS), rng.choice(_DTYPES), rng.choice(group_sizes)
        order = rng.sample(range(ranks), ranks)
        rows = rng.choice((1, 1, 2, 3))
        columns = math.ceil(most_bytes ** rng.random() / jnp.dtype(dtype).itemsize / rows / size)
        if rng.random() < 0.5:
            columns = 2 ** (columns.bit_length() - 1)  # The usual sizes have kernels of their own.
        split = size if op in ("psum_scatter", "all_to_all") else rng.choice((1, size))
        groups = tuple(tuple(order[start : start + size]) for start in range(0, ranks, size))
        algorithm = rng.choice(("auto", *jra.algorithms(op)))
        return cls(op, algorithm, dtype, (rows, columns * split), groups)

    def _input(self, step: jax.Array, rank: jax.Array) -> jax.Array:
        position = jnp.arange(math.prod(self.shape), dtype=jnp.uint32).reshape(self.shape)
        mixed = (position * 8191 + step * 131071 + rank.astype(jnp.uint32)) * np.uint32(2654435761)
        mixed = (mixed ^ mixed >> 15) * np.uint32(2246822519)
        dtype = jnp.dtype(self.dtype)
        width = 8 * dtype.itemsize
        bits = (mixed >> 32 - width).astype(f"uint{width}")
        if jnp.issubdtype(dtype, jnp.floating):
            # Exponents from -6 to 1: XLA's own sum would flush a subnormal one to zero.
            mantissa = jnp.finfo(dtype).nmant
            random_bits = np.array(1 << width - 1 | (8 << mantissa) - 1, bits.dtype)
            bits = (bits & random_bits) + np.array(2**-6, dtype).view(bits.dtype)
        return lax.bitcast_convert_type(bits, dtype)

    def _ours(self, x: jax.Array) -> jax.Array:
        function = functools.partial(getattr(jra, self.op), x, AXIS)
        if self.op == "psum_rms_norm":
            return _sum_where_norm_is_right(*function(residual=0 * x, weight=jnp.ones_like(x[0])))
        if self.op == "ppermute":
            return function([(g[i - 1], g[i]) for g in self.groups for i in range(len(g))])
        extra: dict[str, Any] = {
            "all_gather": dict(axis=1, tiled=True),
            "psum_scatter": dict(scatter_dimension=1, tiled=True),
            "all_to_all": dict(split_axis=1, concat_axis=0, tiled=True),
        }
        return function(axis_index_groups=self.groups, **extra.get(self.op, {}))

    def _expected(self, inputs: list[jax.Array], place: jax.Array) -> jax.Array:
        if self.op in ("psum_scatter", "all_to_all"):
            width = self.shape[1] // len(inputs)
            inputs = [lax.dynamic_slice_in_dim(x, place * width, width, axis=1) for x in inputs]
        match self.op:
            case "all_gather" | "all_to_all":
                return jnp.concatenate(inputs, axis=int(self.op == "all_gather"))
            case "ppermute":
                return lax.select_n((place - 1) % len(inputs), *inputs)
            case "pmax" | "pmin":
                return functools.reduce(lax.max if self.op == "pmax" else lax.min, inputs)
        wide = jnp.float32 if jnp.issubdtype(self.dtype, jnp.floating) else self.dtype
        return functools.reduce(lax.add, (x.astype(wide) for x in inputs)).astype(self.dtype)

    def count_errors(self, step: jax.Array) -> jax.Array:
        """Makes the call, under shard_map, and counts the values that are wrong on this rank."""
        rank = lax.axis_index(AXIS)
        members = np.array(self.groups, np.int32)
        row, place = jnp.divmod(jnp.asarray(np.argsort(members, axis=None))[rank], members.shape[1])
        with jra.options(algorithm=self.algorithm, fallback="never"):
            result = self._ours(self._input(step, rank))
        inputs = [self._input(step, member) for member in jnp.asarray(members)[row]]
        wrong = _bits(result) != _bits(self._expected(inputs, place.astype(jnp.int32)))
        return jnp.sum(wrong, dtype=jnp.int32)
