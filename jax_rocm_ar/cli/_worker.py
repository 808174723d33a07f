"""One process of `launch`: joins the others, calls `init`, and runs the user's script."""

import atexit
import functools
import inspect
import io
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
import types
from typing import Any

import jax

import jax_rocm_ar
from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.runtime import lifecycle
from jax_rocm_ar.cli import _supervisor

# `launch` sees a process end, and a job may be suspended or saving for long.
_JAX_TIMEOUT_SECONDS = 7 * 86400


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
        heartbeat_timeout_seconds=_JAX_TIMEOUT_SECONDS,
    )


def _let_the_script_initialize_again() -> None:
    """Most frameworks call `jax.distributed.initialize()` themselves."""
    original = jax.distributed.initialize
    chosen = {"num_processes": jax.process_count(), "process_id": jax.process_index()}

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for name, value in chosen.items():
            if given.get(name) not in (None, value):
                raise ValueError(
                    f"The script calls jax.distributed.initialize with {name}={given[name]!r}, but "
                    f"`launch` has made it {value}. Leave that out, or run it without `launch`."
                )

    jax.distributed.initialize = initialize


class _Ending:
    """Lets a script end as it would under `python`, whatever becomes of the others."""

    def __init__(self, descriptor: int) -> None:
        self._line = socket.socket(fileno=descriptor)
        self._line.set_inheritable(False)
        self._pid, self._has_failed = os.getpid(), False
        atexit.register(self._after_the_scripts_handlers)

    def fail(self, status: int) -> None:
        if os.getpid() == self._pid:  # A forked child of the script may pass through here.
            self._has_failed = True
            self._line.send(str(status).encode())

    def _after_the_scripts_handlers(self) -> None:
        if os.getpid() != self._pid:
            return
        lifecycle.leave(self._has_failed)
        self._line.send(_supervisor.DONE)
        if self._line.recv(16) != _supervisor.TOGETHER:
            compat.skip_barrier_at_exit()


def _run(is_module: bool, **place: Any) -> None:
    join(**place)
    _let_the_script_initialize_again()
    jax_rocm_ar.init()
    # runpy's public functions would take the module away afterwards. Python then collects what the
    # script has left in any order, and may close a file before it has flushed it.
    main, script = types.ModuleType("__main__"), sys.argv[0]
    sys.modules["__main__"] = main
    if is_module or pkgutil.get_importer(script):  # a folder or a zip file
        sys.path.insert(0, os.getcwd() if is_module else script)
        runpy._run_module_as_main(script if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    vars(main).update(__file__=script, __cached__=None)
    with open(script, "rb") as file:
        source = file.read()
    compiled = pkgutil.read_code(io.BytesIO(source))
    exec(compiled or compile(source, script, "exec", dont_inherit=True), vars(main))


def _status_of(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def main() -> None:
    _, text, *sys.argv = sys.argv
    ending = None
    if line := os.environ.pop(_supervisor.LINE_VARIABLE, ""):
        descriptor, parent = map(int, line.split())
        _supervisor.signal_at_parents_death(parent, signal.SIGKILL)
        ending = _Ending(descriptor)
    try:
        _run(**json.loads(text))
    except BaseException as error:
        if ending and (status := _status_of(error)):
            ending.fail(status)
        raise


if __name__ == "__main__":
    main()
