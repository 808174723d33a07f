"""Swaps the collectives of a program that `accelerate` has marked for calls to our kernels."""

import contextlib
import itertools
from typing import Any

from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.compiler import (
    combining,
    emitting,
    fusing,
    groups,
    hlo,
    meshes,
    norms,
    reading,
    scatters,
    schema,
    staying,
)
from jax_rocm_ar._src.compiler.combining import Move
from jax_rocm_ar._src.compiler.marker import Marker
from jax_rocm_ar._src.compiler.matching import Graph
from jax_rocm_ar._src.compiler.reading import Part
from jax_rocm_ar._src.lowering.attributes import Attributes, attributes_of, combined, signed
from jax_rocm_ar._src.model import Step, Unsuitable
from jax_rocm_ar._src.planning import planner
from jax_rocm_ar._src.runtime import native

ASYNCHRONOUS = "it is asynchronous, or annotated for XLA's scheduler"
# With these a user asks XLA to overlap or to group a call, or to run it elsewhere.
_ANNOTATIONS = {
    "_collectives_group",
    "_scheduling_group_id",
    "_xla_compute_type",
    "_xla_gpu_collective_stream",
    "_xla_send_recv_pipeline",
    "_xla_stream_annotation",
}


def plan(reductions: reading.Reductions, part: Part, marker: Marker) -> Step:
    """Raises `Unsuitable` for a part that is to stay with XLA."""
    if marker.topology.problem:
        raise Unsuitable(marker.topology.problem)
    call = reading.describe(reductions, part, len(marker.devices)).on_devices(marker.devices)
    return planner.plan(call, marker.topology, marker.options)


def is_annotated(instruction: Any) -> bool:
    return not _ANNOTATIONS.isdisjoint(hlo.frontend_attributes(instruction))


def _off_the_main_stream(module: Any) -> set[int]:
    """The computations that may run beside others. Our calls must never overlap."""
    found: set[int] = set()
    for computation in reversed(module.computations):
        for instruction in computation.instructions:
            in_line = instruction.opcode in ("while", "conditional", "call")
            if computation.id in found or not in_line or is_annotated(instruction):
                found.update(instruction.called_computation_ids)
    return found


class _Swapper:
    def __init__(self, module: Any, marker: Marker) -> None:
        self._module, self._marker = module, marker
        self._side_computations = _off_the_main_stream(module)
        self._loop_bodies = staying.loop_bodies(module) if staying.applies(marker) else set()
        self._reductions = reading.reductions(module)
        self._sites = itertools.count()
        self._planned: dict[object, tuple[Step, Attributes]] = {}  # Layers repeat their calls.

    def _attributes(self, step: Step, part: Part) -> Attributes:
        schema.require_known_fields(part.instruction)
        members = groups.groups_of(part.instruction, len(self._marker.devices))
        axes = meshes.axes_of(members, self._marker.meshes)
        source = part.source(self._module)
        return attributes_of(step, axes=axes, source=source, written_shape=part.shape)

    def _signed(self, attributes: Attributes) -> Attributes:
        # Not the line: the cache ignores lines, so one process may hold an older one.
        return signed(attributes, (self._module.name, self._marker.site, next(self._sites)))

    def _target(self, step: Step) -> str:
        prefix = native.backend(self._marker.topology.platform).target_prefix
        return prefix + step.call.operation.name

    def _plan(self, editor: hlo.Editor, part: Part) -> tuple[Step, Attributes]:
        """Raises `Unsuitable`."""
        if (
            part.instruction.opcode.endswith("-start")
            or is_annotated(part.instruction)
            or editor.computation.id in self._side_computations
        ):
            raise Unsuitable(ASYNCHRONOUS)
        key = reading.essence(self._reductions, part), part.source(self._module)
        if key not in self._planned:
            step = plan(self._reductions, part, self._marker)
            self._planned[key] = step, self._attributes(step, part)
        return self._planned[key]

    def _try_move(self, editor: hlo.Editor, graph: Graph, part: Part) -> Move | None:
        try:
            step, attributes = self._plan(editor, part)
        except Unsuitable as reason:
            if self._marker.options.fallback == "never" and str(reason) not in reading.IDLE:
                raise CollectiveError(
                    f"The {part.opcode} at {part.source(self._module) or 'an unknown line'} cannot "
                    f"run on our kernels: {reason}. With options(fallback='auto') XLA runs it."
                ) from None
            return None
        is_sum_in_loop = (
            step.call.operation.name == "psum" and editor.computation.id in self._loop_bodies
        )
        if is_sum_in_loop and staying.is_only_collected(graph, part):
            return None
        return Move(part, step, self._signed(attributes))

    def _as_reduce_scatter(self, editor: hlo.Editor, graph: Graph, instruction: Any) -> Part | None:
        """An all-reduce and its only user, if that is what they are.

        If that cannot move, both stay: XLA then moves half as much as our all-reduce would.
        """
        user = graph.sole_user(instruction) if instruction.opcode == "all-reduce" else None
        if not user or user.opcode != "dynamic-slice" or user.control_predecessor_ids:
            return None
        with contextlib.suppress(Unsuitable):
            members = groups.groups_of(instruction, len(self._marker.devices))
            dimension = scatters.scattered_dimension(editor, user, members)
            is_sum = reading.reduction_of(self._reductions, instruction) == "psum"
            if dimension is not None and is_sum:
                return Part(
                    instruction, editor.operands(instruction), [user.shape], dimension, user
                )
        return None

    def _parts(self, editor: hlo.Editor, graph: Graph, instruction: Any) -> list[Part]:
        scatter = self._as_reduce_scatter(editor, graph, instruction)
        return [scatter] if scatter else reading.parts_of(instruction, editor.operands(instruction))

    def _emit(self, editor: hlo.Editor, launch: combining.Launch) -> dict[int, list[Any]]:
        """The results of each part, by its `id`."""
        parts = [move.part for move in launch.moves]
        attributes, *others = singles = [move.attributes for move in launch.moves]
        if others:
            scopes = [hlo.scope_of(*part.witnesses) for part in parts]
            attributes = combined(launch.step, singles, scopes)
        call = launch.step, self._target(launch.step), attributes
        if parts[0].is_ragged:
            # On the CPU, XLA has already placed the copies that an alias may need.
            in_place = self._marker.topology.platform != "cpu"
            return {id(parts[0]): [emitting.emit_ragged(editor, parts[0], *call, in_place)]}
        results = emitting.emit(editor, parts, *call)
        return dict(zip(map(id, parts), results, strict=True))

    def _is_a_copy(self, part: Part) -> bool:
        """A permutation that leaves all data in place, for which XLA's ranks would still meet."""
        if part.instruction.opcode != "collective-permute" or len(part.operands) > 1:
            return False
        in_place = [(rank, rank) for rank in range(len(self._marker.devices))]
        is_free = not part.instruction.control_predecessor_ids
        return is_free and sorted(groups.pairs_of(part.instruction)) == in_place

    def _fuse_norms(self, editor: hlo.Editor) -> bool:
        graph, is_changed = Graph(editor), False
        for norm in norms.find(graph, self._reductions):
            with contextlib.suppress(Unsuitable):
                total, _ = self._plan(editor, norm.part)
                step = fusing.plan(norm, total.call, self._marker)
                attributes = self._signed(self._attributes(step, norm.part))
                fusing.emit(editor, graph, norm, self._target(step), attributes)
                is_changed = True
        if is_changed:
            editor.finish()
        return is_changed

    def _swap(self, editor: hlo.Editor) -> bool:
        graph = Graph(editor)
        found = filter(hlo.is_xla_collective, editor.computation.instructions)
        parts = [self._parts(editor, graph, instruction) for instruction in found]
        moves = (self._try_move(editor, graph, part) for part in itertools.chain(*parts))
        launches = combining.launches(editor, list(filter(None, moves)), self._marker)
        if staying.applies(self._marker):
            can_hide = staying.Overlap(graph).can_hide
            launches = [each for each in launches if not can_hide([m.part for m in each.moves])]
        if not launches:
            return False
        results: dict[int, list[Any]] = {}
        for part in filter(self._is_a_copy, itertools.chain(*parts)):
            results[id(part)] = [editor.add("copy", part.results[0], part.operands)]
        for launch in launches:
            results |= self._emit(editor, launch)
        for of_one in parts:
            emitting.substitute(editor, of_one, [results.get(id(part)) for part in of_one])
        editor.finish()
        return True

    def swap_in(self, editor: hlo.Editor) -> bool:
        if not any(map(hlo.is_xla_collective, editor.computation.instructions)):
            return False
        has_fused = self._marker.options.fusion != "never" and self._fuse_norms(editor)
        return self._swap(editor) or has_fused


def swap_collectives(module: Any, marker: Marker) -> bool:
    """Returns whether it changed the module."""
    swapper = _Swapper(module, marker)
    return sum(map(swapper.swap_in, hlo.editors(module))) > 0
