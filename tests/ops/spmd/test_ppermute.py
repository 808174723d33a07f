import numpy as np
import pytest
from support import assert_rows, random_bits, small_integers, with_algorithm

import jax_rocm_ar as jra


def permutations(n):
    ring = [(rank, (rank + 1) % n) for rank in range(n)]
    return [ring, ring[:1], [(0, 0)], [(rank, n - 1 - rank) for rank in range(n)], []]


@pytest.mark.parametrize("algorithm", jra.algorithms("ppermute"))
def test_moves_bits_and_gives_zeros_to_ranks_without_a_source(ranks, algorithm):
    inputs = [random_bits((ranks.count, size), "uint16") for size in (65, 2**16)]
    perms = permutations(ranks.count)

    def body(inputs):
        return [with_algorithm(algorithm, jra.ppermute, inputs, "x", perm) for perm in perms]

    for perm, results in zip(perms, ranks.run(body, inputs), strict=True):
        for x, result in zip(inputs, results, strict=True):
            expected = np.zeros_like(x)
            for source, target in perm:
                expected[target] = x[source]
            assert_rows(result, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_equals_lax(some_ranks, check_vma):
    some_ranks.assert_like_lax(
        lambda library, x: [
            library.ppermute(x, "x", p) for p in permutations(some_ranks.count)[:4]
        ],
        small_integers((some_ranks.count, 3, 5)),
        check_vma=check_vma,
    )
