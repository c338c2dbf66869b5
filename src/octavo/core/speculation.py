"""The settings of `--speculative-config`, checked without any knowledge of the models."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Literal, NoReturn, Self

from octavo.core.engine_info import DrafterInfo
from octavo.core.errors import OctavoError, SettingError

logger = logging.getLogger(__name__)

Method = Literal["ngram", "draft_model", "mtp", "eagle3"]
FLAG = "--speculative-config"
CONFIDENCE_STEPS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
"""A drafted token's grade is the number of these that its probability, under the drafter, exceeds."""

_METHODS: Mapping[str, Method] = {
    "ngram": "ngram",
    "[ngram]": "ngram",
    "ngram_gpu": "ngram",
    "draft_model": "draft_model",
    "eagle3": "eagle3",
    "mtp": "mtp",
    "deepseek_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
_USUAL_LENGTHS = {"ngram": 16, "draft_model": 8, "mtp": 3, "eagle3": 5}
_USUAL_LOOKUP = 8
_LIMITS = {
    "num_speculative_tokens": 63,
    "prompt_lookup_min": 1024,
    "prompt_lookup_max": 1024,
    "max_model_len": 2**31 - 1,
    "disable_by_batch_size": 2**31 - 1,
}
_TEXTS = ("method", "model", "revision", "quantization")
_WITH_MODEL = ("draft_model", "eagle3")
_ONLY_FOR = {
    "prompt_lookup_min": ("ngram",),
    "prompt_lookup_max": ("ngram",),
    "model": _WITH_MODEL,
    "revision": _WITH_MODEL,
    "quantization": _WITH_MODEL,
}
IGNORED_KEYS = {
    "a draft is accepted exactly when it equals the model's own token": (
        "acceptance_method",
        "rejection_sample_method",
        "draft_sample_method",
        "posterior_threshold",
        "posterior_alpha",
        "disable_logprobs",
    ),
    "the drafter runs on the model's ranks and kernels": (
        "draft_tensor_parallel_size",
        "enforce_eager",
        "attention_backend",
        "moe_backend",
        "code_revision",
        "disable_mqa_scorer",
        "disable_padded_drafter_batch",
        "use_local_argmax_reduction",
    ),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: Method
    num_speculative_tokens: int
    """The longest draft. Each step chooses its own lengths, up to this."""
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = _USUAL_LOOKUP
    max_model_len: int | None = None
    """Longer sequences go on without drafts."""
    disable_by_batch_size: int | None = None
    num_speculative_tokens_per_batch_size: tuple[tuple[int, int, int], ...] = ()
    """The longest draft for each range of batch sizes, as (first, last, length)."""

    @classmethod
    def read(cls, settings: Mapping[str, Any], model: str) -> Self | None:
        """None if `settings` ask for nothing. `model` is the one that is served."""
        given = {key: value for key, value in settings.items() if value is not None}
        if not given:
            return None
        given = {key: value for key, value in given.items() if _why_ignored(key) is None}
        _check_values(given, [one.name for one in fields(cls)])
        method = given["method"] = _choose_method(given)
        if method not in _WITH_MODEL and given.get("model") in (model, *_METHODS):
            del given["model"]
        for key, owners in _ONLY_FOR.items():
            if key in given and method not in owners:
                owner = " or ".join(owners)
                raise SettingError(f"{FLAG}.{key} belongs to the method {owner}, not {method}; remove it.")
        if method in _WITH_MODEL and not given.get("model"):
            raise SettingError(f"{FLAG} needs a model for the method {method}: a hub name or a folder.")
        given.setdefault("num_speculative_tokens", _USUAL_LENGTHS[method])
        shortest = given.get("prompt_lookup_min", 1)
        if given.setdefault("prompt_lookup_max", max(shortest, _USUAL_LOOKUP)) < shortest:
            _refuse("prompt_lookup_max", given["prompt_lookup_max"], f"at least prompt_lookup_min, {shortest}")
        ranges = _read_ranges(given.pop("num_speculative_tokens_per_batch_size", ()))
        return cls(**given, num_speculative_tokens_per_batch_size=ranges)

    def describe(self, drafter: DrafterInfo | None) -> str:
        source = f"by looking up the last {self.prompt_lookup_min} to {self.prompt_lookup_max} (ngram)"
        if drafter is not None:
            sizes = f"{drafter.num_parameters / 1e6:,.0f}M parameters, {drafter.weight_dtype}"
            source = f"from {self.model or 'the MTP layer'} ({sizes})"
        return f"up to {self.num_speculative_tokens} tokens a step, {source}"

    @property
    def lookahead(self) -> int:
        """The drafter's cache entry at a position depends on so many tokens after it."""
        return int(self.method in ("mtp", "eagle3"))

    def longest_draft(self, batch_size: int) -> int:
        if self.disable_by_batch_size is not None and batch_size >= self.disable_by_batch_size:
            return 0
        ranges = self.num_speculative_tokens_per_batch_size
        lengths = [length for first, _, length in ranges if first <= batch_size]  # A gap continues the range before it.
        return min([self.num_speculative_tokens, *lengths[-1:]])


def merge_shorthands(settings: object, method: str | None, model: str | None, tokens: int | None) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise SettingError(f"{FLAG} must be a JSON object, not {settings!r}.")
    merged = dict(settings or {})
    shorthands = (("method", "method", method), ("model", "model", model), ("tokens", "num_speculative_tokens", tokens))
    for name, key, value in shorthands:
        if value is not None:
            if merged.get(key) not in (None, value):
                raise SettingError(f"--spec-{name} and {FLAG}.{key} disagree; remove the first.")
            merged[key] = value
    return merged


def warn_of_ignored_keys(settings: Mapping[str, Any] | None) -> None:
    for key, value in (settings or {}).items():
        if value is not None and (reason := _why_ignored(key)):
            logger.warning("%s.%s has no effect, as %s.", FLAG, key, reason)


@contextmanager
def blaming_the_draft() -> Iterator[None]:
    """Errors about a model speak of "the model" and its flags, so say which one is meant."""
    try:
        yield
    except OctavoError as error:
        raise SettingError(f"The draft model of {FLAG} cannot be used. {error}") from error


def _why_ignored(key: str) -> str | None:
    return next((reason for reason, keys in IGNORED_KEYS.items() if key in keys), None)


def _check_values(given: Mapping[str, Any], keys: list[str]) -> None:
    for key, value in given.items():
        if key not in keys:
            raise SettingError(f"{FLAG} has no key {key!r}; its keys are {', '.join(keys)}.")
        if key in _TEXTS and not isinstance(value, str):
            _refuse(key, value, "text")
        if key in _LIMITS and not (type(value) is int and 1 <= value <= _LIMITS[key]):
            _refuse(key, value, f"a whole number from 1 to {_LIMITS[key]}")


def _choose_method(given: Mapping[str, Any]) -> Method:
    if "method" in given:
        if given["method"] not in _METHODS:
            _refuse("method", given["method"], "ngram, draft_model, eagle3 or mtp")
        return _METHODS[given["method"]]
    if "model" in given:
        is_eagle = "eagle3" in PurePosixPath(given["model"]).name.lower()
        return _METHODS.get(given["model"], "eagle3" if is_eagle else "draft_model")
    return "ngram" if given.keys() & {"prompt_lookup_min", "prompt_lookup_max"} else "mtp"


def _read_ranges(ranges: Any) -> tuple[tuple[int, int, int], ...]:
    key, expected = "num_speculative_tokens_per_batch_size", "a list of [first, last, length] with rising batch sizes"
    if not isinstance(ranges, list | tuple):
        _refuse(key, ranges, expected)
    previous = 0
    for entry in ranges:
        if not (isinstance(entry, list | tuple) and [type(number) for number in entry] == [int] * 3):
            _refuse(key, ranges, expected)
        if not (previous < entry[0] <= entry[1] and entry[2] >= 0):
            _refuse(key, ranges, expected)
        previous = entry[1]
    return tuple((first, last, length) for first, last, length in ranges)


def _refuse(key: str, value: object, expected: str) -> NoReturn:
    raise SettingError(f"{FLAG}.{key} must be {expected}, not {value!r}.")
