"""The routes for those who run the server: probes, metrics, the list of models, and loading adapters."""

import asyncio
import logging
import reprlib
from collections.abc import Mapping, Sequence

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from octavo.core.checks import wrong
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.version import __version__
from octavo.server.errors import ApiError
from octavo.server.http.body import Body
from octavo.server.http.json_writer import Json
from octavo.server.http.sending import json_response
from octavo.server.protocols.validation import Fields, Hidden, Name
from octavo.server.service import Served, Service

logger = logging.getLogger(__name__)


async def health(service: Service, request: Request) -> Response:
    """200 while the engine is well, else 503."""
    return Response(status_code=200 if service.lifecycle.is_healthy else 503)


async def load(service: Service, request: Request) -> Response:
    """Count the open requests."""
    return json_response({"server_load": service.queue.num_jobs if service.args.enable_server_load_tracking else 0})


async def reset_prefix_cache(service: Service, request: Request) -> Response:
    """Forget every cached prefix."""
    return await reset_prefix_caches([service], request)


async def reset_prefix_caches(services: Sequence[Service], request: Request) -> Response:
    recomputes = query_switch(request, "reset_running_requests", False)
    if query_switch(request, "reset_external", False) and any(service.llm.info.has_tiers for service in services):
        raise ValidationError(
            "reset_external cannot be honoured, as other servers may share --prefix-cache-dir, and host memory is "
            "emptied only by a restart; delete the folder, or send a new cache_salt.",
            "reset_external",
        )
    results = await asyncio.gather(*(service.llm.reset_prefix_cache(recomputes) for service in services))
    return json_response({"success": all(results)})


def query_switch(request: Request, name: str, default: bool) -> bool:
    text = request.query_params.get(name, str(default))
    if text.lower() not in ("true", "1", "false", "0"):
        raise wrong(name, "true or false", text)
    return text.lower() in ("true", "1")


async def reset_mm_cache(service: Service, request: Request) -> Response:
    """Forget the resized pictures that are kept for later requests."""
    await service.llm.reset_mm_cache()
    return json_response({"success": True})


async def reset_encoder_cache(service: Service, request: Request) -> Response:
    """Forget the tower's outputs, but for those that open requests need."""
    await service.llm.reset_encoder_cache()
    return json_response({"success": True})


async def openapi(service: Served, request: Request) -> Response:
    """This description."""
    from octavo.server.protocols.openapi import describe

    return json_response(await asyncio.to_thread(describe, request.app.state.routes, service))


async def version(service: Served, request: Request) -> Response:
    """Octavo's version."""
    return json_response({"version": __version__})


async def metrics(service: Served, request: Request) -> Response:
    """Prometheus metrics."""
    text = generate_latest(service.metrics.registry) if service.metrics else b""
    return Response(text, media_type="text/plain; version=0.0.4")


async def list_models(service: Service, request: Request) -> Response:
    """List the models and adapters."""
    context = service.llm.info.max_model_len
    cards = model_cards(service.model, service.model_names, service.adapters, context, service.created)
    return json_response({"object": "list", "data": [card | modalities(service.takes_pictures) for card in cards]})


def modalities(takes_pictures: bool) -> Json:
    return {"input_modalities": ["text", "image"] if takes_pictures else ["text"]}


def model_cards(
    root: str, names: Sequence[str], adapters: Mapping[str, LoRARequest], max_model_len: int | None, created: int
) -> list[Json]:
    card = {
        "object": "model",
        "created": created,
        "owned_by": "octavo",
        "root": root,
        "parent": None,
        "max_model_len": max_model_len,
        "permission": [],
    }
    cards = [{"id": name, **card} for name in names]
    for name, lora in adapters.items():
        cards.append({"id": name, **card, "root": lora.path, "parent": lora.base_model_name or names[0]})
    return cards


class LoadAdapterRequest(Fields):
    lora_name: Name
    lora_path: Name
    base_model_name: str | None = None
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapterRequest(Fields):
    lora_name: Name
    lora_int_id: Hidden = None


async def load_adapter(service: Service, request: Request, body: Body[LoadAdapterRequest]) -> Response:
    """Load an adapter."""
    wanted = LoRARequest(lora_int_id=1, **dict(body.fields))  # The server knows adapters by name alone.
    name = wanted.name
    if name in service.model_names:
        raise ValidationError(f"lora_name {name!r} is the base model's name; choose another.", "lora_name")
    async with service.changing_adapters:
        if name in service.adapters and not wanted.load_inplace:
            message = f"The adapter {name!r} has already been loaded; set load_inplace to replace it."
            raise ValidationError(message, "lora_name")
        service.adapters[name] = await service.llm.prepare_lora(wanted)
    logger.info("Loaded the adapter %r from %r", name, wanted.path)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def unload_adapter(service: Service, request: Request, body: Body[UnloadAdapterRequest]) -> Response:
    """Unload an adapter."""
    async with service.changing_adapters:
        return remove_adapter(service.adapters, body.fields.lora_name)


def remove_adapter(adapters: dict[str, LoRARequest], name: str) -> Response:
    if adapters.pop(name, None) is None:
        raise ApiError(404, "NotFoundError", f"The adapter {reprlib.repr(name)} is not loaded.", "lora_name")
    logger.info("Unloaded the adapter %r", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
