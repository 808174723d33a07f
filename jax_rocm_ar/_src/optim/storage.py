"""Finds, reads and writes the folders of steps with Orbax, in this process alone.

Orbax's own barriers would keep the other processes waiting after an error in one.
"""

import contextlib
import itertools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator

_ITEM = "default"
_OF_A_STEP = {_ITEM, "_CHECKPOINT_METADATA", "commit_success.txt"}
_MANIFEST, _OF_PROCESS_0 = "manifest.ocdbt", "ocdbt.process_0"
# Orbax takes a path for a glob pattern, and TensorStore takes a backslash for a slash.
_MISREAD = re.compile(r"[\[\]*?\\]")


def _is_url(path: Any) -> bool:
    return "://" in os.fspath(path)


def folders(directory: Any) -> list[Any]:
    """The folder to save to, and then the one that the name means if `~` is taken literally."""
    name = os.fspath(directory)
    if _is_url(name):
        return [epath.Path(name)]
    names = (os.path.abspath(each) for each in (os.path.expanduser(name), name))
    return [epath.Path(each) for each in dict.fromkeys(names)]


def steps(directory: Any) -> dict[int, Any]:
    """The folder of each finished step."""
    found = {
        step.step: step.path
        for folder in reversed(folders(directory))
        if folder.is_dir()
        for step in ocp.step.standard_name_format().find_all(folder)
        if step.path.is_dir()
    }
    return dict(sorted(found.items()))


def is_step(folder: Any) -> bool:
    return (folder / "_CHECKPOINT_METADATA").exists()


def is_finished(step: Any) -> bool:
    return ocp.step.is_path_finalized(step)


def is_foreign(step: Any, key: str) -> bool:
    """Whether something shows that this never was a step whose tree has `key`."""
    if not step.is_dir():
        return True
    try:
        return key not in str(json.loads((step / _ITEM / "_METADATA").read_text())["tree_metadata"])
    except (FileNotFoundError, NotADirectoryError, KeyError, ValueError):
        return not {entry.name for entry in step.iterdir()} <= _OF_A_STEP


@contextlib.contextmanager
def set_aside(step: Any) -> Iterator[Any]:
    """Renames a step to what is not one, and back if nothing has taken its place."""
    names = (step.with_name(f"{step.name}.damaged-{n}") for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    step.rename(aside)
    try:
        yield aside
    finally:
        if not step.exists():
            aside.rename(step)


@contextlib.contextmanager
def _plainly_named(folder: Any) -> Iterator[Any]:
    if _is_url(folder) or not _MISREAD.search(os.fspath(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        os.symlink(folder, link := epath.Path(links, "link"))
        yield link


def _unmerged_arrays(step: Any) -> pathlib.Path | None:
    """Where the arrays lie if Orbax wrote the step through a path that it misread."""
    if _is_url(step) or (step / _ITEM / _MANIFEST).exists():
        return None
    places = [pathlib.Path(step, _ITEM, _OF_PROCESS_0)]
    if "\\" in os.fspath(step):
        misread = pathlib.Path(os.fspath(step.parent).replace("\\", "/"))
        places += misread.glob(f"{step.name}.orbax-checkpoint-tmp*/{_ITEM}*/{_OF_PROCESS_0}")
    return next((place for place in places if (place / _MANIFEST).exists()), None)


@contextlib.contextmanager
def _readable_item(step: Any) -> Iterator[Any]:
    if (arrays := _unmerged_arrays(step)) is None:
        with _plainly_named(step) as plain:
            yield plain / _ITEM
        return
    # Links join the two parts, so the checkpoint is not written to.
    entries = {entry.name: entry for entry in (*(step / _ITEM).iterdir(), *arrays.iterdir())}
    with tempfile.TemporaryDirectory() as links:
        for name, entry in entries.items():
            os.symlink(entry, os.path.join(links, name))
        yield epath.Path(links)


def _alone() -> Any:
    process = ocp.multihost.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})


def read(step: Any) -> Any:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    with (
        _readable_item(step) as item,
        ocp.Checkpointer(handler, multiprocessing_options=_alone()) as checkpointer,
    ):
        return checkpointer.restore(item, args=ocp.args.PyTreeRestore())


def is_writer() -> bool:
    """Orbax stores NumPy arrays only in the process that it counts as the first."""
    return ocp.multihost.process_index() == 0


def write(step: Any, tree: dict[str, Any]) -> None:
    folder = step.parent
    if _is_url(folder) and re.search(r"\[.+\]", os.fspath(folder)):
        raise ValueError(f"Orbax cannot save to {folder}. Choose a URL without square brackets.")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Save to a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    registry = ocp.DefaultCheckpointHandlerRegistry()
    registry.add(
        _ITEM, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=_alone()),
        handler_registry=registry,
    )
    with (
        _plainly_named(folder) as plain,
        ocp.Checkpointer(handler, multiprocessing_options=_alone()) as checkpointer,
    ):
        items = ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(tree)})
        checkpointer.save(plain / step.name, args=items)


@contextlib.contextmanager
def saves_counted_alike() -> Iterator[None]:
    """Orbax numbers each process's saves, and a user's own save hangs unless the numbers agree."""
    before = int(OperationIdGenerator.get_current_operation_id())
    try:
        yield
    finally:
        # A `write` takes one number at most, and none if it fails early.
        if int(OperationIdGenerator.get_current_operation_id()) == before:
            OperationIdGenerator.next_operation_id()
