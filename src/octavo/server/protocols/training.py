"""The routes for trainers: pauses, sleep and new weights. They exist under VLLM_SERVER_DEV_MODE=1."""

import asyncio
import json
from functools import partial, wraps
from typing import Any, Literal, cast

from starlette.requests import Request
from starlette.responses import Response

from octavo.api.control import PauseMode
from octavo.core.checks import wrong
from octavo.server.http.body import Body
from octavo.server.http.sending import json_response
from octavo.server.leaving import check_while_wanted, client_leaves
from octavo.server.protocols.endpoints import Handler
from octavo.server.protocols.operations import query_switch
from octavo.server.protocols.validation import Fields
from octavo.server.service import Service


class RpcRequest(Fields):
    method: Literal["reload_weights"]
    args: list[Any] = []  # noqa: RUF012
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    timeout: float | None = None


class InitTransferRequest(Fields):
    init_info: dict[str, Any]


class UpdateWeightsRequest(Fields):
    update_info: dict[str, Any]


def _may_take_long(handler: Handler) -> Handler:
    """The work goes on, but the request ends with its connection. A server that stops would otherwise wait for it."""

    @wraps(handler)
    async def answer(service: Service, request: Request, *body: Body[Any]) -> Response:
        work = asyncio.ensure_future(handler(service, request, *body))
        return await check_while_wanted(work, partial(client_leaves, request.receive))

    return answer


@_may_take_long
async def pause(service: Service, request: Request) -> Response:
    """Stop generating. Open requests are aborted, waited for or kept."""
    await service.llm.pause_generation(mode=_mode(request), clear_cache=query_switch(request, "clear_cache", True))
    return json_response({"status": "paused"})


@_may_take_long
async def resume(service: Service, request: Request) -> Response:
    """End a pause."""
    await service.llm.resume_generation()
    return json_response({"status": "resumed"})


async def is_paused(service: Service, request: Request) -> Response:
    """Whether generation is paused."""
    return json_response({"is_paused": await service.llm.is_paused()})


@_may_take_long
async def sleep(service: Service, request: Request) -> Response:
    """Pause, and free the cache at level 1 and the weights too at level 2."""
    if (level := request.query_params.get("level", "1")) not in ("0", "1", "2"):
        raise wrong("level", "0, 1 or 2", level)
    await service.llm.sleep(int(level), _mode(request))
    return json_response({"status": "sleeping", "level": int(level)})


@_may_take_long
async def wake_up(service: Service, request: Request) -> Response:
    """Wake all, or what the tags name."""
    tags = request.query_params.getlist("tags") or None
    return json_response({"status": "awake" if await service.llm.wake_up(tags) else "sleeping", "tags": tags})


async def is_sleeping(service: Service, request: Request) -> Response:
    """Whether any part is asleep."""
    return json_response({"is_sleeping": await service.llm.is_sleeping()})


@_may_take_long
async def collective_rpc(service: Service, request: Request, body: Body[RpcRequest]) -> Response:
    """Load new weights from the `weights_path` in `kwargs`."""
    call = body.fields
    return json_response({"results": await service.llm.collective_rpc(call.method, None, call.args, call.kwargs)})


async def server_info(service: Service, request: Request) -> Response:
    """The settings that a trainer asks about."""
    config = service.llm.trainer_view
    is_json = request.query_params.get("config_format") == "json"
    return json_response({"vllm_config": config if is_json else json.dumps(config)})


async def get_world_size(service: Service, request: Request) -> Response:
    """The ranks that this server stands for in a trainer's group."""
    return json_response({"world_size": service.llm.get_world_size(query_switch(request, "include_dp", True))})


@_may_take_long
async def init_transfer(service: Service, request: Request, body: Body[InitTransferRequest]) -> Response:
    """Join a trainer's group."""
    await service.llm.init_weight_transfer_engine(body.fields)
    return json_response({"message": "Weight transfer initialized"})


@_may_take_long
async def shut_down_transfer(service: Service, request: Request) -> Response:
    """Leave the trainer's group."""
    await service.llm.shutdown_weight_transfer_engine()
    return json_response({"message": "Weight transfer shut down"})


@_may_take_long
async def start_update(service: Service, request: Request) -> Response:
    """Open an update."""
    await service.llm.start_weight_update()
    return json_response({"message": "Weight update started"})


@_may_take_long
async def update_weights(service: Service, request: Request, body: Body[UpdateWeightsRequest]) -> Response:
    """Receive the listed tensors, which the trainer broadcasts meanwhile."""
    await service.llm.update_weights(body.fields)
    return json_response({"message": "Weights updated"})


@_may_take_long
async def finish_update(service: Service, request: Request) -> Response:
    """Serve the update's tensors: all of them, or none."""
    await service.llm.finish_weight_update()
    return json_response({"message": "Weight update finished"})


def _mode(request: Request) -> PauseMode:
    return cast(PauseMode, request.query_params.get("mode", "abort"))


ROUTES = (
    ("POST", "/pause", pause),
    ("POST", "/resume", resume),
    ("GET", "/is_paused", is_paused),
    ("POST", "/sleep", sleep),
    ("POST", "/wake_up", wake_up),
    ("GET", "/is_sleeping", is_sleeping),
    ("POST", "/collective_rpc", collective_rpc),
    ("GET", "/server_info", server_info),
    ("GET", "/get_world_size", get_world_size),
    ("POST", "/init_weight_transfer_engine", init_transfer),
    ("POST", "/shutdown_weight_transfer_engine", shut_down_transfer),
    ("POST", "/start_weight_update", start_update),
    ("POST", "/update_weights", update_weights),
    ("POST", "/finish_weight_update", finish_update),
)
