"""psum_rms_norm beside our psum followed by XLA's norm: a chain of 100 steps inside one jit.

Runs alone or under `jax-rocm-ar launch`.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_rocm_ar as jra
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._chain import median_seconds
from jax_rocm_ar.cli._ranks import AXIS, Ranks, local_rows

STEPS = 100


def fused(x, residual, weight):
    return jra.psum_rms_norm(x, AXIS, residual=residual, weight=weight)


def unfused(x, residual, weight):
    total = jra.psum(x, AXIS) + residual
    wide = total.astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (wide * factor * weight).astype(x.dtype), total


def psum_alone(x, residual, weight):
    """The floor."""
    return jra.psum(x, AXIS), residual


def chain(ranks, step, algorithm, arrays, steps=STEPS):
    def body(x, residual, weight):
        for _ in range(steps):
            x, residual = step(x, residual, weight)
        return x

    with jra.options(algorithm=algorithm, fallback="never"):
        return ranks.jit(body, donate_argnums=(0,) * (steps > 1)).lower(*arrays).compile()


def measure(ranks, tokens, hidden, algorithms):
    def normal(shape, seed):
        return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16)

    arrays = (
        ranks.spread(lambda rank: normal((tokens, hidden), rank + 2)),
        ranks.spread(lambda rank: normal((tokens, hidden), 0)),
        ranks.spread(lambda rank: normal(hidden, 1)),
    )
    results = (local_rows(chain(ranks, f, "auto", arrays, 1)(*arrays)) for f in (fused, unfused))
    np.testing.assert_allclose(*(r.astype(np.float32) for r in results), rtol=0.02, atol=0.02)
    programs = [chain(ranks, step, "auto", arrays) for step in (psum_alone, unfused)]
    programs += [chain(ranks, fused, algorithm, arrays) for algorithm in algorithms]
    return [1e6 * seconds / STEPS for seconds in median_seconds(ranks, programs, *arrays)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    _arguments.add_devices(parser, cpu_default=2)
    parser.add_argument("--tokens", nargs="+", type=_arguments.positive_int, default=[1, 8, 32])
    parser.add_argument("--hidden", nargs="+", type=_arguments.positive_int, default=[4096, 8192])
    names = ("auto", *jra.algorithms("psum_rms_norm"))
    parser.add_argument("--algorithms", nargs="+", choices=names, default=["auto"])
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    ranks.console.print(f"{ranks.describe()}, bfloat16, microseconds per step")
    for hidden, tokens in itertools.product(arguments.hidden, arguments.tokens):
        floor, apart, *times = measure(ranks, tokens, hidden, arguments.algorithms)
        figures = (
            f"{name} {time:.1f} ({apart / time:.2f}x)"
            for name, time in zip(arguments.algorithms, times, strict=True)
        )
        line = f"{tokens:3} x {hidden}: psum alone {floor:.1f}, unfused {apart:.1f}, fused:"
        ranks.console.print(line, ", ".join(figures), soft_wrap=True)


if __name__ == "__main__":
    main()
