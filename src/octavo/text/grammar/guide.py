"""Walks one sample through a compiled grammar."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.core.errors import ValidationError
from octavo.core.plan import SamplingRule
from octavo.text.grammar.masks import allow, allows, forbid

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_MESSAGE_CHARACTERS = 400


@dataclass(frozen=True)
class Grammar:
    """A grammar at its start. Requests share it, so its matcher is only ever copied."""

    matcher: "LLMatcher"
    first_mask: bytes
    may_be_empty: bool
    eos_token_ids: tuple[int, ...]
    """The tokens that llguidance allows where the output may end."""


class GrammarGuide:
    """The engine's `Guide`. Where the output may end, it allows the rule's stop tokens rather than llguidance's."""

    def __init__(self, grammar: Grammar, rule: SamplingRule) -> None:
        self._grammar = grammar
        self._rule = rule
        self._matcher: LLMatcher | None = None
        """Copied at the first token, so that samples in the queue hold none."""
        self._num_tokens = 0
        self._may_end = grammar.may_be_empty
        self.mask = grammar.first_mask
        if not self._set_mask(grammar.first_mask):
            raise ValidationError("it allows only the empty output.")

    def advance(self, token_id: int) -> bool:
        if not allows(self.mask, token_id):  # The sampler picks a token even if every one is banned.
            raise ValidationError("bad_words bans every token that the grammar allows next.")
        if self._may_end and token_id in self._rule.stop_token_ids:
            return True
        matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()
        self._num_tokens += 1
        matcher.consume_token(token_id)
        self._may_end = matcher.is_accepting()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValidationError(f"the grammar failed: {describe_error(matcher)}")
        return not self._set_mask(mask)

    def fork(self) -> "GrammarGuide":
        twin = copy.copy(self)
        twin._matcher = None if self._matcher is None else self._matcher.deep_copy()
        return twin

    def _set_mask(self, grammar_mask: bytes) -> bool:
        """Returns whether the output can go on. If it can neither go on nor end, this raises."""
        rule, mask = self._rule, bytearray(grammar_mask)
        if self._may_end:
            for token_id in self._grammar.eos_token_ids:
                forbid(mask, token_id)
        if self._num_tokens < rule.min_tokens:
            for token_id in rule.stop_token_ids:
                forbid(mask, token_id)
        if rule.allowed_token_ids is None:
            goes_on = mask != bytes(len(mask))
        else:
            goes_on = any(allows(mask, token_id) for token_id in rule.allowed_token_ids)
        if not (goes_on or self._may_end):
            limit = "" if rule.allowed_token_ids is None else " of allowed_token_ids"
            raise ValidationError(f"the grammar allows no token{limit} after {self._num_tokens} tokens of output.")
        if self._may_end and self._num_tokens >= rule.min_tokens:
            for token_id in rule.stop_token_ids:
                allow(mask, token_id)
        self.mask = bytes(mask)
        return goes_on


def describe_error(matcher: "LLMatcher") -> str:
    """In brief, since llguidance quotes the grammar, which may be huge."""
    message = matcher.get_error().replace("<non-verbose/>", "").strip()
    if message == "NoExtensionBias":
        return "no text can satisfy it."
    half = _MAX_MESSAGE_CHARACTERS // 2
    return message if len(message) <= _MAX_MESSAGE_CHARACTERS else f"{message[:half]} ... {message[-half:]}"
