import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SUMMED_DTYPES, assert_on_every_rank, random_bits, small_integers, with_algorithm

import jax_rocm_ar as jra


@pytest.mark.parametrize("algorithm", jra.algorithms("all_gather"))
def test_moves_every_dtype_bit_for_bit(ranks, algorithm):
    dtypes = (*SUMMED_DTYPES, "bool", "int8", "uint16", "float8_e4m3fn", "complex64")
    with jax.enable_x64():
        inputs = [random_bits((ranks.count, 3, 67), dtype) for dtype in dtypes]
        results = ranks.run(lambda xs: with_algorithm(algorithm, jra.all_gather, xs, "x"), inputs)
    for x, result in zip(inputs, results, strict=True):
        assert_on_every_rank(result, x)


@pytest.mark.parametrize("algorithm", jra.algorithms("all_gather"))
def test_lays_out_any_size_on_any_axis(ranks, algorithm):
    cases = [((size,), 0) for size in (1, 3, 7, 63, 65, 4097, 16032)]
    cases += [(shape, axis) for shape in [(3, 5, 1), (6, 4, 2048)] for axis in range(3)]
    inputs = [random_bits((ranks.count, *shape), "uint16") for shape, _ in cases]

    def body(inputs):
        with jra.options(algorithm=algorithm):
            return [
                jra.all_gather(x, "x", axis=axis, tiled=True)
                for x, (_, axis) in zip(inputs, cases, strict=True)
            ]

    for x, (_, axis), result in zip(inputs, cases, ranks.run(body, inputs), strict=True):
        assert_on_every_rank(result, np.concatenate(x, axis))


@pytest.mark.parametrize("check_vma", [True, False])
def test_equals_lax_with_every_argument(ranks, check_vma):
    def body(library, x):
        return (
            [
                library.all_gather(x, "x", axis=a, tiled=t)
                for a in (0, 1, -1)
                for t in (False, True)
            ],
            library.all_gather(x, "x", axis=2),
            library.all_gather(x, ("x",), to="invarying"),
            library.all_gather({"scalar": x[0, 0], "slice": x[1:], "transposed": x.T}, "x"),
            library.all_gather((x[:0], x > 7, 1.5, np.arange(3)), "x"),
            library.all_gather(x, ()),
        )

    ranks.assert_like_lax(body, small_integers((ranks.count, 3, 5)), check_vma=check_vma)


def test_gathers_4_bit_types(some_ranks):
    def body(x):
        # Made here, because a compiled program of jax 0.10 takes no 4-bit arguments.
        narrow = [x.astype(dtype) for dtype in (jnp.int4, jnp.float4_e2m1fn)]
        return [y.astype(x.dtype) for y in jra.all_gather(narrow, "x")]

    x = np.random.default_rng(0).integers(-4, 5, (some_ranks.count, 3, 67)).astype(np.float32)
    for result in some_ranks.run(body, x):
        assert_on_every_rank(result, x)


def test_gathers_random_keys(some_ranks):
    def body(library, seeds):
        keys = jax.vmap(jax.random.key)(seeds)
        return jax.random.key_data(library.all_gather(keys, "x", tiled=True))

    some_ranks.assert_like_lax(body, small_integers((some_ranks.count, 3), "int32"))


def test_inner_axis_needs_no_transpose(some_ranks):
    def body(x):
        gathered = jra.all_gather(x, "x", axis=1, tiled=True)
        return jra.psum_scatter(gathered, "x", scatter_dimension=1, tiled=True)

    text = some_ranks.compile(body, small_integers((some_ranks.count, 4, 32))).as_text()
    assert " transpose(" not in text and " fusion(" not in text and " copy(" not in text
