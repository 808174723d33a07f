"""ragged_all_to_all, and dispatch with combine, beside what a program would do without them.

Each is a chain of steps inside one jit, with experts that compute nothing. Runs alone or under
`jax-rocm-ar launch`.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import results
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar._src.ops import ragged_on_lax
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._baselines import IN_GRAPHS, SYNCHRONOUS
from jax_rocm_ar.cli._ranks import AXIS, Ranks, local_rows

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import moe_layers

EXPERTS, CHOICES = 256, 8
_ON_THE_LIBRARY = {
    "xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel": False,
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,
}
_DECOMPOSED = {"xla_gpu_unsupported_enable_ragged_all_to_all_decomposer": True}
XLA_FORMS: dict[str, dict[str, Any]] = {
    "default": {},
    "library": _ON_THE_LIBRARY | SYNCHRONOUS,
    "synchronous": SYNCHRONOUS,
    "in graphs": SYNCHRONOUS | IN_GRAPHS,
    "decomposed": _DECOMPOSED,
    "decomposed, synchronous": _DECOMPOSED | SYNCHRONOUS,
}


class Lengths(NamedTuple):
    """The steps in a chain. A run must last much longer than its dispatch."""

    ours: int
    theirs: int


# A long chain of XLA's round trips takes minutes to compile, and much memory.
EXCHANGES, ROUND_TRIPS = Lengths(ours=100, theirs=100), Lengths(ours=50, theirs=10)


class _OnTheCpu:
    """`jax.lax`, with a dense exchange for the ragged_all_to_all that XLA lacks there."""

    all_gather = staticmethod(lax.all_gather)
    ragged_all_to_all = staticmethod(ragged_on_lax.ragged_all_to_all)


def measure(
    ranks: Ranks, steps: dict[str, Any], lengths: Lengths, forms: list[str], *arrays: Any
) -> dict[str, Any]:
    """The step named "jax.lax" takes a library, and counts in the fastest of XLA's forms."""

    def chain(step: Any, length: int) -> Any:
        step = jax.jit(step)  # It is then traced once.

        def body(x: jax.Array, *others: jax.Array) -> jax.Array:
            for _ in range(length):
                # Or XLA would sort the same choices, and exchange the same offsets, only once.
                x, others = lax.optimization_barrier((x, others))
                x = step(x, *others)
            return jax.tree.leaves(x)[0]

        with jra.options(fallback="never"):
            return ranks.jit(body, donate_argnums=0).lower(*arrays)

    on_cpu = jax.default_backend() == "cpu"
    step = functools.partial(steps.pop("jax.lax"), library=_OnTheCpu if on_cpu else lax)
    theirs = chain(step, lengths.theirs)
    rivals = {form: theirs.compile(XLA_FORMS[form]) for form in (["default"] if on_cpu else forms)}
    programs = rivals | {name: chain(step, lengths.ours).compile() for name, step in steps.items()}
    first, *others = (
        local_rows(program(jnp.copy(arrays[0]), *arrays[1:])).astype(np.float32)
        for program in programs.values()
    )
    for other in others:
        np.testing.assert_array_equal(other, first)
    counts = dict.fromkeys(rivals, lengths.theirs) | dict.fromkeys(steps, lengths.ours)
    samples = results.microseconds(ranks, programs, counts, *arrays)
    return {"fastest jax.lax": min(map(samples.pop, rivals), key=np.median), **samples}


def _rows(ranks: Ranks, count: int, hidden: int) -> jax.Array:
    """Small integers, so that every order of summing gives the same."""
    dtype = np.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    rows = np.arange(count * hidden).reshape(count, hidden)
    return ranks.spread(lambda rank: ((rows + rank) % 13).astype(dtype))


def ragged(ranks: Ranks, rows: int, arguments: argparse.Namespace) -> dict[str, Any]:
    def step(state: Any, *indices: jax.Array, library: Any = jra) -> Any:
        """Two buffers take turns, so that a step is the exchange alone."""
        full, spare = state if isinstance(state, tuple) else (state, -state)
        return library.ragged_all_to_all(full, spare, *indices, axis_name=AXIS), full

    each = np.full(ranks.count, rows, np.int32)
    starts = ranks.spread(lambda _: each * np.arange(ranks.count, dtype=np.int32))
    places, sizes = ranks.spread(lambda rank: rank * each), ranks.spread(lambda _: each)
    arrays = _rows(ranks, ranks.count * rows, arguments.hidden), starts, sizes, places, sizes
    return measure(ranks, {"jax.lax": step, "ours": step}, EXCHANGES, arguments.forms, *arrays)


def round_trip(ranks: Ranks, tokens: int, arguments: argparse.Namespace) -> dict[str, Any]:
    def step(route: Any, x: jax.Array, ids: jax.Array, weights: jax.Array, **library: Any) -> Any:
        def experts(rows: jax.Array, sizes: jax.Array) -> jax.Array:
            # A real product would need the rows in memory, and their sizes.
            return lax.optimization_barrier((rows, sizes))[0]

        return route(x, ids, weights, experts, count, AXIS, **library)

    def choices(rank: int) -> np.ndarray:
        scores = np.random.default_rng(rank).random((tokens, count))
        return np.argsort(scores)[..., :CHOICES].astype(np.int32)

    count = EXPERTS - EXPERTS % ranks.count
    steps = {
        "jax.lax": functools.partial(step, moe_layers.sorted_twice),
        "gather and scatter": functools.partial(step, moe_layers.gathered, library=jra),
        "ours": functools.partial(step, moe_layers.dispatched),
    }
    weights = ranks.spread(lambda _: np.full((tokens, CHOICES), 1 / CHOICES, np.float32))
    arrays = _rows(ranks, tokens, arguments.hidden), ranks.spread(choices), weights
    return measure(ranks, steps, ROUND_TRIPS, arguments.forms, *arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    count = _arguments.positive_int
    parser.add_argument("--rows", nargs="*", type=count, default=[1, 8, 64], help="for each peer")
    parser.add_argument("--tokens", nargs="*", type=count, default=[1, 16, 128], help="on a rank")
    parser.add_argument("--hidden", type=count, default=7168)
    parser.add_argument("--forms", nargs="+", choices=XLA_FORMS, help="default: all that can run")
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    # XLA fails in the second run of a graph whose ragged_all_to_all has several processes.
    can_run = [form for form in XLA_FORMS if form != "in graphs" or jax.process_count() == 1]
    arguments.forms = arguments.forms or can_run
    table = results.Results(ranks, arguments)
    for rows in arguments.rows:
        table.add(ragged(ranks, rows, arguments), rows=rows)
    for tokens in arguments.tokens:
        table.add(round_trip(ranks, tokens, arguments), tokens=tokens)


if __name__ == "__main__":
    main()
