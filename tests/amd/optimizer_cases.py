"""Optimizer steps for the stand-in, with the kernels that each must launch."""

import dataclasses
import functools

import jax
import numpy as np
import optax
from optim_support import (
    SHAPES,
    Training,
    assert_close,
    assert_trees_bit_equal,
    is_matrix,
    make_noise,
    make_params,
    with_optax,
)
from support import Ranks

import jax_rocm_ar as jra

STEPS = 2
_SHARED = dict(eps=0.5, weight_decay=0.1, mask=is_matrix)
# A block's eight waves take that many elements of a shard in a round.
_ROUND = 8 * 1024


@dataclasses.dataclass(frozen=True)
class OptimizerCase:
    name: str
    passes: tuple[str, ...]  # of one step, as the kernels are named
    options: dict = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    skips: bool = False  # whether a step with an infinite gradient comes first

    def __str__(self):
        return self.name

    @property
    def kernels(self):
        return [f"BucketPass {name} Bulk" for name in self.passes]

    @property
    def is_lamb(self):
        return "LambMoments" in self.passes

    def transform(self):
        transform = (optax.lamb if self.is_lamb else optax.adamw)(0.01, **_SHARED)
        if limit := self.options.get("max_grad_norm"):
            transform = optax.chain(optax.clip_by_global_norm(limit), transform)
        return optax.MultiSteps(transform, self.options.get("accumulation_steps", 1))


_LAMB = ("LambMoments", "LambWeights")
CASES = [
    OptimizerCase("adam", ("Adam",)),
    OptimizerCase("lamb", _LAMB),
    OptimizerCase(
        "bfloat16-accumulated-clipped",
        ("Collect", *_LAMB),
        dict(accumulation_steps=2, max_grad_norm=1.0, param_transfer_dtype="float32"),
        "bfloat16",
    ),
    OptimizerCase(
        "float16-guarded-sharded",
        ("Inspect", "Adam", "GatherWeights"),
        dict(gather_params=False),
        "float16",
        skips=True,
    ),
]
KERNELS = {kernel for case in CASES for kernel in case.kernels}


def check(hip, case, count, long, seed):
    """With `long`, each of two blocks takes two whole rounds and part of a third."""
    jra.init(timeout=100)
    ranks = Ranks(jax.devices()[:count])
    params = make_params({**SHAPES, "long": (count, 4 * _ROUND + 1 if long else 1029)}, case.dtype)
    noise = finite = make_noise(params, count, STEPS)
    if case.skips:
        noise = jax.tree.map(lambda x: np.concatenate([x[:, :1], x], axis=1), finite)
        noise["bias"][-1, 0, -1] = np.inf
    make = jra.optim.distributed_lamb if case.is_lamb else jra.optim.distributed_adam
    optimizer = make(0.01, "x", **_SHARED, **case.options)
    pull = 0.25 if case.dtype == "float32" else 0
    training = Training(
        ranks,
        optimizer,
        pull=pull,
        gathers="GatherWeights" in case.passes,
        loss_scale=1.0 if case.skips else None,
    )
    training.arguments(params, noise)
    training.compiled = functools.partial(_watched, hip, training.compiled, case, seed)
    result, state = training(params, noise)

    masters, _ = optimizer.to_optax(state, result)
    assert_close(masters, with_optax(case.transform(), params, finite, pull=pull)[0])
    assert_trees_bit_equal(result, jax.tree.map(lambda m: m.astype(case.dtype), masters))
    jra.check()


def _watched(hip, compiled, case, seed, params, state, noise):
    devices = len(noise["bias"].addressable_shards)
    expected = case.kernels * (STEPS + case.skips)
    hip.seed(seed, devices, len(expected))
    results, launches = hip.run(compiled, params, state, noise)
    assert sorted(launch.kernel for launch in launches) == sorted(expected * devices), launches
    assert {(launch.blocks, launch.threads) for launch in launches} == {(2, 512)}
    return results
