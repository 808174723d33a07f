"""`init`, `shutdown` and `check`."""

import dataclasses
import functools
import math
import numbers
import signal
import threading
import warnings
from collections.abc import Iterable

import jax

from jax_rocm_ar._src import compat, native
from jax_rocm_ar._src.errors import CollectiveError
from jax_rocm_ar._src.runtime import discovery, draining
from jax_rocm_ar._src.runtime.arenas import Arenas
from jax_rocm_ar._src.runtime.exchange import Exchange
from jax_rocm_ar._src.runtime.neighbours import Neighbours
from jax_rocm_ar._src.runtime.topology import Member, Topology, pairs_of

DEFAULT_TIMEOUT = 600.0
# Processes start unevenly, whatever the bound on a kernel's wait.
_MIN_MEETING_SECONDS = 60.0
_MAX_MEETING_SECONDS = 86400.0


class _Platform:
    """The runtime of one of JAX's platforms."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.running = False
        self.topology: Topology | None = None
        self._exchange = Exchange(f"init/{name}", name)
        self._neighbours: Neighbours | None = None
        self._host: list[Member] = []

    def start(self, timeout: float) -> None:
        if self.running:
            self.check()
            if self._neighbours:
                native.backend(self.name).module.set_timeout(timeout)
            return
        self._set_up(min(max(timeout, _MIN_MEETING_SECONDS), _MAX_MEETING_SECONDS))
        if self._neighbours:
            self._start_kernels(self._neighbours, timeout)
        self.running = True

    def _set_up(self, seconds: float) -> None:
        gather = functools.partial(self._exchange.gather, seconds=seconds)
        topology = discovery.discover(self.name, gather)
        if not topology.problem:
            here, process = discovery.host_identity(), self._exchange.process
            self._host = [member for member in topology.members.values() if member.host == here]
            others = sorted({member.process for member in self._host} - {process})
            self._neighbours = Neighbours(process, others, gather, seconds)
            local = jax.local_devices(backend=self.name)
            arenas = Arenas(native.backend(self.name).module, self._host, local)
            topology = dataclasses.replace(
                topology, closed=arenas.connect(self._neighbours, gather)
            )
        if topology != self.topology:
            if self.topology:
                jax.clear_caches()  # They hold choices that were made for the old one.
            self.topology = topology
            _warn_about(topology)

    def _start_kernels(self, neighbours: Neighbours, timeout: float) -> None:
        assert self.topology
        obstacle = self.topology.obstacle

        def mask(flags: Iterable[bool]) -> int:
            return sum(flag << slot for slot, flag in enumerate(flags))

        native.backend(self.name).module.start(
            timeout,
            [mask(not obstacle((a.id, b.id)) for b in self._host) for a in self._host],
            [
                (connection.fileno(), mask(member.process == process for member in self._host))
                for process, connection in neighbours.connections.items()
            ],
            # A program with a handler of its own may well carry on after Ctrl-C.
            signal.getsignal(signal.SIGINT) is signal.default_int_handler,
        )

    def stop(self) -> None:
        neighbours, self._neighbours, self.running = self._neighbours, None, False
        if not neighbours:
            return
        module = native.backend(self.name).module

        earlier_fault = module.find_fault()
        # A call that outlived this would meet a peer's first call after the next init.
        pending = [*draining.queue_fences(self.name), *jax.live_arrays(self.name)]

        def drain() -> None:
            draining.wait_for(pending)
            neighbours.hang_up()

        # Hanging up frees the peers that wait for a call which this process will never make.
        neighbours.send(b"stopping")
        drainer = threading.Thread(target=drain, daemon=True)
        drainer.start()
        for process in neighbours.connections:
            neighbours.receive(process)
        # Every call that will ever be made is now queued, so a long wait is a lost cause.
        module.hurry()
        drainer.join()
        for process in neighbours.connections:
            neighbours.receive(process)
        module.stop()
        neighbours.close()
        if not earlier_fault and (fault := module.find_fault()):
            message = f"jax_rocm_ar: a queued call failed during shutdown(). {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def check(self) -> None:
        module = native.backend(self.name).module
        if fault := module and module.find_fault():
            raise CollectiveError(fault)


def _warn_about(topology: Topology) -> None:
    def warn(message: str) -> None:
        warnings.warn(f"jax_rocm_ar: {message}", RuntimeWarning, stacklevel=6)

    if topology.problem and topology.problem != discovery.DISABLED:
        warn(f"every collective on {topology.platform} uses jax.lax, because {topology.problem}.")
    if topology.closed:
        pairs_by_cause: dict[str, list[str]] = {}
        for (low, high), cause in sorted(topology.closed.items()):
            pairs_by_cause.setdefault(cause, []).append(f"{low} and {high}")
        causes = (
            f"Devices {', '.join(pairs)}: {cause}." for cause, pairs in pairs_by_cause.items()
        )
        warn(f"groups that hold one of these pairs use jax.lax. {' '.join(causes)}")
    if shared := [p for p in pairs_of(topology.members) if topology.links.get(p) == "shared"]:
        low, high = shared[0]
        warn(
            f"devices {low} and {high} are the same GPU, {topology.members[low].address}. That is "
            "for tests only; give each process its own with local_device_ids, or use `launch`."
        )


_lock = threading.RLock()
_platforms: dict[str, _Platform] = {}


def _platform(name: str) -> _Platform:
    if name not in _platforms:
        _platforms[name] = _Platform(name)
    return _platforms[name]


def default_platform() -> str:
    return compat.platform_of(jax.devices()[0])


def init(timeout: float = DEFAULT_TIMEOUT) -> None:
    """Registers the buffers through which this host's devices exchange data.

    With one process the first collective does this. With several, each calls it once, after
    `jax.distributed.initialize()`. Calling it again only changes the timeout.

    Args:
      timeout: how many seconds a collective waits for a peer before it reports a fault. The default
        is long because one process may compile for minutes while the others wait.
    """
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")
    with _lock:
        _platform(default_platform())
        for platform in _platforms.values():
            if platform.name == default_platform() or platform.topology:
                platform.start(float(timeout))


def shutdown() -> None:
    """Finishes queued collectives and stops. Every process calls it; `init` then clears faults."""
    with _lock:
        for platform in _platforms.values():
            platform.stop()


def check() -> None:
    """Raises `CollectiveError` if a kernel has reported a fault since `init`.

    On a GPU, a result is vouched for only by a `check()` after it is ready.
    """
    for platform in list(_platforms.values()):
        platform.check()


def start_if_alone(name: str) -> Topology:
    """The platform's topology. Starts its runtime, unless that needs other processes to join in."""
    with _lock:
        platform = _platform(name)
        if not platform.running and jax.process_count(name) == 1:
            platform.start(DEFAULT_TIMEOUT)
        if platform.running:
            assert platform.topology
            return platform.topology
        if name != default_platform():
            return Topology(
                name, problem="with several processes only the default platform is set up"
            )
        raise CollectiveError(
            f"There are {jax.process_count()} processes, so each must call jax_rocm_ar.init(), "
            "after jax.distributed.initialize() and before its first collective."
        )
