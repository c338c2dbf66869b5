"""A chat as every protocol hands it over, and its way to a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from octavo.api.inputs import TextPrompt
from octavo.api.offload import offload
from octavo.api.pictures import PictureOptions
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import SamplingParams
from octavo.core.structured_outputs import Reasoning
from octavo.server.chat.tools import ToolUse, constrain_calls
from octavo.server.http.body import INLINE_BYTES, MAX_BODY_BYTES, offload_size
from octavo.server.service import Job, Options, Service
from octavo.text.control_tokens import ChatPrompt
from octavo.text.messages import normalise_messages, text_of
from octavo.text.parsing.parser import Syntax
from octavo.text.parsing.tool_formats import PLAIN_JSON, ToolFormat
from octavo.text.picture_marks import PictureMarks


@dataclass(frozen=True)
class Conversation:
    """All that the prompt is made of."""

    messages: Any
    """In the form of OpenAI's chat API, and unchecked."""
    tool_use: ToolUse
    variables: Mapping[str, Any]
    num_bytes: int
    """The size of the body that it came in."""
    starts_turn: bool = True
    continues: bool = False
    template: str | None = None
    documents: list[dict[str, Any]] | None = None
    pictures: PictureMarks | None = None
    """It holds those whose marks are in the messages. Without it, the messages can hold no picture."""

    async def render(self, service: Service) -> ChatPrompt:
        """The prompt, under the server's template settings."""
        args = service.args
        if service.tokenizer is None:
            raise ValidationError("messages need a tokenizer, and the server has --skip-tokenizer-init.", "messages")
        if (self.template is not None or "chat_template" in self.variables) and not args.trust_request_chat_template:
            message = "chat_template is refused unless the server is started with --trust-request-chat-template."
            raise ValidationError(message, "chat_template")
        hides_tools = self.tool_use.mode == "none" and args.exclude_tools_when_tool_choice_none
        render_chat = service.tokenizer.render_chat

        def render() -> ChatPrompt:
            return render_chat(
                self.messages,
                chat_template=self.template or args.chat_template,
                content_format=args.chat_template_content_format,
                chat_template_kwargs={**args.default_chat_template_kwargs, **self.variables},
                add_generation_prompt=self.starts_turn,
                continue_final_message=self.continues,
                tools=None if hides_tools else self.tool_use.for_template(),
                documents=self.documents,
                tool_format=service.parsers.tool_format or PLAIN_JSON,
                pictures=self.pictures,
            )

        # A request's own template may take any time, so it waits with the largest bodies.
        return await offload(MAX_BODY_BYTES if self.template else offload_size(self.num_bytes), render)

    async def encode(
        self, service: Service, options: PictureOptions, *, add_special_tokens: bool = False
    ) -> Sequence[int]:
        """The prompt's tokens, for the routes that only count or list them."""
        prompt = await self.render(service)
        options = replace(options, only_counts=True)
        pictures = await service.queue.pictures.read(service.llm.pictures, prompt.attachments, options)
        return await service.encode(prompt, options.param, add_special_tokens=add_special_tokens, pictures=pictures)

    def last_text(self) -> str:
        """Only for a conversation that has rendered."""
        if self.pictures is None or not self.pictures.attachments:
            return text_of(normalise_messages(self.messages[-1:])[0])
        return self.pictures.as_text(text_of(normalise_messages(self.pictures.take_from(self.messages[-1:]))[0]))


@dataclass(frozen=True)
class ChatRequest:
    id: str
    conversation: Conversation
    params: SamplingParams
    options: Options
    picture_options: PictureOptions
    include_reasoning: bool = True
    add_special_tokens: bool = False
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The protocol's names for the fields that an error may blame."""


@dataclass(frozen=True)
class Chat:
    """An admitted request."""

    request: ChatRequest
    job: Job
    syntax: Syntax | None
    """None if the output can only be plain text."""


async def admit_chat(service: Service, request: ChatRequest) -> Chat:
    options = request.options
    try:
        prompt = await request.conversation.render(service)
        syntax, params = await offload(_preparation_size(request), _prepare_parsing, service, request, prompt)
        prompts = [TextPrompt(prompt=prompt, cache_salt=options.cache_salt)]
        with (queue := service.queue.pictures).admitting() as ticket:
            if prompt.attachments:
                read = partial(queue.read, service.llm.pictures, prompt.attachments, request.picture_options, ticket)
                prompts[0]["multi_modal_data"] = {"image": await service.unless_abandoned(read, options)}
            job = await service.admit(
                request.id, prompts, params, options, add_special_tokens=request.add_special_tokens
            )
    except ValidationError as error:
        error.param = request.field_names.get(error.param or "", error.param)
        raise
    return Chat(request, job, syntax)


def _preparation_size(request: ChatRequest) -> int:
    """For `offload`. Writing a grammar for tools is too slow for the event loop, however small the body."""
    conversation = request.conversation
    if conversation.tool_use.functions:
        return max(conversation.num_bytes, INLINE_BYTES)
    return offload_size(conversation.num_bytes)


def _prepare_parsing(service: Service, request: ChatRequest, prompt: str) -> tuple[Syntax | None, SamplingParams]:
    params = request.params
    use = request.conversation.tool_use
    is_free = params.structured_outputs is None and use.mode != "required"
    reasoning = _locate_reasoning(service, request.conversation, prompt, is_free)
    tool_format = _tool_format(service, use)
    if reasoning is None and service.parsers.reasoning:  # With thinking switched off, any budget is kept.
        params = replace(params, thinking_token_budget=None)
    if reasoning is None and tool_format is None:
        return None, params

    assert service.tokenizer is not None
    syntax = Syntax(reasoning, tool_format, use.callable_tools(), 1 if use.is_single else None)
    tokens = service.tokenizer.added_tokens_in("\n".join(syntax.markup()))
    wanted = params.structured_outputs
    if tool_format is not None:
        wanted = constrain_calls(use, tool_format, tokens, wanted)
        may_call = wanted is None or wanted is not params.structured_outputs
        if may_call and tool_format.has_channels and reasoning and reasoning.channels:
            reasoning = replace(reasoning, channels=replace(reasoning.channels, answer_header=""))
    if params.skip_special_tokens:
        special_ids = set(service.tokenizer.all_special_ids)
        syntax = replace(syntax, hidden=tuple(text for text, token_id in tokens.items() if token_id in special_ids))
    kept_ids = [tokens[text] for text in syntax.hidden]
    if reasoning and (markers := service.parsers.reasoning_format):
        syntax = replace(syntax, hidden=syntax.hidden + markers.answer_tags)
    return syntax, replace(params, structured_outputs=wanted, reasoning=reasoning, kept_token_ids=kept_ids)


def _locate_reasoning(service: Service, conversation: Conversation, prompt: str, is_free: bool) -> Reasoning | None:
    if (reasoning_format := service.parsers.reasoning_format) is None:
        return None
    variables = {**service.args.default_chat_template_kwargs, **conversation.variables}
    if isinstance(prompt, ChatPrompt):  # A tag in a client's text opens and closes nothing.
        prompt = prompt.parted(" ")
    continued = conversation.last_text() if conversation.continues else None
    return reasoning_format.locate(prompt, variables, continued, is_free=is_free)


def _tool_format(service: Service, use: ToolUse) -> ToolFormat | None:
    if use.mode == "none" or not use.functions:
        return None
    if use.mode == "required":
        return service.parsers.tool_format or PLAIN_JSON
    if service.args.enable_auto_tool_choice is False:
        problem = "the server was started with --no-enable-auto-tool-choice"
    elif service.parsers.tool_format is None:
        problem = "this model's format for tool calls is unknown, and no --tool-call-parser names it"
    else:
        return service.parsers.tool_format
    message = f'tool_choice "auto", the default with tools, cannot be honoured, as {problem}; require a call or none.'
    raise ValidationError(message, "tool_choice")
