"""Run a script in N processes on this host.

The processes are joined with jax.distributed on loopback, and have called jax_rocm_ar.init(). If
one fails, all are ended. After Ctrl-C they may take as long as they need, until a second one.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from jax_rocm_ar.cli import _supervisor
from jax_rocm_ar.cli._arguments import UsageError, positive_int, seconds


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
    parser.add_argument(
        "--grace",
        type=seconds,
        default=3.0,
        metavar="SECONDS",
        help="how long the others go on after a failure, and again after SIGTERM (default: 3)",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _shared_gpu_environment(processes: int) -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # What NCCL 2.32 needs to run jax.lax's collectives with its ranks on one GPU.
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_MAX_CTAS": str(max(1, min(16, 128 // processes))),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        **os.environ,
    }


def worker_commands(
    processes: int, devices_each: int, share_gpu: bool, is_module: bool, argv: list[str]
) -> list[list[str]]:
    job = {"port": _free_port(), "processes": processes}
    commands = []
    for process in range(processes):
        first = 0 if share_gpu else process * devices_each
        devices = list(range(first, first + devices_each))
        setup = {**job, "process": process, "devices": devices, "is_module": is_module}
        # -P: a source folder of this package, if it is the current one, must not hide the build.
        worker = [sys.executable, "-P", "-m", "jax_rocm_ar.cli._worker"]
        commands.append([*worker, json.dumps(setup), *argv])
    return commands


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
    job = {"commands": commands, "grace": arguments.grace, "share_gpu": arguments.share_gpu}
    supervisor = subprocess.Popen(
        [sys.executable, "-P", _supervisor.__file__, json.dumps({**job, "parent": os.getpid()})],
        env=_shared_gpu_environment(arguments.n) if arguments.share_gpu else None,
    )
    signal.signal(signal.SIGTERM, lambda *_: supervisor.terminate())
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: supervisor.send_signal(signal.SIGUSR1))
    status = supervisor.wait()
    return status if status >= 0 else 128 - status
