"""/openapi.json, for the routes that this server has. It is imported when it is first asked for.

A request's schema comes from the model that validates it. Replies are written as plain dicts, for speed, so the models
here only describe the fields that each always has.
"""

import dataclasses
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema
from starlette.routing import compile_path

from octavo.core.version import __version__
from octavo.server.http.access import is_open
from octavo.server.http.json_writer import Json
from octavo.server.protocols import training
from octavo.server.protocols.endpoints import Handler, request_model, resolved
from octavo.server.service import Served


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: int | str | None = None


class Error(BaseModel):
    error: ErrorDetail | str


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Choice(BaseModel):
    index: int
    finish_reason: str
    logprobs: Json | None


class ChatChoice(Choice):
    message: Json


class CompletionChoice(Choice):
    text: str


class Envelope(BaseModel):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class Completion(Envelope):
    choices: list[CompletionChoice]


class Response(BaseModel):
    id: str
    status: str
    output: list[Json]
    usage: Json | None


class DeletedResponse(BaseModel):
    id: str
    deleted: bool


class Message(BaseModel):
    id: str
    role: str
    content: list[Json]
    usage: Json


class Embedding(BaseModel):
    index: int
    embedding: list[float] | str


class EmbeddingList(Envelope):
    data: list[Embedding]


class Pooled(BaseModel):
    index: int
    data: list[float] | list[list[float]] | str


class PooledList(Envelope):
    data: list[Pooled]


class Classification(BaseModel):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class ClassificationList(Envelope):
    data: list[Classification]


class Score(BaseModel):
    index: int
    score: float


class ScoreList(Envelope):
    data: list[Score]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: Json | None = None


class Ranking(BaseModel):
    id: str
    model: str
    usage: Json
    results: list[Ranked]


class EmbeddingsByType(BaseModel):
    id: str
    embeddings: dict[str, list[list[float] | str]]
    meta: Json


class InputTokens(BaseModel):
    input_tokens: int


class ModelCard(BaseModel):
    id: str
    root: str
    parent: str | None
    max_model_len: int | None
    input_modalities: list[str]


class ModelList(BaseModel):
    data: list[ModelCard]


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str | None] | None


class Detokenized(BaseModel):
    prompt: str


class Success(BaseModel):
    success: bool


class Load(BaseModel):
    server_load: int


class Version(BaseModel):
    version: str


class AnyObject(BaseModel):
    pass


_EVENTS = "text/event-stream"
_TEXT = "text/plain"
_BYTES = "application/octet-stream"
REPLIES: dict[str, tuple[type[BaseModel] | str, ...]] = {
    "create_chat_completion": (ChatCompletion, _EVENTS),
    "create_completion": (Completion, _EVENTS),
    "create_response": (Response, _EVENTS),
    "count_input_tokens": (InputTokens,),
    "get_response": (Response, _EVENTS),
    "delete_response": (DeletedResponse,),
    "cancel_response": (Response,),
    "create_message": (Message, _EVENTS),
    "count_tokens": (InputTokens,),
    "create_embedding": (EmbeddingList, _BYTES),
    "create_pooling": (PooledList, _BYTES),
    "classify": (ClassificationList,),
    "score": (ScoreList,),
    "rerank": (Ranking,),
    "cohere_embed": (EmbeddingsByType,),
    "list_models": (ModelList,),
    "load_adapter": (_TEXT,),
    "unload_adapter": (_TEXT,),
    "tokenize": (Tokenized,),
    "detokenize": (Detokenized,),
    "tokenizer_info": (AnyObject,),
    "reset_prefix_cache": (Success,),
    "reset_mm_cache": (Success,),
    "reset_encoder_cache": (Success,),
    **{handler.__name__: (AnyObject,) for _, _, handler in training.ROUTES},
    "health": (),
    "load": (Load,),
    "version": (Version,),
    "metrics": (_TEXT,),
    "openapi": (AnyObject,),
}
"""By the handler's name: the model of its JSON, and its other media types. The page's files are left out."""
_QUERIES = {
    "reset_prefix_cache": {"reset_running_requests": "boolean", "reset_external": "boolean"},
    "pause": {"mode": "string", "clear_cache": "boolean"},
    "sleep": {"level": "integer", "mode": "string"},
    "wake_up": {"tags": "string"},
    "server_info": {"config_format": "string"},
    "get_world_size": {"include_dp": "boolean"},
    "get_response": {"stream": "boolean", "starting_after": "integer"},
}
_REFERENCE = "#/components/schemas/{model}"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dataclass_schema(self, schema: Any) -> Json:
        """The keyword-only fields of `StructuredOutputsParams` are the server's own."""
        described = super().dataclass_schema(schema)
        for field in dataclasses.fields(schema["cls"]):
            if field.kw_only:
                del described["properties"][field.name]
        return described


@cache
def _schemas(models: tuple[type[BaseModel], ...]) -> Json:
    """Those of the models and of all that they hold, by class name. Callers must not change them."""
    inputs: list[tuple[type[BaseModel], JsonSchemaMode]] = [(model, "validation") for model in models]
    _, definitions = models_json_schema(inputs, ref_template=_REFERENCE, schema_generator=_Generator)
    return dict(definitions["$defs"])


def describe(routes: Iterable[tuple[str, str, Handler]], service: Served) -> Json:
    routes = [route for route in routes if route[2].__name__ in REPLIES]
    requests = [model for _, _, handler in routes if (model := request_model(handler))]
    replies = [kind for _, _, handler in routes for kind in REPLIES[handler.__name__] if not isinstance(kind, str)]
    schemas = dict(_schemas((Error, *requests, *replies)))
    served = {"type": "string", "enum": service.model_names + list(service.adapters)}
    for name in (model.__name__ for model in requests if "model" in model.model_fields):
        schemas[name] = schemas[name] | {"properties": schemas[name]["properties"] | {"model": served}}

    paths: dict[str, Json] = {}
    for method, path, handler in routes:
        operation = _operation(path, handler)
        operation["security"] = [{name: []} for name in _KEYS] if service.args.api_key and not is_open(path) else []
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Octavo", "version": __version__},
        "servers": [{"url": service.args.root_path or "/"}],
        "paths": paths,
        "components": {"securitySchemes": _KEYS, "schemas": schemas},
    }


def _content(*kinds: type[BaseModel] | str) -> Json:
    content: Json = {}
    for kind in kinds:
        if isinstance(kind, str):
            content[kind] = {}
        else:
            content["application/json"] = {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}
    return content


def _operation(path: str, handler: Handler) -> Json:
    _, _, path_names = compile_path(path)
    queries = _QUERIES.get(handler.__name__, {})
    operation: Json = {
        "summary": (resolved(handler).__doc__ or "").partition("\n")[0],
        "parameters": [
            *({"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in path_names),
            *({"name": name, "in": "query", "schema": {"type": kind}} for name, kind in queries.items()),
        ],
        "responses": {
            "200": {"description": "Success.", "content": _content(*REPLIES[handler.__name__])},
            "default": {"description": "A failure, with its cause.", "content": _content(Error)},
        },
    }
    if model := request_model(handler):
        operation["requestBody"] = {"required": True, "content": _content(model)}
    return operation
