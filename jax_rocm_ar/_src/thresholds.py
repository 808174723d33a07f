"""Which algorithm is fastest at which size: one table for each kind of link."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

OPERATIONS = ("psum", "all_gather", "psum_scatter", "all_to_all", "ppermute")
_FOLDER = Path(__file__).parent / "tables"
BUILT_IN = tuple(sorted(path.stem for path in _FOLDER.glob("*.json")))
# The operations that take another's thresholds, since they run the same kernels.
_LIKE = {"pmax": "psum", "pmin": "psum", "psum_rms_norm": "psum"}


@dataclasses.dataclass(frozen=True)
class Rule:
    """For one operation and group size. Sizes are those of `Collective.shard_bytes`."""

    steps: tuple[tuple[int, str], ...]  # each algorithm, after the size from which it is the best
    limit: int  # beyond this size, jax.lax is faster

    def algorithm(self, size: int) -> str:
        return next(name for start, name in reversed(self.steps) if start <= size)


# By operation, then by the largest group that a rule is for.
Table = dict[str, dict[int, Rule]]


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


def find_rule(table: Table, op: str, ranks: int) -> Rule | None:
    """The rule for the smallest group that is at least as large."""
    rules = table.get(_LIKE.get(op, op), {})
    rule = rules.get(min((size for size in rules if size >= ranks), default=0))
    if rule and op == "psum_rms_norm":  # It has no kernel that pulls.
        steps = tuple((start, name.replace("_pull", "_bulk")) for start, name in rule.steps)
        return Rule(steps, rule.limit)
    return rule
