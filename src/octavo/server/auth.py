"""The API key, as plain ASGI middleware: it adds nothing to the path of a token."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.anthropic import errors as anthropic
from octavo.server.middleware import route_path

OPEN_PATHS = frozenset({"/health", "/ping", "/version", "/metrics", "/"})


def is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith("/static/")


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are all of one length, so the comparison's time tells nothing of a key, not even its length.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_open(route_path(scope)) or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            is_anthropic = route_path(scope).startswith(anthropic.PATH)
            body = anthropic.error_body(401, "Unauthorized") if is_anthropic else {"error": "Unauthorized"}
            await JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        return sum(hmac.compare_digest(digest, known) for digest in digests for known in self._digests) > 0
