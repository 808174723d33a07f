"""Every kind of collective is swapped and right, on whichever platform this runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_on_every_rank, assert_rows, random_values, rank_order_sum, small_integers

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler.explain import records_of


def on_kernels(f, *args, **jit_options):
    """The compiled function, and the operations that it has. None is left with XLA."""
    compiled = jax.jit(jra.accelerate(f), **jit_options).lower(*args).compile()
    records = records_of(compiled)
    assert records and all(record.algorithm != "jax.lax" for record in records), records
    return compiled, {record.op for record in records}


def sharded(ranks, array, *spec):
    sharding = NamedSharding(ranks.mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def test_calls_of_jax_lax_are_swapped(some_ranks):
    n = some_ranks.count

    def body(x):
        ring = [(rank, (rank + 1) % n) for rank in range(n)]
        return (
            lax.psum(x, "x"),
            lax.pmax(x, "x"),
            lax.pmin(x.astype(jnp.int8), "x"),
            lax.all_gather(x, "x", axis=1, tiled=True),
            lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "x", 1, 0, tiled=True),
            lax.ppermute(x.T, "x", ring),
            lax.ppermute(x, "x", [(0, 1)]),
        )

    x = small_integers((n, 3, 5 * n))
    compiled, ops = on_kernels(some_ranks.map(body), some_ranks.put(x))
    assert ops == {"psum", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "ppermute"}
    total, most, least, gathered, scattered, exchanged, passed, one = compiled(some_ranks.put(x))
    assert_on_every_rank(total, x.sum(0))
    assert_on_every_rank(most, x.max(0))
    assert_on_every_rank(least, x.min(0).astype(np.int8))
    assert_on_every_rank(gathered, np.concatenate(x, axis=1))
    assert_rows(scattered, np.split(x.sum(0), n, axis=1))
    assert_rows(exchanged, np.split(np.concatenate(x), n, axis=1))
    assert_rows(passed, np.roll(x, 1, axis=0).transpose(0, 2, 1))
    assert_rows(one, [x[0] * (rank == 1) for rank in range(n)])


def test_collectives_that_xla_inserts_are_swapped(some_ranks):
    n = some_ranks.count
    a, b, c = (small_integers((2 * n, 3 * n), seed=seed) for seed in range(3))

    def place(x, *spec):
        return lax.with_sharding_constraint(x, NamedSharding(some_ranks.mesh, P(*spec)))

    def f(a, b, c):
        stack = jnp.stack([a, 2 * a] * n, axis=2).transpose(0, 2, 1)
        return a.sum(1), place(stack.sum(2), "x"), place(b), place(c, None, "x"), jnp.roll(c, 1, 0)

    args = sharded(some_ranks, a, None, "x"), *(sharded(some_ranks, x, "x") for x in (b, c))
    compiled, ops = on_kernels(f, *args)
    assert ops >= {"psum", "all_gather", "all_to_all", "ppermute"}
    assert "psum_scatter" in ops or jax.default_backend() == "cpu"
    expected = a.sum(1), np.stack([a.sum(1), 2 * a.sum(1)] * n, axis=1), b, c, np.roll(c, 1, 0)
    for result, wanted in zip(compiled(*args), expected, strict=True):
        assert_rows(result, wanted)


def test_loops_and_conditionals_sum_bfloat16_in_rank_order(some_ranks):
    def body(xs):
        def step(count, x):
            total = lax.cond(count % 2, lambda: lax.psum(x, "x"), lambda: lax.pmax(x, "x"))
            return count + 1, total

        return lax.scan(step, 0, xs)[1]

    xs = random_values((some_ranks.count, 4, 600), "bfloat16")
    compiled, _ = on_kernels(some_ranks.map(body), some_ranks.put(xs))
    expected = [rank_order_sum(xs[:, i]) if i % 2 else xs[:, i].max(0) for i in range(4)]
    assert_on_every_rank(compiled(some_ranks.put(xs)), np.stack(expected))


def test_arguments_and_results_keep_their_layouts(some_ranks):
    def column_major(*spec):
        return Format(Layout((1, 0)), NamedSharding(some_ranks.mesh, P(*spec)))

    x = small_integers((3 * some_ranks.count, 5))
    turned = jax.jit(lambda x: x + 1, out_shardings=column_major("x"))(some_ranks.put(x))
    compiled, _ = on_kernels(lambda x: 2 * x, turned, out_shardings=column_major())
    result = compiled(turned)
    assert result.format.layout.major_to_minor == (1, 0)
    assert_rows(result, 2 * (x + 1))


def test_a_donated_argument_is_updated_in_place_or_the_user_is_told(some_ranks, recwarn):
    def f(cache, x):
        return cache.at[:, 3].set(x.sum(0))

    x = small_integers((some_ranks.count, some_ranks.count))
    # Computed, because on the CPU an array from NumPy may borrow memory that it cannot donate.
    cache = 0 * some_ranks.put(np.ones((some_ranks.count, 4096), np.float32))
    addresses = [shard.data.unsafe_buffer_pointer() for shard in cache.addressable_shards]
    compiled, _ = on_kernels(f, cache, some_ranks.put(x), donate_argnums=0)
    result = compiled(cache, some_ranks.put(x))
    assert_rows(result, np.outer(x.sum(0), np.arange(4096) == 3))
    in_place = addresses == [s.data.unsafe_buffer_pointer() for s in result.addressable_shards]
    told = any("copies its donated arguments" in str(warning.message) for warning in recwarn)
    assert (in_place, told) == ((True, False) if jax.__version_info__ >= (0, 11) else (False, True))
