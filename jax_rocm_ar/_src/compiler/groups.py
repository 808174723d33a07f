"""Which partitions one of XLA's collectives joins, in whichever form XLA has written that down."""

import itertools
import math
from typing import Any

import numpy as np

from jax_rocm_ar._src.model import Groups, Unsuitable

# These can also name replicas. The others name partitions whenever they have a channel.
_WITH_GLOBAL_IDS = ("all-reduce", "all-gather", "reduce-scatter")


def _iota(shape: Any, permutation: Any) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(tuple(shape)).transpose(tuple(permutation)).ravel()


def _along_mesh_axes(form: Any) -> list[list[int]]:
    """A group is what the named axes span, the first of them major. An axis can be part of one."""
    mesh = form.mesh
    sizes = [axis.size for axis in mesh.axes]
    if mesh.HasField("iota_transform"):
        ids = _iota(mesh.iota_transform.reshape_dims, mesh.iota_transform.transpose_perm)
    else:
        ids = np.array(mesh.device_ids or range(math.prod(sizes)))

    # Taken as one long axis, the mesh has each named axis between two divisors of its size.
    spans = []
    for axis in form.axes:
        before, size = math.prod(sizes[: axis.mesh_axis_index]), sizes[axis.mesh_axis_index]
        if axis.HasField("sub_axis_info"):
            before, size = before * axis.sub_axis_info.pre_size, axis.sub_axis_info.size
        if size > 1:
            spans.append((before, before * size))
    pieces = list(itertools.pairwise(sorted({1, ids.size, *itertools.chain(*spans)})))
    if any(end % start for start, end in pieces) or not set(spans) <= set(pieces):
        raise Unsuitable("its groups lie along mesh axes that overlap")
    named = [pieces.index(span) for span in spans]
    ids = ids.reshape([end // start for start, end in pieces])
    ids = np.moveaxis(ids, named, range(-len(named), 0))
    return ids.reshape(-1, math.prod(end // start for start, end in spans)).tolist()


def _written_groups(instruction: Any) -> list[list[int]]:
    if instruction.HasField("mesh_axes_replica_group_list"):
        return _along_mesh_axes(instruction.mesh_axes_replica_group_list)
    if instruction.HasField("iota_collective_device_list"):
        form = instruction.iota_collective_device_list
        ids = _iota(form.iota_reshape_dims, form.iota_transpose_perm)
        return ids.reshape(-1, form.num_devices_per_group).tolist()
    if instruction.HasField("collective_device_list"):
        instruction = instruction.collective_device_list
    elif not instruction.replica_groups and instruction.use_global_device_ids:
        raise Unsuitable("its groups are in a form that this version does not know")
    return [list(group.replica_ids) for group in instruction.replica_groups]


def _joined_by(pairs: list[tuple[int, int]], partitions: int) -> list[list[int]]:
    """The smallest groups that no pair leaves."""
    group_of = {partition: frozenset([partition]) for partition in range(partitions)}
    for source, target in pairs:
        joined = group_of[source] | group_of[target]
        group_of.update(dict.fromkeys(joined, joined))
    return sorted(map(sorted, set(group_of.values())))


def pairs_of(instruction: Any) -> list[tuple[int, int]]:
    return [(pair.source, pair.target) for pair in instruction.source_target_pairs]


def groups_of(instruction: Any, partitions: int) -> Groups:
    """For a program with one replica, as all of `jit`'s are. Raises `Unsuitable`."""
    opcode = instruction.opcode.removesuffix("-start")
    everyone = list(range(partitions))
    if not instruction.channel_id:
        raise Unsuitable("it joins replicas, not partitions")
    if opcode == "collective-permute":
        groups = _joined_by(pairs_of(instruction), partitions)
    elif opcode not in _WITH_GLOBAL_IDS or instruction.use_global_device_ids:
        groups = _written_groups(instruction) or [everyone]
    else:
        groups = [everyone]  # What is written are replicas, each with all of its partitions.
    if sorted(itertools.chain(*groups)) != everyone:
        raise Unsuitable("its groups do not hold every device once")
    return tuple(map(tuple, groups))
