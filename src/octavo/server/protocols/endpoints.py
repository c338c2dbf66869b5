"""A route's handler as an endpoint. The handler's signature names the model that validates and describes its body."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

from starlette.requests import Request
from starlette.responses import Response

from octavo.server.http.body import MAX_BODY_BYTES, MAX_PICTURE_BODY_BYTES, answer_body
from octavo.server.http.json_writer import Json
from octavo.server.protocols.generation import TemplateFields
from octavo.server.protocols.validation import Fields
from octavo.server.service import Served

Handler = Callable[..., Awaitable[Response]]
"""It takes a `Service` or a `Served`, the request and, on a route that has a body, `body: Body[Model]`."""


def request_model(handler: Handler) -> type[Fields] | None:
    body = handler.__annotations__.get("body")
    return get_args(body)[0] if body else None


def bind(handler: Handler, service: Served) -> Callable[[Request], Awaitable[Response]]:
    model = request_model(handler)

    def validate(given: Json) -> Fields:
        assert model is not None
        fields = model.read(given)
        if model.logs_unknown_fields:
            service.ignored.note_fields(model.unknown_names(given))
        return fields

    async def endpoint(request: Request) -> Response:
        if model is None:
            return await handler(service, request)
        takes_pictures = issubclass(model, TemplateFields) and service.takes_pictures
        max_bytes = MAX_PICTURE_BODY_BYTES if takes_pictures else MAX_BODY_BYTES
        return await answer_body(request, validate, partial(handler, service, request), max_bytes)

    return endpoint
