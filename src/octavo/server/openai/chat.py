"""POST /v1/chat/completions."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from octavo.api.inputs import TextPrompt
from octavo.api.outputs import CompletionOutput, Logprob, RequestOutput
from octavo.core.checks import wrong
from octavo.core.errors import ValidationError
from octavo.server.body import Body, read_body
from octavo.server.openai.fields import Options, read_max_tokens, read_options, read_sampling
from octavo.server.openai.reply import Json, OpenAIReply, finite, spell_prompt_logprobs
from octavo.server.responses import JobResponse
from octavo.server.service import Job, Service
from octavo.text.messages import REASONING_EFFORTS, normalise_messages

# A template renders a body of this size in less time than a hop to a thread and back takes.
_INLINE_BYTES = 8192
_CHAT_NAMES = {"prompt": "messages", "logprobs": "top_logprobs"}


async def create_chat_completion(service: Service, request: Request) -> Response:
    body = await read_body(request)
    options = read_options(service, body, request.headers)
    old_limit, new_limit = (read_max_tokens(service, body, name) for name in ("max_tokens", "max_completion_tokens"))
    params = read_sampling(service, body, options, max_tokens=new_limit or old_limit, logprobs=_read_logprobs(body))
    add_special_tokens = body.flag("add_special_tokens")
    continues = body.flag("continue_final_message")
    starts_turn = body.flag("add_generation_prompt", not continues)
    messages = body.take("messages")
    text = await service.render_chat(
        messages,
        template=body.text("chat_template"),
        variables=_read_template_variables(body),
        is_large=body.num_bytes > _INLINE_BYTES,
        add_generation_prompt=starts_turn,
        continue_final_message=continues,
        tools=_read_tools(body),
        documents=body.mappings("documents"),
    )
    service.unknown_fields.note(body)
    try:
        job = await service.admit(
            f"chatcmpl-{options.request_id}",
            [TextPrompt(prompt=text, cache_salt=options.cache_salt)],
            params,
            priority=options.priority,
            add_special_tokens=add_special_tokens,
            lora=options.lora,
        )
    except ValidationError as error:
        raise ValidationError(str(error), _CHAT_NAMES.get(error.param or "", error.param)) from None

    role = "assistant" if starts_turn else messages[-1]["role"]
    echoes = options.echo and messages[-1]["role"] == role
    echo = normalise_messages(messages[-1:], "string")[0]["content"] if echoes else ""
    return JobResponse(service, job, ChatReply(service, job, options, role, echo))


def _read_logprobs(body: Body) -> int | None:
    wanted, count = body.flag("logprobs"), body.integer("top_logprobs", -1) or 0
    if count and not wanted:
        raise ValidationError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return count if wanted else None


def _read_tools(body: Body) -> list[dict[str, Any]] | None:
    body.skip("parallel_tool_calls")
    tools = body.mappings("tools")
    for tool in tools or ():
        if not isinstance(function := tool.get("function"), dict) or not isinstance(function.get("name"), str):
            raise wrong("tools", "a list of functions with names", tool)
    if tools and body.take("tool_choice") is None:
        raise ValidationError(
            'With tools, tool_choice defaults to "auto", and Octavo does not parse tool calls yet; '
            'set it to "none" to pass the tools to the template alone.',
            "tool_choice",
        )
    return tools


def _read_template_variables(body: Body) -> dict[str, Any]:
    body.skip("include_reasoning")
    variables = body.mapping("chat_template_kwargs") or {}
    if (effort := body.text("reasoning_effort")) is None:
        return variables
    if effort not in REASONING_EFFORTS:
        raise wrong("reasoning_effort", f"one of {', '.join(REASONING_EFFORTS)}", effort)
    return {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, job: Job, options: Options, role: str, echo: str) -> None:
        super().__init__(service, job, options)
        self._role, self._echo = role, echo

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        return super().whole(outputs) | self._about_prompt(outputs[0])

    def whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        message: Json = {"role": self._role, "content": self._echo + sample.text}
        message |= {"reasoning": None, "reasoning_content": None, "refusal": None}
        return self._add_details({"index": index, "message": message, "token_ids": None}, sample)

    def opening_chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        choice = {"index": index, "delta": {"role": self._role, "content": ""}, "logprobs": None, "finish_reason": None}
        about_prompt = {key: value for key, value in self._about_prompt(output).items() if value is not None}
        return [{"choices": [choice], **about_prompt}]

    def chunk_choice(self, index: int, output: RequestOutput, sample: CompletionOutput, *, is_first: bool) -> Json:
        text = self._echo + sample.text if is_first else sample.text
        return self._add_details({"index": index, "delta": {"content": text}}, sample)

    def _about_prompt(self, output: RequestOutput) -> Json:
        token_ids = output.prompt_token_ids if self.options.return_token_ids else None
        return {"prompt_logprobs": spell_prompt_logprobs(output), "prompt_token_ids": token_ids}

    def _add_details(self, choice: Json, sample: CompletionOutput) -> Json:
        choice["logprobs"] = None if self.job.params.logprobs is None else self._logprobs(sample)
        choice["finish_reason"] = sample.finish_reason
        choice["stop_reason"] = sample.stop_reason
        if self.options.return_token_ids:
            choice["token_ids"] = sample.token_ids
        return choice

    def _logprobs(self, sample: CompletionOutput) -> Json:
        count = None if self.job.params.logprobs == -1 else self.job.params.logprobs
        content = []
        for token_id, position in zip(sample.token_ids, sample.logprobs or (), strict=True):
            top = [self._token(*item) for item in islice(position.items(), count)]
            content.append(self._token(token_id, position[token_id]) | {"top_logprobs": top})
        return {"content": content}

    def _token(self, token_id: int, entry: Logprob) -> Json:
        assert self.tokenizer is not None
        raw = list(self.tokenizer.token_bytes(token_id))
        return {"token": self.token_text(token_id, entry), "logprob": finite(entry.logprob), "bytes": raw}
