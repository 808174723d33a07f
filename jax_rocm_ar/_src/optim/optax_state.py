"""Converts between a snapshot and the state of Optax's optimizers."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jax_rocm_ar._src.optim.layout import Layout
from jax_rocm_ar._src.optim.settings import FLOAT32, Settings
from jax_rocm_ar._src.optim.snapshot import Snapshot, floats_on_host, on_mesh, to_host


def _counterpart(settings: Settings) -> Any:
    """Only the arguments that decide the structure of its state."""
    decay = {"weight_decay": settings.weight_decay, "mask": settings.mask}
    if settings.trust_ratio:
        return optax.lamb(settings.learning_rate, **decay)
    if settings.decoupled_weight_decay:
        return optax.adamw(settings.learning_rate, **decay)
    return optax.chain(optax.add_decayed_weights(**decay), optax.adam(settings.learning_rate))


def _find(kind: type, tree: Any) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def to_optax(settings: Settings, snapshot: Snapshot, layout: Layout, mesh: Mesh) -> tuple[Any, Any]:
    def tree(arrays: list[np.ndarray]) -> Any:
        return layout.structure.unflatten([on_mesh(np.asarray(array), mesh) for array in arrays])

    def counter(value: int) -> jax.Array:
        return on_mesh(np.asarray(value, np.int32), mesh)

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def filled(node: Any) -> Any:
        count = counter(snapshot.count)  # Schedules hold nothing else.
        if is_adam(node):
            return optax.ScaleByAdamState(count, tree(snapshot.mu), tree(snapshot.nu))
        return count

    weights = tree(snapshot.weights)
    empty = jax.eval_shape(_counterpart(settings).init, weights)
    state = jax.tree.map(filled, empty, is_leaf=is_adam)
    if not settings.accumulates:
        return weights, state
    sums = snapshot.accumulated or [np.zeros(leaf.shape, FLOAT32) for leaf in layout.leaves]
    steps = max(1, snapshot.micro_step) if settings.average_grads else 1
    return weights, optax.MultiStepsState(
        mini_step=counter(snapshot.micro_step),
        gradient_step=counter(snapshot.count),
        inner_opt_state=state,
        acc_grads=tree([total / FLOAT32.type(steps) for total in sums]),
    )


def from_optax(settings: Settings, optax_state: Any, weights: Any, layout: Layout) -> Snapshot:
    def arrays(tree: Any, what: str) -> list[np.ndarray]:
        return floats_on_host(layout.flatten(tree, what))

    found = _find(optax.ScaleByAdamState, optax_state)
    if len(found) != 1:
        raise ValueError(
            "optax_state must hold one ScaleByAdamState, as those of optax.adam, adamw and lamb "
            f"do; it holds {len(found)}."
        )
    (adam,) = found
    micro_step, accumulated = 0, None
    for steps in _find(optax.MultiStepsState, optax_state):
        if micro_step := int(to_host(steps.mini_step)):
            factor = FLOAT32.type(micro_step if settings.average_grads else 1)
            accumulated = [np.asarray(x * factor) for x in arrays(steps.acc_grads, "acc_grads")]
    return Snapshot(
        int(to_host(adam.count)),
        arrays(weights, "master_params"),
        arrays(adam.mu, "Optax's mu"),
        arrays(adam.nu, "Optax's nu"),
        micro_step,
        accumulated,
    )
