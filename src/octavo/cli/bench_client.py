"""The requests of `octavo bench`: streamed, timed, and using only what every OpenAI-compatible server has."""

import http.client
import json
import time
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from octavo.core.errors import OctavoError, ValidationError

TIMEOUT_SECONDS = 3600


class RequestError(OctavoError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Timing:
    """One answered request. Times are readings of `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    """When each chunk with output came."""
    done: float = 0.0
    input_tokens: int | None = None
    """None when the server reports no usage, and `output_tokens` then counts chunks."""
    output_tokens: int = 0


class Client:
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
        with self._exchange("GET", "/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def stream(self, endpoint: str, body: dict[str, Any]) -> Timing:
        timing, finished, usage = Timing(time.perf_counter()), False, None
        with self._exchange("POST", endpoint, json.dumps(body)) as response:
            for line in response:
                now = time.perf_counter()
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    finished = True
                    break
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise RequestError(f"error in the stream: {_error_message(line[5:])}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    if _has_output(choice):
                        timing.arrivals.append(now)
            timing.done = time.perf_counter()
            if not finished:
                raise RequestError("the stream ended before its answer did")
            timing.input_tokens = int(usage["prompt_tokens"]) if usage else None
            timing.output_tokens = int(usage["completion_tokens"]) if usage else len(timing.arrivals)
        return timing

    @contextmanager
    def _exchange(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        """A response with status 200. Whatever goes wrong in getting or reading it is a RequestError."""
        try:
            connection = self._connection_type(self._host, self._port, timeout=TIMEOUT_SECONDS)
            try:
                connection.request(method, self._prefix + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise RequestError(
                        f"HTTP {response.status}: {_error_message(response.read(4096))}", response.status
                    )
                yield response
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise RequestError(getattr(error, "strerror", None) or repr(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestError(f"the answer is not in OpenAI's format ({type(error).__name__})") from None


def _has_output(choice: dict[str, Any]) -> bool:
    """Chunks that only open or close a choice are no tokens. Other empty ones are: part of a character, say."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for key, value in delta.items() if key != "role"):
        return True
    return not delta.get("role") and not choice.get("finish_reason")


def _error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(message.split())))[:200]
