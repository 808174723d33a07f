"""Which algorithm is fastest at which size: one table for each kind of link."""

import functools
import json
from pathlib import Path
from typing import Any

from jax_rocm_ar._src.model import Operation, Rule, Table, collectives

_FOLDER = Path(__file__).parent / "tables"
BUILT_IN = tuple(sorted(path.stem for path in _FOLDER.glob("*.json")))


def tunable() -> tuple[str, ...]:
    """The operations that a user's table may have."""
    return tuple(name for name, operation in collectives().items() if not operation.thresholds_of)


def table_from_json(data: dict[str, Any]) -> Table:
    return {
        op: {
            int(ranks): Rule(tuple((start, name) for start, name in rule["steps"]), rule["limit"])
            for ranks, rule in rules.items()
        }
        for op, rules in data.items()
    }


@functools.cache
def built_in(link: str) -> Table:
    return table_from_json(json.loads((_FOLDER / f"{link}.json").read_text()))


def find_rule(
    table: Table, operation: Operation, ranks: int, *, may_read: bool = False
) -> Rule | None:
    """The rule for the smallest group that is at least as large.

    Built-in tables have "others", and may have a "psum_direct" for calls whose ranks `may_read`
    each other's operands.
    """
    name = operation.thresholds_of or operation.name
    keys = [f"{name}_direct"] * may_read + [name, "others"]
    rules = next(filter(None, map(table.get, keys)), {})
    if not (rule := rules.get(min((size for size in rules if size >= ranks), default=0))):
        return None
    steps = tuple((start, operation.substitutes.get(each, each)) for start, each in rule.steps)
    return Rule(steps, rule.limit)
