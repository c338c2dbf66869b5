"""A route's handler as an endpoint. The handler's signature names the model that validates and describes its body."""

from collections.abc import Awaitable, Callable
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any, get_args

from starlette.requests import Request
from starlette.responses import Response

from octavo.server.http.body import MAX_BODY_BYTES, MAX_PICTURE_BODY_BYTES, answer_body
from octavo.server.http.json_writer import Json
from octavo.server.protocols.generation import TemplateFields
from octavo.server.protocols.validation import Fields
from octavo.server.service import Served

Handler = Callable[..., Awaitable[Response]]
"""It takes a `Service` or a `Served`, the request and, on a route that has a body, `body: Body[Model]`."""


class _Deferred:
    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self.__name__ = name

    @cached_property
    def handler(self) -> Handler:
        found: Handler = getattr(import_module(self._module), self.__name__)
        return found

    def __call__(self, *arguments: Any) -> Awaitable[Response]:
        return self.handler(*arguments)


def deferred(module: str) -> Callable[[str], Handler]:
    """Names the handlers of a protocol's module without importing it. A name always gives the same object."""
    return cache(partial(_Deferred, f"{__package__}.{module}"))


def resolved(handler: Handler) -> Handler:
    return handler.handler if isinstance(handler, _Deferred) else handler


def request_model(handler: Handler) -> type[Fields] | None:
    body = resolved(handler).__annotations__.get("body")
    return get_args(body)[0] if body else None


def bind(handler: Handler, service: Served) -> Callable[[Request], Awaitable[Response]]:
    def validate(model: type[Fields], given: Json) -> Fields:
        fields = model.read(given)
        if model.logs_unknown_fields:
            service.ignored.note_fields(model.unknown_names(given))
        return fields

    async def endpoint(request: Request) -> Response:
        if (model := request_model(handler)) is None:
            return await handler(service, request)
        takes_pictures = issubclass(model, TemplateFields) and service.takes_pictures
        max_bytes = MAX_PICTURE_BODY_BYTES if takes_pictures else MAX_BODY_BYTES
        return await answer_body(request, partial(validate, model), partial(handler, service, request), max_bytes)

    return endpoint
