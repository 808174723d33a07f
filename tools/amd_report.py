#!/usr/bin/env python3
"""Tries the installed jax_rocm_ar on this machine's GPUs, and writes one report for an issue.

Every step runs, whatever became of the ones before. The exit status is 0 if all passed.
"""

import argparse
import contextlib
import dataclasses
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
KINDS = ("doctor", "machine-code", "tests", "soak", "tune", "bench")
_MAX_LINES = 600


@dataclasses.dataclass
class Step:
    kind: str
    title: str
    arguments: list[str]  # for python
    seconds: float
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    attachment: Path | None = None


@dataclasses.dataclass
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str


def run(step: Step) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # -P: the source folder, which has no build in it, must not hide the installed package.
        child = subprocess.Popen(
            [sys.executable, "-P", *step.arguments],
            cwd=SOURCE,
            env={**os.environ, "COLUMNS": "120", "NO_COLOR": "1", **step.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = child.wait(step.seconds)
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: not done after {step.seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # What it left would keep hold of the GPUs.
            child.wait()
        log.seek(0)
        return Outcome(step, verdict, time.monotonic() - start, log.read())


def count_devices() -> int:
    code = "import jax; print('devices:', jax.device_count())"
    output = run(Step("", "", ["-c", code], seconds=120)).output
    counts = [line.split()[1] for line in output.splitlines() if line.startswith("devices: ")]
    return int(counts[0]) if counts else 0


def graph_modes() -> dict[str, dict[str, str]]:
    """The variables for each, whichever the user has chosen."""
    switch = "--xla_gpu_enable_command_buffer="
    others = " ".join(f for f in os.getenv("XLA_FLAGS", "").split() if not f.startswith(switch))
    return {"graphs off": {"XLA_FLAGS": f"{others} {switch}"}, "graphs on": {"XLA_FLAGS": others}}


def plan(folder: Path, soak_seconds: float, quick: bool) -> list[Step]:
    command = ["-m", "jax_rocm_ar"]
    launched = [*command, "launch", "-n", str(min(max(count_devices(), 2), 8)), *command]
    soak = ["soak", "--seconds", f"{soak_seconds:g}", *(["--programs", "2"] if quick else [])]
    scope = ["--ops", "psum", "--sizes", "1K", "64K"] if quick else []
    bench = ["bench", *scope, "--graphs", "both"]
    set_ups = {"one process": command, "a process for each GPU": launched}
    table, one, several = (folder / f"{name}.json" for name in ("tuning", "one", "several"))
    tests = {"PYTHONPATH": os.pathsep.join(filter(None, ["tests", os.getenv("PYTHONPATH")]))}
    built_in = {"JAX_ROCM_AR_TUNING": "none"}
    return [
        Step("doctor", "doctor", [*command, "doctor"], 600),
        Step("machine-code", "machine code", ["-m", "amd.machine_code"], 600, tests),
        Step("tests", "tests", ["-m", "pytest", "-q", "--tb=short", "--maxfail=20"], 5400),
        *(
            Step("soak", f"soak, {set_up}, {mode}", [*start, *soak], soak_seconds + 900, variables)
            for set_up, start in set_ups.items()
            for mode, variables in graph_modes().items()
        ),
        Step("tune", "tune", [*command, "tune", *scope, "--output", str(table)], 5400, {}, table),
        *(
            Step(
                "bench", f"bench, {set_up}", [*start, *bench, "--json", str(to)], 3600, built_in, to
            )
            for (set_up, start), to in zip(set_ups.items(), (one, several), strict=True)
        ),
    ]


def block(text: str) -> str:
    lines = text.replace(str(Path.home()), "~").strip().splitlines()
    if len(lines) > _MAX_LINES:
        half = _MAX_LINES // 2
        lines = [*lines[:half], f"[{len(lines) - _MAX_LINES} lines left out]", *lines[-half:]]
    return "\n".join(["````", *lines, "````"])


def render(steps: list[Step], outcomes: list[Outcome]) -> str:
    rows = [f"| {o.step.title} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    ran = [outcome.step for outcome in outcomes]
    rows += [f"| {step.title} | not run | |" for step in steps if step not in ran]
    parts = [
        "# jax_rocm_ar report",
        f"{platform.platform()}, Python {platform.python_version()}",
        "\n".join(["| Step | Result | Seconds |", "|---|---|---|", *rows]),
    ]
    for outcome in outcomes:
        step = outcome.step
        parts += [
            f"## {step.title}",
            block(f"$ python {shlex.join(step.arguments)}\n{outcome.output}"),
        ]
        if step.attachment and step.attachment.exists():
            parts.append(block(" ".join(step.attachment.read_text().split())))
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("amd_report.md"), metavar="FILE")
    parser.add_argument("--soak-seconds", type=float, default=60, help="(default: 60)")
    parser.add_argument("--skip", nargs="+", choices=KINDS, default=[])
    parser.add_argument("--quick", action="store_true", help="few programs and sizes")
    arguments = parser.parse_args()
    try:
        arguments.output.write_text("")
    except OSError as error:
        parser.error(f"cannot write {arguments.output}: {error.strerror}")

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder:
        steps = plan(Path(folder), arguments.soak_seconds, arguments.quick)
        for step in steps:
            if step.kind not in arguments.skip:
                print(f"{step.title} ...", end=" ", flush=True)
                outcomes.append(run(step))
                print(outcomes[-1].verdict, flush=True)
            # After every step, so that there is a report even if the next one hangs the machine.
            arguments.output.write_text(render(steps, outcomes))
    print(f"Wrote {arguments.output}. Read it, then attach it to an issue.")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
