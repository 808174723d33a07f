"""Sends other processes the handles of this one's allocations, and receives theirs."""

import contextlib
import errno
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
    """The handles of each of `others` that answers. They are valid inside the `with` block.

    Raises `RuntimeError`, once all have answered, if this process had no room for a descriptor.
    """
    neighbours.send(
        json.dumps([(slot, data.hex(), fd >= 0) for slot, (data, fd) in own.items()]).encode(),
        [descriptor for _, descriptor in own.values() if descriptor >= 0],
        to=others,
    )
    with contextlib.ExitStack() as closing:
        messages = {process: neighbours.receive(process) for process in others}
        for _, descriptors in messages.values():
            for descriptor in descriptors:
                closing.callback(os.close, descriptor)
        yield {
            process: _handles(json.loads(message), descriptors)
            for process, (message, descriptors) in messages.items()
            if message
        }


def _handles(entries: list[tuple[int, str, bool]], descriptors: list[int]) -> Handles:
    # Linux drops those that pass the receiver's limit.
    if len(descriptors) < sum(has_one for _, _, has_one in entries):
        raise RuntimeError(os.strerror(errno.EMFILE))
    remaining = iter(descriptors)
    return {
        slot: (bytes.fromhex(data), next(remaining) if has_one else -1)
        for slot, data, has_one in entries
    }
