"""Checking queries and documents for scoring. A cross-encoder reads each pair; an embedder reads each text once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from octavo.api.pooling_intake import CheckedBatch, CheckedInput, PoolingIntake, input_size
from octavo.api.pooling_outputs import ScoringRequestOutput
from octavo.core.checks import check_integer, check_text, check_unicode, wrong
from octavo.core.errors import InputTooLongError, ValidationError
from octavo.core.pooling import TemplateOptions
from octavo.core.pooling_params import PoolingParams
from octavo.text.framing import cut, share_room
from octavo.text.pooling_templates import QWEN3_RERANKER, is_score_template, render_pair

_Tokens = tuple[list[int], bool]
"""Some tokens, and whether they are all of their text."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    instruction: str | None = None
    """For a score template: what counts as a match."""
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    """With the one before: cut each text to this many tokens first. None and 0 leave it whole."""
    chat_template: str | None = None
    """A score template, in place of the model's."""
    cache_salt: str | None = None


class PairChecker:
    """One query goes with every document, or else each with the one at its index."""

    def __init__(
        self,
        intake: PoolingIntake,
        queries: Any,
        documents: Any,
        params: PoolingParams | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        options: ScoreOptions,
    ) -> None:
        model = intake.model
        if not model.can_score:
            raise ValidationError(
                f"Scores need an embedder or a classifier with one label, not {model.width}.", "model"
            )
        self._checker = intake.checker(params, "classify" if model.is_cross_encoder else "embed", tokenization_kwargs)
        self._tokenizer = intake.intake.require_tokenizer("queries")
        self._queries, self._documents = _as_texts("queries", queries), _as_texts("documents", documents)
        if len(self._queries) not in (1, len(self._documents)):
            raise ValidationError("Give one query, or as many as there are documents.", "queries")
        self._query_limit = check_integer("max_tokens_per_query", options.max_tokens_per_query or 0, 0)
        self._document_limit = check_integer("max_tokens_per_doc", options.max_tokens_per_doc or 0, 0)
        self._salt = options.cache_salt and check_text("cache_salt", options.cache_salt, 128)
        self._template = self._choose_template(intake, options.chat_template)
        is_own = self._template == self._tokenizer.chat_template
        self._template_options = (model.template_options if is_own else None) or TemplateOptions()
        self._instruction = self._checker.prompt or None
        if options.instruction is not None:
            if self._template is None:
                raise ValidationError("This model has no score template to put an instruction in.", "instruction")
            self._instruction = check_text("instruction", options.instruction)
        self._last_query: tuple[str, _Tokens] | None = None

    def __len__(self) -> int:
        """The inputs that the model reads."""
        return len(self._documents) + (0 if self._checker.model.is_cross_encoder else len(self._queries))

    def size_of(self, index: int) -> int:
        return sum(map(input_size, self._texts(index)))

    def new_batch(self, priority: int) -> CheckedBatch:
        batch = replace(self._checker.new_batch(priority), output_type=ScoringRequestOutput)
        if not self._checker.model.is_cross_encoder:
            count = len(self._queries)
            batch.pairs = [(index % count, count + index) for index in range(len(self._documents))]
        return batch

    def check(self, start: int, stop: int) -> list[CheckedInput]:
        checked = []
        for index in range(start, stop):
            try:
                checked.append(self._check_one(index))
            except ValidationError as error:
                error.add_note(f"This is about {self._describe(index)}.")
                raise
        return checked

    def _texts(self, index: int) -> Sequence[str]:
        count = len(self._queries)
        if self._checker.model.is_cross_encoder:
            return self._queries[index % count], self._documents[index]
        return [self._queries[index] if index < count else self._documents[index - count]]

    def _describe(self, index: int) -> str:
        if self._checker.model.is_cross_encoder:
            return f"the pair at index {index}"
        count = len(self._queries)
        return f"the query at index {index}" if index < count else f"the document at index {index - count}"

    def _check_one(self, index: int) -> CheckedInput:
        checker = self._checker
        texts = [check_unicode("documents", text) for text in self._texts(index)]
        if len(texts) == 1:
            limit = self._query_limit if index < len(self._queries) else self._document_limit
            return CheckedInput(self._check_text(texts[0], limit), checker.rule, self._salt)
        if self._template is not None:
            return CheckedInput(self._render(self._template, *texts), checker.rule, self._salt)
        frame = checker.frame
        (first, first_whole), (second, second_whole) = self._encode_pair(checker.prompt + texts[0], texts[1])
        is_whole = first_whole and second_whole
        if checker.keep is not None:
            if checker.keep < frame.pair_size + 2:
                raise wrong("truncate_prompt_tokens", f"at least {frame.pair_size + 2} for a pair", checker.keep)
            (first, second), is_whole = self._cut_pair(first, second, checker.keep - frame.pair_size), True
        token_ids, second_text = frame.join(first, second)
        rule = replace(checker.rule, second_text=second_text) if checker.model.has_token_types else checker.rule
        return CheckedInput(checker.accept(token_ids, is_whole), rule, self._salt)

    def _check_text(self, text: str, limit: int) -> list[int]:
        checker = self._checker
        if limit and checker.template_options:  # The limit is for the text, and must spare the template.
            text, limit = self._tokenizer.decode(self._encode(text, limit)[0]), 0
        return checker.complete(*self._encode(checker.prepare(text), limit))

    def _render(self, template: str, query: str, document: str) -> list[int]:
        """The template's end asks the question, so it is the texts that are cut, until the prompt fits."""
        checker, tokenizer = self._checker, self._tokenizer
        (first, first_whole), (second, second_whole) = self._encode_pair(query, document)
        if checker.keep is None and not (first_whole and second_whole):
            raise InputTooLongError(len(first) + len(second), checker.owner.context, is_exact=False)
        lengths = len(first), len(second)
        if checker.keep is not None:  # Or a huge query would be rendered with every document.
            first, second = self._cut_pair(first, second, checker.keep)
        if self._query_limit or len(first) < lengths[0]:
            query = tokenizer.decode(first)
        if self._document_limit or len(second) < lengths[1]:
            document = tokenizer.decode(second)
        while True:
            prompt = render_pair(tokenizer, template, self._template_options, query, document, self._instruction)
            token_ids = tokenizer.encode(prompt, add_special_tokens=False)
            if checker.keep is None or (excess := len(token_ids) - checker.keep) <= 0:
                return checker.accept(token_ids)
            if (room := len(first) + len(second) - excess) < 2:
                raise wrong("truncate_prompt_tokens", "more than the score template's own tokens", checker.keep)
            first, second = self._cut_pair(first, second, room)
            query, document = tokenizer.decode(first), tokenizer.decode(second)

    def _encode_pair(self, query: str, document: str) -> tuple[_Tokens, _Tokens]:
        if self._last_query is None or self._last_query[0] != query:
            self._last_query = query, self._encode(query, self._query_limit)
        return self._last_query[1], self._encode(document, self._document_limit)

    def _encode(self, text: str, limit: int) -> _Tokens:
        ((token_ids, is_whole),) = self._checker.encode([text])
        if 0 < limit < len(token_ids):
            return cut(token_ids, limit, keep_end=self._checker.keeps_end), True
        return token_ids, is_whole

    def _cut_pair(self, first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
        lengths, keep_end = share_room(len(first), len(second), room), self._checker.keeps_end
        return cut(first, lengths[0], keep_end=keep_end), cut(second, lengths[1], keep_end=keep_end)

    def _choose_template(self, intake: PoolingIntake, given: str | None) -> str | None:
        if not intake.model.is_cross_encoder:
            return None
        if given is not None:
            if not is_score_template(given):
                raise ValidationError('A score template must print the roles "query" and "document".', "chat_template")
            return given
        if is_score_template(own := self._tokenizer.chat_template) or intake.model.template_options:
            return own
        return QWEN3_RERANKER if intake.model.scores_tokens and intake.family == "qwen3" else None


def _as_texts(param: str, given: Any) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise wrong(param, "a string, or a list of them that is not empty", given)
    return texts
