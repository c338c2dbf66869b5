"""The routes for probes and scrapers, and for those who run the server."""

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from octavo.core.checks import wrong
from octavo.core.version import __version__
from octavo.server.responses import json_response
from octavo.server.service import Service


async def health(service: Service, request: Request) -> Response:
    return Response(status_code=200 if service.lifecycle.is_healthy else 503)


async def load(service: Service, request: Request) -> Response:
    return json_response({"server_load": service.queue.num_jobs if service.args.enable_server_load_tracking else 0})


async def reset_prefix_cache(service: Service, request: Request) -> Response:
    """There is no cache outside the engine, so `reset_external` has nothing to do."""
    text = request.query_params.get("reset_running_requests", "false")
    if text.lower() not in ("true", "1", "false", "0"):
        raise wrong("reset_running_requests", "true or false", text)
    return json_response({"success": await service.llm.reset_prefix_cache(text.lower() in ("true", "1"))})


async def openapi(service: Service, request: Request) -> Response:
    from octavo.server.openapi import describe

    return json_response(describe(request.app.routes, service))


async def version(service: Service, request: Request) -> Response:
    return json_response({"version": __version__})


async def metrics(service: Service, request: Request) -> Response:
    text = generate_latest(service.metrics.registry) if service.metrics else b""
    return Response(text, media_type="text/plain; version=0.0.4")
