"""psum_rms_norm beside our psum followed by XLA's norm: a chain of 100 steps inside one jit.

Runs alone or under `jax-rocm-ar launch`.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import results

import jax_rocm_ar as jra
from jax_rocm_ar.cli import _arguments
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
    normed = (local_rows(chain(ranks, f, "auto", arrays, 1)(*arrays)) for f in (fused, unfused))
    np.testing.assert_allclose(*(r.astype(np.float32) for r in normed), rtol=0.02, atol=0.02)
    programs = {
        "psum alone": chain(ranks, psum_alone, "auto", arrays),
        "unfused": chain(ranks, unfused, "auto", arrays),
    }
    for name in algorithms:
        programs["fused" if name == "auto" else name] = chain(ranks, fused, name, arrays)
    return results.microseconds(ranks, programs, STEPS, *arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    parser.add_argument("--tokens", nargs="+", type=_arguments.positive_int, default=[1, 8, 32])
    parser.add_argument("--hidden", nargs="+", type=_arguments.positive_int, default=[4096, 8192])
    names = ("auto", *jra.algorithms("psum_rms_norm"))
    parser.add_argument("--algorithms", nargs="+", choices=names, default=["auto"])
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    found = results.Results(ranks, arguments)
    for hidden, tokens in itertools.product(arguments.hidden, arguments.tokens):
        found.add(
            measure(ranks, tokens, hidden, arguments.algorithms), hidden=hidden, tokens=tokens
        )


if __name__ == "__main__":
    main()
