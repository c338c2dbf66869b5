"""How a request wants its tokens chosen. Every check that needs no model is made here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, Self

from octavo.core import environment
from octavo.core.checks import check_flag, check_integer, check_list, check_number, check_text, wrong
from octavo.core.errors import ValidationError
from octavo.core.structured_outputs import Reasoning, StructuredOutputsParams

MAX_PHRASE_LENGTH = 1024
"""Of a stop string or a bad word, each of which is matched against the output at every step."""
MAX_LISTED_TOKENS = 1024
MAX_BIAS = 100.0
MIN_TEMPERATURE = 0.01

_FLAGS = (
    "ignore_eos",
    "flat_logprobs",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)
_REFUSED = {
    "use_beam_search": "call LLM.beam_search with BeamSearchParams",
    "logits_processors": "no Python code runs inside a step; use logit_bias, allowed_token_ids or bad_words",
}


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new since the one before."""
    FINAL_ONLY = 2
    """There is one output, at the end."""


@dataclass
class SamplingParams:
    """vLLM's sampling parameters. A wrong value raises `ValidationError`, with the field's name as `param`."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 and -1 keep every token."""
    min_p: float = 0.0
    seed: int | None = None
    """Sample i uses seed + i. -1 means none."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """None fills the context, and 0 only scores the prompt."""
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each sampled one; -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None
    """Keep this many of the prompt's tokens; -1 keeps as many as leave room for one more."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that loses tokens, by default the left."""
    extra_args: dict[str, Any] | None = None
    """The caller's own notes, which Octavo never reads."""
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The old name. Its value moves to `structured_outputs`."""
    thinking_token_budget: int | None = None
    """The most tokens of reasoning; -1 means no limit."""
    reasoning: Reasoning | None = None
    """Where the output's reasoning lies, if it has any. Stop strings apply only after it."""
    kept_token_ids: list[int] | None = None
    """Special tokens that stay in the text despite `skip_special_tokens`, such as those that mark a tool call."""

    # Scripts written for vLLM pass these. They may only hold values that ask for nothing.
    best_of: int | None = None
    use_beam_search: bool = False
    logits_processors: Any = None

    flat_logprobs: bool = field(default=False, repr=False)
    """Give logprobs as `FlatLogprobs`, which take a small part of the memory of lists of dicts."""

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_token_lists()
        self._check_ending()
        self._check_reporting()
        self._check_constraints()
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise ValidationError(f"{name} is not supported: {reason}.", name)
        if self.best_of not in (None, self.n):
            raise ValidationError("best_of is not supported: ask for n samples with logprobs and choose.", "best_of")

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """None leaves a field at its default, except that `max_tokens=None` still fills the context."""
        return cls(**{name: value for name, value in values.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A copy with lists of its own. It is checked afresh, so a field that was assigned later is checked too."""
        return replace(self)

    def _check_distribution(self) -> None:
        self.n = check_integer("n", self.n, 1, environment.count("VLLM_MAX_N_SEQUENCES"))
        self.presence_penalty = check_number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check_number("repetition_penalty", self.repetition_penalty, 0, exclude_low=True)
        self.temperature = check_number("temperature", self.temperature, 0, 2)
        self.top_p = check_number("top_p", self.top_p, 0, 1, exclude_low=True)
        self.top_k = check_integer("top_k", self.top_k, -1)
        self.min_p = check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = check_integer("seed", self.seed, -(2**63), 2**63 - 1)
            self.seed = None if seed == -1 else seed
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, MIN_TEMPERATURE)

    def _check_token_lists(self) -> None:
        if self.logit_bias is not None:
            self.logit_bias = _check_logit_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _check_ids("allowed_token_ids", self.allowed_token_ids, MAX_LISTED_TOKENS)
            if not self.allowed_token_ids:
                raise ValidationError("allowed_token_ids is empty, which leaves no token.", "allowed_token_ids")
        if self.kept_token_ids is not None:
            self.kept_token_ids = _check_ids("kept_token_ids", self.kept_token_ids, MAX_LISTED_TOKENS)
        words = [] if self.bad_words is None else self.bad_words
        words = check_list("bad_words", words, environment.count("VLLM_MAX_NUM_BAD_WORDS"))
        self.bad_words = [check_text("bad_words", word, MAX_PHRASE_LENGTH) for word in words]

    def _check_ending(self) -> None:
        stop = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        stop = check_list("stop", stop, environment.count("VLLM_MAX_STOP_STRINGS"))
        self.stop = [check_text("stop", text, MAX_PHRASE_LENGTH) for text in stop]
        ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = _check_ids("stop_token_ids", ids, environment.count("VLLM_MAX_STOP_TOKEN_IDS"))
        self.min_tokens = check_integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = check_integer("max_tokens", self.max_tokens, 0)
            if self.min_tokens > self.max_tokens:
                raise wrong("min_tokens", "at most max_tokens", self.min_tokens)
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = check_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
            if self.truncate_prompt_tokens == 0:
                raise wrong("truncate_prompt_tokens", "-1 or at least 1", 0)
        if self.truncation_side not in (None, "left", "right"):
            raise wrong("truncation_side", "left or right", self.truncation_side)

    def _check_constraints(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            if not isinstance(value := getattr(self, name), StructuredOutputsParams | None):
                raise wrong(name, "a StructuredOutputsParams", value)
        if self.structured_outputs and self.guided_decoding:
            raise ValidationError("guided_decoding is the old name of structured_outputs; give one.", "guided_decoding")
        if wanted := self.structured_outputs or self.guided_decoding:
            self.structured_outputs, self.guided_decoding = replace(wanted), None
        if self.thinking_token_budget is not None:
            budget = check_integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if not isinstance(self.reasoning, Reasoning | None):
            raise wrong("reasoning", "a Reasoning", self.reasoning)

    def _check_reporting(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                # vLLM reads True as 1.
                setattr(self, name, check_integer(name, int(count) if isinstance(count, bool) else count, -1))
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise wrong("output_kind", "a RequestOutputKind", self.output_kind)
        if self.stop and not self.detokenize:
            raise ValidationError("stop strings need detokenize=True; use stop_token_ids without it.", "stop")


def _check_ids(param: str, ids: Any, max_length: int) -> list[int]:
    return [check_integer(param, token_id, 0) for token_id in check_list(param, ids, max_length)]


def _check_logit_bias(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise wrong("logit_bias", "a mapping from token ids to numbers", biases)
    checked = {}
    for key in check_list("logit_bias", biases.keys(), MAX_LISTED_TOKENS):
        try:
            token_id = int(key) if isinstance(key, str) else key  # JSON has only strings for keys.
        except ValueError:
            raise wrong("logit_bias", "keyed by token ids", key) from None
        bias = check_number("logit_bias", biases[key])
        checked[check_integer("logit_bias", token_id, 0)] = max(-MAX_BIAS, min(bias, MAX_BIAS))
    return checked
