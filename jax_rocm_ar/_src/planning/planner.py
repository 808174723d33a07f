"""From a call to the step that runs it, or to the reason why it stays with `jax.lax`.

Every process compiles the same program, so a plan may depend only on what they all know.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_rocm_ar._src.model import (
    LIMITS,
    Call,
    Choice,
    Named,
    Operation,
    Options,
    Rule,
    Step,
    Topology,
    Unsuitable,
)
from jax_rocm_ar._src.planning import fields, thresholds


def require_group(groups: Sequence[Sequence[int]], topology: Topology) -> None:
    """Raises `Unsuitable` unless each of these groups of devices can run a kernel together."""
    if topology.problem:
        raise Unsuitable(topology.problem)
    if (ranks := max(map(len, groups))) > LIMITS["ranks"]:
        raise Unsuitable(f"a group of {ranks} ranks is more than {LIMITS['ranks']}")
    if topology.platform != "cpu" and topology.overlaps_calls:
        raise Unsuitable(
            "concurrent command-buffer scheduling could overlap the kernels; "
            "take --xla_gpu_command_buffer_scheduling_mode out of XLA_FLAGS"
        )
    for group in groups:
        if obstacle := topology.obstacle(group):
            raise Unsuitable(obstacle)


def require_size(operation: Operation, nbytes: int) -> None:
    if nbytes > (limit := LIMITS[operation.size_limit]):
        raise Unsuitable(f"the message is larger than {limit >> 30} GiB")


def require_whole_bytes(dtype: np.dtype) -> None:
    if jax.dtypes.itemsize_bits(dtype) < 8:
        raise Unsuitable(f"the kernels do not take {dtype}")


def _require_operand(call: Call) -> None:
    dtype, reduction = call.dtype, call.operation.reduction
    if call.is_sharded and len(set(map(len, call.groups))) > 1:
        raise Unsuitable("its groups differ in size")
    require_size(call.operation, call.buffer_bytes)
    call.operation.require(call)
    if reduction in ("max", "min") and jnp.issubdtype(dtype, jnp.complexfloating):
        raise Unsuitable("the kernels do not order complex numbers")
    if not reduction and jax.dtypes.itemsize_bits(dtype) == 6:
        raise Unsuitable(f"XLA has no integer type that could carry the bits of {dtype}")
    # What stands for the missing zero is up to XLA's backend.
    if call.leaves_a_rank_out and dtype.name == "float8_e8m0fnu":
        raise Unsuitable(f"{dtype} has no zero for the ranks that receive nothing")
    taken = {name for kernel in call.operation.kernels.values() for name in kernel.dtypes}
    is_small_complex = jnp.issubdtype(dtype, jnp.complexfloating) and dtype.itemsize < 8
    if is_small_complex or (taken and fields.scalar_dtype(call.carrier).name not in taken):
        raise Unsuitable(f"the kernels do not take {dtype}")


def find_rule(
    operation: Operation,
    groups: Sequence[Sequence[int]],
    topology: Topology,
    *,
    may_read: bool = False,
) -> tuple[str, Rule]:
    """The rule, after the name of its table."""
    link, ranks = topology.slowest_link(groups), max(map(len, groups))
    tuned = thresholds.find_rule(topology.tuned, operation, ranks)
    if tuned and (machine := topology.machine()) and machine.link == link:
        return "tuned", tuned
    if link == "cpu" and topology.has_several_processes:
        link = "gloo"  # jax.lax then sends everything through sockets.
    rule = thresholds.find_rule(thresholds.built_in(link), operation, ranks, may_read=may_read)
    assert rule, "the built-in tables are complete"
    return link, rule


def _named_choice(call: Call, options: Options) -> Choice | None:
    """One that does not depend on the size."""
    first, *others = algorithms = call.operation.kernels
    if not others:
        return Choice(first, "its only kernel")
    if call.ranks == 1:
        return Choice(first, "a group of one")
    return Choice(options.algorithm, "set by options") if options.algorithm in algorithms else None


def choose(
    call: Call, size: int, topology: Topology, options: Options, *, why_staged: str
) -> Choice:
    """The algorithm for calls like this one, if a rank has `size` bytes for each peer.

    `why_staged` is what rules out the algorithms that read their peers' operands, if anything.
    """
    kernels = call.operation.kernels
    if not (choice := call.choice or _named_choice(call, options)):
        may_read = not why_staged and any(kernel.staged for kernel in kernels.values())
        table, rule = find_rule(call.operation, call.groups, topology, may_read=may_read)
        choice = Choice(rule.algorithm(size), f"the {table} table's choice for {size} bytes")
    if why_staged and (other := kernels[choice.algorithm].staged):
        return Choice(other, f"{choice.reason}, in place of {choice.algorithm}: {why_staged}")
    return choice


def _require_gain(call: Call, topology: Topology, options: Options) -> None:
    if call.choice or options.fallback == "never" or _named_choice(call, options):
        return
    table, rule = find_rule(call.operation, call.groups, topology)
    if (size := call.shard_bytes) > rule.limit:
        raise Unsuitable(f"{size} bytes is past the limit of {rule.limit} in the {table} table")


def _why_staged(call: Call, topology: Topology) -> str:
    if not topology.shares_operands:
        return "ranks cannot read each other's arrays"
    unit = LIMITS["direct_unit"]
    return f"its size is no multiple of {unit} bytes" if call.shard_bytes % unit else ""


def plan(call: Call, topology: Topology, options: Options) -> Step:
    """`call` is on global device ids. Raises `Unsuitable` if it is to stay with `jax.lax`."""
    require_group(call.groups, topology)
    _require_operand(call)
    _require_gain(call, topology, options)
    choice = choose(
        call, call.shard_bytes, topology, options, why_staged=_why_staged(call, topology)
    )
    values = Named(fields.common_fields(call, topology.resident_blocks(call.groups)), **call.fields)
    names = call.operation.kernels[choice.algorithm].fields
    return Step(call, choice, (*(values[name] for name in names), *call.tail))
