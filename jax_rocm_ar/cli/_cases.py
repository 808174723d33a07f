"""Collective calls that check themselves on the device: what `soak` and `doctor` run.

An input is a hash of the step, the rank and the position, so that every rank can work out what the
others sent, and with it the exact result.
"""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar._src.model import collectives
from jax_rocm_ar.cli._ranks import AXIS

OPERATIONS = {name: op for name, op in collectives().items() if op.expected}
_DTYPES = ("bfloat16", "float16", "float32", "int32", "uint32", "int8")


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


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
        fitting = (op for op in OPERATIONS.values() if op.takes_groups or ranks in group_sizes)
        op = rng.choice([op.name for op in fitting if op.lax_function])
        dtype, size, order = rng.choice(_DTYPES), ranks, list(range(ranks))
        if OPERATIONS[op].takes_groups:
            size, order = rng.choice(group_sizes), rng.sample(order, ranks)
        rows = rng.choice((1, 1, 2, 3))
        columns = math.ceil(most_bytes ** rng.random() / jnp.dtype(dtype).itemsize / rows / size)
        if rng.random() < 0.5:
            columns = 2 ** (columns.bit_length() - 1)  # The usual sizes have kernels of their own.
        split = size if OPERATIONS[op].splits else rng.choice((1, size))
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

    def count_errors(self, step: jax.Array) -> jax.Array:
        """Makes the call, under shard_map, and counts the values that are wrong on this rank."""
        rank, operation = lax.axis_index(AXIS), OPERATIONS[self.op]
        assert operation.example and operation.expected
        members = np.array(self.groups, np.int32)
        row, place = jnp.divmod(jnp.asarray(np.argsort(members, axis=None))[rank], members.shape[1])
        with jra.options(algorithm=self.algorithm, fallback="never"):
            result = operation.example(
                getattr(jra, self.op), self._input(step, rank), AXIS, self.groups
            )
        inputs = [self._input(step, member) for member in jnp.asarray(members)[row]]
        wrong = _bits(result) != _bits(operation.expected(inputs, place.astype(jnp.int32)))
        return jnp.sum(wrong, dtype=jnp.int32)
