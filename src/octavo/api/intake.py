"""Checking and tokenising a request. What passes here cannot hurt the engine, and checking changes nothing."""

import copy
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from octavo.api.constraints import Constraints, OpenPool, is_constrained, named_reasoning_format, prompt_ending
from octavo.api.generation_defaults import GenerationDefaults
from octavo.api.inputs import PromptType
from octavo.api.offload import text_size
from octavo.api.pictures import PICTURE_KEYS, PictureIntake, pictures_of
from octavo.api.sampling_rule import build_rule, check_in_vocabulary, rule_for_beams
from octavo.core.adapter import Adapter
from octavo.core.beam_params import BeamSampling
from octavo.core.checks import check_flag, check_integer, check_text, wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo
from octavo.core.errors import PromptTooLongError, ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.pictures import TileSpan
from octavo.core.plan import SamplingRule
from octavo.core.sampling_params import SamplingParams
from octavo.core.sequence import Guide
from octavo.core.structured_outputs import Reasoning, StructuredOutputsConfig
from octavo.media.processors.base import Picture
from octavo.text.grammar.pool import Grammar, GrammarPool
from octavo.text.output_text import StopStrings
from octavo.text.tokenizer import Tokenizer

MAX_CACHE_SALT_LENGTH = 128
_SLICE_SIZE = 1 << 16
_PICTURES_SIZE = 1 << 12
"""For `offload`, of checking the tokens of pictures that have been read."""


@dataclass(frozen=True)
class CheckedRequest:
    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    params: SamplingParams
    """A copy of the caller's. Prompts that were checked together share it, the rule and the stop strings."""
    rule: SamplingRule
    stop_strings: StopStrings | None
    max_tokens: int
    eos_token_id: int | None
    priority: int
    arrival_time: float
    pictures: Sequence[Picture] = ()
    tile_spans: tuple[TileSpan, ...] = ()
    make_guide: Callable[[], Guide] | None = None
    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        if self.tile_spans and self.adapter and self.adapter.changes_tower:
            raise ValidationError(
                f"The adapter {self.adapter.name!r} changes the vision tower, where Octavo applies none, so it takes "
                "no pictures; merge it into the model, or name the text modules to apply in --lora-target-modules.",
                "model",
            )


_GuideKey: TypeAlias = tuple[Reasoning | None, str | None]
"""Prompts that were checked together may differ in whether they open the reasoning, and in their salt."""


class PendingGuides:
    """Checked prompts whose grammars are being compiled."""

    def __init__(self, checked: list[CheckedRequest], constraints: Constraints | None) -> None:
        self._checked, self._constraints = checked, constraints
        self.keys: list[_GuideKey] = []
        """For each prompt, unless they need no guide."""
        self.begun: dict[_GuideKey, tuple[SamplingParams, Future[Grammar] | None]] = {}

    @property
    def futures(self) -> list[Future[Grammar]]:
        return [future for _, future in self.begun.values() if future is not None]

    def result(self) -> list[CheckedRequest]:
        """The prompts with their guides. This waits for the futures."""
        if not self.keys or self._constraints is None:
            return self._checked
        rule = self._checked[0].rule
        makers = {key: self._constraints.guide_maker(params, rule, one) for key, (params, one) in self.begun.items()}
        pairs = zip(self._checked, self.keys, strict=True)
        return [replace(one, params=self.begun[key][0], make_guide=makers[key]) for one, key in pairs]


class Intake:
    """Any thread may use it."""

    def __init__(
        self,
        args: EngineArgs,
        info: EngineInfo,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        open_pool: OpenPool = GrammarPool,
    ) -> None:
        self._args = args
        self._tokenizer = tokenizer
        self.has_tokenizer = tokenizer is not None
        self._tasks = info.model.tasks
        self._vocab_size = info.model.vocab_size
        self.vocabulary = list(range(self._vocab_size))
        """Each id's one int object. A list made of these takes 8 bytes a token, and one of fresh ints takes 40."""
        self._max_model_len = info.max_model_len
        self._max_tokens_cap = defaults.max_tokens_cap
        # Checkpoints disagree with themselves about EOS, so every id that any file names ends a sample.
        named = (*(() if tokenizer is None else tokenizer.end_token_ids), *defaults.eos_token_ids)
        eos_ids = [i for i in (*named, *info.model.eos_token_ids) if i is not None and 0 <= i < self._vocab_size]
        self._eos_token_ids = frozenset(eos_ids)
        self._main_eos_token_id = eos_ids[0] if eos_ids else None
        self.pictures = PictureIntake(args, info, tokenizer)
        self.reasoning_format = named_reasoning_format(args)
        config = StructuredOutputsConfig.read(args.structured_outputs_config)
        self._constraints: Constraints | None = None
        if tokenizer is not None:
            self._constraints = Constraints(config, tokenizer, self._vocab_size, eos_ids, open_pool=open_pool)

    def close(self) -> None:
        self.pictures.close()
        if self._constraints is not None:
            self._constraints.close()

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValidationError(f"Text in {param} needs a tokenizer, and --skip-tokenizer-init is set.", param)
        return self._tokenizer

    def check_priority(self, priority: int) -> int:
        if (priority := check_integer("priority", priority)) != 0 and self._args.scheduling_policy != "priority":
            raise wrong("priority", "0 without --scheduling-policy priority", priority)
        return priority

    def check(
        self, prompt: PromptType, params: SamplingParams, priority: int, tokenization_kwargs: Mapping[str, Any] | None
    ) -> CheckedRequest:
        return self.begin_guides([*self.check_prompts([prompt], params, priority, tokenization_kwargs)]).result()[0]

    def check_prompts(
        self,
        prompts: Sequence[PromptType],
        params: SamplingParams,
        priority: int,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> Iterator[CheckedRequest]:
        """Check the parameters once, and then each prompt on demand. The results must go through `begin_guides`."""
        if "generate" not in self._tasks:
            raise ValidationError(f"This model does {' and '.join(self._tasks)}, and generates no text.", "model")
        arrival_time = time.time()
        params, add_special_tokens = _merge_tokenization(params, tokenization_kwargs)
        for name in ("stop", "bad_words", "structured_outputs", "thinking_token_budget"):
            if getattr(params, name) not in (None, []):
                self.require_tokenizer(name)
        priority = self.check_priority(priority)
        rule = build_rule(
            params,
            vocab_size=self._vocab_size,
            eos_token_ids=self._eos_token_ids,
            max_logprobs=self._args.max_logprobs,
            tokenizer=self._tokenizer,
        )
        if isinstance(params, BeamSampling):
            rule = rule_for_beams(rule, params.n, self._vocab_size, self._args.logprobs_mode)
        stop_strings = StopStrings(params.stop) if params.stop else None
        eos_token_id = None if params.ignore_eos else self._main_eos_token_id
        for prompt in prompts:
            text, given_ids, salt = unpack_prompt(prompt, PICTURE_KEYS)
            if pictures := self.pictures.read(*pictures_of(prompt)):
                token_ids, spans = self._tokens_with_pictures(text, given_ids, pictures, params, add_special_tokens)
            else:
                token_ids, spans = self._prompt_token_ids(text, given_ids, params, add_special_tokens), ()
            limits = (params.max_tokens, self._max_tokens_cap, self._max_model_len - len(token_ids))
            max_tokens = min(limit for limit in limits if limit is not None)
            yield CheckedRequest(
                text,
                token_ids,
                salt,
                params,
                rule,
                stop_strings,
                max_tokens,
                eos_token_id,
                priority,
                arrival_time,
                pictures,
                spans,
            )

    def begin_guides(self, checked: list[CheckedRequest]) -> PendingGuides:
        """Begin to compile the constraint of prompts that were checked together."""
        pending = PendingGuides(checked, self._constraints)
        if not checked or self._constraints is None or not is_constrained(checked[0].params):
            return pending
        for one in checked:
            reasoning = one.params.reasoning
            if reasoning is None and self.reasoning_format and self._tokenizer:
                reasoning = self.reasoning_format.locate(prompt_ending(self._tokenizer, one.token_ids), {}, None)
            pending.keys.append(key := (reasoning, one.cache_salt))
            if key not in pending.begun:
                params = copy.copy(one.params)
                params.reasoning = reasoning
                if self.reasoning_format and reasoning is None:  # No reasoning keeps any budget.
                    params.thinking_token_budget = None
                pending.begun[key] = params, self._constraints.compile(params, one.rule, one.cache_salt)
        return pending

    def _tokens_with_pictures(
        self,
        text: str | None,
        given_ids: Any,
        pictures: Sequence[Picture],
        params: SamplingParams,
        add_special_tokens: bool,
    ) -> tuple[list[int], tuple[TileSpan, ...]]:
        prompt = (text or "") if given_ids is None else [check_integer("prompt", i) for i in given_ids]
        if isinstance(prompt, str):  # An enormous text must not be tokenised whole.
            some, is_all = self.require_tokenizer("prompt").encode_enough(
                prompt, self._max_model_len, from_end=True, add_special_tokens=False
            )
            if not is_all:
                raise PromptTooLongError(len(some), self._max_model_len, is_exact=False)
        whole, spans = self.pictures.tokenise(prompt, pictures, "prompt", add_special_tokens=add_special_tokens)
        token_ids = self._prompt_token_ids(None, whole, params, add_special_tokens)
        num_cut = 0 if params.truncation_side == "right" else len(whole) - len(token_ids)
        if spans[0].start < num_cut or spans[-1].stop > num_cut + len(token_ids):
            message = "truncate_prompt_tokens would cut into a picture; leave pictures out, or keep more tokens."
            raise ValidationError(message, "truncate_prompt_tokens")
        return token_ids, tuple(span._replace(start=span.start - num_cut) for span in spans)

    def _prompt_token_ids(
        self, text: str | None, given_ids: Any, params: SamplingParams, add_special_tokens: bool
    ) -> list[int]:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = self._max_model_len - 1
        elif keep is not None and keep > self._max_model_len:
            raise wrong("truncate_prompt_tokens", f"at most the context length, {self._max_model_len}", keep)
        from_end = params.truncation_side != "right"

        token_ids, whole = given_ids, True
        if given_ids is None:
            token_ids, whole = self.require_tokenizer("prompt").encode_enough(
                text or "", self._max_model_len, from_end=from_end, add_special_tokens=add_special_tokens
            )
        if keep is not None:
            token_ids, whole = token_ids[-keep:] if from_end else token_ids[:keep], True
        # A tokenizer that adds BOS gives a token even for no text.
        if len(token_ids) == 0 or (given_ids is None and not text):
            raise ValidationError("The prompt is empty.", "prompt")
        if len(token_ids) >= self._max_model_len:
            raise PromptTooLongError(len(token_ids), self._max_model_len, whole)
        checked = [i if type(i) is int else check_integer("prompt", i) for i in token_ids]
        check_in_vocabulary("prompt", (min(checked), max(checked)), self._vocab_size)
        return [self.vocabulary[token_id] for token_id in checked]


def slice_checks(prompts: Sequence[Any], params: Any) -> Iterator[tuple[int, int]]:
    """Cuts the checking of a batch into slices, so that it takes turns with other requests and can be given up.

    Gives each slice's number of prompts, and its size for `offload`. The arguments are unchecked, so may be anything.
    """
    count = size = 0
    if isinstance(words := getattr(params, "bad_words", None), list):
        size += sum(64 + 2 * text_size(word) for word in words if isinstance(word, str))
    for prompt in prompts:
        if isinstance(prompt, Mapping):
            size += _PICTURES_SIZE * ("multi_modal_data" in prompt)
            prompt = prompt.get("prompt") if (ids := prompt.get("prompt_token_ids")) is None else ids
        size += 16 + (text_size(prompt) if isinstance(prompt, str) else operator.length_hint(prompt) // 4)
        count += 1
        if size > _SLICE_SIZE:
            yield count, size
            count = size = 0
    if count:
        yield count, size


def _merge_tokenization(params: SamplingParams, options: Mapping[str, Any] | None) -> tuple[SamplingParams, bool]:
    """A checked copy of the parameters with the options' truncation, and whether to add special tokens."""
    if not isinstance(params, SamplingParams):
        raise wrong("sampling_params", "a SamplingParams", params)
    truncation = dict(options or {})
    add_special_tokens = check_flag("add_special_tokens", truncation.pop("add_special_tokens", True))
    if unknown := truncation.keys() - {"truncate_prompt_tokens", "truncation_side"}:
        expected = "made of add_special_tokens, truncate_prompt_tokens and truncation_side"
        raise wrong("tokenization_kwargs", expected, unknown.pop())
    return replace(params, **{key: value for key, value in truncation.items() if value is not None}), add_special_tokens


def unpack_prompt(prompt: Any, other_keys: Sequence[str] = ()) -> tuple[str | None, Any, str | None]:
    """The prompt's text, its ids, which may be a list or an array, and its cache salt."""
    if isinstance(prompt, str):
        return prompt, None, None
    fields = prompt if isinstance(prompt, Mapping) else {"prompt_token_ids": prompt}
    for name, value in fields.items():
        empty = value is None or (isinstance(value, dict) and not value)
        if name not in (known := ("prompt", "prompt_token_ids", *other_keys, "cache_salt")) and not empty:
            raise ValidationError(f"A prompt may hold {', '.join(known[:-1])} and cache_salt, not {name}.", str(name))
    text, token_ids, cache_salt = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("cache_salt")
    ids_are_listed = isinstance(token_ids, list | tuple | range) or getattr(token_ids, "ndim", None) == 1
    if not isinstance(text, str | None) or not (text is not None if token_ids is None else ids_are_listed):
        raise wrong("prompt", "a string or a list of token ids", prompt)
    if cache_salt is not None:
        check_text("cache_salt", cache_salt, MAX_CACHE_SALT_LENGTH)
    return text, token_ids, cache_salt
