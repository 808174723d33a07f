"""The whole programs of workloads.py, plain and accelerated.

Runs alone or under `jax-rocm-ar launch`. On a GPU each runs with graphs and without. Their floor,
"dispatch alone", is a program that takes the same arrays and returns its state untouched.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import results
import workloads

import jax_rocm_ar as jra
from jax_rocm_ar.cli._baselines import NO_GRAPHS
from jax_rocm_ar.cli._ranks import Ranks, request_cpu_devices

# A bfloat16 model parts ways by some units in the last place, and a wrong sum by far more.
TOLERANCE = 0.05


@jax.jit
def _distance(ours: Any, theirs: Any) -> jax.Array:
    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(a - b), dtype="f4") / jnp.sum(jnp.square(b), dtype="f4"))

    return jnp.max(jnp.stack(jax.tree.leaves(jax.tree.map(relative, ours, theirs))))


def contenders(name: str, ranks: Ranks, graphs: bool) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The floor, the two programs, whose results have been compared, and their arguments."""
    step, arguments = workloads.WORKLOADS[name](ranks.mesh)
    ours = jra.accelerate(step)
    if name.endswith("of a tree"):  # These measure the drop-in, not the pass.
        ours, _ = workloads.WORKLOADS[name](ranks.mesh, jra.psum)
    state, *others = arguments
    shardings = jax.tree.map(lambda x: x.sharding, state)

    def compiled(function: Any, **options: Any) -> Any:
        jitted = jax.jit(function, donate_argnums=0, out_shardings=shardings, **options)
        return jitted.lower(*arguments).compile({} if graphs else NO_GRAPHS)

    programs = {"plain": compiled(step), "ours": compiled(ours)}
    plain, accelerated = (
        jax.block_until_ready(program(jax.tree.map(jnp.copy, state), *others))
        for program in programs.values()
    )
    if not (distance := _distance(accelerated, plain)) <= TOLERANCE:
        raise SystemExit(f"{name}: the results differ by {distance:.1%}. Please report this.")
    floor = compiled(lambda state, *_: jax.lax.optimization_barrier(state), keep_unused=True)
    return {"dispatch alone": floor, **programs}, arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    names = list(workloads.WORKLOADS)
    parser.add_argument("--programs", nargs="+", choices=names, default=names, metavar="NAME")
    arguments = parser.parse_args()
    request_cpu_devices(arguments, spare_threads=True)  # Without, XLA's FFT can deadlock.
    ranks = Ranks(arguments)
    table = results.Results(ranks, arguments)
    on_cpu = jax.default_backend() == "cpu"
    for name in arguments.programs:
        for graphs in [True] if on_cpu else [True, False]:
            programs, arrays = contenders(name, ranks, graphs)
            algorithms = [record.algorithm for record in jra.explain(programs["ours"])]
            moved = f"{len(algorithms) - algorithms.count('jax.lax')} of {len(algorithms)}"
            samples = results.microseconds(ranks, programs, 1, *arrays)
            table.add(samples, program=name, graphs="none" if on_cpu else graphs, moved=moved)


if __name__ == "__main__":
    main()
