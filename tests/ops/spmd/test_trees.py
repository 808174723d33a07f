"""The leaves of a pytree share launches, and have the bits that each would have alone."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    assert_bits_equal,
    assert_on_every_rank,
    extension,
    is_direct,
    launches_in,
    local,
    random_values,
    rank_order_sum,
    round_bytes,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra

DTYPES = ("float32", "bfloat16", "int32", "float16", "int8")


def mixed(ranks, count, make=random_values):
    """From a few bytes to some words, most of them not whole."""
    shapes = [(1 + n % 3, ranks.count * (1 + n * n % 67)) for n in range(count)]
    return [make((ranks.count, *shape), DTYPES[n % 5], seed=n) for n, shape in enumerate(shapes)]


def test_every_algorithm_sums_a_tree_in_rank_order_in_one_launch(ranks):
    names = [name for name in jra.algorithms("psum") if not is_direct(name)]
    longest = max(round_bytes(extension(), name) for name in names)
    tree = [*mixed(ranks, 6), random_values((ranks.count,), "float32")]
    # Some rounds begin and end inside a leaf, also for a slice of two-shot.
    tree[3:3] = [random_values((ranks.count, longest // 2 + 5), "float32", seed) for seed in (1, 2)]

    def body(tree):
        return [with_algorithm(name, jra.psum, tree, "x") for name in names]

    compiled = ranks.compile(body, tree)
    assert launches_in(compiled) == len(names)
    assert [record.algorithm for record in jra.explain(compiled)].count(names[0]) == len(tree)
    for sums in compiled(ranks.put(tree)):
        for result, leaf in zip(sums, tree, strict=True):
            assert_on_every_rank(result, rank_order_sum(leaf))


@pytest.mark.parametrize("transport", ["packets", "bulk"])
def test_every_operation_takes_a_tree_in_one_launch(some_ranks, transport):
    ranks = some_ranks
    shift = [(rank, rank + 1) for rank in range(ranks.count - 1)]

    def body(library, tree):
        with jra.options(algorithm=transport):
            return (
                library.pmax(tree, "x"),
                library.all_gather(tree, "x", axis=1, tiled=True),
                library.all_gather(tree, "x"),
                library.psum_scatter(tree, "x", scatter_dimension=1, tiled=True),
                library.all_to_all(tree, "x", 1, 0, tiled=True),
                library.ppermute(tree, "x", shift),
            )

    tree = mixed(ranks, 5, small_integers)
    ranks.assert_like_lax(body, tree)
    assert launches_in(ranks.compile(functools.partial(body, jra), tree)) == 6


def test_broadcast_takes_a_tree_in_one_launch(some_ranks):
    tree = mixed(some_ranks, 5)
    compiled = some_ranks.compile(lambda tree: jra.pbroadcast(tree, "x", 1), tree)
    assert launches_in(compiled) == 1
    for result, leaf in zip(compiled(some_ranks.put(tree)), tree, strict=True):
        assert_on_every_rank(result, leaf[1])


def test_a_tree_past_the_limits_of_a_launch_takes_several(some_ranks):
    many = [random_values((some_ranks.count, 3), "float32", seed) for seed in range(65)]
    names = [*DTYPES, "uint8", "int16", "uint16", "uint32"]
    diverse = [small_integers((some_ranks.count, 3), name) for name in names]
    large = [random_values((some_ranks.count, size), "float32") for size in (3, 65537, 3)]
    for tree in many, diverse, large:
        compiled = some_ranks.compile(lambda tree: jra.pmax(tree, "x"), tree)
        assert launches_in(compiled) == 2
        for result, leaf in zip(compiled(some_ranks.put(tree)), tree, strict=True):
            assert_on_every_rank(result, leaf.max(0))


def test_a_leaf_may_appear_twice_and_be_needed_afterwards(some_ranks):
    x = random_values((some_ranks.count, 100), "float32")
    (first, second, size), kept = some_ranks.run(lambda x: (jra.psum((x, x, 1), "x"), x), x)
    assert_on_every_rank(first, rank_order_sum(x))
    assert_on_every_rank(second, rank_order_sum(x))
    assert_on_every_rank(size, np.int32(some_ranks.count))
    assert_bits_equal(local(kept), local(some_ranks.put(x)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_derivatives_and_loops_keep_a_tree_together(some_ranks, check_vma):
    def body(library, tree):
        def loss(tree):
            gathered = library.all_gather(tree, "x")
            return sum(jnp.sum(leaf * leaf) for leaf in gathered)

        def step(tree, _):
            return jax.grad(loss)(tree), None

        return lax.scan(step, tree, length=2)[0]

    tree = [small_integers((some_ranks.count, size), seed=size) for size in (3, 40, 7)]
    some_ranks.assert_like_lax(body, tree, check_vma=check_vma)
    ours = functools.partial(body, jra)
    assert launches_in(some_ranks.compile(ours, tree, check_vma=check_vma)) == 2


def test_every_algorithm_sums_a_tree_that_a_loop_carries_in_place(ranks):
    names = [name for name in jra.algorithms("psum") if not is_direct(name)]
    longest = max(round_bytes(extension(), name) for name in names)
    tree = [random_values((ranks.count, n), "int32", n) for n in (1, 1037, longest // 2 + 5, 64)]

    def twice(name, tree):
        return lax.fori_loop(0, 2, lambda _, x: with_algorithm(name, jra.psum, x, "x"), tree)

    compiled = ranks.compile(lambda tree: [twice(n, tree) for n in names], tree, check_vma=False)
    assert launches_in(compiled) == len(names)
    assert len(re.findall(r'_psum".*output_to_operand_aliasing', compiled.as_text())) == len(names)
    for sums in compiled(ranks.put(tree)):
        for result, leaf in zip(sums, tree, strict=True):
            assert_on_every_rank(result, rank_order_sum(leaf) * np.int32(ranks.count))


def test_calls_of_one_tree_that_depend_on_each_other_stay_apart(some_ranks):
    """Without types for what varies, the transpose of a sum is another sum."""

    def body(library, tree):
        return jax.grad(lambda tree: sum(jnp.sum(y * y) for y in library.psum(tree, "x")))(tree)

    tree = [small_integers((some_ranks.count, size), seed=size) for size in (3, 40)]
    some_ranks.assert_like_lax(body, tree, check_vma=False)
    ours = functools.partial(body, jra)
    assert launches_in(some_ranks.compile(ours, tree, check_vma=False)) == 2
