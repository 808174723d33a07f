"""Packs independent steps into launches of several operands."""

from collections.abc import Hashable, Iterator, Sequence

from jax_rocm_ar._src.model import LIMITS, Call, Choice, Options, Step, Topology
from jax_rocm_ar._src.planning import planner

# A larger operand hides the cost of its own launch, and gets faster code there.
_OPERAND_BYTES = 256 << 10
# All operands and results of a launch are alive at once, so this bounds the extra memory.
_LAUNCH_BYTES = 4 << 20
# A launch is cheap there, and a larger operand gains more by being used while it is in the cache.
_CPU_DELAYED_BYTES = 16 << 10


def kind_of(call: Call) -> Hashable:
    """Calls of one kind can share a launch. None for one that is to have its own."""
    if call.shard_bytes > _OPERAND_BYTES or call.ranks == 1 or call.fields:
        return None
    return call.operation, call.groups, call.pairs


def is_worth_delaying(call: Call, topology: Topology) -> bool:
    """Whether a call that could run now should wait for others, to share their launch."""
    return topology.platform != "cpu" or call.shard_bytes <= _CPU_DELAYED_BYTES


def _packs(calls: Sequence[Call]) -> Iterator[list[int]]:
    pack: list[int] = []
    held, dtypes = 0, set()
    for index, call in enumerate(calls):
        held += call.buffer_bytes
        dtypes.add(call.dtype)
        is_full = len(pack) == LIMITS["operands"] or len(dtypes) > LIMITS["operand_types"]
        if is_full or held > _LAUNCH_BYTES:
            yield pack
            pack, held, dtypes = [], call.buffer_bytes, {call.dtype}
        pack.append(index)
    yield pack


def _combined(steps: Sequence[Step], topology: Topology, options: Options) -> Step:
    """The limits of the tables do not apply, since each operand gains even alone."""
    first, *others = calls = [step.call for step in steps]
    size = sum(call.shard_bytes for call in calls)
    choice = planner.choose(first, size, topology, options, why_staged="that takes one operand")
    reason = f"{choice.reason}, in one launch of {len(steps)} operands"
    plan = tuple(value for step in steps for value in step.plan)
    return Step(first, Choice(choice.algorithm, reason), plan, tuple(others))


def combine(
    steps: Sequence[Step], topology: Topology, options: Options
) -> Iterator[tuple[list[int], Step]]:
    """For steps of one kind, each launch after the indices of those that it runs, in order."""
    for pack in _packs([step.call for step in steps]):
        members = [steps[index] for index in pack]
        yield pack, _combined(members, topology, options) if len(pack) > 1 else members[0]
