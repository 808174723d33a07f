"""Stores a snapshot with Orbax. docs/optimizers.md describes the format.

Every later release must read every format that a release has written.
"""

import collections
import numbers
import os
import zlib
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jax_rocm_ar._src.optim.layout import Layout
from jax_rocm_ar._src.optim.settings import FLOAT32
from jax_rocm_ar._src.optim.snapshot import Snapshot

FORMAT = 1
_FORMAT_KEY = "jax_rocm_ar_format"


def _path(directory: Any) -> Any:
    name = os.fspath(directory)
    return epath.Path(name if "://" in name else os.path.abspath(name))


def _stored_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """Orbax takes no empty array."""
    names = collections.Counter(leaf.name for leaf in layout.leaves if leaf.size)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"Two parameters would both be stored as {repeated[0]!r}. Rename one.")
    return {leaf.name: leaf.shape for leaf in layout.leaves if leaf.size}


def _checksum(tree: dict[str, Any]) -> int:
    """Orbax notices a file that is missing or cut short, but not changed bits in an array."""
    total = 0
    for array in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def save(directory: Any, step: int, snapshot: Snapshot, layout: Layout) -> None:
    if not isinstance(step, numbers.Integral) or step < 0:
        raise ValueError(f"step must be a whole number, 0 or more, not {step!r}.")
    names = _stored_shapes(layout)

    def named(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(names, (array for array in arrays if array.size), strict=True))

    tree = {
        _FORMAT_KEY: np.asarray(FORMAT, np.int32),
        "count": np.asarray(snapshot.count, np.int32),
        "micro_step": np.asarray(snapshot.micro_step, np.int32),
        "params": named(snapshot.weights),
        "mu": named(snapshot.mu),
        "nu": named(snapshot.nu),
    }
    if snapshot.accumulated is not None:
        tree["accumulated"] = named(snapshot.accumulated)
    tree["checksum"] = np.asarray(_checksum(tree), np.uint32)
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with ocp.CheckpointManager(_path(directory), options=options) as manager:
        if step in manager.all_steps():
            raise FileExistsError(f"{directory} already holds step {step}. Save under another.")
        manager.save(int(step), args=ocp.args.PyTreeSave(tree), force=True)


def _steps(path: Any) -> list[int]:
    return sorted(ocp.utils.checkpoint_steps(path)) if path.is_dir() else []


def _damaged(directory: Any, step: int, cause: object) -> ValueError:
    """A caller that starts afresh when there is no checkpoint must not take this for none."""
    others = [other for other in _steps(_path(directory)) if other != step]
    cure = f"Pass one of {others} as step=..." if others else "Copy it again; it is the only step."
    return ValueError(f"Step {step} of {directory} is damaged, or not one of ours: {cause}. {cure}")


def _read(directory: Any, step: int | None) -> tuple[dict[str, Any], int]:
    path = _path(directory)
    steps = _steps(path)
    if (path / "_CHECKPOINT_METADATA").exists():
        raise ValueError(f"{directory} is a single step. Pass the folder above it, and step=...")
    if not steps:
        raise FileNotFoundError(f"{directory} holds no checkpoint.")
    if step is not None and step not in steps:
        raise FileNotFoundError(f"{directory} holds no step {step}. It has {steps}.")
    step = steps[-1] if step is None else step
    try:
        with ocp.CheckpointManager(
            path, options=ocp.CheckpointManagerOptions(create=False)
        ) as manager:
            return manager.restore(step, args=ocp.args.PyTreeRestore()), step
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise _damaged(directory, step, error) from error


def restore(directory: Any, step: int | None, layout: Layout) -> tuple[Snapshot, int]:
    tree, step = _read(directory, step)
    if not isinstance(tree, dict) or _FORMAT_KEY not in tree:
        raise ValueError(
            f"{directory} was not written by jax_rocm_ar.optim. If it holds Optax's state, restore "
            "it with Orbax and call from_optax."
        )
    if (version := int(tree[_FORMAT_KEY])) > FORMAT:
        raise ValueError(
            f"{directory} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade jax_rocm_ar."
        )
    if tree.pop("checksum", None) != _checksum(tree):
        raise _damaged(directory, step, "its arrays do not match their checksum")
    wanted = _stored_shapes(layout)
    stored = {name: np.shape(array) for name, array in tree["params"].items()}
    for name in sorted(wanted.keys() | stored.keys()):
        if wanted.get(name) != stored.get(name):
            raise ValueError(
                f"{directory} is of another model: parameter {name!r} is "
                f"{stored.get(name, 'absent')} there, and {wanted.get(name, 'absent')} here."
            )

    def arrays(key: str) -> list[np.ndarray]:
        return [
            np.asarray(tree[key][leaf.name]) if leaf.size else np.zeros(leaf.shape, FLOAT32)
            for leaf in layout.leaves
        ]

    micro_step = int(tree["micro_step"])
    accumulated = arrays("accumulated") if micro_step else None
    moments = arrays("mu"), arrays("nu")
    return Snapshot(int(tree["count"]), arrays("params"), *moments, micro_step, accumulated), step
