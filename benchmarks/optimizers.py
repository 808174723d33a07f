"""A step of the distributed optimizers, beside pmean with Optax, and themselves on jax.lax.

All but "adamw-jit" are under shard_map. Runs alone or under `jax-rocm-ar launch`. Needs the `optim`
extra.
"""

import argparse
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import results
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import jax_rocm_ar as jra
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._ranks import AXIS, Ranks

RATE, DECAY, CLIP = 1e-3, 0.1, 1.0
WHOLE, BY_RANK = PartitionSpec(), PartitionSpec(AXIS)
SCALE = 1024.0


@dataclasses.dataclass(frozen=True)
class Case:
    distributed: Any = jra.optim.distributed_adam
    plain: Any = optax.adamw
    clip: float | None = None
    loss_scale: float | None = None
    accumulation_steps: int = 1
    dtype: str = "float32"
    under_jit: bool = False


OPTIMIZERS = {
    "adamw": Case(),
    "adamw-jit": Case(under_jit=True),
    "adamw-clipped": Case(clip=CLIP),
    "adamw-scaled": Case(loss_scale=SCALE),
    "adamw-accumulated": Case(accumulation_steps=2),
    "adamw-bfloat16": Case(dtype="bfloat16"),
    "lamb": Case(jra.optim.distributed_lamb, optax.lamb),
}
LABELS = ("ours", "pmean + Optax", "ours on jax.lax")
Update = Callable[[Any, Any, Any], tuple[Any, Any]]


def transformer_shapes(parameters: float, layers: int) -> list[tuple[int, ...]]:
    """Ten leaves a layer: four matrices, their biases and two norms."""
    d = max(1, round((parameters / layers / 12) ** 0.5))
    matrices = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    return [*matrices, *(shape[1:] for shape in matrices), (d,), (d,)] * layers


class Model:
    def __init__(self, ranks: Ranks, shapes: list[tuple[int, ...]], steps: int, case: Case) -> None:
        self.ranks, self.steps, self.case = ranks, steps, case

        def waves(phase: Any) -> list[jax.Array]:
            """Random numbers would take longer to compile than all the rest."""
            distinct = {s: jnp.arange(np.prod(s), dtype=jnp.float32).reshape(s) for s in shapes}
            return [jnp.sin(distinct[shape] + phase).astype(case.dtype) for shape in shapes]

        self.new_params = self.mapped(lambda: waves(0), (), WHOLE)
        self.grads = self.mapped(lambda: waves(1 + lax.axis_index(AXIS) / 8), (), BY_RANK)()

    def mapped(self, body: Any, in_specs: Any, out_specs: Any, **options: Any) -> Any:
        specs = dict(in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return jax.jit(jax.shard_map(body, mesh=self.ranks.mesh, **specs), **options)

    def compile(self, update: Update, state: Any, state_specs: Any) -> "Contender":
        def loop(carry: Any, grads: Any) -> Any:
            def step(_: Any, carry: Any) -> Any:
                # Or XLA would reduce the same gradients once, ahead of the loop.
                (params, state), fresh = lax.optimization_barrier(carry)
                return update(fresh, state, params), fresh

            return lax.fori_loop(0, self.steps, step, (carry, grads))

        specs = ((WHOLE, state_specs), BY_RANK)
        arguments = (self.new_params(), state), jax.tree.map(jnp.copy, self.grads)
        program = self.mapped(loop, specs, specs, donate_argnums=(0, 1))
        if self.case.under_jit:
            shardings = jax.tree.map(lambda x: x.sharding, arguments)
            program = jax.jit(loop, donate_argnums=(0, 1), out_shardings=shardings)
        return Contender(program.lower(*arguments).compile(), arguments)


class Contender:
    """Keeps its own arrays, and gives them to each run by donation."""

    def __init__(self, compiled: Any, arguments: Any) -> None:
        self.compiled, self.arguments = compiled, arguments

    def __call__(self, _: Any = None) -> jax.Array:
        self.arguments = self.compiled(*self.arguments)
        return self.params[0]

    @property
    def params(self) -> list[jax.Array]:
        return self.arguments[0][0]

    @property
    def megabytes(self) -> float:
        return self.compiled.memory_analysis().temp_size_in_bytes / 1e6


def contenders(model: Model) -> list[Contender]:
    case, params = model.case, model.new_params()
    transform = case.plain(RATE, weight_decay=DECAY)
    if case.clip:
        transform = optax.chain(optax.clip_by_global_norm(case.clip), transform)
    if case.loss_scale:
        transform = optax.apply_if_finite(optax.chain(optax.scale(1 / SCALE), transform), 99)
    if case.accumulation_steps > 1:
        transform = optax.MultiSteps(transform, case.accumulation_steps)

    def mean(grads: jax.Array) -> jax.Array:
        if case.under_jit:
            # The ranks' gradients lie one after the other. A mean loss has already scaled them.
            # On the CPU the pass folds only the sum of a new array, such as a real gradient.
            grads = jnp.abs(grads) if jax.default_backend() == "cpu" else grads
            return grads.reshape(model.ranks.count, -1, *grads.shape[1:]).sum(0)
        return lax.pmean(grads, AXIS)

    def applying(transform: Any) -> Update:
        def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
            updates, state = transform.update(jax.tree.map(mean, grads), state, params)
            return optax.apply_updates(params, updates), state

        return update

    def sharded() -> Contender:
        options = dict(max_grad_norm=case.clip, accumulation_steps=case.accumulation_steps)
        optimizer = case.distributed(RATE, AXIS, weight_decay=DECAY, **options)
        state = optimizer.init(params, param_specs=WHOLE)
        step = functools.partial(optimizer.step, loss_scale=case.loss_scale)
        update = applying(optimizer.as_optax()) if case.under_jit else step
        return model.compile(update, state, optimizer.partition_specs(state))

    with jra.options(fallback="never"):
        fused = sharded()
    with mock.patch.dict(os.environ, JAX_ROCM_AR_DISABLE="1"):
        on_lax = sharded()
    everywhere = NamedSharding(model.ranks.mesh, WHOLE)
    state = jax.jit(transform.init, out_shardings=everywhere)(params)
    return [fused, model.compile(applying(transform), state, WHOLE), on_lax]


def verify(programs: list[Contender], model: Model) -> None:
    """Where a mean gradient is almost 0, the order of its sum decides Adam's step."""
    for program in programs:
        program().block_until_ready()
    # Optax has no master weights, and so loses most of a step in bfloat16.
    tolerance = (
        model.steps * RATE / 100 if model.case.dtype == "float32" else 2 * model.steps * RATE
    )
    for leaves in zip(*(program.params[:10] for program in programs), strict=True):
        ours, *others = (np.asarray(leaf, np.float32) for leaf in leaves)
        for theirs in others:
            np.testing.assert_array_less(0.98, (np.abs(ours - theirs) < tolerance).mean())


def measure(model: Model, name: str, found: results.Results, **case: Any) -> None:
    programs = dict(zip(LABELS, contenders(model), strict=True))
    verify(list(programs.values()), model)
    samples = results.microseconds(model.ranks, programs, model.steps, programs["ours"]())
    scratch = " / ".join(f"{program.megabytes:.0f}" for program in programs.values())
    found.add(samples, **case, optimizer=name, scratch_mb=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    parser.add_argument("--parameters", nargs="+", type=float, default=[1e6, 1e8])
    parser.add_argument("--layers", type=_arguments.positive_int, default=12)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument(
        "--steps", type=_arguments.positive_int, help="in one program; default: 10 to 100, by size"
    )
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    found = results.Results(ranks, arguments)
    for parameters, name in itertools.product(arguments.parameters, arguments.optimizers):
        shapes = transformer_shapes(parameters, arguments.layers)
        steps = arguments.steps or int(np.clip(1e8 / parameters, 10, 100))
        model = Model(ranks, shapes, steps, OPTIMIZERS[name])
        measure(model, name, found, parameters=f"{parameters:,.0f}")


if __name__ == "__main__":
    main()
