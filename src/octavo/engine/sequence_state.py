"""One sequence inside the engine: its tokens, how many of them are computed, and when it ends."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from octavo.core.errors import ValidationError
from octavo.core.plan import Chunk, ChunkResult, TokenLogprobs
from octavo.core.sequence import NAN_IN_LOGITS, SequenceRequest, SequenceUpdate
from octavo.engine.cache_manager import Lease
from octavo.engine.speculation.guessers import Guesser


class Precedence(NamedTuple):
    """The lowest is served first (see jobs.py)."""

    priority: int
    index_in_job: int
    ticket: int
    """The job's place in the line."""


class SequenceState:
    """`num_computed` and `next_scored` move when a chunk is planned; the tokens, when its result arrives.

    Drafts count as computed only once they are accepted.
    """

    __slots__ = (
        "_adapter",
        "awaited",
        "finished",
        "guesser",
        "guide",
        "is_planned_ahead",
        "last_position",
        "lease",
        "next_scored",
        "num_cached_tokens",
        "num_computed",
        "num_pending_tokens",
        "num_prompt_tokens",
        "num_uncached_tokens",
        "plain_until",
        "precedence",
        "preempted_in",
        "prompt_logprobs",
        "repeats_until",
        "request",
        "rule",
        "sequence_id",
        "stop_ids",
        "stop_matcher",
        "token_ids",
    )

    def __init__(self, request: SequenceRequest, token_ids: list[int], lease: Lease, precedence: Precedence) -> None:
        self.request = request
        self.sequence_id, self.rule, self._adapter = request.sequence_id, request.rule, request.adapter
        self.stop_ids = _shared(request.rule.stop_token_ids)
        """These four are the request's. A large step's time goes into fetching objects, so it is spared two."""
        self.token_ids = token_ids
        self.lease = lease
        self.precedence = precedence
        self.num_prompt_tokens = len(token_ids)
        self.last_position = len(token_ids) + request.max_tokens - 1
        self.is_planned_ahead = True
        """Whether a chunk may be planned while the token before it is in flight."""
        self.num_pending_tokens = 0
        """Drawn by a step in flight, and planned for although their values are unknown (see overlap.py)."""
        self.awaited = 0
        """With a pending token: the place in the last plan that draws it."""
        self.repeats_until = 0
        """Before this position, a plan need only say that the sequence goes on (see `StepPlan.repeated`)."""
        self.num_computed = 0
        self.num_cached_tokens: int | None = None
        """None until the first admission."""
        self.num_uncached_tokens: int | None = None
        """An estimate, made at most once while it waits."""
        self.preempted_in: int | None = None
        """The scheduler's round in which it last lost its blocks."""
        self.finished = False
        self.stop_matcher = None if request.make_stop_matcher is None else request.make_stop_matcher()
        self.guide = None if request.make_guide is None else request.make_guide()
        self.guesser: Guesser | None = None
        """Given by the speculator, if there is one."""
        self.prompt_logprobs: list[TokenLogprobs] | None = None if request.rule.num_prompt_logprobs is None else []
        """Those gathered so far; None if none are wanted, or once they are delivered."""
        self.next_scored = self._first_unscored()
        is_watched = self.stop_matcher is not None or self.guide is not None
        reports = request.rule.num_logprobs is not None or self.prompt_logprobs is not None
        self.plain_until = 0 if is_watched or reports else self.last_position
        """Before this position, a token has no report, and only a stop id ends the sequence."""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def gap(self) -> int:
        """The tokens that no plan has covered yet."""
        return len(self.token_ids) + self.num_pending_tokens - self.num_computed

    @property
    def is_scoring(self) -> bool:
        """Whether some of the prompt's logprobs are still to be planned."""
        return self.next_scored < self.num_prompt_tokens

    @property
    def max_reusable(self) -> int:
        """How many tokens may come from the cache: not the last, nor one whose logits must score the prompt."""
        return (self.next_scored if self.is_scoring else self.num_tokens) - 1

    def plan_chunk(self, end: int) -> Chunk:
        token_ids, lease = self.token_ids, self.lease
        samples = end == len(token_ids) + self.num_pending_tokens <= self.last_position
        chunk = Chunk(token_ids, self.num_prompt_tokens, self.num_computed, end, lease.tables, self.rule, samples)
        chunk.adapter = self._adapter
        chunk.state_route = lease.state_route
        self.num_computed = end
        if samples and self.num_pending_tokens:
            chunk.awaited = self.awaited
            self.stop_awaiting()
        elif samples and self.guide is not None:
            chunk.mask = self.guide.mask
        if self.next_scored < self.num_prompt_tokens and self.next_scored <= end:
            chunk.scored = range(self.next_scored, min(end + 1, self.num_prompt_tokens))
            self.next_scored = chunk.scored.stop
        return chunk

    def allow_repeats(self) -> None:
        """The row that fills a block can be repeated too, as the block is published only once that token is known."""
        self.repeats_until = min(self.lease.quiet_until + 1, self.last_position - 1)

    def stop_awaiting(self) -> None:
        self.num_pending_tokens = self.repeats_until = 0

    def repeated_chunk(self) -> Chunk:
        """What a repeated row stands for, when its result has come."""
        end = len(self.token_ids)
        return Chunk(self.token_ids, self.num_prompt_tokens, end - 1, end, self.lease.tables, self.rule, samples=True)

    def discard_plans(self) -> None:
        """A half-scored prompt starts again, since the weights may be about to change."""
        if self.prompt_logprobs:
            self.prompt_logprobs = []
        self.next_scored = self._first_unscored()

    def absorb(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate | None:
        """Take a chunk's result. There is an update if it gave tokens or ended the sequence."""
        if result.prompt_logprobs and _has_nan(result.prompt_logprobs):
            return SequenceUpdate(self.request.sequence_id, finish_reason="error", stop_reason=NAN_IN_LOGITS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs.extend(result.prompt_logprobs)
        if chunk.end < len(self.token_ids):  # Midway, or a recomputed token that an earlier plan has since delivered.
            return None
        update = SequenceUpdate(self.request.sequence_id, (), (), self.prompt_logprobs, self.num_cached_tokens or 0)
        self.prompt_logprobs = None
        if not chunk.samples:
            update.finish_reason = "length"
            return update
        self._append(result, update)
        if result.followers:
            for drawn in result.followers:
                if update.finish_reason is None:
                    self._append(drawn, update)
            if chunk.block_tables is self.lease.tables:  # Unless it has been preempted meanwhile.
                self.num_computed = max(self.num_computed, len(self.token_ids) - 1)
        return update

    def _append(self, result: ChunkResult, update: SequenceUpdate) -> None:
        token_id, report = result.token_id, result.logprobs
        if token_id is None or (report is not None and math.isnan(report.logprob)):
            update.finish_reason, update.stop_reason = "error", NAN_IN_LOGITS
            return
        try:
            is_complete = self.guide is not None and self.guide.advance(token_id)
        except ValidationError as error:
            update.finish_reason, update.stop_reason = "error", f"The output cannot go on, as {error}"
            return
        self.token_ids.append(token_id)
        update.token_ids = [*update.token_ids, token_id]
        if report is not None:
            update.logprobs = [*update.logprobs, report]
        request = self.request
        num_output = len(self.token_ids) - self.num_prompt_tokens
        stop_string = None if self.stop_matcher is None else self.stop_matcher.push(token_id)
        # The sampler masks stop ids until min_tokens, but must pick one if nothing else is allowed.
        if token_id in request.rule.stop_token_ids and num_output > request.rule.min_tokens:
            update.finish_reason = "stop"
            update.stop_reason = None if token_id == request.eos_token_id else token_id
        elif stop_string is not None:
            update.finish_reason = "stop"
            update.stop_reason = stop_string
        elif is_complete:
            update.finish_reason = "stop"
        elif num_output >= request.max_tokens:
            update.finish_reason = "length"

    def _first_unscored(self) -> int:
        return self.num_prompt_tokens if self.prompt_logprobs is None else 1


@lru_cache(maxsize=16)
def _shared(stop_ids: frozenset[int]) -> frozenset[int]:
    """Most requests have the same, and one copy stays in the processor's cache."""
    return stop_ids


def _has_nan(reports: Iterable[TokenLogprobs]) -> bool:
    return any(math.isnan(report.logprob) for report in reports)
