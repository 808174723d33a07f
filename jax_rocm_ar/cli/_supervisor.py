"""The parent of the ranks of `launch`, which outlives it long enough to end all that they started.

It runs as a script and imports nothing of the package, which would import JAX. The ranks stay in
the process group of `launch`, so that the terminal's Ctrl-C, Ctrl-Z and input reach them.
"""

import contextlib
import ctypes
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

LINE_VARIABLE = "JAX_ROCM_AR_SUPERVISOR_FD"
DONE, TOGETHER, ALONE = b"done", b"together", b"alone"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MPS_CONTROL = "nvidia-cuda-mps-control"
_CLEAN_UP_SECONDS = 60.0
_POLL_SECONDS = 0.05


def signal_at_parents_death(parent: int, number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        sys.exit("launch has gone")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone.
        print(f"jax-rocm-ar launch: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _mps_daemon() -> Iterator[None]:
    """Without MPS an NVIDIA GPU runs one process at a time, and every wait lasts a time slice."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ or not shutil.which(_MPS_CONTROL):
        yield
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run([_MPS_CONTROL, "-d"], check=True, timeout=60)
        try:
            yield
        finally:
            subprocess.run([_MPS_CONTROL], input=b"quit\n", timeout=60)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _kill_descendants() -> None:
    """Each orphan becomes a child of ours."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


class _Rank:
    """Over its line a rank says that its script has failed, and later that it has cleaned up.

    Then it waits to hear whether to exit through JAX's barrier, which needs all of them.
    """

    def __init__(self, command: list[str], is_first: bool) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, LINE_VARIABLE: f"{theirs.fileno()} {os.getpid()}"},
                stdin=None if is_first else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self.status = 0  # as Popen's, from the moment at which it is known
        self.is_running, self.is_done = True, False

    def listen(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._line.recv(16):
                if message == DONE:
                    self.is_done = True
                else:
                    self.status = int(message)

    def release(self, verdict: bytes) -> None:
        """Only the first verdict arrives."""
        with contextlib.suppress(OSError):
            self._line.send(verdict)
            self._line.shutdown(socket.SHUT_WR)

    def note_end(self, wait_status: int) -> None:
        self._process.returncode = os.waitstatus_to_exitcode(wait_status)
        self.status, self.is_running = self.status or self._process.returncode, False

    def send(self, number: int) -> None:
        if self.is_running:
            os.kill(self.pid, number)


class _Job:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._ranks: list[_Rank] = []
        self._heard = dict.fromkeys((signal.SIGINT, signal.SIGUSR1, signal.SIGTERM), 0)
        for number in (*self._heard, signal.SIGHUP):
            # Under nohup, or in the background, the ranks must inherit what is ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._hear)

    def _hear(self, number: int, _: object) -> None:
        self._heard[signal.SIGTERM if number == signal.SIGHUP else signal.Signals(number)] += 1

    @property
    def _interrupts(self) -> int:
        """`launch` passes its own on as SIGUSR1, and the terminal's reach us directly too."""
        return max(self._heard[signal.SIGINT], self._heard[signal.SIGUSR1])

    @property
    def _must_end(self) -> bool:
        return self._interrupts > 1 or self._heard[signal.SIGTERM] > 0

    def _update(self) -> None:
        for rank in self._ranks:
            rank.listen()
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for rank in self._ranks:
                    if rank.pid == ended[0]:
                        rank.note_end(ended[1])
        self._release()

    def _release(self) -> None:
        first, *others = self._ranks
        if any(rank.status or not rank.is_running for rank in self._ranks):
            # The first goes last, since the others would abort without its coordinator.
            for rank in [rank for rank in others if rank.is_running] or [first]:
                rank.release(ALONE)
        elif all(rank.is_done for rank in self._ranks):
            for rank in self._ranks:
                rank.release(TOGETHER)

    def _wait(self, seconds: float, is_over: Callable[[], object]) -> None:
        """It also ends with the last rank."""
        # Counted in turns, so that a suspension of the job does not use the time up.
        while seconds > 0:
            self._update()
            if is_over() or not any(rank.is_running for rank in self._ranks):
                return
            time.sleep(_POLL_SECONDS)
            seconds -= _POLL_SECONDS

    def _failed(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.status]

    def _wait_after_ctrl_c(self) -> None:
        self._wait(0.2, lambda: self._heard[signal.SIGINT])
        if not self._heard[signal.SIGINT]:
            for rank in self._ranks:
                rank.send(signal.SIGINT)
        self._wait(self._grace, lambda: self._must_end)
        if any(rank.is_running for rank in self._ranks) and not self._must_end:
            _say("waiting for the processes to finish. Press Ctrl-C again to end them.")
        self._wait(math.inf, lambda: self._must_end)

    def _wait_after_failure(self) -> int:
        rank = self._failed()[0]
        status = rank.status
        how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
        _say(f"process {self._ranks.index(rank)} {how}.")

        def are_clean() -> bool:
            first, *others = self._ranks
            is_busy = first.status and first.is_running and not first.is_done
            return not is_busy and not any(other.status and other.is_running for other in others)

        self._wait(self._grace, lambda: self._must_end)  # The others may yet report their faults.
        self._wait(max(self._grace, _CLEAN_UP_SECONDS), lambda: self._must_end or are_clean())
        return status if status > 0 else 128 - status

    def _end(self) -> None:
        def stragglers() -> list[_Rank]:
            return [rank for rank in self._ranks if rank.is_running and not rank.is_done]

        for number in (signal.SIGTERM, signal.SIGKILL):
            for rank in stragglers():
                rank.send(number)
            self._wait(self._grace, lambda: not stragglers())
        self._wait(self._grace, lambda: False)

    def run(self, commands: list[list[str]]) -> int:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        status = 1
        try:
            for command in commands:
                self._ranks.append(_Rank(command, is_first=not self._ranks))
            self._wait(math.inf, lambda: self._must_end or self._interrupts or self._failed())
            if self._interrupts:
                self._wait_after_ctrl_c()
                status = 128 + signal.SIGINT
            elif self._must_end:
                status = 128 + signal.SIGTERM
            else:
                status = self._wait_after_failure() if self._failed() else 0
            self._end()
            return status
        finally:
            if status:  # After a good end they may go on, as they would after `python`.
                _kill_descendants()


def main(parent: int, commands: list[list[str]], grace: float, share_gpu: bool) -> int:
    job = _Job(grace)
    signal_at_parents_death(parent, signal.SIGTERM)
    with _mps_daemon() if share_gpu else contextlib.nullcontext():
        return job.run(commands)


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
