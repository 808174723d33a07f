"""Waits for the programs that this process has queued, which JAX has no call for."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# XLA's CPU runtime lets a program with very little arithmetic jump the queue.
_FENCE_ELEMENTS = 4096
_fence = jax.jit(lambda x: jnp.sum(x * x))


def queue_fences(platform: str) -> list[jax.Array]:
    """Results that are ready once the programs before them have run, even dropped ones.

    On the CPU each thread has a queue of its own, and this sees only the caller's.
    """
    devices = jax.local_devices(backend=platform)
    # On the CPU, programs on one device and those on several stand in different queues.
    everywhere = NamedSharding(Mesh(np.array(devices), ("devices",)), PartitionSpec())
    zeros = np.zeros(_FENCE_ELEMENTS, np.float32)
    with jax.set_mesh(None):
        return [_fence(jax.device_put(zeros, place)) for place in (*devices, everywhere)]


def pending(platform: str) -> list[jax.Array]:
    """Also covers the results that other threads hold."""
    return [*queue_fences(platform), *jax.live_arrays(platform)]


def wait_for(arrays: list[jax.Array]) -> None:
    for array in arrays:
        with contextlib.suppress(RuntimeError, ValueError):  # It has failed, or was donated.
            array.block_until_ready()
