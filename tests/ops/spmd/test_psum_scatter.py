import jax
import numpy as np
import pytest
from support import SUMMED_DTYPES, assert_rows, random_values, rank_order_sum, small_integers

import jax_rocm_ar as jra


@pytest.mark.parametrize("algorithm", jra.algorithms("psum_scatter"))
def test_each_rank_gets_its_part_of_the_sum_in_rank_order(ranks, algorithm):
    n = ranks.count
    cases = [((3, 5 * n), 1, dtype) for dtype in SUMMED_DTYPES]
    cases += [
        ((4097 * n,), 0, "bfloat16"),
        ((6, 2 * n, 2048), 1, "bfloat16"),
        ((9, n), 1, "float16"),
    ]

    def body(inputs):
        with jra.options(algorithm=algorithm):
            return [
                jra.psum_scatter(x, "x", scatter_dimension=dimension, tiled=True)
                for x, (_, dimension, _) in zip(inputs, cases, strict=True)
            ]

    with jax.enable_x64():
        inputs = [random_values((n, *shape), dtype) for shape, _, dtype in cases]
        results = ranks.run(body, inputs)
    for x, (_, dimension, _), result in zip(inputs, cases, results, strict=True):
        assert_rows(result, np.split(rank_order_sum(x), n, dimension))


@pytest.mark.parametrize("check_vma", [True, False])
def test_equals_lax_with_every_argument(some_ranks, check_vma):
    def body(library, x):
        return [
            library.psum_scatter(x, "x", scatter_dimension=dimension, tiled=tiled)
            for dimension, tiled in [(0, False), (0, True), (1, True), (2, False)]
        ]

    n = some_ranks.count
    some_ranks.assert_like_lax(body, small_integers((n, n, 3 * n, n)), check_vma=check_vma)
