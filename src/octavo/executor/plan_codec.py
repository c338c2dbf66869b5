"""Plans as they travel to ranks in other processes: only what has changed since the last ones.

A plan refers to whole token lists, block tables, rules and adapters. The encoder remembers what it has sent of each,
and the decoder rebuilds complete plans from its copies. This rests on the scheduler's lists being appended to or
replaced, and never edited. The encoder alone decides what both sides forget.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from octavo.core.adapter import Adapter
from octavo.core.plan import Chunk, SamplingRule, StepPlan

_SHARED = ("token_ids", "block_tables", "rule", "adapter")
_PLAIN = tuple(field.name for field in fields(Chunk) if field.name not in _SHARED)
_plain_values = attrgetter(*_PLAIN)

_Tail: TypeAlias = tuple[int, Sequence[int]] | None
"""How much of a list to keep, and what follows. None leaves it as it is."""
_Row: TypeAlias = tuple[int, list[_Tail], SamplingRule | None, str | None, tuple[Any, ...]]
"""A sequence's key, the tails of its tokens and tables, its rule if that is new, its adapter's digest, and the rest."""


class EncodedPlan(NamedTuple):
    empty_plan: StepPlan
    rows: list[_Row]
    forgotten_keys: list[int]
    new_adapters: list[Adapter]
    forgotten_digests: list[str]


@dataclass(slots=True)
class _Sent:
    lists: list[Sequence[int]]
    """Held, so that no other list can get the `id` that serves as the key."""
    lengths: list[int]
    rule: SamplingRule | None = None


class PlanEncoder:
    def __init__(self, patience: int, max_adapters: int) -> None:
        """A sequence is remembered for at least `patience` plans without it. `max_adapters` covers any one plan."""
        self._patience = patience
        self._max_adapters = max_adapters
        self._num_plans = 0
        self._recent: dict[int, _Sent] = {}
        self._older: dict[int, _Sent] = {}
        self._digests: dict[str, None] = {}
        """The least recently used first."""

    def encode(self, plan: StepPlan) -> EncodedPlan:
        empty_plan = copy.copy(plan)
        empty_plan.chunks = []
        rows = list(map(self._row, plan.chunks))
        forgotten: list[int] = []
        self._num_plans += 1
        if self._num_plans % self._patience == 0:
            forgotten = list(self._older)
            self._older = self._recent
            self._recent = {}
        return EncodedPlan(empty_plan, rows, forgotten, *self._turn_adapters(plan))

    def _row(self, chunk: Chunk) -> _Row:
        key = id(chunk.token_ids)
        lists = [chunk.token_ids, *chunk.block_tables]
        if key not in self._recent:
            self._recent[key] = self._older.pop(key, _Sent([()] * len(lists), [-1] * len(lists)))
        sent = self._recent[key]
        tails: list[_Tail] = []
        for now, before, length in zip(lists, sent.lists, sent.lengths, strict=True):
            if now is not before or length < 0:
                tails.append((0, now))
            else:
                tails.append((length, now[length:]) if len(now) > length else None)
        rule = None if chunk.rule is sent.rule else chunk.rule
        sent.lists = lists
        sent.lengths = list(map(len, lists))
        sent.rule = chunk.rule
        return key, tails, rule, chunk.adapter.digest if chunk.adapter else None, _plain_values(chunk)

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
        plan = encoded.empty_plan
        plan.chunks = [self._chunk(*row) for row in encoded.rows]
        return plan

    def _chunk(
        self, key: int, tails: list[_Tail], rule: SamplingRule | None, digest: str | None, values: tuple[Any, ...]
    ) -> Chunk:
        if (lists := self._lists.get(key)) is None:
            lists = self._lists[key] = [[] for _ in tails]
        for index, tail in enumerate(tails):
            if tail is not None and tail[0]:
                lists[index] += tail[1]
            elif tail is not None:
                lists[index] = list(tail[1])
        if rule is not None:
            self._rules[key] = rule
        return Chunk(
            token_ids=lists[0],
            block_tables=lists[1:],
            rule=self._rules[key],
            adapter=None if digest is None else self._adapters[digest],
            **dict(zip(_PLAIN, values, strict=True)),
        )
