"""Checking and tokenising a pooling request's inputs. What passes here cannot hurt the engine.

An input that is too long is refused, unless the request asks for truncation, which keeps its special tokens.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import length_hint
from typing import Any, NamedTuple

from octavo.api.intake import Intake, unpack_prompt
from octavo.api.offload import text_size
from octavo.api.pooling_outputs import ClassificationRequestOutput, EmbeddingRequestOutput, PoolingRequestOutput
from octavo.core.checks import check_flag, check_integer, check_unicode, wrong
from octavo.core.engine_info import EngineInfo
from octavo.core.errors import InputTooLongError, ValidationError
from octavo.core.pooling import PoolingInfo, PoolingRule, PoolingTask, TemplateOptions
from octavo.core.pooling_params import PoolingParams
from octavo.text.control_tokens import ChatPrompt
from octavo.text.framing import NO_FRAME, Frame, cut
from octavo.text.pooling_templates import render_text

_FIRST_SLICE_SIZE = 1 << 12
_SLICE_SIZE = 1 << 15
"""In characters. The first slice is about one step's worth, so that the arithmetic starts early."""
_OUTPUTS: dict[str, type[PoolingRequestOutput[Any]]] = {
    "embed": EmbeddingRequestOutput,
    "classify": ClassificationRequestOutput,
}
_FOREIGN_IDS = (
    "They may be another vocabulary's: send text, which for LangChain's OpenAIEmbeddings takes "
    "check_embedding_ctx_length=False."
)


class CheckedInput(NamedTuple):
    token_ids: list[int]
    rule: PoolingRule
    cache_salt: str | None = None


@dataclass(slots=True)
class CheckedBatch:
    """A request's inputs, ready to run."""

    output_type: type[PoolingRequestOutput[Any]]
    priority: int
    arrival_time: float
    inputs: list[CheckedInput] = field(default_factory=list)
    pairs: Sequence[tuple[int, int]] | None = None
    """For an embedder's scores: the two inputs whose cosine each output is."""

    @property
    def num_tokens(self) -> int:
        return sum(len(one.token_ids) for one in self.inputs)


class PoolingIntake:
    """Any thread may use it."""

    def __init__(self, intake: Intake, info: EngineInfo) -> None:
        self.intake = intake
        self.context = info.max_model_len
        self.vocab_size = info.model.vocab_size
        self.family = info.model.family
        self._model = info.model.pooling
        self._plain_checkers: dict[str | None, InputChecker] = {}

    @property
    def model(self) -> PoolingInfo:
        if self._model is None:
            raise ValidationError(
                "This model generates text. To embed, classify or score with it, load it with --convert embed or "
                "--convert classify; or load a model that was made for that.",
                "model",
            )
        return self._model

    @cached_property
    def frame(self) -> Frame:
        return self.intake.require_tokenizer("input").frame() if self.intake.has_tokenizer else NO_FRAME

    def checker(
        self, params: PoolingParams | None, task: PoolingTask | None, options: Mapping[str, Any] | None
    ) -> "InputChecker":
        """Check the parameters. A `task` must agree with theirs, and `options` are `tokenization_kwargs`."""
        if params is not None or options or not isinstance(task, str | None):
            return InputChecker(self, *_merge(params, task, options))
        if (checker := self._plain_checkers.get(task)) is None:
            checker = self._plain_checkers[task] = InputChecker(self, PoolingParams(task=task), True)
        return checker


class InputChecker:
    """For inputs with the same parameters."""

    def __init__(self, owner: PoolingIntake, params: PoolingParams, add_special_tokens: bool) -> None:
        self.owner = owner
        model = self.model = owner.model
        task = params.task or model.tasks[0]
        if task not in model.tasks:
            raise ValidationError(f"This model does {' and '.join(model.tasks)}, not {task}.", "task")
        self.task = task
        self.output_type = _OUTPUTS.get(task, PoolingRequestOutput)
        prompt_name = model.default_prompt_name if params.prompt_name is None else params.prompt_name
        self.prompt = self._find_prompt(prompt_name)
        self.template_options = self._find_template_options(prompt_name) if add_special_tokens else None
        self.frame = self._find_frame() if add_special_tokens else NO_FRAME
        self.keep = owner.context if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if self.keep is not None and not self.frame.size < self.keep <= owner.context:
            bounds = f"from {self.frame.size + 1} to the context length, {owner.context}"
            raise wrong("truncate_prompt_tokens", bounds, self.keep)
        self.keeps_end = params.truncation_side == "left"

        dimensions = model.dimensions if params.dimensions is None else params.dimensions
        if dimensions is not None and (fault := model.refuse_dimensions(dimensions)):
            raise ValidationError(fault, "dimensions")
        activates = model.use_activation if params.use_activation is None else params.use_activation
        skips_prompt = self.prompt and not (model.pools_prompt or self.template_options)
        self.rule = PoolingRule(
            pooling_type="ALL" if task.startswith("token_") else model.pooling_type,
            activation=model.activation if activates else "identity",
            # A cut is normalised on the host, whose last bits differ from the device's.
            dimensions=None if dimensions == model.width else dimensions,
            first_position=self._count_prompt_tokens() if skips_prompt else 0,
        )

    def new_batch(self, priority: int) -> CheckedBatch:
        return CheckedBatch(self.output_type, self.owner.intake.check_priority(priority), time.time())

    def check(self, prompts: Sequence[Any], first_index: int = 0) -> list[CheckedInput]:
        """The texts among them are tokenised together. An error names the input's index."""
        index = first_index
        try:
            unpacked = []
            for index, prompt in enumerate(prompts, first_index):  # noqa: B007
                text, token_ids, salt = unpack_prompt(prompt)
                unpacked.append((self.prepare(text or "") if token_ids is None else None, token_ids, salt))
            encoded = iter(self.encode([text for text, _, _ in unpacked if text is not None]))
            checked = []
            for index, (text, token_ids, salt) in enumerate(unpacked, first_index):  # noqa: B007
                ids = self._given_ids(token_ids) if text is None else self.complete(*next(encoded))
                checked.append(CheckedInput(ids, self.rule, salt))
        except ValidationError as error:
            error.add_note(f"This is about the input at index {index}.")
            raise
        return checked

    def encode(self, texts: list[str]) -> list[tuple[list[int], bool]]:
        """Without special tokens. Each comes with whether it is whole, as a huge text is read only so far."""
        if not texts:
            return []
        tokenizer = self.owner.intake.require_tokenizer("input")
        texts = [text.lower() for text in texts] if self.model.lower_case else texts
        return tokenizer.encode_each_enough(texts, self.owner.context, from_end=self.keeps_end)

    def accept(self, token_ids: list[int], is_whole: bool = True) -> list[int]:
        """The last checks on an input's final tokens."""
        owner = self.owner
        if len(token_ids) > owner.context or not is_whole:
            raise InputTooLongError(len(token_ids), owner.context, is_whole)
        if not token_ids:
            raise ValidationError("The input is empty.", "input")
        vocabulary = owner.intake.vocabulary
        try:
            return [vocabulary[token_id] for token_id in token_ids]
        except IndexError:
            raise ValidationError(
                f"The input has the token {max(token_ids)}, which the model lacks.", "input"
            ) from None

    def prepare(self, text: str) -> str:
        """With the prompt, and inside any template. A rendered chat has its own, and must keep its seams."""
        check_unicode("input", text)
        if isinstance(text, ChatPrompt):
            return text
        if self.template_options is None:
            return self.prompt + text
        tokenizer = self.owner.intake.require_tokenizer("input")
        return render_text(tokenizer, self.template_options, text, self.prompt or None)

    def complete(self, token_ids: list[int], is_whole: bool) -> list[int]:
        """An input's final tokens, from those of its prepared text."""
        if self.template_options is None:
            return self._framed(token_ids, is_whole)
        if self.keep is None or len(token_ids) <= self.keep:
            return self.accept(token_ids, is_whole)
        return self._framed(self.frame.strip(token_ids), is_whole)

    def _framed(self, token_ids: list[int], is_whole: bool) -> list[int]:
        frame = self.frame
        if self.keep is not None:
            token_ids, is_whole = cut(token_ids, self.keep - frame.size, keep_end=self.keeps_end), True
        return self.accept(frame.start + token_ids + frame.end, is_whole)

    def _given_ids(self, given: Any) -> list[int]:
        if len(given) > self.owner.context and self.keep is None:
            raise InputTooLongError(len(given), self.owner.context)
        token_ids = [i if type(i) is int else check_integer("input", i) for i in given]
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.owner.vocab_size:
            bounds = f"from 0 to {self.owner.vocab_size - 1}"
            raise ValidationError(f"The input's token ids must be {bounds}. {_FOREIGN_IDS}", "input")
        frame = self.frame
        if token_ids and not frame.holds(token_ids):
            raise ValidationError(
                f"The input's token ids lack this model's special tokens, {frame.start} before and {frame.end} after. "
                f"{_FOREIGN_IDS} To run them as they are, set add_special_tokens to false.",
                "input",
            )
        if self.prompt:
            raise ValidationError('A prompt goes only before text; send text, or set prompt_name to "".', "input")
        return self._framed(frame.strip(token_ids), True) if token_ids else self.accept([])

    def _find_prompt(self, name: str | None) -> str:
        prompts = self.model.prompts
        if not name:
            return ""
        if name not in prompts:
            raise wrong("prompt_name", f"one of the model's prompts ({', '.join(prompts) or 'it has none'})", name)
        return prompts[name]

    def _find_template_options(self, prompt_name: str | None) -> TemplateOptions | None:
        """A classifier's template is for pairs. sentence-transformers tells an embedder's which kind of text it has."""
        if (options := self.model.template_options) is None or self.model.labels:
            return None
        task = {"task": prompt_name} if prompt_name in ("query", "document") else {}
        return replace(options, variables={**task, **options.variables})

    def _find_frame(self) -> Frame:
        if self.template_options is None or not self.owner.intake.has_tokenizer:
            return self.owner.frame
        tokenizer = self.owner.intake.require_tokenizer("input")
        one, other = (tokenizer.encode(self.prepare(text), add_special_tokens=False) for text in ("a", "0 1"))
        return Frame.shared_by(one, other)

    def _count_prompt_tokens(self) -> int:
        return len(self.frame.start) + len(self.encode([self.prompt])[0][0])


def slice_inputs(count: int, size_of: Callable[[int], int]) -> Iterator[tuple[int, int, int]]:
    """Cuts a batch, so that its first inputs run while later ones are tokenised: each slice's start, stop and size."""
    start, size, limit = 0, 0, _FIRST_SLICE_SIZE
    for index in range(count):
        size += size_of(index)
        if size >= limit or index == count - 1:
            yield start, index + 1, size
            start, size, limit = index + 1, 0, min(2 * limit, _SLICE_SIZE)


def input_size(prompt: Any) -> int:
    """For `offload`. The prompt is unchecked, so may be anything."""
    if not isinstance(prompt, str) and isinstance(prompt, Mapping):
        prompt = prompt.get("prompt") if (ids := prompt.get("prompt_token_ids")) is None else ids
    return 16 + (text_size(prompt) if isinstance(prompt, str) else length_hint(prompt) // 4)


def _merge(
    params: PoolingParams | None, task: PoolingTask | None, options: Mapping[str, Any] | None
) -> tuple[PoolingParams, bool]:
    """A checked copy of the parameters with the task and the options' truncation, and whether to add special tokens."""
    if not isinstance(params := PoolingParams() if params is None else params, PoolingParams):
        raise wrong("pooling_params", "a PoolingParams", params)
    if task is not None and params.task not in (None, task):
        raise wrong("task", f"{task} here", params.task)
    given = {key: value for key, value in (options or {}).items() if value is not None}
    add_special_tokens = check_flag("add_special_tokens", given.pop("add_special_tokens", True))
    if given.keys() & {"truncation", "max_length"}:  # transformers' spelling
        length = given.pop("max_length", -1)
        given |= {"truncate_prompt_tokens": length} if check_flag("truncation", given.pop("truncation", True)) else {}
    if unknown := given.keys() - {"truncate_prompt_tokens", "truncation_side"}:
        expected = "made of add_special_tokens, truncate_prompt_tokens and truncation_side"
        raise wrong("tokenization_kwargs", expected, unknown.pop())
    return replace(params, task=task or params.task, **given), add_special_tokens
