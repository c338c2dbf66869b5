"""Request ids, and what all our middleware shares. It is plain ASGI, which adds no task to the path of a token."""

import secrets
from collections.abc import Awaitable

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

FALLBACK_ID = "x-octavo-request-id"
"""The header that hands a request the id of its response, for use if it chose none in its body."""


def route_path(scope: Scope) -> str:
    """The path that the router goes by: a proxy may or may not have taken --root-path off it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class RequestIdHeaders:
    """Answers with the request's X-Request-Id. One that brings none is given one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        request_id = headers[FALLBACK_ID] = headers.get("x-request-id") or secrets.token_hex(8)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode("latin-1"))]
            return send(message)

        await self._app(scope, receive, send_with_id)
