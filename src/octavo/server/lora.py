"""The routes that load and unload adapters while the server runs."""

import logging
import reprlib

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from octavo.core.checks import check_text
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.server.body import read_body
from octavo.server.errors import ApiError
from octavo.server.service import Service

logger = logging.getLogger(__name__)


async def load_adapter(service: Service, request: Request) -> Response:
    body = await read_body(request)
    wanted = LoRARequest(
        body.take("lora_name"),
        1,  # The server knows adapters by name alone.
        body.take("lora_path"),
        body.take("base_model_name"),
        body.flag("load_inplace"),
        body.flag("is_3d_lora_weight"),
    )
    service.unknown_fields.note(body)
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


async def unload_adapter(service: Service, request: Request) -> Response:
    body = await read_body(request)
    name = check_text("lora_name", body.take("lora_name"))
    body.skip("lora_int_id")
    service.unknown_fields.note(body)
    async with service.changing_adapters:
        if service.adapters.pop(name, None) is None:
            raise ApiError(404, "NotFoundError", f"The adapter {reprlib.repr(name)} is not loaded.", "lora_name")
    logger.info("Unloaded the adapter %r", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
