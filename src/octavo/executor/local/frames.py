"""Messages on a stream socket: eight bytes of length, and then the message."""

import socket

_HEADER_BYTES = 8


def frame(message: bytes) -> bytes:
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
