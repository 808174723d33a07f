"""Run a script in N processes on this host.

The processes are joined with jax.distributed on loopback, and have called jax_rocm_ar.init(). If
one fails, all are ended.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jax_rocm_ar.cli._arguments import UsageError, positive_int

_MPS_CONTROL = "nvidia-cuda-mps-control"
# Long enough for the others to report what they were waiting for.
_GRACE_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=positive_int, required=True, help="how many processes")
    parser.add_argument(
        "--devices-per-process", type=positive_int, default=1, metavar="K", help="(default: 1)"
    )
    parser.add_argument(
        "--share-gpu",
        action="store_true",
        help="put all processes on the first GPU, for tests; on NVIDIA this runs an MPS daemon",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _shared_gpu_environment(processes: int) -> Iterator[dict[str, str]]:
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # What NCCL 2.32 needs to run jax.lax's collectives with its ranks on one GPU.
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_MAX_CTAS": str(max(1, min(16, 128 // processes))),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        **os.environ,
    }
    if "CUDA_MPS_PIPE_DIRECTORY" in environment or not shutil.which(_MPS_CONTROL):
        yield environment
        return
    # Without MPS an NVIDIA GPU runs one process at a time, and every wait lasts a time slice.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run([_MPS_CONTROL, "-d"], env=environment, check=True, timeout=60)
        try:
            yield environment
        finally:
            subprocess.run([_MPS_CONTROL], input=b"quit\n", env=environment, timeout=60)


def worker_commands(
    processes: int, devices_each: int, share_gpu: bool, is_module: bool, argv: list[str]
) -> list[list[str]]:
    job = {"port": _free_port(), "processes": processes, "parent": os.getpid()}
    commands = []
    for process in range(processes):
        first = 0 if share_gpu else process * devices_each
        devices = list(range(first, first + devices_each))
        setup = {**job, "process": process, "devices": devices, "is_module": is_module}
        # -P: a source folder of this package, if it is the current one, must not hide the build.
        worker = [sys.executable, "-P", "-m", "jax_rocm_ar.cli._worker"]
        commands.append([*worker, json.dumps(setup), *argv])
    return commands


def _wait(workers: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(0, deadline - time.monotonic()))


def _first_failure(workers: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [worker.poll() for worker in workers]
        for process, status in enumerate(statuses):
            if status:
                how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
                print(f"jax-rocm-ar launch: process {process} {how}.", file=sys.stderr)
                return status if status > 0 else 128 - status
        if None not in statuses:
            return 0
        time.sleep(0.05)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.m and not Path(arguments.script).exists():
        raise UsageError(
            f"there is no script {arguments.script!r}. For a module, put -m before it."
        )
    if arguments.share_gpu and arguments.devices_per_process > 1:
        raise UsageError("--share-gpu gives each process one device; drop --devices-per-process.")
    commands = worker_commands(
        arguments.n,
        arguments.devices_per_process,
        arguments.share_gpu,
        arguments.m,
        [arguments.script, *arguments.args],
    )
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    workers: list[subprocess.Popen[bytes]] = []
    with (
        _shared_gpu_environment(arguments.n) if arguments.share_gpu else contextlib.nullcontext()
    ) as environment:
        try:
            for command in commands:
                stdin = subprocess.DEVNULL if workers else None
                workers.append(subprocess.Popen(command, env=environment, stdin=stdin))
            return _first_failure(workers)
        finally:
            for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
                _wait(workers, _GRACE_SECONDS)
                for worker in workers:
                    end(worker)
            _wait(workers, _GRACE_SECONDS)
