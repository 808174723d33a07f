"""A process of a `Host`. It calls the functions that it is sent, with its `StandIn`."""

import ctypes
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import jax

from amd.stand_in.library import StandIn
from jax_rocm_ar.cli._worker import join

_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Connection(int(sys.argv[1]))
    settings, port, processes, process = connection.recv()
    devices = len(settings["gpus"])
    if processes > 1:
        join(port, processes, process, list(range(devices)))
    else:
        jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)
    hip = StandIn(**settings)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        result, problems = None, []
        try:
            result = function(hip, *arguments)
        except BaseException:
            problems.append(traceback.format_exc())
        connection.send((result, hip.take_violations() + problems))


if __name__ == "__main__":
    main()
