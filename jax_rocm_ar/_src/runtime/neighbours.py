"""Unix sockets between the processes of one host.

Handles travel through them, because a socket says which user is at its other end and the store of
`jax.distributed` is open to all. They also close when a process dies, which the watchdog sees.
"""

import contextlib
import errno
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_MESSAGE_BYTES = 1 << 16
_MOST_DESCRIPTORS = 253  # Linux sends no more in one message.
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_all() -> None:
    for connection in list(_sockets):
        connection.close()


# A forked worker's copy would keep the socket of a dead process open.
os.register_at_fork(after_in_child=_close_all)


def with_cure(problem: str) -> str:
    if os.strerror(errno.EMFILE) not in problem:
        return problem
    return f"{problem}; raise the limit on open files with `ulimit -n`"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_same_user(connection: socket.socket) -> bool:
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, user, _ = layout.unpack(credentials)
    return user == os.geteuid()


def _waiting_connections(listener: socket.socket) -> Iterator[socket.socket]:
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            yield listener.accept()[0]


class Neighbours:
    """A connection to each other process of this host that can be reached and is this user's."""

    def __init__(
        self, process: int, others: list[int], gather: Callable[[Any], list[Any]], seconds: float
    ) -> None:
        self.connections: dict[int, socket.socket] = {}
        self.problem = ""  # of this process's own, which keeps it from some of them
        self._seconds = seconds
        with contextlib.ExitStack() as closing:
            listener, name = None, f"\0jax_rocm_ar-{secrets.token_hex(16)}"
            with self._noting_problems():
                listener = closing.enter_context(_new_socket())
                listener.bind(name)
                listener.listen(socket.SOMAXCONN)
            names = gather(name)
            for other in others:
                if other < process:
                    with self._noting_problems():
                        self._connect(other, names[other], process)
            gather(None)
            with self._noting_problems():
                for connection in _waiting_connections(listener) if listener else ():
                    self._accept(connection)

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        """Raising would leave the other processes waiting for this one."""
        try:
            yield
        except OSError as error:
            self.problem = with_cure(f"opening a socket failed: {error}")

    def _accept(self, connection: socket.socket) -> None:
        if _is_same_user(connection):
            connection.settimeout(self._seconds)
            self._keep(int(connection.recv(_MESSAGE_BYTES)), connection)
        else:
            connection.close()

    def _connect(self, other: int, name: str, process: int) -> None:
        connection = _new_socket()
        connection.settimeout(self._seconds)
        with contextlib.suppress(OSError):
            connection.connect(name)
            if _is_same_user(connection):
                connection.send(str(process).encode())
                return self._keep(other, connection)
        connection.close()

    def _keep(self, other: int, connection: socket.socket) -> None:
        self.connections[other] = connection
        _sockets.add(connection)

    def send(
        self, message: bytes, descriptors: list[int] | None = None, to: list[int] | None = None
    ) -> None:
        """By default to all. A process that has gone shows when we next receive from it."""
        for process, connection in self.connections.items():
            if to is not None and process not in to:
                continue
            with contextlib.suppress(OSError):
                socket.send_fds(connection, [message], descriptors or [], socket.MSG_NOSIGNAL)

    def receive(self, other: int) -> tuple[bytes, list[int]]:
        """The message is empty if the process has gone, hung up or taken too long."""
        with contextlib.suppress(OSError, KeyError):
            message, descriptors, _, _ = socket.recv_fds(
                self.connections[other], _MESSAGE_BYTES, _MOST_DESCRIPTORS
            )
            return message, descriptors
        return b"", []

    @property
    def is_connected(self) -> bool:
        return any(connection.fileno() >= 0 for connection in self.connections.values())

    def hang_up(self, for_good: bool = False) -> None:
        """Tells the others that this process will send no more, in kernels or otherwise.

        `for_good` makes it count as dead: it may not have finished its part.
        """
        for connection in self.connections.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR if for_good else socket.SHUT_WR)

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
