import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    Ranks,
    assert_on_every_rank,
    assert_rows,
    random_bits,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra


@pytest.mark.parametrize("algorithm", jra.algorithms("pbroadcast"))
def test_every_rank_gets_the_bits_of_the_source(ranks, algorithm):
    inputs = [random_bits((ranks.count, size), "float16") for size in (65, 2**16)]
    sources = (0, 1, ranks.count - 1)

    def body(inputs):
        return [with_algorithm(algorithm, jra.pbroadcast, inputs, "x", s) for s in sources]

    for source, results in zip(sources, ranks.run(body, inputs), strict=True):
        for x, result in zip(inputs, results, strict=True):
            assert_on_every_rank(result, x[source])


@pytest.mark.devices(4)
def test_source_counts_along_the_named_axes():
    square, x = Ranks(jax.devices()[:4], a=2, b=2), small_integers((4, 5))
    results = square.run(
        lambda x: [jra.pbroadcast(x, axes, 1) for axes in ("a", "b", ("b", "a"))], x
    )
    for result, sources in zip(results, ([2, 3, 2, 3], [1, 1, 3, 3], [2] * 4), strict=True):
        assert_rows(result, x[sources])


def test_takes_a_long_axis_name_and_a_numpy_source(some_ranks):
    named = Ranks(some_ranks.devices, tensor=some_ranks.count)
    x = small_integers((named.count, 5))
    assert_on_every_rank(named.run(lambda x: jra.pbroadcast(x, "tensor", np.int64(1)), x), x[1])


@pytest.mark.parametrize("check_vma", [True, False])
def test_types_are_those_of_lax(some_ranks, check_vma):
    def body(x):
        assert jax.typeof(jra.pbroadcast(x, "x", 1)) == jax.typeof(lax.pbroadcast(x, "x", 1))
        return jra.pbroadcast(x, "x", 1)

    x = small_integers((some_ranks.count, 3), "int8")
    assert_on_every_rank(some_ranks.run(body, x, check_vma=check_vma), x[1])


@pytest.mark.parametrize("check_vma", [True, False])
def test_derivatives_and_vmap(some_ranks, check_vma):
    def body(x, weights):
        def broadcast(x):
            return jra.pbroadcast(x, "x", 1)

        gradient = jax.grad(lambda x: jnp.sum(broadcast(x) * weights))(x)
        return gradient, jax.jvp(broadcast, (x,), (weights,))[1], jax.vmap(broadcast, 1, 1)(x)

    x, weights = (small_integers((some_ranks.count, 2, 3), seed=seed) for seed in (0, 1))
    gradient, tangent, mapped = some_ranks.run(body, x, weights, check_vma=check_vma)
    is_source = (np.arange(some_ranks.count) == 1)[:, None, None]
    assert_rows(gradient, np.where(is_source, weights.sum(0), np.float32(0)))
    assert_on_every_rank(tangent, weights[1])
    assert_on_every_rank(mapped, x[1])


def test_large_message_runs_on_lax_even_on_the_cpu(some_ranks):
    x = random_bits((some_ranks.count, 2**21 + 1), "float32")
    program = jax.jit(some_ranks.map(lambda x: jra.pbroadcast(x, "x", 1)))
    (record,) = jra.explain(program, some_ranks.put(x))
    assert (record.op, record.algorithm) == ("pbroadcast", "jax.lax")
    assert_on_every_rank(program(some_ranks.put(x)), x[1])


@pytest.mark.parametrize("source", [-1, 8])
def test_source_out_of_range_is_named(some_ranks, source):
    x = small_integers((some_ranks.count, 3))
    with pytest.raises(IndexError, match=f"source={source} is out of range"):
        some_ranks.compile(lambda x: jra.pbroadcast(x, "x", source), x)
