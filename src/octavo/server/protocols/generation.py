"""The fields that every protocol takes: OpenAI's for sampling, and vLLM's extensions."""

import dataclasses
import hashlib
import secrets
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field
from starlette.datastructures import Headers
from starlette.requests import Request

from octavo.api.intake import MAX_CACHE_SALT_LENGTH
from octavo.api.pictures import PictureOptions
from octavo.core.beam_params import NEUTRAL_PENALTIES, BeamSampling
from octavo.core.checks import check_text, wrong
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.structured_outputs import KINDS, StructuredOutputsParams
from octavo.server.chat.tools import MAX_NAME_LENGTH
from octavo.server.http.access import tenant_of
from octavo.server.http.json_writer import Json
from octavo.server.http.middleware import FALLBACK_ID
from octavo.server.protocols.validation import (
    Described,
    Fields,
    Hidden,
    Name,
    Object,
    Shaped,
    TokenIds,
    refused,
)
from octavo.server.service import Options, Placement, Service
from octavo.text.messages import REASONING_EFFORTS

MAX_REQUEST_ID_LENGTH = 256

if TYPE_CHECKING:
    Effort = str
else:
    Effort = Literal[REASONING_EFFORTS]
ToolName = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]

_STRUCTURED_KEYS = tuple(field.name for field in dataclasses.fields(StructuredOutputsParams) if not field.kw_only)
_TEXT_ONLY = refused("Octavo takes no sound or embeddings, and gives only text", ["text"])
_OLD_TOOLS = refused("tools and tool_choice have replaced it", "none")
_NO_EXTENSION = refused("Octavo lacks this extension")


class ModelChoice(Fields):
    model: str | None = None


class SaltedRequest(ModelChoice):
    cache_salt: Name | None = Field(None, max_length=MAX_CACHE_SALT_LENGTH)

    def tenant_salt(self, service: Service, request: Request) -> str | None:
        """Every salt is hashed with its tenant, so no salt that a client chooses leads to another key's caches.

        It takes the key and not its index, since caches on disk outlive a change of keys.
        """
        if (tenant := tenant_of(service.args, request.headers)) is None:
            return self.cache_salt
        return hashlib.sha256(ascii((service.args.api_key[tenant], self.cache_salt or "")).encode()).hexdigest()


class TemplateFields(SaltedRequest):
    chat_template_kwargs: Object | None = None
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None

    def picture_options(self, service: Service, request: Request, param: str) -> PictureOptions:
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(self, name) and not service.args.trust_request_mm_kwargs:
                message = f"{name} is refused unless the server is started with --trust-request-mm-kwargs."
                raise ValidationError(message, name)
        return PictureOptions(param, self.tenant_salt(service, request), self.mm_processor_kwargs, self.media_io_kwargs)

    def template_variables(self, effort: str | None, thinks: bool | None = None) -> Json:
        """`chat_template_kwargs`, with the protocol's own switches for reasoning."""
        variables = self.chat_template_kwargs or {}
        if thinks is not None:
            variables = {"thinking": thinks, "enable_thinking": thinks, **variables}
        if effort is None:
            return variables
        return {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}


class SamplingFields(Fields):
    """Those that go to `SamplingParams` under their own names. An absent one has the model's default."""

    n: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    logit_bias: Annotated[Any, Described(dict[Annotated[str, Field(pattern="^[0-9]+$")], float])] = None
    allowed_token_ids: Annotated[Any, Described(TokenIds)] = None
    bad_words: Annotated[Any, Described(list[Name])] = None
    stop: Annotated[Any, Described(Name | list[Name])] = None
    stop_token_ids: Annotated[Any, Described(TokenIds)] = None
    min_tokens: int | None = Field(None, ge=0)
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: int | None = Field(None, ge=-1)
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None


_SAMPLING_NAMES = frozenset(SamplingFields.model_fields)


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class NamedSchema(Fields):
    name: str
    json_schema: Object = Field(alias="schema")


class NamedSchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuralTagFormat(Fields):
    type: Literal["structural_tag"]


class ConstraintFields(Fields):
    """The ways to constrain the output. `StructuredOutputsParams` checks the constraint."""

    response_format: Annotated[Json, Shaped(by_type=(PlainFormat, NamedSchemaFormat, StructuralTagFormat))] | None = (
        None
    )
    structured_outputs: Annotated[Any, Described(StructuredOutputsParams)] = None
    guided_json: Annotated[Any, Described(Json | str)] = None
    guided_regex: str | None = None
    guided_choice: Annotated[Any, Described(list[str])] = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: Hidden = None
    structural_tag: Annotated[Any, Described(Json | str)] = None

    def constraint(self) -> StructuredOutputsParams | None:
        """At most one field may give a constraint. The options in `structured_outputs` apply to whichever does."""
        options = self._structured_options()
        by_field = {
            "structured_outputs": {kind: options.pop(kind) for kind in KINDS if kind in options},
            "response_format": self._format_constraint(),
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar},
            "structural_tag": {"structural_tag": self.structural_tag},
        }
        given = [name for name, constraint in by_field.items() if constraint and name in self.model_fields_set]
        if len(given) == 2 and by_field["response_format"] == {"json_object": True}:
            # Clients add JSON mode to a schema that they send in vLLM's own fields.
            given = [name for name in given if "json" in by_field[name]] or given
        if len(given) > 1:
            raise ValidationError(f"{given[0]} and {given[1]} both constrain the output; send only one.", given[1])
        return StructuredOutputsParams(**by_field[given[0]], **options, param=given[0]) if given else None

    def _structured_options(self) -> Json:
        if not isinstance(self.structured_outputs, dict | None):
            raise wrong("structured_outputs", "an object", self.structured_outputs)
        options = {key: value for key, value in (self.structured_outputs or {}).items() if value is not None}
        if unknown := [key for key in options if key not in _STRUCTURED_KEYS]:
            raise wrong("structured_outputs", f"made of {', '.join(_STRUCTURED_KEYS)}", unknown[0])
        if options.get("json_object") is False:
            del options["json_object"]
        if self.guided_whitespace_pattern is not None:
            options.setdefault("whitespace_pattern", self.guided_whitespace_pattern)
        return options

    def _format_constraint(self) -> Json:
        match self.response_format:
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                return {"json": schema}
            case {"type": "structural_tag"}:
                return {"structural_tag": self.response_format}
        return {}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class QueuedRequest(SaltedRequest):
    """The fields of any request that the engine runs."""

    request_id: str | None = None
    priority: int = 0
    user: Hidden = None

    def placement(self, service: Service, request: Request) -> Placement:
        headers = request.headers
        lora = service.find_model(self.model)
        request_id = headers.get("x-request-id") or self.request_id or headers.get(FALLBACK_ID) or secrets.token_hex(8)
        priority = _integer_header(headers, "X-Vllm-Priority", "priority")
        return Placement(
            lora=lora,
            request_id=check_text("request_id", request_id, MAX_REQUEST_ID_LENGTH),
            priority=self.priority if priority is None else priority,
            replica=_integer_header(headers, "X-Data-Parallel-Rank", "data_parallel_rank"),
            cache_salt=self.tenant_salt(service, request),
            wait_for_disconnect=request.receive,  # The body has been read, so no other message is left.
        )


class GenerationRequest(QueuedRequest, ConstraintFields, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0

    functions: Annotated[Hidden, _OLD_TOOLS] = None
    function_call: Annotated[Hidden, _OLD_TOOLS] = None
    suffix: Annotated[Hidden, refused("Octavo does not fill in the middle")] = None
    prompt_embeds: Annotated[Hidden, _TEXT_ONLY] = None
    modalities: Annotated[Hidden, _TEXT_ONLY] = None
    audio: Annotated[Hidden, _TEXT_ONLY] = None
    logprob_token_ids: Annotated[Hidden, _NO_EXTENSION] = None
    repetition_detection: Annotated[Hidden, _NO_EXTENSION] = None
    kv_transfer_params: Annotated[Hidden, _NO_EXTENSION] = None
    vllm_xargs: Annotated[Hidden, _NO_EXTENSION] = None

    def options(self, service: Service, request: Request) -> Options:
        placement = self.placement(service, request)
        usage = self.stream_options
        if usage and usage.model_fields_set and not self.stream:
            raise ValidationError("stream_options needs stream to be true.", "stream_options")
        forces_usage = service.args.enable_force_include_usage
        as_ids = self.return_tokens_as_token_ids
        return Options(
            **vars(placement),
            stream=self.stream,
            echo=self.echo,
            usage_at_end=forces_usage or bool(usage and usage.include_usage),
            usage_in_chunks=forces_usage or bool(usage and usage.include_usage and usage.continuous_usage_stats),
            return_token_ids=self.return_token_ids,
            tokens_as_ids=service.args.return_tokens_as_token_ids if as_ids is None else as_ids,
        )

    def sampling_params(self, service: Service, **own: Any) -> SamplingParams:
        """The model's defaults, then the shared fields, then those of `own` that are not None.

        `own` has the parameters that each protocol names in its own way, such as `max_tokens`.
        """
        if self.prompt_logprobs and self.stream:
            raise ValidationError("prompt_logprobs is not available when stream is true.", "prompt_logprobs")
        values: Json = {"max_tokens": None, **service.llm.generation_defaults.sampling}
        if self.use_beam_search:  # The model's default penalties are for sampling.
            values |= NEUTRAL_PENALTIES | {"length_penalty": self.length_penalty}
        values |= {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        values["structured_outputs"] = self.constraint()
        values["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        kind = BeamSampling if self.use_beam_search else SamplingParams
        return kind(**values | {name: value for name, value in own.items() if value is not None})


def check_within_context(service: Service, param: str, count: int | None) -> int | None:
    if count is not None and count > (limit := service.llm.info.max_model_len):
        raise wrong(param, f"at most {limit}, as this model's maximum context length is {limit} tokens", count)
    return count


def _integer_header(headers: Headers, name: str, param: str) -> int | None:
    text = headers.get(name)
    try:
        return None if text is None else int(text)
    except ValueError:
        raise wrong(param, f"an integer in the {name} header", text) from None
