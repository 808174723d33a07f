"""Time our collectives beside those of jax.lax.

Each figure is a step of a chain inside one jit: a collective, then a multiplication. Every chain is
also checked against jax.lax. Sizes are those of the operand on one rank. The speed-up is over the
fastest jax.lax: on GPUs that is XLA's own kernel or NCCL or RCCL, with or without XLA's flags that
put collectives into graphs and make them synchronous.
"""

import argparse
import importlib.util
import itertools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from rich import box
from rich.table import Table

import jax_rocm_ar as jra
from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._arguments import UsageError, format_size
from jax_rocm_ar.cli._baselines import NO_GRAPHS, XLA_KERNEL, baselines
from jax_rocm_ar.cli._chain import OPERATIONS, Chain, Contender
from jax_rocm_ar.cli._ranks import Ranks

_SWITCHES = {"on": [True], "off": [False], "both": [True, False]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_devices(parser, cpu_default=2)
    parser.add_argument(
        "--ops", nargs="+", choices=(*OPERATIONS, "all"), default=["psum", "all_gather"]
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=_arguments.size,
        default=[2**10, 2**14, 2**17, 2**20],
        metavar="SIZE",
        help="(default: 1K 16K 128K 1M)",
    )
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="(default: bfloat16 on GPUs, float32 on CPUs)",
    )
    parser.add_argument("--steps", type=_arguments.positive_int, default=100, help="(default: 100)")
    parser.add_argument("--algorithm", default="auto", help="as in options()")
    parser.add_argument("--fallback", choices=("auto", "never"), default="never")
    parser.add_argument(
        "--graphs", choices=_SWITCHES, default="on", help="XLA's command buffers, on GPUs"
    )
    parser.add_argument("--json", type=_arguments.output_file, metavar="FILE")
    parser.add_argument(
        "--plot", type=_arguments.output_file, metavar="FILE", help="PNG, SVG or PDF"
    )


def _check_arguments(arguments: argparse.Namespace, ops: list[str]) -> None:
    for op in ops:
        if arguments.algorithm not in ("auto", *jra.algorithms(op)):
            raise UsageError(f"--algorithm for {op} is one of {', '.join(jra.algorithms(op))}.")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError("the name after --plot must end in .png, .svg or .pdf.")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _measure(chain: Chain, graphs: bool, arguments: argparse.Namespace) -> dict[str, Any]:
    ours = Contender(jra, arguments.algorithm, arguments.fallback, {} if graphs else NO_GRAPHS)
    chain.verify(ours)
    rivals = baselines(chain, graphs)
    our_time, *timings = chain.measure([ours, *(rival.contender for rival in rivals)])
    times = {str(rival): t.microseconds for rival, t in zip(rivals, timings, strict=True)}
    fastest = min(times, key=times.__getitem__)
    on_library = (times[str(rival)] for rival in rivals if rival.implementation != XLA_KERNEL)
    return {
        "op": chain.op,
        "nbytes": chain.nbytes,
        "graphs": graphs,
        "algorithm": our_time.algorithm,
        "ours_us": our_time.microseconds,
        "lax_us": timings[0].microseconds,
        "lax_on": rivals[0].implementation,
        "lax_without_xla_kernel_us": next(on_library, None) if rivals[1:] else None,
        "lax_variants_us": times,
        "fastest_lax": fastest,
        "samples_us": {
            "fastest jax.lax": min(timings, key=lambda t: t.microseconds).samples,
            "ours": our_time.samples,
        },
        "speedup": times[fastest] / our_time.microseconds,
    }


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    columns = {
        "op": lambda row: row["op"] + ("" if row["graphs"] else ", no graphs"),
        "size": lambda row: format_size(row["nbytes"]),
        "algorithm": lambda row: row["algorithm"],
        "jax.lax": lambda row: f"{row['lax_us']:.1f} ({row['lax_on']})",
        "fastest jax.lax": lambda row: (
            f"{row['lax_variants_us'][row['fastest_lax']]:.1f} ({row['fastest_lax']})"
        ),
        "ours": lambda row: f"{row['ours_us']:.1f}",
        "speed-up": lambda row: f"{row['speedup']:.2f}x",
    }
    if all(len(row["lax_variants_us"]) == 1 for row in rows):
        del columns["fastest jax.lax"]
    table = Table(title=title, caption="microseconds per step", box=box.SIMPLE, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="left" if name in ("op", "algorithm") else "right")
    for row in rows:
        table.add_row(*(cell(row) for cell in columns.values()))
    return table


def _plot(title: str, rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (op, graphs), group in itertools.groupby(rows, lambda row: (row["op"], row["graphs"])):
        sizes, speedups = zip(*((row["nbytes"], row["speedup"]) for row in group), strict=True)
        axes.plot(
            sizes, speedups, "o-" if graphs else "o--", label=op + ", no graphs" * (not graphs)
        )
    ticks = sorted({row["nbytes"] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_size(tick) for tick in ticks])
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(title=title, xlabel="operand on one rank", ylabel="speed-up over jax.lax", ylim=0)
    axes.legend()
    figure.savefig(path)


def run(arguments: argparse.Namespace) -> int:
    ops = list(OPERATIONS) if "all" in arguments.ops else arguments.ops
    _check_arguments(arguments, ops)
    ranks = Ranks(arguments)
    group_size = ranks.group_sizes()[-1]
    if group_size < ranks.count:
        if alone := [op for op in arguments.ops if op != "all" and not OPERATIONS[op].takes_groups]:
            raise UsageError(f"{alone[0]} takes only whole axes; use --devices {group_size}.")
        ops = [op for op in ops if OPERATIONS[op].takes_groups]
    if arguments.fallback == "never":
        ranks.require_kernels(group_size)
    on_cpu = ranks.topology.platform == "cpu"
    dtype = jnp.dtype(arguments.dtype or ("float32" if on_cpu else "bfloat16"))
    graph_modes = [True] if on_cpu else _SWITCHES[arguments.graphs]
    cases = list(itertools.product(ops, graph_modes, sorted(arguments.sizes)))
    with ranks.progress() as progress:
        rows = [
            _measure(Chain(ranks, op, size, dtype, arguments.steps, group_size), graphs, arguments)
            for op, graphs, size in progress.track(cases, description="Measuring")
        ]

    title = f"{ranks.describe()}, {dtype.name}"
    ranks.console.print(_table(title, rows))
    if ranks.is_first and arguments.json:
        report = {
            "version": jra.__version__,
            "jax": jax.__version__,
            "hardware": ranks.describe(),
            "ranks": group_size,
            "dtype": dtype.name,
            "steps": arguments.steps,
            "results": rows,
        }
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if ranks.is_first and arguments.plot:
        _plot(title, rows, arguments.plot)
    return 0
