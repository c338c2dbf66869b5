"""The pooling routes: each reads its body into checked inputs, and names the writer of its answer."""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from octavo.api.inputs import TextPrompt
from octavo.api.pairs import ScoreOptions
from octavo.api.pooling_intake import CheckedBatch
from octavo.core import environment
from octavo.core.checks import check_list, wrong
from octavo.core.errors import ValidationError
from octavo.core.pooling import PoolingInfo, PoolingTask
from octavo.core.pooling_params import PoolingParams
from octavo.server import pooling
from octavo.server.chat.request import Conversation
from octavo.server.chat.tools import ToolUse
from octavo.server.http.body import Body
from octavo.server.pooling import PoolingJob
from octavo.server.protocols.pooling import reply
from octavo.server.protocols.pooling.reply import PoolingResponse
from octavo.server.protocols.pooling.request import (
    ClassifyRequest,
    CohereEmbedRequest,
    CohereInput,
    EmbeddingRequest,
    PairFields,
    PoolingFields,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from octavo.server.service import Placement, Service

_DOCUMENT = ("document", "passage", "corpus")
_PROMPTS_OF_TYPE = {
    **dict.fromkeys(("search_query", "query"), ("query",)),
    **dict.fromkeys(("search_document", "document", "passage"), _DOCUMENT),
    "classification": ("Classification",),
    "clustering": ("Clustering",),
}
"""The input types that clients send whatever the model, and the names that models have for their prompts."""


async def create_embedding(service: Service, request: Request, body: Body[EmbeddingRequest]) -> Response:
    """Embed texts, token ids or chats."""
    params = _embedding_params(service, body.fields, "embed")
    job = await _admit_inputs(service, request, body.fields, body.num_bytes, params, "embd")
    return PoolingResponse(service, job, partial(reply.vectors, body.fields, "embedding", "embedding"))


async def create_pooling(service: Service, request: Request, body: Body[PoolingRequest]) -> Response:
    """Give the model's output for any of its tasks, for each input or each of its tokens."""
    params = _embedding_params(service, body.fields, body.fields.task)
    job = await _admit_inputs(service, request, body.fields, body.num_bytes, params, "pooling")
    return PoolingResponse(service, job, partial(reply.vectors, body.fields, "pooling", "data"))


async def classify(service: Service, request: Request, body: Body[ClassifyRequest]) -> Response:
    """Label texts, token ids or chats."""
    params = _params(body.fields, task="classify")
    job = await _admit_inputs(service, request, body.fields, body.num_bytes, params, "classify")
    return PoolingResponse(service, job, partial(reply.classes, _model(service).labels))


async def score(service: Service, request: Request, body: Body[ScoreRequest]) -> Response:
    """Score one query against each document, or each query against its own."""
    fields = body.fields
    first, second = (
        _one_of(fields, "queries", "text_1", "data_1"),
        _one_of(fields, "documents", "items", "text_2", "data_2"),
    )
    queries, documents = (_texts(name, getattr(fields, name)) for name in (first, second))
    job = await _admit_pairs(service, request, fields, queries, documents, {"queries": first, "input": second})
    return PoolingResponse(service, job, reply.scores)


async def rerank(service: Service, request: Request, body: Body[RerankRequest]) -> Response:
    """Order documents by how well they answer a query."""
    fields, documents = body.fields, _texts("documents", body.fields.documents)
    job = await _admit_pairs(
        service, request, fields, [fields.query], documents, {"queries": "query", "input": "documents"}
    )
    return PoolingResponse(service, job, partial(reply.ranking, fields, documents), echoed_bytes=body.num_bytes)


async def cohere_embed(service: Service, request: Request, body: Body[CohereEmbedRequest]) -> Response:
    """Embed texts, in the form of Cohere's API."""
    fields, model = body.fields, _model(service)
    placement, name = fields.placement(service, request), _one_of(fields, "texts", "inputs")
    texts = _texts(name, fields.texts) if name == "texts" else await body.offload(_joined_parts, fields.inputs)
    if name == "texts":
        fields.texts = texts
    length = fields.output_dimension or model.dimensions or model.width
    if length % 8 and {"binary", "ubinary"}.intersection(fields.embedding_types):
        raise ValidationError("Binary embeddings need a length that is a multiple of 8.", "embedding_types")
    context = service.llm.info.max_model_len
    cuts = fields.truncate in ("START", "END") or (fields.truncate is None and fields.max_tokens is not None)
    params = PoolingParams(
        task="embed",
        dimensions=fields.output_dimension,
        prompt_name=_prompt_name(model, fields.input_type),
        truncate_prompt_tokens=min(fields.max_tokens or context, context) if cuts else None,
        truncation_side="left" if fields.truncate == "START" else None,
    )
    prompts = [TextPrompt(prompt=text, cache_salt=placement.cache_salt) for text in texts]

    async def check() -> CheckedBatch:
        batch = await service.llm.check_inputs(prompts, params, placement.priority)
        for index, one in enumerate(batch.inputs):
            if (count := len(one.token_ids)) > (fields.max_tokens or context):
                fault = f"The input at index {index} has {count} tokens, more than max_tokens"
                raise ValidationError(f"{fault}; shorten it, or set truncate to END or START.", "input")
        return batch

    names = {"input": name, "dimensions": "output_dimension", "truncate_prompt_tokens": "max_tokens"}
    job = await _admit(service, "embd", len(texts), check, placement, names)
    return PoolingResponse(service, job, partial(reply.cohere_embeddings, fields), echoed_bytes=body.num_bytes)


async def _admit_inputs(
    service: Service, request: Request, fields: ClassifyRequest, num_bytes: int, params: PoolingParams, prefix: str
) -> PoolingJob:
    placement = fields.placement(service, request)
    name = _one_of(fields, "input", "messages")
    given = getattr(fields, name)
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    inputs = _limited(name, given) if is_batch else [given]

    async def check() -> CheckedBatch:
        prompts: list[Any] = []
        is_chat = name == "messages" or (isinstance(inputs[0], list) and inputs[0] and isinstance(inputs[0][0], dict))
        for one in inputs:
            if is_chat:
                one = await _conversation(fields, one, num_bytes).render(service)
            elif not isinstance(one, str | list) or one == []:
                raise wrong(name, "a string, a list of token ids, or a list of either, and not empty", one)
            prompts.append(
                {"prompt" if isinstance(one, str) else "prompt_token_ids": one, "cache_salt": placement.cache_salt}
            )
        adds_special = not is_chat if fields.add_special_tokens is None else fields.add_special_tokens
        return await service.llm.check_inputs(prompts, params, placement.priority, {"add_special_tokens": adds_special})

    return await _admit(service, prefix, len(inputs), check, placement, {"input": name, "prompt": name})


async def _admit_pairs(
    service: Service,
    request: Request,
    fields: PairFields,
    queries: list[str],
    documents: list[str],
    names: Mapping[str, str],
) -> PoolingJob:
    placement, variables = fields.placement(service, request), dict(fields.chat_template_kwargs or {})
    instruction = variables.pop("instruction", fields.instruction)
    if variables or not isinstance(instruction, str | None):
        raise ValidationError("A score template takes no variable but instruction, a string.", "chat_template_kwargs")
    options = ScoreOptions(
        instruction=instruction,
        max_tokens_per_query=fields.max_tokens_per_query,
        max_tokens_per_doc=fields.max_tokens_per_doc,
        chat_template=service.args.chat_template,
        cache_salt=placement.cache_salt,
    )
    tokenization = {"add_special_tokens": fields.add_special_tokens}
    check = partial(
        service.llm.check_pairs, queries, documents, _params(fields), placement.priority, tokenization, options
    )
    return await _admit(service, "score", len(documents), check, placement, names)


async def _admit(
    service: Service,
    prefix: str,
    num_inputs: int,
    check: Callable[[], Coroutine[Any, Any, CheckedBatch]],
    placement: Placement,
    names: Mapping[str, str],
) -> PoolingJob:
    """`names` has the route's own names for the fields that an error may blame."""
    try:
        return await pooling.admit(service, f"{prefix}-{placement.request_id}", num_inputs, check, placement)
    except ValidationError as error:
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        message = message.replace("set prompt_name", "set input_type")
        if name := names.get("truncate_prompt_tokens"):
            message = message.replace("truncate_prompt_tokens", name)
        error.args, error.param = (message,), names.get(error.param or "", error.param)
        raise


def _model(service: Service) -> PoolingInfo:
    assert service.pooling is not None, "only a pooling model has these routes"
    return service.pooling


def _params(fields: PoolingFields, **own: Any) -> PoolingParams:
    return PoolingParams(
        use_activation=fields.use_activation,
        truncate_prompt_tokens=fields.truncate_prompt_tokens,
        truncation_side=fields.truncation_side,
        **own,
    )


def _embedding_params(service: Service, fields: EmbeddingRequest, task: PoolingTask | None) -> PoolingParams:
    prompt_name = _prompt_name(_model(service), fields.input_type)
    return _params(fields, task=task, dimensions=fields.dimensions, prompt_name=prompt_name)


def _prompt_name(model: PoolingInfo, input_type: str | None) -> str | None:
    """A model that has no prompt for a usual type was trained to take such texts as they are."""
    if not input_type or input_type in model.prompts:
        return input_type
    if input_type not in _PROMPTS_OF_TYPE:
        raise wrong("input_type", f"one of {', '.join(dict.fromkeys([*model.prompts, *_PROMPTS_OF_TYPE]))}", input_type)
    return next((name for name in _PROMPTS_OF_TYPE[input_type] if name in model.prompts), None)


def _conversation(fields: ClassifyRequest, messages: Any, num_bytes: int) -> Conversation:
    variables = fields.chat_template_kwargs or {}
    starts_turn, continues = fields.add_generation_prompt, fields.continue_final_message
    return Conversation(messages, ToolUse(), variables, num_bytes, starts_turn, continues, fields.chat_template)


def _one_of(fields: Any, *names: str) -> str:
    """Which of the names for one thing the request uses."""
    given = [name for name in names if name in fields.model_fields_set]
    if len(given) > 1:
        raise ValidationError(f"{given[0]} and {given[1]} cannot both be given.", given[1])
    if not given:
        raise ValidationError(f"{names[0]} is required.", names[0])
    return given[0]


def _limited(name: str, given: Any) -> list[Any]:
    if not (items := check_list(name, given, environment.count("VLLM_MAX_COMPLETION_PROMPTS"))):
        raise wrong(name, "a list that is not empty", given)
    return list(items)


def _texts(name: str, given: Any) -> list[str]:
    """Clients of Cohere and Jina may put each in an object."""
    items = _limited(name, given if isinstance(given, list) else [given])
    texts = [one.get("text", one) if isinstance(one, dict) else one for one in items]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValidationError(str(wrong(f"{name}[{index}]", "text", text)), name)
    return texts


def _joined_parts(inputs: Any) -> list[str]:
    try:
        parts = [CohereInput.read(one).content for one in _limited("inputs", inputs) if isinstance(one, dict)]
    except ValidationError as error:
        raise ValidationError(f"In inputs, {error}", "inputs") from None
    if len(parts) != len(inputs):
        raise wrong("inputs", "a list of objects with content", inputs)
    return ["\n".join(part.text for part in one) for one in parts]
