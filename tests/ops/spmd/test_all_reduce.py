import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    SUMMED_DTYPES,
    assert_on_every_rank,
    local,
    random_values,
    rank_order_sum,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra


def with_every_algorithm(ranks, function, inputs):
    """Yields each input with the result of each algorithm."""

    def body(inputs):
        return [
            [with_algorithm(a, function, x, "x") for a in jra.algorithms("psum")] for x in inputs
        ]

    for x, results in zip(inputs, ranks.run(body, inputs), strict=True):
        for result in results:
            yield x, result


def test_sums_in_rank_order_and_rounds_once(ranks):
    shapes = [(ranks.count, 8, 4096), (ranks.count, 4097)]
    with jax.enable_x64():
        inputs = [random_values(shape, dtype) for dtype in SUMMED_DTYPES for shape in shapes]
        for x, result in with_every_algorithm(ranks, jra.psum, inputs):
            assert_on_every_rank(result, rank_order_sum(x))


def test_sums_sizes_that_are_no_multiple_of_anything(ranks):
    shapes = [(), (1,), (3,), (7,), (63,), (65,), (4097,), (16032,)]
    inputs = [random_values((ranks.count, *shape), "bfloat16") for shape in shapes]
    for x, result in with_every_algorithm(ranks, jra.psum, inputs):
        assert_on_every_rank(result, rank_order_sum(x))


@pytest.mark.parametrize("check_vma", [True, False])
def test_equals_lax_on_any_view_and_pytree(ranks, check_vma):
    def body(library, x, flags):
        tree = {"empty": x[:0], "slice": x.reshape(-1)[1:], "transposed": x.T, "scalar": x[0, 0]}
        tree["others"] = [flags, 1, 2.5, None, x.astype(jnp.bfloat16), x.astype(jnp.int32)]
        return library.psum(tree, "x"), library.pmean(x * ranks.count, "x")

    x = small_integers((ranks.count, 5, 13))
    ranks.assert_like_lax(body, x, x > 7, check_vma=check_vma)


@pytest.mark.parametrize("algorithm", jra.algorithms("psum"))
def test_operand_that_is_still_needed_keeps_its_value(some_ranks, algorithm):
    """On the CPU the result overwrites the operand, or XLA's copy of it."""

    def body(library, x):
        def reduced(op, value):
            return with_algorithm(algorithm, getattr(library, op), value, "x")

        def step(_, carry):
            newer, older = carry
            return reduced("psum", newer) - older, newer

        y = x + 1
        beside_lax = lax.psum(y, "x"), reduced("pmax", y), reduced("pmin", y), y
        constant = reduced("psum", jnp.arange(300.0))
        return reduced("psum", x), x, beside_lax, constant, lax.fori_loop(0, 3, step, (x, y))

    x = small_integers((some_ranks.count, 20001))
    some_ranks.assert_like_lax(body, x, check_vma=False, only_kernels=False)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU's are in place")
def test_operand_that_is_not_needed_again_takes_no_memory(some_ranks):
    x = small_integers((some_ranks.count, 1 << 15))
    compiled = some_ranks.compile(lambda x: jra.psum(3 * x, "x"), x)
    assert compiled.memory_analysis().temp_size_in_bytes < x[0].nbytes / 10


def test_sum_of_a_python_number_stays_a_python_number(some_ranks):
    def body(x):
        size = jra.psum(1, "x")
        assert type(size) is int and size == some_ranks.count
        return jra.psum(x, "x")

    some_ranks.run(body, small_integers((some_ranks.count, 2)))


def test_narrow_and_complex_types_are_summed_too(some_ranks):
    shape = (some_ranks.count, 37)
    inputs = [random_values(shape, dtype) for dtype in ("int8", "uint8", "int16", "uint16")]
    inputs.append(small_integers(shape, "float8_e4m3fn"))
    inputs.append(random_values((some_ranks.count, 74), "float32").view(np.complex64))
    results = some_ranks.run(lambda inputs: jra.psum(inputs, "x"), inputs)
    for x, result in zip(inputs, results, strict=True):
        assert_on_every_rank(result, rank_order_sum(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_is_widened_and_rounded_exactly(some_ranks, dtype):
    every_value = np.arange(2**16, dtype=np.uint16)
    neighbours = [every_value, every_value + 1, every_value ^ 0x8003, every_value[::-1]]
    x = np.stack([neighbours[r % 4] for r in range(some_ranks.count)]).view(jnp.dtype(dtype))
    expected = rank_order_sum(x)
    # The CPU converts in one way for packets, and in another for the rest.
    for _, total in with_every_algorithm(some_ranks, jra.psum, [x]):
        result = local(total)
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(expected)
            assert np.isnan(result[:, is_nan]).all()
        assert (result.view(np.uint16) == expected.view(np.uint16))[:, ~is_nan].all()


def test_keeps_subnormal_numbers_and_negative_zero(some_ranks):
    x = np.tile(np.array([1e-45, 3e-39, -0.0, np.inf], np.float32), (some_ranks.count, 1))
    assert_on_every_rank(some_ranks.run(lambda x: jra.psum(x, "x"), x), rank_order_sum(x))


@pytest.mark.parametrize(("function", "reference"), [(jra.pmax, np.max), (jra.pmin, np.min)])
def test_extremes_of_every_type(ranks, function, reference):
    with jax.enable_x64():
        inputs = [random_values((ranks.count, 515), d) for d in (*SUMMED_DTYPES, "int8", "bool")]
        for x in inputs[:4]:
            x[-1, 0], x[0, 1], x[1, 2], x[0, 3] = np.nan, np.nan, np.inf, -np.inf
        for x, result in with_every_algorithm(ranks, function, inputs):
            with np.errstate(invalid="ignore"):
                assert_on_every_rank(result, reference(x, axis=0))


@pytest.mark.parametrize("check_vma", [True, False])
def test_extremes_equal_lax(some_ranks, check_vma):
    some_ranks.assert_like_lax(
        lambda library, x: (library.pmax(x, "x"), library.pmin({"x": x}, ("x",))),
        random_values((some_ranks.count, 3, 5), "float32"),
        check_vma=check_vma,
    )
