"""Each option against Optax, on the kernels and on jax.lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optim_support import (
    Training,
    assert_close,
    assert_trees_bit_equal,
    is_matrix,
    make_noise,
    make_params,
    mean_over_ranks,
    steps_of,
    with_optax,
)
from support import Ranks

from jax_rocm_ar.optim import distributed_adam, distributed_lamb

pytestmark = pytest.mark.devices(3)
RATE = 0.01
STEPS = 7
# Adam hardly notices the scale of its gradients, unless eps is as large as they are.
SHARED = dict(eps=0.5, weight_decay=0.1, mask=is_matrix)
ADAMW, LAMB = optax.adamw(RATE, **SHARED), optax.lamb(RATE, **SHARED)
adam = functools.partial(distributed_adam, RATE, "x", **SHARED)
lamb = functools.partial(distributed_lamb, RATE, "x", **SHARED)
both_paths = pytest.mark.parametrize("on_lax", [False, True], ids=["kernels", "lax"])


@pytest.fixture
def three():
    return Ranks(jax.devices()[:3])


def clipped(transform, limit=3.0):
    return optax.chain(optax.clip_by_global_norm(limit), transform)


def sum_over_ranks(grads):
    return jax.tree.map(lambda g: g.sum(0), grads)


def clipped_on_each_rank(grads):
    clip = optax.clip_by_global_norm(3.0)
    return mean_over_ranks(jax.vmap(lambda own: clip.update(own, ())[0])(grads))


def without_bias_correction():
    def update(grads, state, params):
        mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[0], grads)
        nu = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state[1], grads)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 0.5), mu, nu), (mu, nu)

    moments = optax.GradientTransformation(lambda p: (optax.tree.zeros_like(p),) * 2, update)
    return optax.chain(moments, optax.add_decayed_weights(0.1, is_matrix), optax.scale(-RATE))


SCHEDULES = dict(b1=0.5, b2=0.8, eps_root=0.1, weight_decay=optax.linear_schedule(0.5, 0, STEPS))
SUMMED_STEPS = optax.MultiSteps(clipped(LAMB), 2, use_grad_mean=False)
CASES = {
    "schedules": (
        distributed_adam(optax.linear_schedule(0, 0.1, STEPS), "x", **SCHEDULES),
        optax.adamw(optax.linear_schedule(0, 0.1, STEPS), **SCHEDULES),
    ),
    "coupled_decay": (
        adam(decoupled_weight_decay=False),
        optax.chain(optax.add_decayed_weights(0.1, is_matrix), optax.adam(RATE, eps=0.5)),
    ),
    "no_bias_correction": (adam(bias_correction=False), without_bias_correction()),
    "summed": (adam(average_grads=False), ADAMW, sum_over_ranks),
    "clipped": (adam(max_grad_norm=3.0), clipped(ADAMW)),
    "clipped_in_small_buckets": (lamb(max_grad_norm=3.0, bucket_bytes=256), clipped(LAMB)),
    "clipped_before": (
        adam(max_grad_norm=3.0, clip_before_reduction=True, bucket_bytes=256),
        ADAMW,
        clipped_on_each_rank,
    ),
    "accumulated": (adam(accumulation_steps=3), optax.MultiSteps(ADAMW, 3)),
    "accumulated_summed_clipped": (
        lamb(accumulation_steps=2, average_grads=False, max_grad_norm=3.0),
        SUMMED_STEPS,
        sum_over_ranks,
    ),
    "trust_ratio_of_decayed": (
        lamb(trust_ratio="decayed"),
        optax.chain(
            optax.scale_by_adam(eps=0.5),
            optax.add_decayed_weights(0.1, is_matrix),
            optax.masked(optax.scale_by_trust_ratio(), is_matrix),
            optax.scale(-RATE),
        ),
    ),
}


@both_paths
@pytest.mark.parametrize("case", CASES)
def test_option_matches_optax(three, case, on_lax):
    optimizer, transform, *reduce = CASES[case]
    params = make_params()
    noise = make_noise(params, 3, STEPS)
    ours, _ = Training(three, optimizer, on_lax=on_lax)(params, noise)
    assert_close(
        ours, with_optax(transform, params, noise, reduce=[*reduce, mean_over_ranks][0])[0]
    )


def test_gradient_below_the_limit_is_not_clipped_and_its_norm_is_reported(three):
    params = make_params()
    noise = make_noise(params, 3, 1)
    ours, state = Training(three, adam(max_grad_norm=1e3), pull=0)(params, noise)
    assert_close(ours, with_optax(ADAMW, params, noise, pull=0)[0])
    assert_close(state.grad_norm, optax.tree.norm(mean_over_ranks(noise)))


@both_paths
@pytest.mark.parametrize(("make", "transform"), [(adam, ADAMW), (lamb, LAMB)], ids=["adam", "lamb"])
def test_parameters_can_stay_sharded(three, make, transform, on_lax):
    params = make_params()
    noise = make_noise(params, 3, STEPS)
    training = Training(three, make(gather_params=False), on_lax=on_lax, gathers=True)
    assert_close(training(params, noise)[0], with_optax(transform, params, noise)[0])


@both_paths
def test_narrow_parameters_follow_float32_masters(three, on_lax):
    """Each dtype has its own bucket. A step is smaller than bfloat16 can hold."""
    params = {dtype: make_params(dtype=dtype) for dtype in ("bfloat16", "float16", "float32")}
    noise = make_noise(params, 3, STEPS)
    optimizer = distributed_lamb(1e-4, "x", **SHARED)
    ours, state = Training(three, optimizer, on_lax=on_lax, pull=0)(params, noise)
    masters, _ = optimizer.to_optax(state, ours)
    assert_close(masters, with_optax(optax.lamb(1e-4, **SHARED), params, noise, pull=0)[0])
    assert_trees_bit_equal(ours, jax.tree.map(lambda m, p: m.astype(p.dtype), masters, params))


@both_paths
@pytest.mark.parametrize(("grads", "weights"), [("bfloat16", "float16"), ("float16", "bfloat16")])
def test_transfers_round_to_their_dtypes(three, grads, weights, on_lax):
    params = make_params()
    noise = make_noise(params, 3, STEPS)
    optimizer = adam(grad_transfer_dtype=grads, param_transfer_dtype=weights)
    ours, state = Training(three, optimizer, on_lax=on_lax, pull=0)(params, noise)
    masters, _ = optimizer.to_optax(state, ours)
    rounded = jax.tree.map(lambda x: x.astype(jnp.dtype(grads)), noise)
    assert_close(masters, with_optax(ADAMW, params, rounded, pull=0)[0], 5e-7)
    travelled = jax.tree.map(lambda m: np.asarray(m).astype(weights).astype("float32"), masters)
    assert_trees_bit_equal(ours, travelled)


@both_paths
@pytest.mark.parametrize(
    ("make", "transform", "dtype"), [(adam, ADAMW, "bfloat16"), (lamb, LAMB, "float16")]
)
def test_moments_can_be_narrow(three, make, transform, dtype, on_lax):
    params = make_params()
    noise = make_noise(params, 3, 2)
    ours, state = Training(three, make(state_dtype=dtype), on_lax=on_lax)(params, noise)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {dtype}
    tolerance = 4 * RATE * float(jnp.finfo(dtype).eps)
    assert_close(ours, with_optax(transform, params, noise)[0], tolerance)


GUARDED = {
    "adam": (adam(bucket_bytes=256), ADAMW, 1),
    "clipped_lamb": (lamb(max_grad_norm=3.0), clipped(LAMB), 1),
    "accumulated": (adam(accumulation_steps=2), optax.MultiSteps(ADAMW, 2), 2),
}


@both_paths
@pytest.mark.parametrize("case", GUARDED)
def test_one_bad_gradient_skips_the_update_on_all_ranks(three, case, on_lax):
    optimizer, transform, steps = GUARDED[case]
    params = make_params()
    noise = make_noise(params, 3, 2 * steps)
    scaled = jax.tree.map(lambda x: x * 1024, noise)
    training = Training(three, optimizer, on_lax=on_lax, pull=0, loss_scale=1024.0)
    before, state = training(params, steps_of(scaled, 0, steps))
    for rank, leaf, value in [(0, "scalar", np.nan), (2, "bias", np.inf), (1, "matrix", -np.inf)]:
        bad = jax.tree.map(np.copy, steps_of(scaled, 0, steps))
        bad[leaf][rank, :1].reshape(-1)[-1] = value
        after, state = training(before, bad, state)
        assert (bool(state.skipped), int(state.count)) == (True, 1)
        assert_trees_bit_equal(after, before)
    ours, state = training(after, steps_of(scaled, steps, 2 * steps), state)
    assert (bool(state.skipped), int(state.count)) == (False, 2)
    assert_close(ours, with_optax(transform, params, noise, pull=0)[0])


@both_paths
def test_float16_overflows_in_a_transfer_are_skipped_and_those_of_a_sum_do_not_occur(three, on_lax):
    params = make_params({"w": (40,)})
    optimizer = adam(grad_transfer_dtype=jnp.float16)
    training = Training(three, optimizer, on_lax=on_lax, pull=0, loss_scale=60000.0)
    ones = {"w": np.ones((3, 1, 40), np.float32)}
    assert training(params, {"w": ones["w"] * 70000})[1].skipped
    ours, state = training(params, {"w": ones["w"] * 60000})
    assert not state.skipped
    assert_close(ours, with_optax(ADAMW, params, ones, pull=0)[0])


REPLICATED = {
    "adam": (adam, dict(bucket_bytes=64), ADAMW),
    "clipped_lamb": (lamb, dict(max_grad_norm=3.0, bucket_bytes=256), clipped(LAMB)),
    "accumulated": (adam, dict(accumulation_steps=2), optax.MultiSteps(ADAMW, 2)),
}


@pytest.mark.devices(6)
@pytest.mark.parametrize(
    ("case", "on_lax"), [*((case, False) for case in REPLICATED), ("clipped_lamb", True)]
)
def test_state_is_sharded_over_one_axis_and_replicated_over_another(case, on_lax):
    make, options, transform = REPLICATED[case]
    ranks = Ranks(jax.devices()[:6], x=3, hosts=2)
    params = make_params()
    noise = make_noise(params, 6, 4)
    training = Training(
        ranks, make(replica_axis_name="hosts", **options), on_lax=on_lax, loss_scale=1.0
    )
    ours, state = training(params, noise)
    assert_close(ours, with_optax(transform, params, noise)[0])
    noise["bias"][5] = np.nan
    after, state = training(ours, noise, state)
    assert state.skipped
    assert_trees_bit_equal(after, ours)


@pytest.mark.devices(6)
def test_state_can_be_sharded_over_axes_in_any_order_beside_one_of_size_one():
    ranks = Ranks(jax.devices()[:6], a=2, b=3, c=1)
    params = make_params()
    noise = make_noise(params, 6, 3)
    optimizer = distributed_lamb(RATE, ("b", "a"), replica_axis_name="c", **SHARED)
    ours, state = Training(ranks, optimizer)(params, noise)
    assert_close(optimizer.to_optax(state, ours), with_optax(LAMB, params, noise))
