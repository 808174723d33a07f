"""Puts the calls for the leaves of a pytree into common launches.

Each leaf has a primitive of its own, as in `jax.lax`, so that JAX differentiates, batches and drops
the leaves one by one. Their calls are merged once the module has been lowered.
"""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.lowering import attributes
from jax_rocm_ar._src.lowering.origin import Origin
from jax_rocm_ar._src.lowering.placement import FfiCall
from jax_rocm_ar._src.planning import combining

_INDEX = "jax_rocm_ar.leaf"  # JAX clones operations, so each names its leaf by a number.


class _Leaf(NamedTuple):
    call: FfiCall
    origin: Origin


_leaves: dict[int, list[_Leaf]] = {}  # by a module's id, since its hash changes as it is built


@functools.cache
def _watch_lowering() -> None:
    compat.after_lowering(lambda module, jaxpr, donated: _merge_trees(module))


def new_origin() -> Origin:
    """For the leaves of one pytree."""
    _watch_lowering()
    return dataclasses.replace(Origin.current(), tree=object())


def emit_leaf(
    module: ir.Module, call: FfiCall, origin: Origin, x: ir.Value, result: ir.Type
) -> ir.Value:
    y: Any = call.emit_collective([x], [result])[0]
    if origin.tree is not None and combining.kind_of(call.step.call):
        if not (leaves := _leaves.setdefault(id(module), [])):
            weakref.finalize(module, _leaves.pop, id(module), None)  # Its lowering may fail.
        y.owner.attributes[_INDEX] = mlir.i64_attr(len(leaves))
        leaves.append(_Leaf(call, origin))
    return y


def _in_order(operations: Iterable[Any]) -> list[Any]:
    def compare(a: Any, b: Any) -> int:
        return -1 if a.is_before_in_block(b) else 1

    return sorted(operations, key=functools.cmp_to_key(compare))


def _users(operation: Any) -> Iterator[Any]:
    """Those in its own block. One with regions stands for the operations inside it."""
    for result in operation.results:
        for use in result.uses:
            user = use.owner.operation
            while user.block != operation.block:
                user = user.parent
            yield user


def _add_dependents(found: set[Any], operation: Any, end: Any) -> None:
    """Adds what depends on `operation`, as far as `end` of the same block."""
    pending = [operation]
    while pending:
        for user in _users(pending.pop()):
            if user not in found and (user == end or user.is_before_in_block(end)):
                found.add(user)
                pending.append(user)


def _independent_runs(operations: Sequence[Any]) -> list[list[Any]]:
    """A derivative brings further calls for the same tree, which may depend on the first."""
    runs: list[list[Any]] = [[]]
    dependents: set[Any] = set()
    for operation in operations:
        if operation in dependents:
            runs.append([])
            dependents.clear()
        runs[-1].append(operation)
        _add_dependents(dependents, operation, operations[-1])
    return runs


def _is_carried(operation: Any) -> bool:
    """Whether a loop hands its result on in the place of its operand."""
    block = operation.block
    if block.owner.name != "stablehlo.while":
        return False
    carries = zip(block.arguments, block.operations[-1].operands, strict=False)
    return (operation.operands[0], operation.result) in carries


def _replace(operations: Sequence[Any], call: FfiCall) -> None:
    """The call stands where the last operation did, and their users come after it."""
    dependents: set[Any] = set()
    for operation in operations:
        _add_dependents(dependents, operation, operations[-1])
    with ir.InsertionPoint(operations[-1]), operations[0].location:
        results = call.emit_collective(
            [each.operands[0] for each in operations],
            [each.result.type for each in operations],
            [index for index, each in enumerate(operations) if _is_carried(each)],
        )
    for dependent in _in_order(dependents):
        dependent.move_before(operations[-1])
    for operation, result in zip(operations, results, strict=True):
        operation.result.replace_all_uses_with(result)
        operation.erase()


def _merge(operations: Sequence[Any], leaves: Sequence[_Leaf]) -> None:
    topology, options = leaves[0].call.topology, leaves[0].origin.options
    for pack, step in combining.combine([leaf.call.step for leaf in leaves], topology, options):
        if step.others:
            merged = attributes.combined(step, [leaves[index].call.attributes for index in pack])
            _replace([operations[index] for index in pack], FfiCall(topology, step, merged))


def _merge_trees(module: ir.Module) -> None:
    if not (leaves := _leaves.pop(id(module), None)):
        return
    trees: dict[Any, dict[Any, _Leaf]] = collections.defaultdict(dict)

    def visit(found: Any) -> ir.WalkResult:
        operation = found.operation
        if _INDEX in operation.attributes:
            leaf = leaves[operation.attributes[_INDEX].value]
            del operation.attributes[_INDEX]
            kind = combining.kind_of(leaf.call.step.call)
            trees[operation.block, leaf.origin.tree, kind][operation] = leaf
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(visit, op_class=stablehlo.CustomCallOp)
        for tree in trees.values():
            # Merging an earlier tree may have moved some of these.
            runs = _independent_runs(_in_order(tree))
            for run, members in [(run, [tree[each] for each in run]) for run in runs]:
                _merge(run, members)
