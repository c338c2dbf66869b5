"""The routes of a set of models. A handler that takes a `Service` gets that of the model which its request names."""

import asyncio
import reprlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.core import environment
from octavo.core.errors import ValidationError
from octavo.server import app
from octavo.server.http.body import Body
from octavo.server.http.sending import json_response
from octavo.server.leaving import check_while_wanted, client_leaves
from octavo.server.model_set.member import Member
from octavo.server.model_set.models import ModelSet
from octavo.server.protocols import operations
from octavo.server.protocols.endpoints import Handler, resolved
from octavo.server.protocols.operations import LoadAdapterRequest, UnloadAdapterRequest
from octavo.server.service import Service, unknown_model

_HELD = "octavo.held_models"


def build_app(models: ModelSet, hosts: Sequence[str] | None = None) -> Starlette:
    """It has the routes of every task, since a model whose config cannot be read yet may turn out to do any."""
    routes = app.TASK_ROUTES + app.other_routes(models.args)
    built = app.build_app(models, hosts, tuple((method, path, _routed(path, one)) for method, path, one in routes))
    built.add_middleware(_HoldModels)
    return built


class _HoldModels:
    """A request keeps its model until the last byte of its answer is sent, however it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_HELD]:
            await self._app(scope, receive, send)


def _routed(path: str, handler: Handler) -> Handler:
    if handler in _OF_THE_SET:
        return wraps(handler)(partial(_OF_THE_SET[handler]))  # With the body and the description of a sole model's.
    if resolved(handler).__annotations__["service"] is not Service:
        return handler
    is_task = any(handler is one for _, _, one in app.TASK_ROUTES)
    needs_name = any(handler is one for _, _, one in app.DEV_ROUTES)

    def serves(member: Member) -> bool:
        return not is_task or any(handler is one for _, _, one in app.task_routes(member.pooling))

    def check(member: Member) -> None:
        if not serves(member):
            raise app.unsupported(path, member.name, member.pooling)

    @wraps(resolved(handler))
    async def routed(models: ModelSet, request: Request, *body: Body[Any]) -> Response:
        name = (getattr(body[0].fields, "model", None) if body else None) or request.query_params.get("model")
        if not name and needs_name and len(models.members) > 1:
            raise ValidationError(f"Say which model is meant, as in {path}?model={models.members[0].name}.", "model")
        member = _named(models, name) or _default(models, serves)
        return await _call(models, member, partial(check, member), handler, request, *body)

    return routed


def _named(models: ModelSet, name: str | None) -> Member | None:
    member = models.find(name) if name else None
    if name and member is None and not environment.is_on("VLLM_SKIP_MODEL_NAME_VALIDATION"):
        raise unknown_model(name, models)
    return member


def _default(models: ModelSet, serves: Callable[[Member], bool]) -> Member:
    """The first that can answer. One whose config cannot be read might, so no later one answers in its place."""
    return next((one for one in models.members if not one.footprint or serves(one)), models.members[0])


async def _call(
    models: ModelSet, member: Member, check: Callable[[], None], handler: Handler, request: Request, *body: Body[Any]
) -> Response:
    held: ExitStack = request.scope[_HELD]
    if member.state == "loaded" and not member.is_closed:
        service = await models.acquire(member, check)
        held.callback(models.release, member)
    else:
        waiting = asyncio.create_task(models.acquire(member, check))
        held.callback(_stop_waiting_or_release, waiting, partial(models.release, member))
        service = await check_while_wanted(waiting, partial(client_leaves, request.receive))
    return await handler(service, request, *body)


def _stop_waiting_or_release(waiting: "asyncio.Task[Service]", release: Callable[[], None]) -> None:
    """A request whose client has left can end before its tasks do, and must not get the model after that."""
    if not waiting.cancel() and not waiting.cancelled() and waiting.exception() is None:
        release()


# The routes that answer for the whole set. None of them loads a model, unless it needs one to read an adapter.


async def _list_models(models: ModelSet, request: Request) -> Response:
    cards = []
    for member in models.members:
        known = member.footprint
        planned = known.context if known else None
        context = member.service.llm.info.max_model_len if member.service else planned
        state = {"state": member.shown_state, "tasks": known.model.tasks if known else [], "error": member.error}
        has_tower = bool(known and known.model.vision)
        state |= operations.modalities(member.service.takes_pictures if member.service else has_tower)
        own = operations.model_cards(
            member.settings.engine_args.model, member.names, member.adapters, context, models.created
        )
        cards += [card | state for card in own]
    return json_response({"object": "list", "data": cards})


async def _health(models: ModelSet, request: Request) -> Response:
    """A model that has failed leaves the server well, unless the probe names it."""
    member = _named(models, request.query_params.get("model"))
    services = [service for service in models.services if member is None or service is member.service]
    is_well = all(service.lifecycle.is_healthy for service in services) and not (member and member.error)
    return Response(status_code=200 if is_well and not models.is_stopping else 503)


async def _load(models: ModelSet, request: Request) -> Response:
    return json_response({"server_load": models.num_requests if models.args.enable_server_load_tracking else 0})


async def _reset_prefix_cache(models: ModelSet, request: Request) -> Response:
    member = _named(models, request.query_params.get("model"))
    services = [service for service in models.services if member is None or service is member.service]
    return await operations.reset_prefix_caches(services, request)


async def _load_adapter(models: ModelSet, request: Request, body: Body[LoadAdapterRequest]) -> Response:
    member = _base_of(models, request.query_params.get("model"), body.fields.base_model_name)
    name = body.fields.lora_name

    def check() -> None:
        if not member.settings.engine_args.enable_lora:
            raise ValidationError(f"The model {member.name} takes no adapters; start it with --enable-lora.")
        if (owner := models.find(name)) not in (None, member):
            raise ValidationError(f"lora_name {name!r} is taken by {owner.name}; choose another.", "lora_name")

    async def load(service: Service, request: Request) -> Response:
        async with models.changing_adapters:
            check()
            return await operations.load_adapter(service, request, body)

    return await _call(models, member, check, load, request)


def _base_of(models: ModelSet, asked: str | None, base_name: str | None) -> Member:
    """An adapter may fit several models, so its base is never guessed."""
    takers = [member for member in models.members if member.settings.engine_args.enable_lora]
    if member := _named(models, asked) or (base_name and models.find(base_name)):
        return member
    if len(takers) > 1:
        names = " or ".join(member.name for member in takers)
        raise ValidationError(f"base_model_name must be {names}, not {reprlib.repr(base_name)}.", "base_model_name")
    return (takers or models.members)[0]


async def _unload_adapter(models: ModelSet, request: Request, body: Body[UnloadAdapterRequest]) -> Response:
    name = body.fields.lora_name
    async with models.changing_adapters:
        return operations.remove_adapter((models.find(name) or models.members[0]).adapters, name)


_OF_THE_SET: dict[Handler, Handler] = {
    operations.list_models: _list_models,
    operations.health: _health,
    operations.load: _load,
    operations.reset_prefix_cache: _reset_prefix_cache,
    operations.load_adapter: _load_adapter,
    operations.unload_adapter: _unload_adapter,
}
