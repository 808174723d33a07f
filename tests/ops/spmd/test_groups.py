import jax
import numpy as np
import pytest
from jax import lax
from support import Ranks, assert_on_every_rank, assert_rows, rank_order_sum, small_integers

import jax_rocm_ar as jra


def every_operation(library, x, axes, size, **groups):
    results = [
        library.all_gather(x, axes, axis=1, tiled=True, **groups),
        library.psum_scatter(x, axes, tiled=True, **groups),
        library.all_to_all(x, axes, 0, 1, tiled=True, **groups),
        library.psum(x, axes, **groups),
        library.pmax(x, axes, **groups),
    ]
    if not groups:
        results.append(library.ppermute(x, axes, [(r, (r + 1) % size) for r in range(size)]))
    return results


@pytest.mark.devices(8)
@pytest.mark.parametrize("check_vma", [True, False])
def test_sub_axes_and_tuples_of_axes_in_one_program(check_vma):
    ranks = Ranks(jax.devices()[:8], a=2, one=1, b=2, c=2, also_one=1)
    sizes = {"a": 2, ("b", "one"): 2, ("a", "c"): 4, ("a", "one", "b", "c"): 8}

    def body(library, x):
        return [every_operation(library, x, axes, size) for axes, size in sizes.items()]

    ranks.assert_like_lax(body, small_integers((8, 8, 3)), check_vma=check_vma)


@pytest.mark.devices(4)
def test_tuple_of_axes_against_the_order_of_the_mesh():
    def body(library, x):
        axes = ("b", "a")
        return library.all_gather(x, axes), library.psum_scatter(x, axes, tiled=True)

    Ranks(jax.devices()[:4], a=2, b=2).assert_like_lax(body, small_integers((4, 8)))


def test_ranks_follow_the_mesh_and_not_the_devices(ranks):
    order = np.random.default_rng(ranks.count).permutation(ranks.count)
    shuffled = Ranks([ranks.devices[i] for i in np.roll(order, int((np.diff(order) > 0).all()))])
    result = shuffled.run(lambda: jra.all_gather(lax.axis_index("x"), "x"))
    assert_on_every_rank(result, np.arange(ranks.count, dtype=np.int32))


@pytest.mark.devices(8)
def test_axis_index_groups_of_even_and_odd_ranks():
    def body(library, x):
        return [
            every_operation(library, x, "x", 4, axis_index_groups=groups)
            for groups in ([[0, 2, 4, 6], [1, 3, 5, 7]], [[7, 0], [1, 6], [5, 2], [3, 4]])
        ]

    Ranks(jax.devices()[:8]).assert_like_lax(body, small_integers((8, 4, 3)), check_vma=False)


@pytest.mark.parametrize("algorithm", jra.algorithms("psum"))
def test_groups_of_every_size_side_by_side(some_ranks, algorithm):
    ranks = Ranks(jax.devices()[:8]) if jax.device_count() >= 8 else some_ranks
    n = ranks.count
    splits = [[list(range(first)), list(range(first, n))] for first in range(1, n)]
    splits = splits if n > 2 else [[[1, 0]]]

    def body(x):
        with jra.options(algorithm=algorithm):
            return [jra.psum(x, "x", axis_index_groups=groups) for groups in splits]

    x = small_integers((n, 1000))
    for groups, result in zip(splits, ranks.run(body, x, check_vma=False), strict=True):
        assert_rows(result, [rank_order_sum(x[group]) for group in groups for _ in group])


@pytest.mark.devices(8)
def test_sum_over_one_axis_keeps_the_other_varying():
    def body(library, x):
        def step(carry, _):
            return lax.pcast(library.psum(carry, "b"), "b", to="varying") % 7, None

        total = library.psum(x, "b")
        assert jax.typeof(total).mat.varying == {"a"}
        looped, _ = lax.scan(lambda carry, _: (carry + library.psum(x, "b"), None), total, length=3)
        chosen = lax.cond(total[0] > 0, lambda: library.psum(2 * x, "b"), lambda: total)
        return looped, chosen, lax.scan(step, x, length=3)[0]

    Ranks(jax.devices()[:8], a=2, b=4).assert_like_lax(body, small_integers((8, 5)))


@pytest.mark.devices(4)
def test_two_meshes_in_one_program():
    flat, square = Ranks(jax.devices()[:4]), Ranks(jax.devices()[:4], a=2, b=2)

    def program(x):
        return flat.map(lambda x: jra.psum(x, "x"))(x), square.map(lambda x: jra.psum(x, "a"))(x)

    x = small_integers((4, 6))
    assert [record.algorithm != "jax.lax" for record in jra.explain(program, flat.put(x))] == [
        True
    ] * 2
    everyone, columns = jax.jit(program)(flat.put(x))
    assert_on_every_rank(everyone, x.sum(0))
    assert_rows(columns, np.tile(x[:2] + x[2:], (2, 1)))
