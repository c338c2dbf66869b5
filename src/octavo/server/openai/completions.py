"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from octavo.api.inputs import PromptType, TextPrompt, TokensPrompt
from octavo.api.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from octavo.core import environment
from octavo.core.checks import check_list, wrong
from octavo.server.body import read_body
from octavo.server.openai.fields import Options, read_max_tokens, read_options, read_sampling
from octavo.server.openai.reply import Json, OpenAIReply, finite, spell_prompt_logprobs
from octavo.server.openai.structured import locate_raw_reasoning
from octavo.server.responses import JobResponse
from octavo.server.service import Job, Service

DEFAULT_MAX_TOKENS = 16


async def create_completion(service: Service, request: Request) -> Response:
    body = await read_body(request)
    options = read_options(service, body, request.headers)
    if (tool_choice := body.take("tool_choice", "none")) != "none":
        raise wrong("tool_choice", "none, as only a chat can call tools", tool_choice)
    prompts = _read_prompts(body.take("prompt"), options.cache_salt)
    max_tokens = read_max_tokens(service, body, "max_tokens", least=0 if options.echo else 1)
    logprobs = body.take("logprobs")
    # Clients that share code between the two routes send chat's true and false.
    logprobs = int(logprobs) or None if isinstance(logprobs, bool) else body.integer("logprobs", -1)
    params = read_sampling(
        service,
        body,
        options,
        max_tokens=DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens,
        logprobs=logprobs,
        default_prompt_logprobs=logprobs if options.echo else None,
    )
    params.reasoning = locate_raw_reasoning(service, prompts, params)
    add_special_tokens = body.flag("add_special_tokens", True)
    service.unknown_fields.note(body)
    job = await service.admit(
        f"cmpl-{options.request_id}",
        prompts,
        params,
        priority=options.priority,
        add_special_tokens=add_special_tokens,
        lora=options.lora,
        replica=options.replica,
    )
    return JobResponse(service, job, CompletionReply(service, job, options))


def _read_prompts(prompt: Any, cache_salt: str | None) -> list[PromptType]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[PromptType] = []
    for one in check_list("prompt", prompt, environment.count("VLLM_MAX_COMPLETION_PROMPTS")) if is_batch else [prompt]:
        if not isinstance(one, str | list) or not one:
            raise wrong("prompt", "a string, a list of token ids, or a list of either, and not empty", one)
        if isinstance(one, str):
            prompts.append(TextPrompt(prompt=one, cache_salt=cache_salt))
        else:
            prompts.append(TokensPrompt(prompt_token_ids=one, cache_salt=cache_salt))
    return prompts


class CompletionReply(OpenAIReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, job: Job, options: Options) -> None:
        super().__init__(service, job, options)
        self._text_offsets: Counter[int] = Counter()
        self._prompt_logprobs: dict[str, Sequence[PositionLogprobs | None]] = {}
        """By request, as only a prompt's first output has them and each of its choices echoes them."""

    def whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        choice = self.chunk_choice(index, output, sample, is_first=True)
        return choice | {key: choice.get(key) for key in ("token_ids", "prompt_token_ids", "prompt_logprobs")}

    def chunk_choice(self, index: int, output: RequestOutput, sample: CompletionOutput, *, is_first: bool) -> Json:
        echoes = is_first and self.options.echo
        choice: Json = {
            "index": index,
            "text": self._prompt_text(output) + sample.text if echoes else sample.text,
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if output.prompt_logprobs is not None:
            self._prompt_logprobs[output.request_id] = output.prompt_logprobs
            choice["prompt_logprobs"] = spell_prompt_logprobs(output)
        if self.job.params.logprobs is not None:
            token_ids = sample.token_ids
            positions: Sequence[PositionLogprobs | None] = sample.logprobs or ()
            if echoes:
                token_ids = output.prompt_token_ids + token_ids
                positions = [*self._prompt_logprobs[output.request_id], *positions]
            choice["logprobs"] = self._logprobs(index, token_ids, positions)
        if self.options.return_token_ids:
            choice["token_ids"] = sample.token_ids
            if is_first:
                choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None and self.job.params.truncate_prompt_tokens is None:
            return output.prompt
        if self.tokenizer is None:
            return ""
        return self.tokenizer.decode(output.prompt_token_ids)

    def _logprobs(self, index: int, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None]) -> Json:
        result: Json = {"text_offset": [], "tokens": [], "token_logprobs": [], "top_logprobs": []}
        for token_id, position in zip(token_ids, positions, strict=True):
            own = position[token_id] if position else None
            text = self.token_text(token_id, own)
            result["text_offset"].append(self._text_offsets[index])
            result["tokens"].append(text)
            result["token_logprobs"].append(own and finite(own.logprob))
            result["top_logprobs"].append(position and self._top(position))
            self._text_offsets[index] += len(text)
        return result

    def _top(self, position: PositionLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, entry in position.items():
            # Parts of characters all read U+FFFD; the position's own token comes first, and keeps the key.
            top.setdefault(self.token_text(token_id, entry), finite(entry.logprob))
        return top
