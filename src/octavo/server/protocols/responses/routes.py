"""The routes under /v1/responses: create and count, and fetch, cancel or delete a stored response."""

import asyncio
import secrets
from contextlib import ExitStack, aclosing
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from octavo.api.offload import offload
from octavo.core.checks import wrong
from octavo.core.errors import PromptTooLongError, ValidationError
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.server.chat.blocks import check_one_sample
from octavo.server.chat.omissions import Omissions
from octavo.server.chat.request import ChatRequest, Conversation, admit_chat
from octavo.server.errors import ApiError, as_api_error
from octavo.server.http.access import tenant_of
from octavo.server.http.body import Body
from octavo.server.http.json_writer import Json, to_json
from octavo.server.http.sending import JobResponse, json_response
from octavo.server.protocols.responses.items import History
from octavo.server.protocols.responses.reply import ResponseReply, refusal_events
from octavo.server.protocols.responses.request import InputTokensRequest, ResponseInput, ResponseRequest
from octavo.server.protocols.responses.store import EventLog, ResponseStore, Stored
from octavo.server.protocols.responses.tools import ResponseTools
from octavo.server.service import Served, Service

_REPEATED = (
    *("instructions", "max_output_tokens", "previous_response_id", "reasoning", "user", "metadata", "tools"),
    *("tool_choice", "parallel_tool_calls", "truncation", "background"),
)
"""The request's fields that its response repeats as they came."""
_NO_STORE = "this server stores no responses; start it with VLLM_ENABLE_RESPONSES_API_STORE=1."


@dataclass(frozen=True)
class _Input:
    items: list[Json]
    """With those of the responses before it."""
    num_bytes: int
    conversation: Conversation
    tools: ResponseTools
    text_format: Json | None


async def create_response(service: Service, request: Request, body: Body[ResponseRequest]) -> Response:
    """Answer in the form of OpenAI's Responses API."""
    fields = body.fields
    options = fields.options(service, request)
    omissions = Omissions.of(service, request.headers)
    tenant = tenant_of(service.args, request.headers)
    store: ResponseStore | None = request.app.state.response_store if fields.store else None
    if fields.background:
        _require_store(request, "background")
        if not fields.store:
            raise ValidationError("background needs store to be true.", "background")
    given = await _read_input(service, request, fields, body.num_bytes)
    params = await body.offload(_sampling_params, service, fields, given.text_format)
    settings = {name: getattr(fields, name) for name in _REPEATED}
    settings["text"] = {"format": {"type": "text"}} if fields.text is None else fields.text
    settings |= {"temperature": params.temperature, "top_p": params.top_p, "store": store is not None}
    # An id that a client chose could replace, or be guessed to read, another client's stored response.
    response_id = f"resp_{options.request_id if store is None else secrets.token_hex(16)}"
    names = {"prompt": "input", "messages": "input"}
    picture_options = fields.picture_options(service, request, "input")
    chat_request = ChatRequest(
        response_id, given.conversation, params, options, picture_options, fields.include_reasoning, field_names=names
    )
    try:
        chat = await admit_chat(service, chat_request)
    except PromptTooLongError as error:
        if not (omissions.is_agent and options.stream):
            raise
        # Codex compacts its history only if it finds the error's code in a stream's last event, never after a 400.
        model = options.lora.name if options.lora else service.model_names[0]
        events = refusal_events(response_id, model, settings | {"store": False}, as_api_error(error))
        return Response(events, media_type="text/event-stream")

    def keep(response: Json) -> None:
        if store is not None and not fields.background:
            store.add(Stored(response, given.items, given.num_bytes + len(to_json(response["output"])), tenant))

    reply = ResponseReply(service, chat, settings, given.tools, keep)
    if store is not None and fields.background:
        return _run_in_background(service, store, reply, Stored(reply.body(), given.items, given.num_bytes, tenant))
    return JobResponse(service, chat.job, reply)


async def count_input_tokens(service: Service, request: Request, body: Body[InputTokensRequest]) -> Response:
    """Count the tokens of a response's input."""
    service.find_model(body.fields.model)
    given = await _read_input(service, request, body.fields, body.num_bytes)
    token_ids = await given.conversation.encode(service, body.fields.picture_options(service, request, "input"))
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


async def _read_input(service: Service, request: Request, fields: ResponseInput, num_bytes: int) -> _Input:
    omissions = Omissions.of(service, request.headers)
    earlier: list[Json] = []
    if fields.previous_response_id is not None:
        param = "previous_response_id"
        tenant = tenant_of(service.args, request.headers)
        previous = _require_store(request, param).get(fields.previous_response_id, param, tenant=tenant)
        if previous.is_running:
            raise ValidationError(f"{param} names a response that has not ended.", param)
        earlier = previous.items + previous.response["output"]
        num_bytes += previous.num_bytes

    def read() -> _Input:
        items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
        tools = ResponseTools(fields.tools, omissions)
        history = History(fields.instructions, tools, omissions)
        history.read(earlier, items)
        reasoning = (fields.reasoning or {}) | history.settings.get("reasoning", {})
        text = (fields.text or {}) | history.settings.get("text", {})
        tool_use = tools.use(fields.tool_choice, fields.parallel_tool_calls)
        variables = fields.template_variables(reasoning.get("effort"))
        conversation = Conversation(history.messages, tool_use, variables, num_bytes, pictures=omissions.pictures)
        return _Input(earlier + items, num_bytes, conversation, tools, text.get("format"))

    return await offload(num_bytes, read)


def _sampling_params(service: Service, fields: ResponseRequest, text_format: Json | None) -> SamplingParams:
    if "message.output_text.logprobs" in (fields.include or ()):
        raise wrong("include", "a list without logprobs, which come only from chat completions", fields.include)
    wanted = None
    match text_format:
        case {"type": "json_object"}:
            wanted = StructuredOutputsParams(json_object=True, param="text.format")
        case {"type": "json_schema", "schema": schema}:
            wanted = StructuredOutputsParams(json=schema, param="text.format")
    if wanted is not None and fields.constraint() not in (None, wanted):
        raise ValidationError("text.format and another field both constrain the output; send one.", "text.format")
    params = fields.sampling_params(
        service,
        # Agents send limits that suit OpenAI's contexts, so one that is too large is cut and not refused.
        max_tokens=fields.max_output_tokens,
        structured_outputs=wanted,
        output_kind=RequestOutputKind.DELTA if fields.background else None,
    )
    check_one_sample(params)
    return params


def _require_store(request: Request, field: str | None = None) -> ResponseStore:
    store: ResponseStore | None = request.app.state.response_store
    if store is not None:
        return store
    if field is None:
        raise ApiError(404, "NotFoundError", f"The response is not here, as {_NO_STORE}")
    raise ValidationError(f"{field} cannot be honoured, as {_NO_STORE}", field)


def _run_in_background(service: Service, store: ResponseStore, reply: ResponseReply, entry: Stored) -> Response:
    log = EventLog()

    async def run() -> None:
        async with aclosing(service.run(reply.chat.job)) as outputs:
            async for index, output in outputs:
                log.add(reply.events(index, output))

    def conclude(task: asyncio.Task[None]) -> None:
        """As a callback, this also runs for a task that is cancelled before it starts."""
        ending = ""
        if task.cancelled() and entry.is_running:
            ending = reply.cancellation_events()
        elif not task.cancelled() and isinstance(error := task.exception(), Exception):
            ending = reply.error_events(as_api_error(error))
        place.close()
        log.add(ending, is_last=True)
        store.grow(entry, log.num_bytes)

    with ExitStack() as stack:
        stack.enter_context(service.queue.holding(reply.chat.job.cost))
        store.add(entry)
        place = stack.pop_all()
    entry.log = log
    entry.task = asyncio.create_task(run())
    entry.task.add_done_callback(conclude)
    return _stream(log, 0) if reply.chat.request.options.stream else json_response(entry.response)


async def get_response(service: Served, request: Request) -> Response:
    """Read a stored response."""
    entry = _find(service, request)
    if request.query_params.get("stream", "").lower() != "true":
        return json_response(entry.response)
    if entry.log is None:
        raise ValidationError("Only a background response can be streamed again.", "stream")
    after = request.query_params.get("starting_after")
    if after is not None and not (after.isdecimal() and len(after) < 10):
        raise wrong("starting_after", "an event's sequence_number", after)
    return _stream(entry.log, 0 if after is None else int(after) + 1)


async def cancel_response(service: Served, request: Request) -> Response:
    """Cancel a response that runs in the background."""
    entry = _find(service, request)
    if entry.task is None:
        raise ValidationError("Only a background response can be cancelled; any other ends when its client leaves.")
    entry.task.cancel()
    await asyncio.wait([entry.task])
    return json_response(entry.response)


async def delete_response(service: Served, request: Request) -> Response:
    """Delete a stored response."""
    entry = _find(service, request)
    if entry.task:
        entry.task.cancel()
    _require_store(request).remove(entry)
    return json_response({"id": entry.response["id"], "object": "response", "deleted": True})


def _find(service: Served, request: Request) -> Stored:
    tenant = tenant_of(service.args, request.headers)
    return _require_store(request).get(request.path_params["response_id"], tenant=tenant)


def _stream(log: EventLog, start: int) -> Response:
    return StreamingResponse(log.follow(start), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
