"""Works out, from a sequence's rule and history, how its next logits are to be changed."""

from dataclasses import dataclass

import numpy as np

from octavo.backends.base import Floats, Ints, LogitEdits
from octavo.core.bad_words import banned_next
from octavo.core.plan import Chunk, SamplingRule

NO_TOKENS: Ints = np.empty(0, np.int32)
NO_VALUES: Floats = np.empty(0, np.float32)


@dataclass(frozen=True)
class _Listed:
    """A rule's lists of tokens, as arrays."""

    biased: Ints
    """Sorted."""
    bias: Floats
    allowed: Ints | None


class ListedTokens:
    """Converts a request's lists once for all its samples in one step, whose rules hold the same objects."""

    def __init__(self) -> None:
        self._by_identity: dict[tuple[int, int], _Listed] = {}

    def of(self, rule: SamplingRule) -> _Listed:
        if (key := (id(rule.logit_bias), id(rule.allowed_token_ids))) not in self._by_identity:
            biased = sorted(rule.logit_bias)
            bias = np.array([rule.logit_bias[token_id] for token_id in biased], np.float32)
            allowed = None if rule.allowed_token_ids is None else np.array(rule.allowed_token_ids, np.int32)
            self._by_identity[key] = _Listed(np.array(biased, np.int32), bias, allowed)
        return self._by_identity[key]


def logit_edits(
    chunk: Chunk, listed_tokens: ListedTokens | None = None, *, with_penalties: bool = True
) -> LogitEdits | None:
    """The edits for the token at `chunk.end`, or None if there are none.

    A ban is a bias of -inf, which no later penalty can lift, so bad words need no step of their own after those.
    """
    rule = chunk.rule
    num_outputs = chunk.end - chunk.num_prompt_tokens
    banned = list(rule.stop_token_ids) if num_outputs < rule.min_tokens else []
    if rule.bad_words:
        banned += banned_next(rule.bad_words, chunk.token_ids, chunk.num_prompt_tokens, chunk.end)
    penalises_repeats = with_penalties and rule.repetition_penalty != 1
    penalises_output = with_penalties and num_outputs > 0 and bool(rule.frequency_penalty or rule.presence_penalty)
    if not (banned or rule.logit_bias or penalises_repeats or penalises_output or rule.allowed_token_ids is not None):
        return None if chunk.mask is None else mask_edits(chunk.mask)

    listed = (listed_tokens or ListedTokens()).of(rule)
    seen = _history(chunk, 0) if penalises_repeats else NO_TOKENS
    output = _history(chunk, chunk.num_prompt_tokens) if penalises_output else NO_TOKENS
    token_ids = _distinct(np.concatenate([listed.biased, np.array(banned, np.int32), seen, output]))

    bias = np.zeros(len(token_ids), np.float32)
    bias[token_ids.searchsorted(listed.biased)] = listed.bias
    bias[token_ids.searchsorted(banned)] = -np.inf
    repetition = np.ones(len(token_ids), np.float32)
    repetition[token_ids.searchsorted(seen)] = rule.repetition_penalty
    counts = np.bincount(token_ids.searchsorted(output), minlength=len(token_ids))
    penalty = (rule.frequency_penalty * counts + rule.presence_penalty * (counts > 0)).astype(np.float32)
    return LogitEdits(chunk.mask, listed.allowed, token_ids, bias, repetition, penalty)


def mask_edits(mask: bytes) -> LogitEdits:
    return LogitEdits(mask, None, NO_TOKENS, NO_VALUES, NO_VALUES, NO_VALUES)


def _history(chunk: Chunk, start: int) -> Ints:
    """Sorted, since searching for sorted values is several times quicker."""
    return np.sort(np.fromiter(chunk.token_ids[start : chunk.end], np.int32, chunk.end - start))


def _distinct(token_ids: Ints) -> Ints:
    ordered = np.sort(token_ids)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]
