"""Symmetric memory inside jit: the halo example's exchange, and a write followed by an all-reduce.

Runs alone or under `jax-rocm-ar launch`. Each figure is a step of a chain of 100.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar._src.symmetric.primitive import OPERATIONS
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._chain import median_seconds
from jax_rocm_ar.cli._ranks import AXIS, Ranks, local_rows

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import halo

STEPS = 100


def microseconds(ranks, steps, x, *others):
    """Each of `steps` maps the step's number and the state to the next state. All must agree."""

    def compile_chain(step, count, **options):
        def chain(x, *others):
            for index in range(count):
                x = step(index, x, *others)
            return x

        with jra.options(fallback="never"):
            return ranks.jit(chain, **options).lower(x, *others).compile()

    first, *rest = (local_rows(compile_chain(step, 2)(x, *others)) for step in steps)
    assert all(np.array_equal(first, result) for result in rest), "the results differ"
    programs = [compile_chain(step, STEPS, donate_argnums=0) for step in steps]
    return [1e6 * seconds / STEPS for seconds in median_seconds(ranks, programs, x, *others)]


def measure_halos(ranks, columns):
    halos = halo.allocate_halos(columns)
    ring = [(rank, (rank + 1) % ranks.count) for rank in range(ranks.count)]

    def with_ppermute(library, parity, first_row, last_row):
        backwards = [pair[::-1] for pair in ring]
        above = library.ppermute(last_row, AXIS, ring)
        return jnp.stack([above, library.ppermute(first_row, AXIS, backwards)])

    def step(exchange, index, rows):
        return (exchange(index % 2, *rows) + rows) / 2

    exchanges = (
        functools.partial(with_ppermute, lax),
        functools.partial(with_ppermute, jra),
        functools.partial(halo.exchange, halos, AXIS),
    )
    rows = ranks.spread(lambda rank: np.random.default_rng(rank).random((2, columns), np.float32))
    theirs, permuted, ours = microseconds(
        ranks, [functools.partial(step, exchange) for exchange in exchanges], rows
    )
    halos.free()
    return (
        f"halos of {columns} float32: lax.ppermute {theirs:.1f}, jra.ppermute {permuted:.1f}, "
        f"put and signal {ours:.1f} ({theirs / ours:.2f}x)"
    )


def measure_sums(ranks, nbytes, algorithms):
    buffer = jra.symmetric.empty((1, -(-nbytes // 2)), jnp.bfloat16, name="summed")

    def from_buffer(algorithm, _, x, factor):
        buffer.write(x)
        with jra.options(algorithm=algorithm):
            return buffer.psum(AXIS) * factor

    x = ranks.spread(lambda r: np.random.default_rng(r).random(buffer.shape).astype(jnp.bfloat16))
    factor = ranks.spread(lambda _: np.array(1 / ranks.count, jnp.bfloat16))
    steps = [lambda _, x, factor: jra.psum(x, AXIS) * factor]
    steps += [functools.partial(from_buffer, algorithm) for algorithm in algorithms]
    plain, *times = microseconds(ranks, steps, x, factor)
    buffer.free()
    figures = (f"{a} {t:.1f} ({plain / t:.2f}x)" for a, t in zip(algorithms, times, strict=True))
    size = _arguments.format_size(nbytes)
    return f"{size} of bfloat16: jra.psum {plain:.1f}, write and psum: {', '.join(figures)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    _arguments.add_devices(parser, cpu_default=2)
    parser.add_argument("--columns", nargs="*", type=_arguments.positive_int, default=[1024, 8192])
    parser.add_argument("--sizes", nargs="*", type=_arguments.size, default=[2**17, 2**20, 2**23])
    parser.add_argument(
        "--algorithms", nargs="+", choices=("auto", *OPERATIONS["psum"].kernels), default=["auto"]
    )
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    ranks.console.print(f"{ranks.describe()}, microseconds per step")
    room = max([*arguments.sizes, *(16 * columns for columns in arguments.columns), 0]) + 4096
    with jax.set_mesh(ranks.mesh):
        jra.symmetric.Pool(name="default", nbytes=room)
        for columns in arguments.columns:
            ranks.console.print(measure_halos(ranks, columns), soft_wrap=True)
        for nbytes in arguments.sizes:
            ranks.console.print(measure_sums(ranks, nbytes, arguments.algorithms), soft_wrap=True)


if __name__ == "__main__":
    main()
