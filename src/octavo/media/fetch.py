"""Fetching a URL that a client chose, without lending the client the server's place in the network.

Each hop's host is resolved once, and the socket goes to an address that was checked, so a name cannot change its
meaning in between. No proxy is used, as a proxy would resolve the name again. One deadline covers all hops.
"""

import socket
import ssl
import string
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from octavo.core.version import __version__
from octavo.media.addresses import canonical_host, is_public
from octavo.media.errors import PictureError
from octavo.media.settings import FetchRules

MAX_REDIRECTS = 5
MAX_URL_LENGTH = 1 << 14
_REDIRECTS = (301, 302, 303, 307, 308)
_KEPT = string.punctuation
"""Of a URL, only white space, controls and what is not ASCII are escaped."""
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": f"octavo/{__version__}", "Accept": "image/jpeg, image/png, image/webp, */*;q=0.5"}
_RESOLVERS = ThreadPoolExecutor(16, "octavo-resolver")  # getaddrinfo takes no timeout.


class _Target(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str


def fetch(url: str, rules: FetchRules) -> bytes:
    deadline = time.monotonic() + rules.timeout_seconds
    try:
        for _ in range(1 + MAX_REDIRECTS):
            with _get(_target(url), rules, deadline) as response:
                if response.status not in _REDIRECTS or not (location := response.headers["Location"]):
                    content = _content(response, rules.max_bytes)
                    _seconds_left(deadline)  # A body of no stated length ends without an error when it is cut off.
                    return content
            if not rules.follows_redirects:
                raise PictureError("is redirected, which VLLM_MEDIA_URL_ALLOW_REDIRECTS forbids")
            url = urljoin(url, quote(location, safe=_KEPT, encoding="latin-1"))
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
            problem = f"did not arrive within {rules.timeout_seconds:g} seconds (VLLM_IMAGE_FETCH_TIMEOUT)"
        else:
            problem = f"cannot be fetched ({_reason(error)})"
        raise PictureError(problem) from None
    raise PictureError(f"is redirected more than {MAX_REDIRECTS} times")


def _target(url: str) -> _Target:
    if len(url) > MAX_URL_LENGTH:
        raise PictureError(f"has a URL of over {MAX_URL_LENGTH} characters")
    parts = urlsplit(url)
    if parts.scheme not in _PORTS:
        raise PictureError("is redirected to a URL that is neither http: nor https:")
    if parts.username is not None:
        raise PictureError("has a user name in its URL, which Octavo does not send; use a data: URL")
    if (host := canonical_host(parts.hostname or "")) is None:
        raise PictureError("has a URL without a valid host")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return _Target(parts.scheme, host, parts.port or _PORTS[parts.scheme], quote(path, safe=_KEPT))


@contextmanager
def _get(target: _Target, rules: FetchRules, deadline: float) -> Iterator[HTTPResponse]:
    connection = HTTPConnection(target.host, target.port)
    with _connect(target, rules, deadline) as plain, _cut_off_at(deadline, plain), closing(connection):
        connection.default_port = _PORTS[target.scheme]  # Signed URLs cover the Host header.
        is_secure = target.scheme == "https"
        connection.sock = _tls().wrap_socket(plain, server_hostname=target.host) if is_secure else plain
        connection.request("GET", target.path, headers=_HEADERS)
        with connection.getresponse() as response:
            yield response


def _connect(target: _Target, rules: FetchRules, deadline: float) -> socket.socket:
    *others, last = _allowed_addresses(target, rules, deadline)
    for address in others:
        with suppress(OSError):  # One that never answers, as over broken IPv6, leaves time for the rest.
            return socket.create_connection((address, target.port), _seconds_left(deadline) / 3)
    return socket.create_connection((last, target.port), _seconds_left(deadline))


def _allowed_addresses(target: _Target, rules: FetchRules, deadline: float) -> list[str]:
    if rules.hosts and target.host not in rules.hosts:
        raise PictureError(f"is on {target.host[:256]}, which is not one of --allowed-media-domains")
    lookup = _RESOLVERS.submit(socket.getaddrinfo, target.host, target.port, type=socket.SOCK_STREAM)
    try:
        addresses = [str(entry[4][0]) for entry in lookup.result(_seconds_left(deadline))]
    except socket.gaierror:
        if rules.hosts:
            raise
        addresses = []  # The same answer as for a private name, so that clients learn nothing of those.
    finally:
        lookup.cancel()
    if not (allowed := addresses if rules.hosts else list(filter(is_public, addresses))):
        raise PictureError(
            f"is on {target.host[:256]}, which has no public address; send a data: URL, or have the host named in "
            "--allowed-media-domains"
        )
    return allowed


@contextmanager
def _cut_off_at(deadline: float, connection: socket.socket) -> Iterator[None]:
    """A socket's own timeout starts again with each byte, so a server that trickles would never meet it."""
    with connection.dup() as handle:  # TLS takes the first handle over.

        def cut_off() -> None:
            with suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

        connection.settimeout(_seconds_left(deadline))
        timer = threading.Timer(_seconds_left(deadline), cut_off)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _content(response: HTTPResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise PictureError(f"cannot be fetched (HTTP status {response.status})")
    content = bytearray()
    while len(content) + (response.length or 0) <= max_bytes:
        if not (piece := response.read(1 << 18)):
            if response.length:
                raise PictureError("cannot be fetched (the connection closed before its end)")
            return bytes(content)
        content += piece
    raise PictureError.too_large(max_bytes)


def _seconds_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _reason(error: Exception) -> str:
    """Nothing that the other side sent is repeated, as it may be any service's greeting."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    if isinstance(error, OSError):
        return error.strerror or "the connection closed"
    return "the answer is not valid HTTP" if isinstance(error, HTTPException) else "the URL is malformed"


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
