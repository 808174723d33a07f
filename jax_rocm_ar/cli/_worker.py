"""One process of `launch`: joins the others, calls `init`, and runs the user's script."""

import ctypes
import json
import os
import runpy
import signal
import sys
import traceback
from typing import Any

import jax

import jax_rocm_ar
from jax_rocm_ar._src import compat

_PR_SET_PDEATHSIG = 1


def join(port: int, processes: int, process: int, devices: list[int]) -> None:
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", len(devices))
    compat.keep_gloo_on_loopback()
    jax.distributed.initialize(
        address,
        processes,
        process,
        local_device_ids=devices,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def _run(parent: int, is_module: bool, **place: Any) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("launch has gone")
    join(**place)
    jax_rocm_ar.init()
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    _, setup, *sys.argv = sys.argv
    try:
        return _run(**json.loads(setup))
    except SystemExit as stop:
        if not stop.code:
            return
        status = stop.code if isinstance(stop.code, int) else 1
        if not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    # An ordinary exit would first wait minutes for the other processes, which wait for this one.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
