"""A local rank's program. Its arguments are the descriptor of its socket and the engine's process id."""

import contextlib
import os
import socket
import sys
import threading

from octavo.core import host
from octavo.executor.worker import Worker

_HEADER_BYTES = 8


def frame(message: bytes) -> bytes:
    """A message on the socket is eight bytes of length, and then its own bytes."""
    return len(message).to_bytes(_HEADER_BYTES) + message


def read_frame(connection: socket.socket) -> bytes:
    """Raises `EOFError` once the other end has gone."""
    return _read(connection, int.from_bytes(_read(connection, _HEADER_BYTES)))


def _read(connection: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        try:
            part = connection.recv(count, socket.MSG_WAITALL)
        except ConnectionError:
            raise EOFError from None
        if not part:
            raise EOFError
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def main(descriptor: int, parent_id: int) -> None:
    end_with_parent(parent_id)
    connection = socket.socket(fileno=descriptor)
    worker = Worker()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if reply := worker.handle(read_frame(connection)):
                connection.sendall(frame(reply))
    os._exit(0)  # Tearing down a process group waits for peers that may be gone.


def end_with_parent(parent_id: int) -> None:
    """Linux does it even for a rank that is stopped. Elsewhere a thread waits for the engine's pipe to close."""
    host.die_with_parent()
    if os.getppid() != parent_id:
        os._exit(0)

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
