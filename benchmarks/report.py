"""Writes the tables of docs/performance.md from the JSON files in benchmarks/results/.

A table stands between `<!-- NAME -->` and `<!-- end -->`, and takes its rows from the files
NAME.*.json, which measure.sh writes. One with no file stays as it is.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from jax_rocm_ar.cli._arguments import format_size

ROOT = Path(__file__).parents[1]


class Table(NamedTuple):
    case: tuple[str, ...]  # the keys that tell its rows apart
    baseline: str
    ours: str


_COLLECTIVES = Table(("op", "graphs", "nbytes"), "fastest jax.lax", "ours")
TABLES = {
    "one_process": _COLLECTIVES._replace(case=(*_COLLECTIVES.case, "fastest_lax")),
    "processes": _COLLECTIVES,
    "cpu": _COLLECTIVES._replace(case=("op", "nbytes")),
    "cpu_spare_threads": _COLLECTIVES._replace(case=("op", "nbytes")),
    "kernels": Table(("nbytes",), "better rival", "ours"),
    "symmetric_kernels": Table(("nbytes",), "vLLM, no copy", "ours"),
    "direct_kernels": Table(("nbytes",), "vLLM, no copy", "ours"),
    "routing_kernels": Table(("tokens",), "FlashInfer and a sort", "ours"),
    "norm": Table(("hidden", "tokens"), "unfused", "fused"),
    "ragged": Table(("rows",), "fastest jax.lax", "ours"),
    "ragged_kernel": Table(("rows",), "two copies", "ours"),
    "experts": Table(("tokens",), "fastest jax.lax", "ours"),
    "halos": Table(("columns",), "lax.ppermute", "put and signal"),
    "symmetric_sums": Table(("nbytes",), "jra.psum", "write and psum"),
    "optimizers": Table(("parameters", "optimizer", "scratch_mb"), "pmean + Optax", "ours"),
    "models": Table(("shape", "batch", "graphs"), "plain", "accelerate"),
    "programs": Table(("program", "graphs", "moved"), "plain", "ours"),
    "compile_time": Table(("collectives",), "plain", "enabled"),
}
_HEADINGS = {"op": "operation", "nbytes": "size", "fastest_lax": "jax.lax runs on"}


def _cell(key: str, value: Any) -> str:
    if key == "nbytes":
        return format_size(value)
    return ("off", "on")[value] if isinstance(value, bool) else str(value)


def _speed_up(theirs: list[float], ours: list[float]) -> str:
    """The contenders took turns, so samples with one index belong together."""
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    median = statistics.median(theirs) / statistics.median(ours)
    return f"**{median:.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def render(table: Table, runs: list[dict[str, Any]]) -> str:
    """A cell stays empty where a run lacks one of the contenders."""
    results = [(run["hardware"], result) for run in runs for result in run["results"]]
    names = max((result["samples_us"] for _, result in results), key=len)
    headings = ["set-up", *(_HEADINGS.get(key, key) for key in table.case), *names, "speed-up"]
    lines = [headings, ["---"] * len(headings)]
    for hardware, result in results:
        samples = result["samples_us"]
        case = (_cell(key, result[key]) for key in table.case)
        times = (f"{statistics.median(samples[n]):.1f}" if n in samples else "" for n in names)
        lines.append(
            [hardware, *case, *times, _speed_up(samples[table.baseline], samples[table.ours])]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def rewritten(page: str, folder: Path) -> str:
    def fill(found: re.Match[str]) -> str:
        name = found[1]
        runs = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.*.json"))]
        return f"<!-- {name} -->\n{render(TABLES[name], runs)}<!-- end -->" if runs else found[0]

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    page = ROOT / "docs" / "performance.md"
    page.write_text(rewritten(page.read_text(), ROOT / "benchmarks" / "results"))


if __name__ == "__main__":
    main()
