"""The object that `distributed_adam` and `distributed_lamb` return."""

import contextlib
import os
from typing import Any, SupportsIndex

import jax
from jax.sharding import Mesh

from jax_rocm_ar._src.optim import snapshot, together
from jax_rocm_ar._src.optim.settings import Settings
from jax_rocm_ar._src.optim.state import (
    OptimizerState,
    find_mesh,
    initial_state,
    layout_on,
    partition_specs,
)
from jax_rocm_ar._src.optim.step import Step, gather


class DistributedOptimizer:
    """Made by `distributed_adam` or `distributed_lamb`. It holds options, and no arrays.

    `step` and `gather` go inside `shard_map`, and the other methods outside it. Where a method
    takes a `mesh`, the default is that of `jax.set_mesh`, or else that of the parameters.
    """

    def __init__(self, _settings: Settings, /) -> None:
        self._settings = _settings

    def init(self, params: Any, *, mesh: Mesh | None = None) -> OptimizerState:
        """The state before the first step, sharded over the mesh."""
        mesh = find_mesh(self._settings, params, mesh)
        return initial_state(self._settings, params, layout_on(self._settings, params, mesh), mesh)

    def partition_specs(self, state: OptimizerState) -> OptimizerState:
        """A `PartitionSpec` for each array of the state, for `in_specs` and `out_specs`."""
        return partition_specs(self._settings, state)

    def step(
        self, grads: Any, state: OptimizerState, params: Any = None, *, loss_scale: Any = None
    ) -> tuple[Any, OptimizerState]:
        """Reduces the ranks' gradients, updates this rank's shard, and gathers the parameters.

        Args:
          grads: this rank's own gradients, not yet summed over the ranks. They are those of its
            own loss: one that ends in `pmean` would be divided by the number of ranks twice.
          state: this rank's part of the state.
          params: equal on all ranks. Not needed with `gather_params=False`.
          loss_scale: what this rank's loss was multiplied by. With one, its gradients are
            divided by it, and all ranks skip the update if any gradient is not finite.

        Returns:
          `(params, state)`, with None for `params` if `gather_params=False`.
        """
        return Step(self._settings, grads, state, params, loss_scale).run()

    def gather(self, state: OptimizerState) -> Any:
        """The whole parameters, for an optimizer with `gather_params=False`."""
        return gather(self._settings, state)

    def to_optax(self, state: OptimizerState, params: Any = None) -> tuple[Any, Any]:
        """The float32 weights and the state of `optax.adamw` or `optax.lamb`, whole on each rank.

        With `accumulation_steps`, that state is inside the one of `optax.MultiSteps`.
        """
        from jax_rocm_ar._src.optim import optax_state

        is_spread = any(map(snapshot.needs_other_processes, jax.tree.leaves(state)))
        with together.all_or_none("to_optax") if is_spread else contextlib.nullcontext():
            snapshot.check(self._settings, state, params)
        taken = snapshot.take(self._settings, state, params)
        mesh = find_mesh(self._settings, state, getattr(state.count.sharding, "mesh", None))
        return optax_state.to_optax(self._settings, taken, state._layout, mesh)

    def from_optax(
        self, optax_state: Any, params: Any, *, master_params: Any = None, mesh: Mesh | None = None
    ) -> OptimizerState:
        """The state that goes on from Optax's, which may be that of any chain with one Adam.

        `master_params` are the float32 weights, if `params` holds them only rounded.
        """
        from jax_rocm_ar._src.optim.optax_state import from_optax

        mesh = find_mesh(self._settings, params, mesh)
        layout = layout_on(self._settings, params, mesh)
        weights = params if master_params is None else master_params
        taken = from_optax(self._settings, optax_state, weights, layout)
        return snapshot.spread(self._settings, taken, layout, mesh)

    def save(
        self,
        directory: str | os.PathLike[str],
        step: SupportsIndex,
        state: OptimizerState,
        params: Any = None,
    ) -> None:
        """Adds a checkpoint of the parameters and the state to `directory`, and waits for that.

        Every process calls it, and all raise if it fails in one. Earlier checkpoints stay, and an
        unfinished one is never restored. A damaged one of the same step is renamed.
        """
        from jax_rocm_ar._src.optim import checkpoints

        with together.all_or_none("save"):
            snapshot.check(self._settings, state, params)
        taken = snapshot.take(self._settings, state, params)
        checkpoints.save(directory, step, taken, state._layout)

    def restore(
        self,
        directory: str | os.PathLike[str],
        params: Any,
        *,
        step: SupportsIndex | None = None,
        mesh: Mesh | None = None,
    ) -> tuple[Any, OptimizerState, int]:
        """Reads the checkpoint of `step`, or the latest, onto any number of ranks.

        Only the structure, shapes and dtypes of `params` are used.

        Returns:
          `(params, state, step)`.
        """
        from jax_rocm_ar._src.optim import checkpoints

        with together.all_or_none("restore"):
            mesh = find_mesh(self._settings, params, mesh)
            layout = layout_on(self._settings, params, mesh)
        taken, found = checkpoints.restore(directory, step, layout)
        state = snapshot.spread(self._settings, taken, layout, mesh)
        return snapshot.parameters_of(self._settings, taken, layout, mesh), state, found
