"""Run random collectives for a while, and check every result.

Operations, algorithms, sizes, types, groups and the rank that is late all come from the seed.
"""

import argparse
import os
import random
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._cases import Case
from jax_rocm_ar.cli._ranks import AXIS, Ranks, local_rows, request_cpu_devices

_CASES_PER_PROGRAM = 8
_DELAYS_PER_RUN = 4
_STEPS_PER_DELAY = 50
_CALLS_PER_RUN = _CASES_PER_PROGRAM * _DELAYS_PER_RUN * _STEPS_PER_DELAY
_MOST_DELAY_ITERATIONS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_devices(parser, cpu_default=4)
    parser.add_argument("--seconds", type=_arguments.seconds, default=60.0, help="(default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument(
        "--max-size", type=_arguments.size, default=2**20, metavar="SIZE", help="(default: 1M)"
    )
    parser.add_argument(
        "--programs",
        type=_arguments.positive_int,
        default=12,
        metavar="N",
        help=f"how many programs of {_CASES_PER_PROGRAM} random calls take turns (default: 12)",
    )


def _program(ranks: Ranks, cases: list[Case]) -> Any:
    def run(first_step: jax.Array, delays: jax.Array, is_over: jax.Array) -> Any:
        def step(index: jax.Array, errors: jax.Array) -> jax.Array:
            number = first_step + index.astype(jnp.uint32)
            return errors + jnp.stack([case.count_errors(number) for case in cases])

        def delay_then_call(index: jax.Array, errors: jax.Array) -> jax.Array:
            start = index * _STEPS_PER_DELAY
            busy = lax.fori_loop(0, delays[index], lambda _, x: jnp.tanh(x @ x), jnp.eye(64))
            errors += jnp.isnan(busy[0, 0])  # Never so; it makes the calls wait for the delay.
            return lax.fori_loop(0, _STEPS_PER_DELAY, lambda i, e: step(start + i, e), errors)

        errors = lax.fori_loop(0, _DELAYS_PER_RUN, delay_then_call, jnp.zeros(len(cases), "int32"))
        return lax.psum(errors, AXIS), lax.pmax(is_over, AXIS)

    return ranks.jit(run)


def _resources() -> tuple[float, int]:
    """Resident MiB, and open files."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir("/proc/self/fd"))


def _run_once(
    ranks: Ranks, program: Any, rng: random.Random, is_over: bool
) -> tuple[np.ndarray, bool]:
    """The errors of each case on all ranks, and whether the time is up on any."""
    delays = np.zeros((ranks.count, _DELAYS_PER_RUN), np.int32)
    for column in delays.T:
        column[rng.randrange(ranks.count)] = rng.randrange(_MOST_DELAY_ITERATIONS)
    first_step = np.array(rng.getrandbits(32), np.uint32)
    errors, over = program(
        ranks.spread(lambda rank: first_step),
        ranks.spread(lambda rank: delays[rank]),
        ranks.spread(lambda rank: np.array(is_over, np.int32)),
    )
    return local_rows(errors)[0], bool(local_rows(over)[0])


def run(arguments: argparse.Namespace) -> int:
    request_cpu_devices(arguments, spare_threads=True)
    ranks = Ranks(arguments)
    ranks.require_kernels(ranks.count)
    group_sizes = ranks.group_sizes()
    rng = random.Random(arguments.seed)
    pool = [
        [
            Case.draw(rng, group_sizes, ranks.count, arguments.max_size)
            for _ in range(_CASES_PER_PROGRAM)
        ]
        for _ in range(arguments.programs)
    ]
    programs = [_program(ranks, cases) for cases in pool]

    start, runs, is_over, settled = time.monotonic(), 0, False, None
    with ranks.progress() as progress:
        task = progress.add_task("Soaking", total=arguments.seconds)
        while not is_over:
            index = runs if runs < len(pool) else rng.randrange(len(pool))
            elapsed = time.monotonic() - start
            errors, is_over = _run_once(ranks, programs[index], rng, elapsed > arguments.seconds)
            jra.check()
            if errors.any():
                for case, count in zip(pool[index], errors, strict=True):
                    if count:
                        ranks.console.print(f"FAILED: {count} wrong values from {case}")
                ranks.console.print(f"Please report this, with --seed {arguments.seed}.")
                return 1
            runs += 1
            if runs == 2 * len(pool):
                settled = _resources()
            progress.update(task, completed=elapsed, description=f"{runs * _CALLS_PER_RUN:,} calls")

    ranks.console.print(
        f"{runs * _CALLS_PER_RUN:,} calls on each rank in {time.monotonic() - start:.0f} s, "
        f"all correct ({ranks.describe()}).",
        soft_wrap=True,
    )
    if settled:
        memory, files = _resources()
        ranks.console.print(
            f"Since all programs were compiled: memory {memory - settled[0]:+.1f} MiB, "
            f"open files {files - settled[1]:+d}."
        )
    return 0
