"""A loss scale, learning rate or weight decay that may differ between the ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from optim_support import (
    assert_close,
    assert_same_on_all_ranks,
    assert_trees_bit_equal,
    kernels_of,
    make_noise,
    make_params,
    with_optax,
)
from support import Ranks

from jax_rocm_ar.optim import distributed_adam

pytestmark = [pytest.mark.devices(4), pytest.mark.filterwarnings("error:jax_rocm_ar")]
PARAMS = make_params({"w": (40,)})


class OneStep:
    """`make` gives an optimizer and a loss scale for a number that each rank has of its own."""

    def __init__(self, make, check_vma=True, **axes):
        self.ranks = ranks = Ranks(jax.devices()[: 2 * max(1, len(axes))], **axes)
        self.noise = make_noise(PARAMS, ranks.count, 1)
        optimizer, _ = make(1.0)
        self.state = optimizer.init(PARAMS, mesh=ranks.mesh)
        specs = P(), optimizer.partition_specs(self.state)

        def step(params, state, noise, own):
            optimizer, scale = make(own[0])
            grads = {"w": noise["w"][0, 0] * (1 if scale is None else scale)}
            return optimizer.step(grads, state, params, loss_scale=scale)

        in_specs = (*specs, ranks.spec, ranks.spec)
        mapped = jax.shard_map(
            step, mesh=ranks.mesh, in_specs=in_specs, out_specs=specs, check_vma=check_vma
        )
        self.compiled = jax.jit(mapped).lower(*self._arguments([1] * ranks.count)).compile()
        self.kernels = sorted(kernels_of(self.compiled))

    def _arguments(self, own):
        return PARAMS, self.state, *self.ranks.put((self.noise, np.float32(own)))

    def __call__(self, *own):
        params, state = self.compiled(*self._arguments(own))
        assert_same_on_all_ranks((params, state.count, state.skipped))
        return params, state

    def expected(self, transform):
        return with_optax(transform, PARAMS, self.noise, pull=0)[0]


@pytest.mark.parametrize(
    ("options", "check_vma", "kernels"),
    [
        ({}, False, ["adam", "inspect"]),
        ({"max_grad_norm": 1e3, "clip_before_reduction": True}, True, ["adam", "inspect"]),
        (
            {"max_grad_norm": 1e3, "grad_transfer_dtype": "float16"},
            True,
            ["adam", "collect", "gather"],
        ),
    ],
)
def test_each_rank_may_have_its_own_loss_scale(options, check_vma, kernels):
    step = OneStep(lambda own: (distributed_adam(0.1, "x", eps=1.0, **options), own), check_vma)
    assert step.kernels == kernels
    tolerance = 1e-4 if "grad_transfer_dtype" in options else 4e-6
    assert_close(step(8, 1000)[0], step.expected(optax.adam(0.1, eps=1.0)), tolerance)
    assert step(8, 0)[1].skipped


@pytest.mark.parametrize(
    ("name", "check_vma", "replicas"),
    [("learning_rate", True, False), ("weight_decay", False, False), ("learning_rate", True, True)],
)
def test_rate_that_differs_skips_the_update_and_an_equal_one_does_not(name, check_vma, replicas):
    rates = {"learning_rate": 0.5, "weight_decay": 0.5}
    axes = {"hosts": 2, "x": 2} if replicas else {}

    def make(own):
        options = {**rates, name: lambda count: own, "eps": 1.0}
        over = "hosts" if replicas else None
        return distributed_adam(axis_name="x", replica_axis_name=over, **options), None

    with pytest.warns(RuntimeWarning, match=f"{name} may differ between the ranks") as caught:
        step = OneStep(make, check_vma, **axes)
    assert caught[0].filename == __file__
    assert {"adam", "gather"} <= set(step.kernels)
    half = step.ranks.count // 2
    params, state = step(*[0.5] * 2 * half)
    assert_close(params, step.expected(optax.adamw(**rates, eps=1.0)))
    assert not state.skipped
    params, state = step(*[0.5] * half, *[0.501] * half)
    assert_trees_bit_equal((params, state._shards), (PARAMS, step.state._shards))
    assert state.skipped and state.count == 0


def test_schedule_that_names_an_axis_is_doubted_without_types():
    def schedule(count):
        return jax.jit(lambda: jnp.float32(1) + lax.axis_index("x"))()

    with pytest.warns(RuntimeWarning, match="learning_rate may differ"):
        step = OneStep(lambda _: (distributed_adam(schedule, "x"), None), check_vma=False)
    assert step(1, 1)[1].skipped


@pytest.mark.parametrize("check_vma", [True, False])
def test_usual_schedule_costs_neither_a_launch_nor_a_warning(check_vma):
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 10, 100)
    optimizer = distributed_adam(schedule, "x", weight_decay=schedule)
    step = OneStep(lambda _: (optimizer, None), check_vma)
    assert step.kernels == ["adam"]
    assert "all-reduce" not in step.compiled.as_text()
