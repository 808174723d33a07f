import itertools

import numpy as np
import pytest
from support import assert_rows, random_bits, small_integers

import jax_rocm_ar as jra


@pytest.mark.parametrize("algorithm", jra.algorithms("all_to_all"))
def test_splits_and_joins_any_axes_bit_for_bit(ranks, algorithm):
    n = ranks.count
    axes = list(itertools.product(range(2), repeat=2))
    inputs = [random_bits((n, n, 3 * n), "uint8"), random_bits((n, 3 * n, 1024 * n), "uint32")]

    def body(inputs):
        with jra.options(algorithm=algorithm):
            return [jra.all_to_all(inputs, "x", split, join, tiled=True) for split, join in axes]

    for (split, join), results in zip(axes, ranks.run(body, inputs), strict=True):
        for x, result in zip(inputs, results, strict=True):
            parts = [np.split(row, n, split) for row in x]
            assert_rows(
                result, [np.concatenate(column, join) for column in zip(*parts, strict=True)]
            )


@pytest.mark.parametrize("check_vma", [True, False])
def test_equals_lax_with_every_argument(some_ranks, check_vma):
    def body(library, x):
        cases = [(0, 0, False), (0, 2, False), (2, 1, False), (1, 0, True), (2, 2, True)]
        return [library.all_to_all(x, "x", split, join, tiled=t) for split, join, t in cases]

    n = some_ranks.count
    some_ranks.assert_like_lax(body, small_integers((n, n, 3 * n, n)), check_vma=check_vma)
