"""Finds the collectives of a computation that can share a launch.

XLA combines its own after our pass has run on a GPU, and so can no longer do it for us.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_rocm_ar._src.compiler import hlo
from jax_rocm_ar._src.compiler.marker import Marker
from jax_rocm_ar._src.compiler.reading import Part
from jax_rocm_ar._src.lowering.attributes import Attributes
from jax_rocm_ar._src.model import Step
from jax_rocm_ar._src.planning import combining


class Move(NamedTuple):
    """A part that our kernels can take, as it would run alone."""

    part: Part
    step: Step
    attributes: Attributes


class Launch(NamedTuple):
    step: Step
    moves: list[Move]


def _levels(needs: dict[int, list[int]], moves: Sequence[Move]) -> Iterable[list[Move]]:
    """Groups the moves by the longest chain of them that comes before each.

    So none depends on another of its level, and no chain gets longer if a level is merged.
    """
    counted = {move.part.instruction.id for move in moves}
    chains: dict[int, int] = {}
    for number in hlo.in_order(needs):
        before = max(map(chains.__getitem__, needs[number]), default=0)
        chains[number] = before + (number in counted)
    levels = collections.defaultdict(list)
    for move in moves:
        levels[chains[move.part.instruction.id]].append(move)
    return levels.values()


def _tie(needs: dict[int, list[int]], moves: Sequence[Move], launch_id: int) -> None:
    """Each result now waits for all operands, which the levels of other kinds must allow for."""
    needs[launch_id] = [operand.id for move in moves for operand in move.part.operands]
    for move in moves:
        needs[move.part.instruction.id].append(launch_id)


def launches(editor: hlo.Editor, moves: Sequence[Move], marker: Marker) -> list[Launch]:
    kinds = collections.defaultdict(list)
    found = []
    for move in moves:
        kind = combining.kind_of(move.step.call)
        gains = combining.is_worth_delaying(move.step.call, marker.topology)
        if kind and gains and not move.part.instruction.control_predecessor_ids:
            kinds[kind].append(move)
        else:
            found.append(Launch(move.step, [move]))
    needs = editor.needs() if len(kinds) < sum(map(len, kinds.values())) else {}
    launch_ids = itertools.count(-1, -1)
    for alike in kinds.values():
        for level in _levels(needs, alike) if len(alike) > 1 else [alike]:
            steps = [move.step for move in level]
            for pack, step in combining.combine(steps, marker.topology, marker.options):
                found.append(Launch(step, [level[index] for index in pack]))
                if step.others:
                    _tie(needs, found[-1].moves, next(launch_ids))
    return found
