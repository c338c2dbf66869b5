"""The server's socket. It is bound before the model loads, so that a busy port fails at once."""

import errno
import ipaddress
import socket

from octavo.core.errors import StartupError


class Listener:
    """Holds a port from its construction, but refuses connections until `open`."""

    def __init__(self, host: str, port: int) -> None:
        try:
            found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError):
            raise StartupError(f"--host {host!r} is not a known name or address; try 127.0.0.1 or 0.0.0.0.") from None
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self._asked = f"{host}:{port}"
        try:
            self._socket = socket.socket(family, kind, protocol)
            try:
                self._socket.bind(address)
            except OSError:
                # Reuse gets past the last run's closed connections. It comes second, as it lets another server that
                # is still loading bind too, and then only `open` finds out.
                self._allow_reuse()
                self._socket.bind(address)
        except OSError as error:
            raise self._explain(error) from None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def open(self) -> socket.socket:
        try:
            self._allow_reuse()  # Connections inherit it, and so won't block the next run.
            self._socket.listen(socket.SOMAXCONN)
        except OSError as error:
            raise self._explain(error) from None
        return self._socket

    def _allow_reuse(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

    def _explain(self, error: OSError) -> StartupError:
        if error.errno == errno.EADDRINUSE:
            cause = "the port is already in use; stop the program that holds it, or choose another with --port"
        elif error.errno == errno.EACCES:
            cause = "the port needs privileges; choose one from 1024 up with --port"
        else:
            cause = f"{error.strerror}; give --host an address of this machine"
        return StartupError(f"Cannot listen on {self._asked}: {cause}.")
