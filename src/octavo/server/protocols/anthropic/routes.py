"""POST /v1/messages and /v1/messages/count_tokens."""

from starlette.requests import Request
from starlette.responses import Response

from octavo.core import environment
from octavo.core.checks import check_list, check_text
from octavo.core.errors import PromptTooLongError
from octavo.core.sampling_params import MAX_PHRASE_LENGTH, SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.server.chat.blocks import check_one_sample
from octavo.server.chat.omissions import Omissions
from octavo.server.chat.request import ChatRequest, Conversation, admit_chat
from octavo.server.errors import malformed
from octavo.server.http.body import Body
from octavo.server.http.json_writer import Json
from octavo.server.http.sending import JobResponse, json_response
from octavo.server.protocols.anthropic.history import History, read_tool_use, read_tools
from octavo.server.protocols.anthropic.reply import MessageReply
from octavo.server.protocols.anthropic.request import CountTokensRequest, MessageInput, MessageRequest
from octavo.server.service import Service
from octavo.text.messages import bad_message


async def create_message(service: Service, request: Request, body: Body[MessageRequest]) -> Response:
    """Answer in Anthropic's form."""
    chat_request = await body.offload(_chat_request, service, body, request)
    try:
        chat = await admit_chat(service, chat_request)
    except PromptTooLongError as error:
        # Clients match these words, and read from the numbers how much to drop. A full context is one too many.
        maximum = min(error.max_model_len, error.num_tokens - 1)
        raise malformed(f"prompt is too long: {error.num_tokens} tokens > {maximum} maximum") from None
    return JobResponse(service, chat.job, MessageReply(service, chat, hides_thinking=_hides_thinking(body.fields)))


async def count_tokens(service: Service, request: Request, body: Body[CountTokensRequest]) -> Response:
    """Count a conversation's tokens."""
    service.find_model(body.fields.model)
    omissions = Omissions.of(service, request.headers)
    conversation = await body.offload(_conversation, body.fields, body.num_bytes, omissions)
    token_ids = await conversation.encode(service, body.fields.picture_options(service, request, "messages"))
    return json_response({"input_tokens": len(token_ids)})


def _chat_request(service: Service, body: Body[MessageRequest], request: Request) -> ChatRequest:
    fields = body.fields
    options = fields.options(service, request)
    return ChatRequest(
        f"msg_{options.request_id}",
        _conversation(fields, body.num_bytes, Omissions.of(service, request.headers)),
        _sampling_params(service, fields),
        options,
        fields.picture_options(service, request, "messages"),
        # A model that calls tools needs its reasoning back with their results, shown or not.
        include_reasoning=bool(fields.tools) or not _hides_thinking(fields),
        field_names={"prompt": "messages", "thinking_token_budget": "thinking"},
    )


def _hides_thinking(fields: MessageRequest) -> bool:
    return fields.thinking is not None and fields.thinking.display == "omitted"


def _conversation(fields: MessageInput, num_bytes: int, omissions: Omissions) -> Conversation:
    toolbox = read_tools(fields.tools, omissions)
    history = History(toolbox, omissions)
    history.read(fields.system, fields.messages)
    if not (fields.messages and (messages := history.messages)):
        raise bad_message("messages", "must be a list that is not empty")

    thinks = fields.thinking.type != "disabled" if fields.thinking and fields.thinking.type else None
    effort = history.effort or (fields.output_config.effort if fields.output_config else None)
    is_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    return Conversation(
        messages,
        read_tool_use(toolbox, fields.tool_choice),
        fields.template_variables(effort, thinks),
        num_bytes,
        starts_turn=not is_prefill,
        continues=is_prefill,
        pictures=omissions.pictures,
    )


def _sampling_params(service: Service, fields: MessageRequest) -> SamplingParams:
    # Clients send limits that suit Claude's context, so one that is too large is cut and not refused.
    own: Json = {"max_tokens": fields.max_tokens}
    if fields.stop_sequences is not None:
        stops = check_list("stop_sequences", fields.stop_sequences, environment.count("VLLM_MAX_STOP_STRINGS"))
        own["stop"] = [check_text("stop_sequences", one, MAX_PHRASE_LENGTH) for one in stops]
    if fields.thinking and service.parsers.reasoning:
        own["thinking_token_budget"] = fields.thinking.budget_tokens
    if wanted := (fields.output_config.format if fields.output_config else None) or fields.output_format:
        own["structured_outputs"] = StructuredOutputsParams(json=wanted.json_schema, param="output_config.format")
    params = fields.sampling_params(service, **own)
    check_one_sample(params)
    return params
