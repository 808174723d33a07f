"""Sends other processes the handles of this one's allocations, and receives theirs."""

import contextlib
import json
import os
from collections.abc import Iterator

from jax_rocm_ar._src.runtime.neighbours import Neighbours

# By slot: opaque bytes on a GPU; on the CPU a file descriptor, which is otherwise -1.
Handles = dict[int, tuple[bytes, int]]


@contextlib.contextmanager
def swapped(
    neighbours: Neighbours, others: list[int], own: Handles
) -> Iterator[dict[int, Handles]]:
    """The handles of each of `others` that answers. They are valid inside the `with` block."""
    neighbours.send(
        json.dumps([(slot, data.hex()) for slot, (data, _) in own.items()]).encode(),
        [descriptor for _, descriptor in own.values() if descriptor >= 0],
        to=others,
    )
    with contextlib.ExitStack() as closing:
        received = {}
        for process in others:
            message, descriptors = neighbours.receive(process)
            for descriptor in descriptors:
                closing.callback(os.close, descriptor)
            if message:
                received[process] = {
                    slot: (bytes.fromhex(data), descriptors[index] if descriptors else -1)
                    for index, (slot, data) in enumerate(json.loads(message))
                }
        yield received
