"""The devices that a command runs on, in one process or under `launch`."""

import argparse
import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from rich.console import Console
from rich.progress import Progress

from jax_rocm_ar._src.model import LIMITS, Topology
from jax_rocm_ar._src.runtime import lifecycle
from jax_rocm_ar._src.runtime.exchange import Exchange
from jax_rocm_ar.cli._arguments import UsageError

AXIS = "ranks"
_BY_RANK = PartitionSpec(AXIS)
_exchanges: list[Exchange] = []


def request_cpu_devices(arguments: argparse.Namespace, *, spare_threads: bool = False) -> None:
    """Has no effect on GPUs, or once JAX has started.

    Without `spare_threads`, XLA's CPU runtime can deadlock on a queue of over 32 programs. What
    measures speed keeps its queue short instead, since users have no such threads by default.
    """
    chosen = jax.config.values["jax_num_cpu_devices"]
    if arguments.devices or (chosen < 0 and "device_count" not in os.environ.get("XLA_FLAGS", "")):
        count = arguments.devices or arguments.cpu_devices
        if spare_threads:
            os.environ.setdefault("PJRT_NPROC", str(max(2 * count, os.cpu_count() or 1)))
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


class Ranks:
    def __init__(self, arguments: argparse.Namespace, timeout: float = 120) -> None:
        request_cpu_devices(arguments)
        available = jax.devices()
        self.count = arguments.devices or len(available)
        if self.count > len(available):
            raise UsageError(f"--devices is {self.count}, but there are only {len(available)}.")
        if self.count < len(available) and jax.process_count() > 1:
            raise UsageError("with several processes all devices take part; leave out --devices.")
        if self.count < 2:
            raise UsageError(
                "a collective needs two devices. To share one GPU, put `jax-rocm-ar launch -n 2 "
                "--share-gpu -m jax_rocm_ar` before the command's name."
            )
        self.devices = available[: self.count]
        self.mesh = jax.sharding.Mesh(np.array(self.devices), (AXIS,))
        self.is_first = jax.process_index() == 0
        self.console = Console(quiet=not self.is_first, markup=False, highlight=False)
        lifecycle.init(timeout)
        self.topology: Topology = lifecycle.start_if_alone(lifecycle.default_platform())
        if not _exchanges:
            _exchanges.append(Exchange("commands"))

    def group_sizes(self) -> list[int]:
        """The sizes, in rising order, of the equal groups that the kernels can take."""
        sizes = [n for n in range(2, LIMITS["ranks"] + 1) if self.count % n == 0]
        if not sizes:
            raise UsageError(
                f"{self.count} devices do not split into groups of up to {LIMITS['ranks']}."
            )
        return sizes

    def require_kernels(self, group_size: int) -> None:
        for start in range(0, self.count, group_size):
            ids = [device.id for device in self.devices[start : start + group_size]]
            if obstacle := self.topology.obstacle(ids):
                raise UsageError(f"the kernels cannot run here: {obstacle}.")

    def gather(self, value: Any) -> list[Any]:
        """Each process's value."""
        return _exchanges[0].gather(value, seconds=600)

    def spread(self, value_of: Callable[[int], np.ndarray]) -> jax.Array:
        """An array whose row r, on rank r, is `value_of(r)`."""

        def row(index: Any) -> np.ndarray:
            return value_of(index[0].start)[None]

        shape = (self.count, *value_of(0).shape)
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, _BY_RANK), row)

    def jit(self, body: Callable[..., Any], **options: Any) -> Any:
        """Runs `body` on every rank, with that rank's row of each argument and result."""

        def on_rank(*rows: jax.Array) -> Any:
            return jax.tree.map(lambda y: y[None], body(*(row[0] for row in rows)))

        mapped = jax.shard_map(
            on_rank, mesh=self.mesh, in_specs=_BY_RANK, out_specs=_BY_RANK, check_vma=False
        )
        return jax.jit(mapped, **options)

    def progress(self) -> Progress:
        console = Console(stderr=True)
        return Progress(
            console=console, transient=True, disable=not (self.is_first and console.is_terminal)
        )

    def describe(self) -> str:
        kind, processes = self.devices[0].device_kind, jax.process_count()
        devices = "ranks sharing" if "shared" in self.topology.links.values() else "x"
        return f"{self.count} {devices} {kind}, {processes} process{'es' * (processes > 1)}"


def local_rows(array: jax.Array) -> np.ndarray:
    """The rows of this process's ranks."""
    return np.concatenate([np.asarray(shard.data) for shard in array.addressable_shards])
