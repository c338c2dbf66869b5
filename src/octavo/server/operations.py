"""The routes for probes and scrapers, which need no API key."""

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from octavo.core.version import __version__
from octavo.server.responses import json_response
from octavo.server.service import Service


async def health(service: Service, request: Request) -> Response:
    return Response(status_code=200 if service.is_healthy() else 503)


async def version(service: Service, request: Request) -> Response:
    return json_response({"version": __version__})


async def metrics(service: Service, request: Request) -> Response:
    text = generate_latest(service.metrics.registry) if service.metrics else b""
    return Response(text, media_type="text/plain; version=0.0.4")
