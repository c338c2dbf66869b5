"""Plans as they travel to ranks in other processes: only what has changed since the last ones.

A plan refers to whole token lists, block tables, rules and adapters. The encoder remembers what it has sent of each,
and the decoder rebuilds complete plans from its copies. This rests on the scheduler's lists being appended to or
replaced, and never edited. The encoder alone decides what both sides forget.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, cast

from octavo.core.adapter import Adapter
from octavo.core.plan import Chunk, ChunkResult, SamplingRule, StepPlan, StepResult

_USUAL = ("token_ids", "block_tables", "rule", "adapter", "num_prompt_tokens", "start", "end", "samples", "awaited")
_RARE = tuple(field.name for field in fields(Chunk) if field.name not in _USUAL)
_rare_values = attrgetter(*_RARE)
_NOTHING_RARE = _rare_values(Chunk((), 0, 0, 0, (), SamplingRule(), False))
_beside_token = attrgetter(*(field.name for field in fields(ChunkResult) if field.name != "token_id"))
_NOTHING_BESIDE = _beside_token(ChunkResult())

_Tail: TypeAlias = tuple[int, int, Sequence[int]]
"""Which of a sequence's lists has changed, how much of it to keep, and what follows."""
_Row: TypeAlias = tuple[
    int, list[_Tail], SamplingRule | None, str | None, int, int, int, bool, int | None, tuple[Any, ...] | None
]
"""A sequence's key, the tails of its tokens and tables, its rule if that is new, its adapter's digest, and the rest."""


def compact(result: StepResult) -> StepResult:
    """A result with nothing but a token travels as that token, which pickles far faster."""
    return StepResult([_bare_token(one) if isinstance(one, ChunkResult) else one for one in result.entries])


def _bare_token(result: ChunkResult) -> ChunkResult | int:
    return result.token_id if result.token_id is not None and _beside_token(result) == _NOTHING_BESIDE else result


class EncodedPlan(NamedTuple):
    empty_plan: StepPlan
    rows: list[_Row]
    growth: list[tuple[int, list[_Tail]]]
    """The keys and tails of the repeated sequences that have grown."""
    forgotten_keys: list[int]
    new_adapters: list[Adapter]
    forgotten_digests: list[str]


@dataclass(slots=True)
class _Sent:
    lists: list[Sequence[int] | None]
    """Held, so that no other list can get the `id` that serves as the key."""
    lengths: list[int]
    rule: SamplingRule | None = None

    def catch_up(self, lists: Sequence[Sequence[int]]) -> list[_Tail]:
        tails: list[_Tail] = []
        for index, now in enumerate(lists):
            is_same = now is self.lists[index]
            if not is_same or len(now) > self.lengths[index]:
                kept = self.lengths[index] if is_same else 0
                tails.append((index, kept, now[kept:]))
                self.lists[index], self.lengths[index] = now, len(now)
        return tails


class PlanEncoder:
    def __init__(self, patience: int, max_adapters: int) -> None:
        """A sequence is remembered for at least `patience` plans without it. `max_adapters` covers any one plan."""
        self._patience = patience
        self._max_adapters = max_adapters
        self._num_plans = 0
        self._recent: dict[int, _Sent] = {}
        self._older: dict[int, _Sent] = {}
        self._keys: list[int] = []
        """By place in the last plan that had any."""
        self._digests: dict[str, None] = {}
        """The least recently used first."""

    def encode(self, plan: StepPlan) -> EncodedPlan:
        empty_plan = copy.copy(plan)
        empty_plan.chunks = []
        rows = list(map(self._row, plan.chunks))
        if plan.repeated or rows:
            self._keys = [*map(self._keys.__getitem__, plan.repeated), *(row[0] for row in rows)]
        growth = [self._growth(self._keys[index]) for index in plan.grown]
        forgotten: list[int] = []
        self._num_plans += 1
        if self._num_plans % self._patience == 0:
            repeated = self._keys[: len(plan.repeated)]
            self._recent.update((key, self._older.pop(key)) for key in repeated if key in self._older)
            forgotten = list(self._older)
            self._older = self._recent
            self._recent = {}
        return EncodedPlan(empty_plan, rows, growth, forgotten, *self._turn_adapters(plan))

    def _row(self, chunk: Chunk) -> _Row:
        key = id(chunk.token_ids)
        lists = [chunk.token_ids, *chunk.block_tables]
        if (sent := self._recent.get(key)) is None:
            sent = self._recent[key] = self._older.pop(key, _Sent([None] * len(lists), [0] * len(lists)))
        tails = sent.catch_up(lists)
        rule = None if chunk.rule is sent.rule else chunk.rule
        sent.rule = chunk.rule
        digest, rare = chunk.adapter.digest if chunk.adapter else None, _rare_values(chunk)
        usual = chunk.num_prompt_tokens, chunk.start, chunk.end, chunk.samples, chunk.awaited
        return key, tails, rule, digest, *usual, None if rare == _NOTHING_RARE else rare

    def _growth(self, key: int) -> tuple[int, list[_Tail]]:
        sent = self._recent.get(key) or self._older[key]
        return key, sent.catch_up(cast(list[Sequence[int]], sent.lists))

    def _turn_adapters(self, plan: StepPlan) -> tuple[list[Adapter], list[str]]:
        used = {chunk.adapter.digest: chunk.adapter for chunk in plan.chunks if chunk.adapter}
        new = [adapter for digest, adapter in used.items() if digest not in self._digests]
        by_age = [*(digest for digest in self._digests if digest not in used), *used]
        self._digests = dict.fromkeys(by_age[-self._max_adapters :])
        return new, by_age[: -self._max_adapters]


class PlanDecoder:
    """Must see every plan of its encoder, in order. Its own lists, too, are appended to or replaced."""

    def __init__(self) -> None:
        self._lists: dict[int, list[list[int]]] = {}
        self._rules: dict[int, SamplingRule] = {}
        self._adapters: dict[str, Adapter] = {}

    def decode(self, encoded: EncodedPlan) -> StepPlan:
        for digest in encoded.forgotten_digests:
            del self._adapters[digest]
        self._adapters.update((adapter.digest, adapter) for adapter in encoded.new_adapters)
        for key in encoded.forgotten_keys:
            del self._lists[key], self._rules[key]
        for key, tails in encoded.growth:
            for index, _, values in tails:
                self._lists[key][index] += values
        plan = encoded.empty_plan
        plan.chunks = list(map(self._chunk, encoded.rows))
        return plan

    def _chunk(self, row: _Row) -> Chunk:
        key, tails, rule, digest, num_prompt_tokens, start, end, samples, awaited, rare = row
        if (lists := self._lists.get(key)) is None:
            lists = self._lists[key] = [[] for _ in tails]
        for index, kept, values in tails:
            if kept:
                lists[index] += values
            else:
                lists[index] = list(values)
        if rule is not None:
            self._rules[key] = rule
        chunk = Chunk(lists[0], num_prompt_tokens, start, end, lists[1:], self._rules[key], samples)
        chunk.awaited = awaited
        if digest is not None:
            chunk.adapter = self._adapters[digest]
        if rare is not None:
            for name, value in zip(_RARE, rare, strict=True):
                setattr(chunk, name, value)
        return chunk
