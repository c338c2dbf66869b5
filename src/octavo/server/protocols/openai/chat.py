"""POST /v1/chat/completions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from octavo.api.outputs import CompletionOutput, RequestOutput
from octavo.core.errors import ValidationError
from octavo.server.chat.events import End, SampleEvents, new_call_id
from octavo.server.chat.request import Chat, ChatRequest, Conversation, admit_chat
from octavo.server.chat.tools import Mode, ToolUse
from octavo.server.http.body import Body
from octavo.server.http.json_writer import Json
from octavo.server.http.sending import JobResponse
from octavo.server.protocols.generation import Effort, GenerationRequest, TemplateFields, ToolName, check_within_context
from octavo.server.protocols.openai.logprobs import as_flat, format_prompt_logprobs
from octavo.server.protocols.openai.reply import OpenAIReply
from octavo.server.protocols.validation import Described, Fields, Items, Object, Shaped, expecting
from octavo.server.service import Service
from octavo.text.parsing.events import Arguments, CallStart, Text, Thought


class ChatFunction(Fields):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class ChatTool(Fields):
    type: str = "function"
    function: ChatFunction


class FunctionName(Fields):
    name: str


class NamedFunction(Fields):
    function: FunctionName


class CalledFunction(FunctionName):
    arguments: str | Object = ""


class ChatToolCall(Fields):
    id: str | None = None
    function: CalledFunction


class ChatPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str
    detail: str | None = None


class ChatImagePart(Fields):
    """Only for a model that takes pictures. `detail` has no effect."""

    type: Literal["image_url"]
    image_url: ImageUrl


class ChatMessage(Fields):
    """The usual keys. The chat template gets any others too, and may know other roles."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ChatPart | ChatImagePart] | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None


Messages = Annotated[Any, Described(list[ChatMessage])]


class ChatInput(TemplateFields):
    """All that a chat's prompt is made of."""

    messages: Messages
    tools: Items[Annotated[Json, Shaped(ChatTool)]] | None = None
    tool_choice: Annotated[Mode | NamedFunction, expecting("none, auto, required or a function with a name")] = "auto"
    parallel_tool_calls: bool = True
    documents: Items[Object] | None = None
    reasoning_effort: Effort | None = None
    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self, service: Service, num_bytes: int) -> Conversation:
        functions = [tool["function"] for tool in self.tools or ()]
        if isinstance(self.tool_choice, NamedFunction):
            tool_use = ToolUse(functions, "required", self.tool_choice.function.name)
        else:
            tool_use = ToolUse(functions, self.tool_choice, None, self.parallel_tool_calls)
        starts_turn = self.add_generation_prompt
        return Conversation(
            self.messages,
            tool_use,
            self.template_variables(self.reasoning_effort),
            num_bytes=num_bytes,
            starts_turn=not self.continue_final_message if starts_turn is None else starts_turn,
            continues=self.continue_final_message,
            template=self.chat_template,
            documents=self.documents,
            pictures=service.llm.pictures.new_marks(),
        )


class ChatCompletionRequest(ChatInput, GenerationRequest):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    include_reasoning: bool = True
    add_special_tokens: bool = False


async def create_chat_completion(service: Service, request: Request, body: Body[ChatCompletionRequest]) -> Response:
    """Answer a chat."""
    chat = await admit_chat(service, await body.offload(_chat_request, service, body, request))
    # An echo is joined from the parts of the last message, of which there may be many.
    reply = await body.offload(ChatReply, service, chat) if chat.request.options.echo else ChatReply(service, chat)
    return JobResponse(service, chat.job, reply)


def _chat_request(service: Service, body: Body[ChatCompletionRequest], request: Request) -> ChatRequest:
    fields = body.fields
    options = fields.options(service, request)
    old_limit = check_within_context(service, "max_tokens", fields.max_tokens)
    new_limit = check_within_context(service, "max_completion_tokens", fields.max_completion_tokens)
    if fields.top_logprobs and not fields.logprobs:
        raise ValidationError("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = fields.top_logprobs if fields.logprobs else None
    return ChatRequest(
        f"chatcmpl-{options.request_id}",
        fields.conversation(service, body.num_bytes),
        fields.sampling_params(service, max_tokens=new_limit or old_limit, logprobs=logprobs),
        options,
        fields.picture_options(service, request, "messages"),
        include_reasoning=fields.include_reasoning,
        add_special_tokens=fields.add_special_tokens,
        field_names={"prompt": "messages", "logprobs": "top_logprobs"},
    )


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    bytes_prefix = ""

    def __init__(self, service: Service, chat: Chat) -> None:
        super().__init__(service, chat.job, chat.request.options)
        conversation = chat.request.conversation
        tokenizer = service.tokenizer
        assert tokenizer is not None
        self._chat = chat
        self._tool_use = conversation.tool_use
        last_role = conversation.messages[-1]["role"]
        self._role = service.args.response_role if conversation.starts_turn else last_role
        self._echo = conversation.last_text() if self.options.echo and last_role == self._role else ""
        self._samples: dict[int, SampleEvents] = defaultdict(lambda: SampleEvents(chat, tokenizer))
        self._num_calls: Counter[int] = Counter()
        self.reasoning_tokens = 0 if service.parsers.reasoning else None

    def whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        delta, reason = self._delta(index, output, sample, self._echo)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = None if delta and self._tool_use.mode != "required" else ""
        empty = {"content": content, "reasoning": None, "reasoning_content": None, "refusal": None}
        message = {"role": self._role, **empty, **delta}
        return self._add_details({"index": index, "message": message, "token_ids": None}, sample, reason)

    def opening_chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        choice = {"index": index, "delta": {"role": self._role, "content": ""}, "logprobs": None, "finish_reason": None}
        about_prompt = {key: value for key, value in self.about_prompt(output).items() if value is not None}
        return [{"choices": [choice], **about_prompt}]

    def chunk_choice(self, index: int, output: RequestOutput, sample: CompletionOutput, *, is_first: bool) -> Json:
        delta, reason = self._delta(index, output, sample, self._echo if is_first else "")
        return self._add_details({"index": index, "delta": delta}, sample, reason)

    def _delta(self, index: int, output: RequestOutput, sample: CompletionOutput, echo: str) -> tuple[Json, str | None]:
        """What the sample adds to its message, and its finish reason."""
        if self._chat.syntax is None:
            return {"content": echo + sample.text}, sample.finish_reason
        delta: Json = {"content": echo} if echo else {}
        reason: str | None = None
        for event in self._samples[index].read(output, sample):
            match event:
                case Text():
                    delta["content"] = delta.get("content", "") + event.text
                case Thought():
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + event.text
                case CallStart():
                    call = {"id": new_call_id(self._chat, "chatcmpl-tool-"), "type": "function"}
                    function = {"name": event.name, "arguments": ""}
                    entry = {"index": self._num_calls[index], **call, "function": function}
                    delta.setdefault("tool_calls", []).append(entry)
                    self._num_calls[index] += 1
                case Arguments():
                    earlier = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [earlier])[-1]["function"]["arguments"] += event.text
                case End():
                    is_named_call = event.reason == "tool_calls" and self._tool_use.name is not None
                    reason = "stop" if is_named_call else event.reason
                    if self.reasoning_tokens is not None:
                        self.reasoning_tokens += event.usage.reasoning_tokens
        return delta, reason

    def about_prompt(self, output: RequestOutput) -> Json:
        token_ids = output.prompt_token_ids if self.options.return_token_ids else None
        return {"prompt_logprobs": format_prompt_logprobs(output.prompt_logprobs), "prompt_token_ids": token_ids}

    def _add_details(self, choice: Json, sample: CompletionOutput, reason: str | None) -> Json:
        choice["logprobs"] = None if self.job.params.logprobs is None else self._logprobs(sample)
        choice["finish_reason"] = reason
        choice["stop_reason"] = sample.stop_reason
        if self.options.return_token_ids:
            choice["token_ids"] = sample.token_ids
        return choice

    def _logprobs(self, sample: CompletionOutput) -> Json:
        count = None if self.job.params.logprobs == -1 else self.job.params.logprobs
        positions = as_flat(sample.logprobs).bare_positions()
        return {"content": (self.formatter.chat_entry(position, count) for position in positions)}
