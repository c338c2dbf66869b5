"""The metrics of HTTP requests, under the names and labels that vLLM's instrumentation gives them."""

import time
from collections.abc import Awaitable, Collection

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.errors import CLIENT_LEFT
from octavo.server.middleware import route_path

_PROBES = frozenset({"/health", "/ping", "/load", "/version", "/metrics"})
_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        labels = ["method", "handler"]
        self.requests = Counter("http_requests", "Ended requests.", [*labels, "status"], registry=registry)
        self.seconds = Histogram(
            "http_request_duration_seconds", "Time to a response's end.", labels, buckets=_SECONDS, registry=registry
        )


class CountRequests:
    def __init__(self, app: ASGIApp, metrics: HttpMetrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (path := route_path(scope)) in _PROBES:
            await self._app(scope, receive, send)
            return
        start, status = time.monotonic(), CLIENT_LEFT

        def note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            # A client's own text never becomes a label, as each would be a series for ever.
            handler = getattr(scope.get("route"), "path", path if path in self._paths else "none")
            self._metrics.requests.labels(scope["method"], handler, f"{status // 100}xx").inc()
            self._metrics.seconds.labels(scope["method"], handler).observe(time.monotonic() - start)
