"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, field_validator
from starlette.requests import Request
from starlette.responses import Response

from octavo.api.constraints import is_constrained, prompt_ending
from octavo.api.inputs import PromptType, TextPrompt, TokensPrompt
from octavo.api.outputs import CompletionOutput, FlatLogprobs, RequestOutput
from octavo.api.request import start_detokenizer
from octavo.core import environment
from octavo.core.checks import check_list, wrong
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import SamplingParams
from octavo.core.structured_outputs import Reasoning
from octavo.server.http.body import Body
from octavo.server.http.json_writer import Json
from octavo.server.http.sending import JobResponse
from octavo.server.protocols.generation import GenerationRequest, check_within_context
from octavo.server.protocols.openai.logprobs import TextOffsets, as_flat, finite, format_prompt_logprobs, prompt_offsets
from octavo.server.protocols.openai.reply import OpenAIReply
from octavo.server.protocols.validation import Described, Hidden, Name, TokenIds, refused
from octavo.server.service import Job, Options, Service

DEFAULT_MAX_TOKENS = 16
_ONLY_IN_CHATS = refused("only a chat can hold pictures")


class CompletionRequest(GenerationRequest):
    prompt: Annotated[Any, Described(Name | TokenIds | list[Name] | list[TokenIds])]
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=0)
    logprobs: int | None = Field(None, ge=-1)
    add_special_tokens: bool = True

    tool_choice: Annotated[Hidden, refused("only a chat can call tools", "none")] = None
    mm_processor_kwargs: Annotated[Hidden, _ONLY_IN_CHATS] = None
    media_io_kwargs: Annotated[Hidden, _ONLY_IN_CHATS] = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _count_of_flag(cls, value: Any) -> Any:
        """Clients that share code between the two routes send chat's true and false."""
        return int(value) or None if isinstance(value, bool) else value


async def create_completion(service: Service, request: Request, body: Body[CompletionRequest]) -> Response:
    """Continue prompts."""
    fields = body.fields
    options = fields.options(service, request)
    prompts, params = await body.offload(_prompts_and_params, service, fields, options)
    job_id = f"cmpl-{options.request_id}"
    job = await service.admit(job_id, prompts, params, options, add_special_tokens=fields.add_special_tokens)
    return JobResponse(service, job, CompletionReply(service, job, options))


def _prompts_and_params(
    service: Service, fields: CompletionRequest, options: Options
) -> tuple[list[PromptType], SamplingParams]:
    prompts = _read_prompts(fields.prompt, options.cache_salt)
    if fields.max_tokens == 0 and not fields.echo:
        raise wrong("max_tokens", "at least 1 unless echo is true", 0)
    if "max_tokens" in fields.model_fields_set:
        check_within_context(service, "max_tokens", fields.max_tokens)
    params = fields.sampling_params(
        service,
        max_tokens=fields.max_tokens,
        logprobs=fields.logprobs,
        prompt_logprobs=fields.logprobs if fields.echo and fields.prompt_logprobs is None else None,
    )
    params.reasoning = _locate_reasoning(service, prompts, params)
    return prompts, params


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


def _locate_reasoning(service: Service, prompts: Sequence[Any], params: SamplingParams) -> Reasoning | None:
    """Nothing parses a completion, so its constraint makes room for reasoning only if the request shows that it expects
    some: by a prompt that opens it, or by a budget."""
    markers = service.parsers.reasoning_format
    tokenizer = service.tokenizer
    if markers is None or tokenizer is None or not is_constrained(params):
        return None
    endings = (prompt.get("prompt") or prompt_ending(tokenizer, prompt["prompt_token_ids"]) for prompt in prompts)
    opens = set(map(markers.opens, endings))
    if len(opens) > 1:
        raise ValidationError(f"With a constraint, every prompt or none must end with {markers.start}.", "prompt")
    is_open = opens.pop()
    return markers.starting(is_open=is_open) if is_open or params.thinking_token_budget is not None else None


class CompletionReply(OpenAIReply):
    whole_object = chunk_object = "text_completion"
    bytes_prefix = "bytes:"

    def __init__(self, service: Service, job: Job, options: Options) -> None:
        super().__init__(service, job, options)
        self._text_offsets: dict[int, TextOffsets] = {}
        self._prompt_logprobs: dict[str, FlatLogprobs] = {}
        """By request, as only a prompt's first output has them and each of its choices echoes them."""

    def whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        choice = self.chunk_choice(index, output, sample, is_first=True)
        return choice | {key: choice.get(key) for key in ("token_ids", "prompt_token_ids", "prompt_logprobs")}

    def chunk_choice(self, index: int, output: RequestOutput, sample: CompletionOutput, *, is_first: bool) -> Json:
        echo = self._prompt_text(output) if is_first and self.options.echo else None
        choice: Json = {
            "index": index,
            "text": sample.text if echo is None else echo + sample.text,
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if output.prompt_logprobs is not None:
            self._prompt_logprobs[output.request_id] = as_flat(output.prompt_logprobs)
            choice["prompt_logprobs"] = format_prompt_logprobs(output.prompt_logprobs)
        if self.job.params.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, output, sample, echo)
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

    def _logprobs(self, index: int, output: RequestOutput, sample: CompletionOutput, echo: str | None) -> Json:
        token_ids = sample.token_ids
        parts = [as_flat(sample.logprobs)]
        if echo is not None:
            token_ids = output.prompt_token_ids + token_ids
            parts = [self._prompt_logprobs[output.request_id], *parts]
        tops = (self.formatter.by_token(one) for part in parts for one in part.bare_positions())
        return {
            "text_offset": [0] * len(token_ids) if self.tokenizer is None else self._offsets(index, sample, echo),
            "tokens": list(map(self.formatter.token, token_ids)),
            "token_logprobs": [own and finite(own) for part in parts for own in part.own_logprobs()],
            "top_logprobs": tops if len(token_ids) > 1 else list(tops),
        }

    def _offsets(self, index: int, sample: CompletionOutput, echo: str | None) -> list[int]:
        assert self.tokenizer is not None
        prompt = self.job.prompts[index // self.job.params.n]
        if index not in self._text_offsets:
            detokenizer = start_detokenizer(self.tokenizer, prompt)
            self._text_offsets[index] = TextOffsets(self.tokenizer, detokenizer, len(echo or ""))
        offsets = [] if echo is None else prompt_offsets(self.tokenizer, prompt.token_ids, echo)
        return [*offsets, *map(self._text_offsets[index].add, sample.token_ids)]
