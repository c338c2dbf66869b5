"""The page at / and its files. They tell nothing of the server but whether it chats, so they need no API key."""

import re
from hashlib import sha256
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from octavo.server.service import Served

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "svg": "image/svg+xml", "js": "text/javascript"}
_NAME = re.compile(rf"(?:vendor/)?[a-z][a-z.]{{0,40}}\.({'|'.join(_MEDIA_TYPES)})")
_HEADERS = {
    # Trusted types make the browser refuse any string as markup, unless the sanitiser has passed it.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def static_file(service: Served, request: Request) -> Response:
    name = request.path_params.get("name", "pooling.html" if service.pooling else "index.html")
    if not (known := _NAME.fullmatch(name)) or not (file := files("octavo.server") / "static" / name).is_file():
        raise HTTPException(404)
    content = file.read_bytes()
    headers = _HEADERS | {"ETag": f'"{sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[known[1]])
