"""The pass puts independent collectives of one group into one launch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import mesh_of, place, put
from jax import lax
from support import Ranks, assert_bits_equal, launches_in, small_integers

import jax_rocm_ar as jra
from jax_rocm_ar._src.planning import combining

APART = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}  # as the pass finds them on a GPU


def launches_of(function, *args, options=APART):
    """Asserts that all collectives move, and that the bits are XLA's."""
    with jra.options(fallback="never"):
        compiled = jax.jit(jra.accelerate(function)).lower(*args).compile(options)
    results, expected = jax.device_get((compiled(*args), jax.jit(function)(*args)))
    jax.tree.map(assert_bits_equal, results, expected)
    return launches_in(compiled), jra.explain(compiled)


@pytest.mark.parametrize("options", [APART, {}], ids=["apart", "combined_by_xla"])
def test_the_gradients_of_a_training_step_share_a_launch(options):
    mesh = mesh_of(data=4)

    def gradients(layers, x):
        def loss(layers, x):
            for index, (w, b) in enumerate(layers):
                with jax.named_scope(f"layer_{index}"):
                    x = x @ w + b
            return x.sum()

        return jax.tree.map(lambda g: place(mesh, g), jax.grad(loss)(layers, x))

    layers = [(small_integers((4, 4), seed=n) % 2, small_integers(4, seed=n)) for n in range(3)]
    x = put(mesh, small_integers((8, 4)), "data")
    count, records = launches_of(gradients, put(mesh, layers), x, options=options)
    assert count == 1 and len(records) >= 5
    assert all(f"in one launch of {len(records)} operands" in record.reason for record in records)
    assert {record.shape for record in records} == {(4, 4), (4,)}
    assert len({record.scope for record in records}) >= 3


@pytest.mark.parametrize(("elements", "launches"), [(4096, 1), (4097, 2)])
def test_on_the_cpu_only_small_operands_share_a_launch(elements, launches):
    ranks = Ranks(jax.devices()[:2])
    function = ranks.map(lambda x, y: (lax.psum(x, "x"), lax.psum(y, "x")))
    rows = ranks.put([small_integers((2, elements), seed=seed) for seed in (0, 1)])
    assert launches_of(function, *rows)[0] == launches


def test_each_operation_and_group_has_its_own_launch():
    ranks = Ranks(jax.devices()[:4], a=2, b=2)

    def body(x, y):
        return [
            [
                lax.psum(v, "a"),
                lax.psum(v + 1, "b"),
                lax.pmax(v, "a"),
                lax.all_gather(v, "a", axis=1, tiled=True),
                lax.psum_scatter(v, "b", scatter_dimension=1, tiled=True),
                lax.all_to_all(v, "a", 0, 1, tiled=True),
                lax.ppermute(v, "b", [(0, 1)]),
            ]
            for v in (x, y)
        ]

    rows = small_integers((4, 2, 6)), small_integers((4, 4, 10), "int32")
    count, records = launches_of(ranks.map(body), *ranks.put(rows))
    assert (count, len(records)) == (7, 14)


def test_chains_are_merged_level_by_level():
    ranks = Ranks(jax.devices()[:2])

    def body(*values):
        for _ in range(3):
            values = [lax.psum(v * lax.axis_index("x"), "x") for v in values]
        return values

    rows = [small_integers((2, size)) for size in (3, 5)]
    count, records = launches_of(ranks.map(body), *ranks.put(rows))
    assert (count, len(records)) == (3, 6)


def test_launches_that_would_wait_for_each_other_are_not_both_made():
    ranks = Ranks(jax.devices()[:2])

    def body(x, y):
        first = lax.all_gather(lax.psum(x, "x") + x, "x")
        return first, lax.psum(jnp.cumsum(lax.all_gather(y, "x").ravel()) + y[0], "x")

    rows = [small_integers((2, size)) for size in (3, 5)]
    count, records = launches_of(ranks.map(body), *ranks.put(rows))
    assert (count, len(records)) == (3, 4)


@pytest.mark.parametrize(("pairs", "left"), [([(0, 0), (1, 1)], 0), ([(1, 1)], 1)])
def test_a_permutation_that_changes_nothing_becomes_a_copy(pairs, left):
    ranks = Ranks(jax.devices()[:2])
    function = ranks.map(lambda x: lax.psum(2 * lax.ppermute(x, "x", pairs), "x") + x)
    _, records = launches_of(function, ranks.put(small_integers((2, 5))))
    assert [record.op for record in records].count("ppermute") == left


def test_a_launch_holds_at_most_4_mib(monkeypatch):
    monkeypatch.setattr(combining, "_CPU_DELAYED_BYTES", 1 << 30)  # as on a GPU
    ranks = Ranks(jax.devices()[:2])
    rows = [np.full((2, 1 << 16), n, np.float32) for n in range(18)]
    count, records = launches_of(ranks.map(lambda *xs: lax.psum(xs, "x")), *ranks.put(rows))
    assert count == 2
    assert sum("16 operands" in record.reason for record in records) == 16
