"""Stores a snapshot as a checkpoint. docs/optimizers.md describes the format.

Every later release must read every format that a release has written.
"""

import collections
import errno
import operator
import re
import warnings
import zlib
from typing import Any

import jax
import numpy as np

from jax_rocm_ar._src.optim import storage, together
from jax_rocm_ar._src.optim.layout import Layout
from jax_rocm_ar._src.optim.settings import FLOAT32
from jax_rocm_ar._src.optim.snapshot import Snapshot

FORMAT = 1
_FORMAT_KEY = "jax_rocm_ar_format"
# TensorStore raises ValueError for everything. These codes say nothing about what is stored.
_OUT_OF_REACH = re.compile(
    r"\b(PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED): "
    rf"|os_error_code='({errno.EIO}|{errno.ESTALE})'"
)


class _Damaged(Exception):
    """A step's files are missing or changed."""


def _step_number(step: Any) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise ValueError(f"step must be a whole number, 0 or more, not {step!r}.") from None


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


def _tree(snapshot: Snapshot, layout: Layout) -> dict[str, Any]:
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
    return tree


def _read(directory: Any, folder: Any) -> dict[str, Any]:
    try:
        tree = storage.read(folder)
    except (FileNotFoundError, KeyError, ValueError) as error:
        if _OUT_OF_REACH.search(str(error)):
            raise OSError(f"{folder} cannot be read now, and may be sound: {error}") from error
        raise _Damaged(error) from error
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
        raise _Damaged("its arrays do not match their checksum")
    return tree


def _is_damaged(directory: Any, folder: Any) -> bool:
    if storage.is_foreign(folder, _FORMAT_KEY):
        return False
    try:
        _read(directory, folder)
    except _Damaged:
        return True
    except ValueError:  # It has a newer format.
        return False
    return not storage.is_finished(folder)


def _add(directory: Any, step: int, tree: dict[str, Any]) -> None:
    places = [folder / str(step) for folder in storage.folders(directory)]
    if any(place.exists() and not _is_damaged(directory, place) for place in places):
        raise FileExistsError(f"{directory} already holds step {step}. Save under another.")
    if not places[0].exists():
        storage.write(places[0], tree)
        return
    with storage.set_aside(places[0]) as aside:
        storage.write(places[0], tree)
    message = f"jax_rocm_ar: step {step} of {directory} was damaged. Its files are now in {aside}."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def save(directory: Any, step: Any, snapshot: Snapshot, layout: Layout) -> None:
    with together.all_or_none("save"):
        if (number := _step_number(step)) < 0:
            raise ValueError(f"step must be a whole number, 0 or more, not {step!r}.")
    with storage.saves_counted_alike(), together.all_or_none("save"):
        if storage.is_writer():
            _add(directory, number, _tree(snapshot, layout))


def _choose(directory: Any, step: Any) -> tuple[int, dict[int, Any]]:
    """The step that all processes will read, and the folders of all steps."""
    with together.all_or_none("restore"):
        if any(map(storage.is_step, storage.folders(directory))):
            raise ValueError(
                f"{directory} is a single step. Pass the folder above it, and step=..."
            )
        steps = storage.steps(directory)
        number = max(steps, default=None) if step is None else _step_number(step)
    # Not FileNotFoundError, on which a caller would start afresh.
    if len(set(found := together.gather(number if number in steps else None, "restore"))) > 1:
        raise ValueError(
            f"The processes find different steps in {directory}: {found}. Give all the same step, "
            "and a folder that they share."
        )
    if not steps:
        raise FileNotFoundError(f"{directory} holds no checkpoint.")
    if number is None or number not in steps:
        raise FileNotFoundError(f"{directory} holds no step {number}. It has {list(steps)}.")
    return number, steps


def restore(directory: Any, step: Any, layout: Layout) -> tuple[Snapshot, int]:
    number, steps = _choose(directory, step)
    with together.all_or_none("restore"):
        folder, usual = steps.pop(number), storage.folders(directory)[0]
        try:
            tree = _read(directory, folder)
        except _Damaged as error:
            # A caller that starts afresh when there is no checkpoint must not take this for none.
            cure = f"Pass one of {list(steps)} as step=..."
            raise ValueError(
                f"Step {number} of {directory} is damaged, or not one of ours: {error}. "
                + (cure if steps else "Copy it again; it is the only step.")
            ) from error
        if folder.parent != usual:
            message = f"jax_rocm_ar: restoring {folder}. New steps are saved to {usual}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return _snapshot(directory, tree, layout), number


def _snapshot(directory: Any, tree: dict[str, Any], layout: Layout) -> Snapshot:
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
    return Snapshot(int(tree["count"]), arrays("params"), *moments, micro_step, accumulated)
