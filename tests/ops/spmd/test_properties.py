"""Seeded random calls."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    Ranks,
    assert_bits_equal,
    assert_rows,
    local,
    random_values,
    rank_order_sum,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra

DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32")


def draw(rng, count):
    """A call: its operation, dtype, shape, algorithm, groups and other arguments."""
    size = rng.choice([n for n in range(2, count + 1) if count % n == 0])
    order = rng.sample(range(count), count)
    groups = [order[start : start + size] for start in range(0, count, size)]
    op = rng.choice(
        ["psum", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "ppermute"]
    )
    shape = [rng.choice([1, 2, 3, 5, 8, 64]) for _ in range(rng.randint(1, 3))]
    first, second = rng.randrange(len(shape)), rng.randrange(len(shape))
    shape[first] *= size
    arguments = {
        "all_gather": dict(axis=second, tiled=rng.random() < 0.5),
        "psum_scatter": dict(scatter_dimension=first, tiled=True),
        "all_to_all": dict(split_axis=first, concat_axis=second, tiled=True),
    }.get(op, {}) | dict(axis_index_groups=groups)
    if op == "ppermute":
        arguments = dict(perm=list(enumerate(order))[rng.randrange(2) :])
    return (
        op,
        rng.choice(DTYPES),
        (count, *shape),
        rng.choice(jra.algorithms(op)),
        groups,
        arguments,
    )


def make_calls(library, calls, inputs):
    return [
        with_algorithm(algorithm, getattr(library, op), x, "x", **arguments)
        for (op, _, _, algorithm, _, arguments), x in zip(calls, inputs, strict=True)
    ]


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_equal_lax(ranks, seed):
    rng = random.Random(f"{seed} {ranks.count}")
    calls = [draw(rng, ranks.count) for _ in range(14)]
    inputs = [small_integers(shape, dtype, seed) for _, dtype, shape, *_ in calls]
    ours = ranks.run(lambda xs: make_calls(jra, calls, xs), inputs, check_vma=False)
    # With 8 ranks on one GPU and these shuffled groups, jax.lax differs from itself on the CPU.
    cpus = Ranks(jax.devices("cpu")[: ranks.count])
    theirs = jax.jit(cpus.map(lambda xs: make_calls(lax, calls, xs), False))(cpus.put(inputs))
    for our_result, their_result in zip(ours, theirs, strict=True):
        assert_bits_equal(local(our_result), local(their_result))


def test_random_sums_are_in_the_order_of_their_group(ranks):
    rng = random.Random(ranks.count)
    calls = [draw(rng, ranks.count) for _ in range(120)]
    calls = [c for c in calls if c[0] in ("psum", "psum_scatter") and jnp.dtype(c[1]).kind in "fV"]
    inputs = [random_values(shape, dtype) for _, dtype, shape, *_ in calls]
    results = ranks.run(lambda xs: make_calls(jra, calls, xs), inputs, check_vma=False)
    for (op, *_, groups, arguments), x, result in zip(calls, inputs, results, strict=True):
        expected = {}
        for group in groups:
            total = rank_order_sum(x[group])
            parts = [total] * len(group)
            if op == "psum_scatter":
                parts = np.split(total, len(group), arguments["scatter_dimension"])
            expected.update(zip(group, parts, strict=True))
        assert_rows(result, [expected[rank] for rank in range(ranks.count)])
