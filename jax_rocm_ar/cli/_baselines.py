"""The ways in which XLA can run a collective of jax.lax. `bench` compares with the fastest."""

import dataclasses
import itertools
from typing import Any

import jax
from jax import lax

from jax_rocm_ar._src.base import compat
from jax_rocm_ar.cli._chain import Chain, Contender

NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
XLA_KERNEL = "XLA's kernel"
_LIBRARIES = {"cuda": "NCCL", "rocm": "RCCL"}
IN_GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,COLLECTIVES"}
ALL_IN_GRAPHS = {**IN_GRAPHS, "xla_gpu_graph_min_graph_size": 1}
SYNCHRONOUS = {"xla_gpu_disable_async_collectives": "ALLCOLLECTIVES"}


@dataclasses.dataclass(frozen=True)
class Baseline:
    implementation: str  # what the compiled program was found to use
    flags: tuple[str, ...]
    contender: Contender

    def __str__(self) -> str:
        return ", ".join((self.implementation, *self.flags))


def _baseline(chain: Chain, flags: tuple[str, ...], options: dict[str, Any]) -> Baseline:
    contender = Contender(lax, compiler_options=options)
    platform = chain.ranks.topology.platform
    if platform == "cpu":
        return Baseline("gloo" if jax.process_count() > 1 else "XLA's threads", flags, contender)
    # A flag is no proof: XLA ignores some, and chooses by the links, the group, the type and size.
    text = dataclasses.replace(chain, steps=1).compile(contender).as_text()
    has_kernel = "KERNEL_STRATEGY_TRITON" in text
    return Baseline(XLA_KERNEL if has_kernel else _LIBRARIES[platform], flags, contender)


def baselines(chain: Chain, graphs: bool) -> list[Baseline]:
    """The first is what a program gets with no flag but that for graphs."""
    usual = {} if graphs else NO_GRAPHS
    plain = [_baseline(chain, (), usual)]
    if chain.ranks.topology.platform == "cpu":
        return plain
    if plain[0].implementation == XLA_KERNEL:
        plain.append(_baseline(chain, (), usual | compat.options_without_xla_kernels()))
    tunings: dict[tuple[str, ...], dict[str, Any]] = {("synchronous",): SYNCHRONOUS}
    if graphs:
        tunings["in graphs",] = IN_GRAPHS
        tunings["in graphs", "synchronous"] = IN_GRAPHS | SYNCHRONOUS
    return plain + [
        _baseline(chain, flags, baseline.contender.compiler_options | options)
        for baseline, (flags, options) in itertools.product(plain, tunings.items())
    ]
