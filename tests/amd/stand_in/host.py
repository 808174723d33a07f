"""Processes that share a pretended host of AMD GPUs. A process can load only one HIP."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

_TESTS = Path(__file__).parents[2]
_SECONDS = 150


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Host:
    def __init__(
        self,
        visible: list[list[int]],
        *,
        library: Path,
        listings: Path,
        architecture: str = "gfx942",
        compute_units: int = 2,
        kfd_topology: Path | None = None,
        platform: str = "cpu",
    ) -> None:
        """`visible` has, for each process, the GPUs that it sees as device 0, 1 and so on.

        The platform "rocm" needs JAX's plugin, and a library that was linked for it.
        """
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_TESTS), os.getenv("PYTHONPATH")])),
            "JAX_PLATFORMS": platform,
            "JAX_ROCM_AR_KFD_TOPOLOGY": str(kfd_topology or listings / "absent"),
        }
        if platform == "rocm":
            environment["LD_LIBRARY_PATH"] = str(library.parent)
        settings = dict(
            library=library,
            listings=listings,
            architecture=architecture,
            compute_units=compute_units,
        )
        port = _free_port()
        self._connections, self._workers = [], []
        for process, gpus in enumerate(visible):
            ours, theirs = Pipe()
            command = [sys.executable, "-P", "-m", "amd.stand_in.worker", str(theirs.fileno())]
            with theirs:
                worker = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            self._workers.append(worker)
            self._connections.append(ours)
            ours.send(({**settings, "gpus": gpus}, port, len(visible), process))

    @property
    def is_open(self) -> bool:
        return bool(self._workers)

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Calls `function(stand_in, *arguments)` in every process, and returns their results.

        An exception or a misuse of HIP in any of them is a failure, and closes the host.
        """
        results = {}
        deadline = time.monotonic() + _SECONDS
        try:
            for connection in self._connections:
                connection.send((function, arguments))
            while waiting := [c for c in self._connections if c not in results]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"{function.__name__} has not returned after {_SECONDS} s"
                results[ready[0]], problems = ready[0].recv()
                process = self._connections.index(ready[0])
                assert not problems, "\n".join([f"In process {process}:", *problems])
        except BaseException:
            self.close()
            raise
        return [results[connection] for connection in self._connections]

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker, connection in zip(self._workers, self._connections, strict=True):
            worker.wait()
            connection.close()
        self._workers, self._connections = [], []
