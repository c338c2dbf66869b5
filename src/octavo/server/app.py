"""The routes, and how their failures are answered."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from octavo.core.errors import OctavoError
from octavo.server import lora, operations
from octavo.server.auth import RequireApiKey
from octavo.server.errors import as_api_error
from octavo.server.openai.chat import create_chat_completion
from octavo.server.openai.completions import create_completion
from octavo.server.openai.models import list_models
from octavo.server.openai.reply import error_body
from octavo.server.responses import json_response
from octavo.server.service import Service

ROUTES: tuple[tuple[str, str, Callable[[Service, Request], Awaitable[Response]]], ...] = (
    ("POST", "/v1/chat/completions", create_chat_completion),
    ("POST", "/v1/completions", create_completion),
    ("GET", "/v1/models", list_models),
    ("GET", "/health", operations.health),
    ("GET", "/version", operations.version),
    ("GET", "/metrics", operations.metrics),
)
LORA_ROUTES = (
    ("POST", "/v1/load_lora_adapter", lora.load_adapter),
    ("POST", "/v1/unload_lora_adapter", lora.unload_adapter),
)


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for method, path, handler in ROUTES + (LORA_ROUTES if service.args.allows_lora_updates else ()):
        app.add_route(path, partial(handler, service), [method], name=handler.__name__)
    for kind in (OctavoError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_exception_handler(ClientDisconnect, _answer_nobody)
    if service.args.api_key:
        app.add_middleware(RequireApiKey, keys=service.args.api_key)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(error_body(failure), failure.status, headers)


async def _answer_nobody(request: Request, error: Exception) -> Response:
    """The client left in the middle of its body, which deserves no traceback."""
    return Response(status_code=400)
