"""The page at / and its files. They tell nothing of the server but whether it chats, so they need no API key."""

from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from octavo.server.service import Served

_MEDIA_TYPES = {
    "index.html": "text/html",
    "pooling.html": "text/html",
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
    "api.js": "text/javascript",
    "chat.js": "text/javascript",
    "plots.js": "text/javascript",
    "turn.js": "text/javascript",
}
_HEADERS = {
    # Trusted types make the browser refuse any string as markup, whatever the scripts do with a model's text.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def static_file(service: Served, request: Request) -> Response:
    name = request.path_params.get("name", "pooling.html" if service.pooling else "index.html")
    if name not in _MEDIA_TYPES:
        raise HTTPException(404)
    content = files("octavo.server").joinpath("static", name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[name])
