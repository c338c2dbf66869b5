"""A client for any OpenAI-compatible server, on the standard library alone, so that it starts at once."""

import http.client
import json
import urllib.parse
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from octavo.core.errors import OctavoError, ValidationError

TIMEOUT_SECONDS = 3600


class RequestError(OctavoError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class HttpClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise ValidationError(f"{url!r} is not a URL: {error}.") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise ValidationError(f"{url!r} is not an HTTP URL such as http://127.0.0.1:8000.")
        self._connection_type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        path = parts.path.rstrip("/")
        self.endpoint = next((end for end in ("/v1/completions", "/v1/chat/completions") if path.endswith(end)), None)
        """The route that the URL itself names, if any."""
        self._prefix = path.removesuffix(self.endpoint or "/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        with reading_answer(), self._exchange("GET", "/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def lines(self, path: str, body: dict[str, Any]) -> Generator[bytes, None, None]:
        """Post a request and yield its answer's lines. Closing the generator hangs up."""
        with self._exchange("POST", path, json.dumps(body)) as response:
            yield from response

    @contextmanager
    def _exchange(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        """A response with status 200. Whatever goes wrong in getting or reading it is a RequestError."""
        try:
            connection = self._connection_type(self._host, self._port, timeout=TIMEOUT_SECONDS)
            try:
                connection.request(method, self._prefix + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise RequestError(f"HTTP {response.status}: {error_message(response.read(4096))}", response.status)
                yield response
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise RequestError(getattr(error, "strerror", None) or repr(error)) from None


@contextmanager
def reading_answer() -> Iterator[None]:
    """Around code that takes an answer's shape for granted."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RequestError(f"the answer is not in OpenAI's format ({type(error).__name__})") from None


def read_chunks(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The chunks of a stream of events. An error among them, or an early end, is a RequestError."""
    finished = False
    for line in lines:
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            return
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            raise RequestError(f"error in the stream: {error_message(line[5:])}")
        finished = finished or any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
        yield chunk
    if not finished:
        raise RequestError("the stream ended before its answer did")


def error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(message.split())))[:200]
