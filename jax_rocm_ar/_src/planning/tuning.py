"""The threshold table that `tune` writes and `init` loads. docs/performance.md has its format."""

import contextlib
import contextvars
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.model import Machine, Table, options
from jax_rocm_ar._src.planning import thresholds

FORMAT = 1
VARIABLE = "JAX_ROCM_AR_TUNING"

_is_ignored = contextvars.ContextVar("is_ignored", default=False)


def default_path(machine: Machine) -> Path:
    """Named for the machine, since different ones may share a home folder."""
    name = re.sub(r"\W+", "-", "-".join(dataclasses.astuple(machine))).lower()
    folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(folder, "jax_rocm_ar", f"{name}.json")


def write(path: Path, machine: Machine, table: Table) -> None:
    rules = {
        op: {n: dataclasses.asdict(rule) for n, rule in by.items()} for op, by in table.items()
    }
    document = {"format": FORMAT, "machine": dataclasses.asdict(machine), "rules": rules}
    path.parent.mkdir(parents=True, exist_ok=True)
    # Another job's init may be reading it.
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(document, indent=2) + "\n")
    partial.replace(path)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _check_rule(rule: Any, names: tuple[str, ...], where: str) -> None:
    _require(
        isinstance(rule, dict) and set(rule) == {"steps", "limit"},
        f'{where} must have just "steps" and "limit"',
    )
    _require(_is_size(rule["limit"]), f"{where} has limit {rule['limit']!r}, not a number of bytes")
    steps = rule["steps"]
    _require(isinstance(steps, list) and steps, f"{where} has no list of steps")
    for step in steps:
        _require(
            isinstance(step, list) and len(step) == 2 and _is_size(step[0]) and step[1] in names,
            f"{where} has the step {step!r}, not [bytes, one of {', '.join(names)}]",
        )
    _require(
        steps[0][0] == 0 and all(a[0] < b[0] for a, b in itertools.pairwise(steps)),
        f"the steps of {where} must start at 0 bytes and grow",
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        _require(keys.count(key) == 1, f"it has {key!r} twice in one place")
    return dict(pairs)


def _parse(content: bytes, machine: Machine) -> Table:
    document = json.loads(content, object_pairs_hook=_unique_keys)
    _require(
        isinstance(document, dict) and {"format", "machine", "rules"} <= set(document),
        'it does not have the keys "format", "machine" and "rules"',
    )
    _require(
        document["format"] == FORMAT,
        f"it has format {document['format']!r}, and this version of jax_rocm_ar reads {FORMAT}",
    )
    _require(
        document["machine"] == dataclasses.asdict(machine),
        f"it was measured on {document['machine']}, and this is {dataclasses.asdict(machine)}",
    )
    _require(isinstance(document["rules"], dict), '"rules" is not an object')
    for op, rules in document["rules"].items():
        _require(op in thresholds.tunable(), f"{op!r} is not one of {thresholds.tunable()}")
        _require(isinstance(rules, dict), f"the rules of {op} are not an object")
        for ranks, rule in rules.items():
            _require(re.fullmatch("[2-8]", ranks), f"{op} has {ranks!r} for a group size of 2 to 8")
            _check_rule(rule, options.algorithms(op), f"the rule of {op} for {ranks} ranks")
    return thresholds.table_from_json(document["rules"])


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """An `init` inside the `with` block takes the built-in thresholds."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)


def load(machine: Machine) -> Table:
    """The user's table, which is empty if there is none."""
    named = os.environ.get(VARIABLE, "")
    path = Path(named) if named else default_path(machine)
    if _is_ignored.get() or named == "none" or not (named or path.exists()):
        return {}
    try:
        return _parse(path.read_bytes(), machine)
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise CollectiveError(
            f"The tuning table {path} cannot be used: {cause}. Write it again with "
            f"`jax-rocm-ar tune`, or set {VARIABLE}=none for the built-in thresholds."
        ) from error
