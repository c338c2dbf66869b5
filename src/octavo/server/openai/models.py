"""GET /v1/models."""

from starlette.requests import Request
from starlette.responses import Response

from octavo.server.responses import json_response
from octavo.server.service import Service


async def list_models(service: Service, request: Request) -> Response:
    card = {
        "object": "model",
        "created": service.created,
        "owned_by": "octavo",
        "root": service.model,
        "parent": None,
        "max_model_len": service.llm.info.max_model_len,
        "permission": [],
    }
    cards = [{"id": name, **card} for name in service.model_names]
    for name, lora in service.adapters.items():
        cards.append({"id": name, **card, "root": lora.path, "parent": lora.base_model_name or service.model_names[0]})
    return json_response({"object": "list", "data": cards})
