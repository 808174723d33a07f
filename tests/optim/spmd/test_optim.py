"""The distributed optimizers' kernels, on whatever devices there are."""

import jax
import numpy as np
import optax
import pytest
from optim_support import (
    SHAPES,
    Training,
    assert_close,
    assert_infinite_weights_stay,
    assert_trees_bit_equal,
    is_matrix,
    make_noise,
    make_params,
    replicated,
    with_optax,
)
from support import run_into_fault

import jax_rocm_ar as jra
from jax_rocm_ar._src.runtime.exchange import Exchange
from jax_rocm_ar.optim import distributed_adam, distributed_lamb

SCHEDULE = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 10, 100)
DECAY = dict(weight_decay=0.1, mask=is_matrix)
PAIRS = {"adam": (distributed_adam, optax.adamw), "lamb": (distributed_lamb, optax.lamb)}


@pytest.mark.parametrize("name", PAIRS)
def test_hundred_steps_match_optax(ranks, name):
    ours, theirs = (
        make(SCHEDULE, *axis, **DECAY) for make, axis in zip(PAIRS[name], ["x", ""], strict=True)
    )
    params = make_params()
    noise = make_noise(params, ranks.count, 100)
    result, state = Training(ranks, ours, check_vma=ranks.count % 4 != 0)(params, noise)
    assert_close(result, with_optax(theirs, params, noise)[0])
    assert int(state.count) == 100


def test_large_leaves_take_many_rounds_and_repeat_their_bits(some_ranks):
    """Each block of a GPU gets several chunks. The largest leaf is reduced twice."""
    rows = 61 if jax.default_backend() == "cpu" else 1201
    params = make_params({**SHAPES, "large": (rows, 4099), "whole": (64, 1024)})
    noise = make_noise(params, some_ranks.count, 2)
    options = dict(eps=1e-3, **DECAY)
    optimizer = distributed_lamb(0.01, "x", max_grad_norm=1.0, bucket_bytes=1 << 17, **options)
    training = Training(some_ranks, optimizer)
    result, state = training(params, noise)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.01, **options))
    assert_close(result, with_optax(transform, params, noise)[0])
    again, other = training(params, noise)
    assert_trees_bit_equal((again, other.grad_norm), (result, state.grad_norm))


def test_narrow_types_with_a_skipped_step_and_sharded_parameters(some_ranks):
    shapes = {**SHAPES, "odd": (3, 1367)}
    params = {dtype: make_params(shapes, dtype) for dtype in ("bfloat16", "float16")}
    noise = make_noise(params, some_ranks.count, 4)
    finite = jax.tree.map(lambda x: x[:, [0, 1, 3]], noise)
    noise["float16"]["odd"][-1, 2, -1, -1] = float("inf")
    optimizer = distributed_adam(0.01, "x", eps=0.5, gather_params=False, **DECAY)
    training = Training(some_ranks, optimizer, pull=0, gathers=True, loss_scale=1.0)
    result, state = training(params, noise)
    masters, _ = optimizer.to_optax(state)
    assert_close(
        masters, with_optax(optax.adamw(0.01, eps=0.5, **DECAY), params, finite, pull=0)[0]
    )
    assert_trees_bit_equal(result, jax.tree.map(lambda m, p: m.astype(p.dtype), masters, params))


def test_gradients_and_parameters_can_be_slices_of_other_arrays(some_ranks):
    """XLA's GPU compiler may fuse a call with the slices around it, and point into their arrays."""
    optimizer = distributed_adam(0.01, "x", eps=0.5)
    params = make_params({"aligned": (1024,), "odd": (1023,)})
    noise = make_noise(params, some_ranks.count, 3)
    state = optimizer.init(params, mesh=some_ranks.mesh)
    whole = jax.sharding.PartitionSpec()

    def step(carry, grads):
        params, state = optimizer.step(grads, carry[1], carry[0])
        return (params, state), params

    def history(stacked, state, noise):
        first, own = (jax.tree.map(lambda x, i=i: x[i], t) for i, t in [(1, stacked), (0, noise)])
        (_, state), later = jax.lax.scan(step, (first, state), own)
        return optimizer.step(
            jax.tree.map(lambda x: x[2], own), state, jax.tree.map(lambda x: x[2], later)
        )[0], later

    specs = whole, optimizer.partition_specs(state), some_ranks.spec
    mapped = jax.shard_map(history, mesh=some_ranks.mesh, in_specs=specs, out_specs=whole)
    stacked = replicated(some_ranks, jax.tree.map(lambda p: np.stack([-p, p]), params))
    with jra.options(fallback="never"):
        last, later = jax.jit(mapped)(stacked, state, some_ranks.put(noise))
    for count, ours in [(3, jax.tree.map(lambda x: np.asarray(x)[2], later)), (4, last)]:
        taken = jax.tree.map(lambda x, count=count: x[:, [0, 1, 2, 2][:count]], noise)
        assert_close(ours, with_optax(optax.adam(0.01, eps=0.5), params, taken, pull=0)[0])


@pytest.mark.parametrize("make", [distributed_adam, distributed_lamb])
def test_infinite_weight_that_is_not_decayed_stays(some_ranks, make):
    assert_infinite_weights_stay(some_ranks, make)


@pytest.mark.launched
@pytest.mark.usefixtures("restarted")
def test_constant_rate_that_differs_between_processes_is_a_fault(some_ranks):
    params = make_params({"w": (70,)})
    training = Training(some_ranks, distributed_adam(0.5 + jax.process_index(), "x"))
    arguments = training.arguments(params, make_noise(params, some_ranks.count, 1))
    message, _ = run_into_fault(lambda: [training.compiled(*arguments)[0]["w"]])
    # A process that only hears of a fault does not know the calls that met.
    assert any("learning_rate=" in each for each in Exchange("rates").gather(message, seconds=100))


@pytest.mark.launched
def test_processes_save_together_and_restore_what_they_saved(some_ranks, tmp_path):
    folder = Exchange("checkpoints").gather(str(tmp_path), seconds=100)[0]
    optimizer = distributed_adam(0.01, "x")
    params = make_params(dtype="bfloat16")
    params, state = Training(some_ranks, optimizer)(params, make_noise(params, some_ranks.count, 2))
    optimizer.save(folder, 2, state, params)
    *restored, step = optimizer.restore(folder, params)
    assert step == 2
    assert_trees_bit_equal(*jax.tree.map(local_part, (restored, [params, state])))


def local_part(array):
    return array.addressable_data(0)


@pytest.mark.usefixtures("restarted")
@pytest.mark.parametrize("make", [distributed_adam, distributed_lamb])
def test_step_that_one_rank_leaves_out_fails_and_is_not_saved(some_ranks, make, tmp_path):
    """The fault makes the norm NaN, which must not pass for a step that is merely skipped."""
    optimizer = make(0.1, "x", max_grad_norm=1.0)
    params = replicated(some_ranks, make_params({"w": (70, 71), "b": (3,)}, "bfloat16"))
    state = optimizer.init(params)
    specs = jax.sharding.PartitionSpec(), optimizer.partition_specs(state)

    def body(params, state):
        def step():
            return optimizer.step(params, state, params, loss_scale=1.0)

        return jax.lax.cond(jax.lax.axis_index("x") == 1, lambda: (params, state), step)

    mapped = jax.shard_map(
        body, mesh=some_ranks.mesh, in_specs=specs, out_specs=specs, check_vma=False
    )
    with jra.options(fallback="never"):
        program = jax.jit(mapped).lower(params, state).compile()
    jra.init(timeout=0.5)
    message, results = run_into_fault(
        lambda: [x for x in jax.tree.leaves(program(params, state)) if x.ndim]
    )
    assert "optimizer pass 'collect' of 4973 bfloat16 parameters over 'x' at test_optim" in message
    if results and jax.process_count() > 1 and jax.process_index() != 1:
        assert all(np.isnan(result.astype(np.float32)).all() for result in results)
    with pytest.raises(jra.CollectiveError):
        optimizer.save(tmp_path, 1, state, params)
    assert not list(tmp_path.iterdir())
