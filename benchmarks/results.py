"""What the benchmarks share: printing a case's samples, and saving them for report.py."""

import argparse
import json
import statistics
from typing import Any

import jax

from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._chain import sample_seconds
from jax_rocm_ar.cli._ranks import Ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_devices(parser, cpu_default=2)
    parser.add_argument("--json", type=_arguments.output_file, metavar="FILE")


def microseconds(
    ranks: Ranks, programs: dict[str, Any], steps: int | dict[str, int], *arrays: Any
) -> Any:
    """The samples of each program, for one of its steps. Their numbers of steps may differ."""
    lengths = steps if isinstance(steps, dict) else dict.fromkeys(programs, steps)
    samples = sample_seconds(ranks, list(programs.values()), *arrays)
    return {
        name: [1e6 * each / lengths[name] for each in seconds]
        for name, seconds in zip(programs, samples, strict=True)
    }


class Results:
    def __init__(self, ranks: Ranks, arguments: argparse.Namespace) -> None:
        self._ranks, self._path = ranks, arguments.json
        self._rows: list[dict[str, Any]] = []
        ranks.console.print(f"{ranks.describe()}, microseconds per step")

    def add(self, samples: dict[str, list[float]], **case: Any) -> None:
        self._rows.append({**case, "samples_us": samples})
        medians = (f"{name} {statistics.median(each):.1f}" for name, each in samples.items())
        label = ", ".join(f"{name}={value}" for name, value in case.items())
        self._ranks.console.print(f"{label}: {', '.join(medians)}", soft_wrap=True)
        if self._path and self._ranks.is_first:
            run = {"jax": jax.__version__, "hardware": self._ranks.describe()}
            self._path.write_text(json.dumps({**run, "results": self._rows}) + "\n")
