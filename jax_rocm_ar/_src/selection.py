"""Chooses a kernel for a call, or says why it stays with `jax.lax`.

Every process compiles the same program, so the choice may depend only on what they all know.
"""

import dataclasses
import os
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_rocm_ar._src import options, thresholds
from jax_rocm_ar._src.collective import REDUCTIONS, Collective
from jax_rocm_ar._src.runtime.topology import Topology

MAX_RANKS = 8
MAX_BUFFER_BYTES = 2**31


class Unsuitable(Exception):
    """The call is one for `jax.lax`. The message says why."""


@dataclasses.dataclass(frozen=True)
class Choice:
    algorithm: str
    reason: str
    max_blocks: int


def overlaps_calls() -> bool:
    flags = os.environ.get("XLA_FLAGS", "")
    modes = re.findall(r"--xla_gpu_command_buffer_scheduling_mode=\W?(\w+)", flags)
    return bool(modes) and modes[-1].upper().startswith("CONCURRENT")


def require_group(groups: Sequence[Sequence[int]], topology: Topology) -> None:
    """Raises `Unsuitable` unless each of these groups of devices can run a kernel together."""
    if (ranks := max(map(len, groups))) > MAX_RANKS:
        raise Unsuitable(f"a group of {ranks} ranks is more than {MAX_RANKS}")
    if topology.platform != "cpu" and overlaps_calls():
        raise Unsuitable(
            "concurrent command-buffer scheduling could overlap the kernels; "
            "take --xla_gpu_command_buffer_scheduling_mode out of XLA_FLAGS"
        )
    for group in groups:
        if obstacle := topology.obstacle(group):
            raise Unsuitable(obstacle)


def _require_dtype(collective: Collective) -> None:
    dtype = collective.dtype
    if collective.op in ("pmax", "pmin") and jnp.issubdtype(dtype, jnp.complexfloating):
        raise Unsuitable("the kernels do not order complex numbers")
    if jnp.issubdtype(dtype, jnp.complexfloating) and dtype.itemsize < 8:
        raise Unsuitable(f"the kernels do not take {dtype}")
    if collective.op not in REDUCTIONS and jax.dtypes.itemsize_bits(dtype) == 6:
        raise Unsuitable(f"XLA has no integer type that could carry the bits of {dtype}")
    # What stands for the missing zero is up to XLA's backend.
    if collective.leaves_a_rank_out and dtype.name == "float8_e8m0fnu":
        raise Unsuitable(f"{dtype} has no zero for the ranks that receive nothing")


def _require_kernel(collective: Collective, topology: Topology) -> None:
    if collective.largest_buffer_bytes > MAX_BUFFER_BYTES:
        raise Unsuitable("the message is larger than 2 GiB")
    _require_dtype(collective)
    require_group(collective.groups, topology)


def find_rule(
    op: str, groups: Sequence[Sequence[int]], topology: Topology
) -> tuple[str, thresholds.Rule]:
    """The rule, after the name of its table."""
    link, ranks = topology.slowest_link(groups), max(map(len, groups))
    tuned = thresholds.find_rule(topology.tuned, op, ranks)
    if tuned and (machine := topology.machine()) and machine.link == link:
        return "tuned", tuned
    if link == "cpu" and len({member.process for member in topology.members.values()}) > 1:
        link = "gloo"  # jax.lax then sends everything through sockets.
    rule = thresholds.find_rule(thresholds.built_in(link), op, ranks)
    assert rule, "the built-in tables are complete"
    return link, rule


def choose(collective: Collective, topology: Topology, chosen: options.Options) -> Choice:
    """Raises `Unsuitable` for a call that is to stay with `jax.lax`."""
    _require_kernel(collective, topology)
    max_blocks = topology.resident_blocks(collective.groups)
    if chosen.algorithm in options.algorithms(collective.op):
        return Choice(chosen.algorithm, "set by options", max_blocks)

    table, rule = find_rule(collective.op, collective.groups, topology)
    size = collective.shard_bytes
    if size > rule.limit and chosen.fallback != "never":
        raise Unsuitable(f"{size} bytes is past the limit of {rule.limit} in the {table} table")
    return Choice(rule.algorithm(size), f"the {table} table's choice for {size} bytes", max_blocks)
