"""Spends each step's token budget on the gaps between what sequences have and what is computed.

One token is set aside for each running sequence that needs just one. Then sequences are visited once, best first (by
`Precedence`), the running and the waiting alike. It follows that:

- Victims of preemption, who are the worst, are not yet in the plan, so no planned chunk is ever withdrawn.
- A sequence is admitted only once all better ones are planned to their ends. It finds their blocks published, so a
  common prefix is computed once, and no better sequence needs the free blocks that it takes for its prompt.
- The best sequence always advances, since the pool holds at least one full context.

jobs.py gives the order. A sequence that waits for its adapter's turn (see adapter_turns.py), for its grammar
(see held_results.py) or for its pictures to be read (see tower_queue.py) counts as absent in all of this.

There is one exception. While a prompt takes whole steps, much shorter ones are admitted first, and half of the budget
is set aside for them. They keep their precedence, so a better sequence that needs their seats or blocks preempts them.

Speculation comes last, and uses only the tokens and blocks that are left over (see speculation/speculator.py).

Several steps may be planned before the first result arrives, provided that they run, and are reported, in order.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from octavo.core.engine_info import EngineStats
from octavo.core.plan import StepPlan, StepResult, as_result
from octavo.core.sequence import SequenceRequest, SequenceUpdate
from octavo.engine.adapter_turns import AdapterTurns, adapter_names
from octavo.engine.cache_manager import CacheManager
from octavo.engine.held_results import HeldResults, Result
from octavo.engine.jobs import Jobs
from octavo.engine.sequence_state import SequenceState
from octavo.engine.speculation.provisional import Provisional
from octavo.engine.speculation.speculator import Speculator
from octavo.engine.tower_queue import TowerQueue

MAX_RESUMED_TOKENS = 1 << 16
"""A step admits nobody else once it has looked up this many cached tokens, which costs time but none of the budget."""
SCORED_SHARE = 8
"""Each scored row of a prompt needs logits. So beside other work, their budget is this many times smaller."""
FORESEEN_SEQUENCES = 8
"""The waiting sequences that a prompt is compared with, to find where they part from it."""
_precedence = attrgetter("precedence")


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    """At least `max_num_seqs`; without chunked prefill, at least the context too."""
    chunked_prefill: bool
    by_priority: bool
    max_adapters: int = 0
    num_stages: int = 1
    """With a pipeline, a step takes only its share of the decoding sequences, so that every stage has a batch."""


@dataclass(slots=True)
class Step:
    spare_tokens: int
    """What is neither planned nor set aside."""
    plan: StepPlan = field(default_factory=lambda: StepPlan([]))
    sequences: list[SequenceState] = field(default_factory=list)
    """The owner of each chunk."""
    repeated: list[SequenceState] = field(default_factory=list)
    """The owner of each of the plan's repeated rows."""
    started_ids: list[int] = field(default_factory=list)
    num_tokens: int = 0
    """The plan's rows, which the engine counts as it submits them."""
    num_decoding: int = 0
    num_resumed_tokens: int = 0
    spare_scored_rows: int | None = None
    """Worked out when the step first meets a prompt to score."""
    set_aside: dict[SequenceState, int] = field(default_factory=dict)
    """Tokens for the short prompts that pass a long one."""
    void: set[SequenceState] = field(default_factory=set)
    """Those whose tokens were drawn without their masks, and are dropped (see overlap.py)."""
    provisional: Sequence[Provisional] = ()
    """If there are any, the plan can be submitted only after `settle`."""
    has_overrun: bool = False
    """Whether a picture that cannot be cut has taken it past the budget."""


@dataclass(slots=True)
class _Totals:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    num_preemptions: int = 0


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheManager,
        speculator: Speculator | None = None,
        tower: TowerQueue | None = None,
    ) -> None:
        self._tower = tower
        self._config = config
        self._cache = cache
        self._speculator = speculator
        self._turns = AdapterTurns(config.max_adapters)
        self._jobs = Jobs(cache, by_priority=config.by_priority)
        self.held = HeldResults()
        self._running: list[SequenceState] = []
        self._waiting: list[SequenceState] = []
        """Sorted by precedence, as `_running` is."""
        self._num_deferred = 0
        self._round = 0
        """A round ends whenever a sequence leaves."""
        self._totals = _Totals()

    @property
    def has_work(self) -> bool:
        return len(self._jobs) > 0

    @property
    def cache(self) -> CacheManager:
        return self._cache

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._jobs

    def add(self, request: SequenceRequest) -> None:
        if sequence := self._jobs.add(request):
            insort(self._waiting, sequence, key=_precedence)

    def remove(self, sequence_id: int) -> None:
        """An unknown id is ignored."""
        if (sequence := self._jobs.remove(sequence_id)) is None:
            return
        sequence.finished, sequence.plain_until = True, 0
        for queue in (self._running, self._waiting):
            index = bisect_left(queue, sequence.precedence, key=_precedence)
            if index < len(queue) and queue[index] is sequence:
                del queue[index]
                if queue is self._running:
                    self._turns.stop(sequence)
        self.held.forget(sequence)
        if self._tower:
            self._tower.remove(sequence)
        self._cache.release(sequence.lease)
        self._round += 1

    def count_cached_tokens(self, request: SequenceRequest) -> int:
        token_ids = list(request.prompt_token_ids)
        return self._cache.find_prefix(self._cache.new_lease(request, token_ids), len(token_ids) - 1)

    def schedule(self) -> Step:
        self._cache.begin_step()
        running, waiting = self._running, self._waiting
        if (joined := self._jobs.reorder()) is not None:
            waiting += joined
            waiting.sort(key=_precedence)
            running.sort(key=_precedence)
        num_single = _count_single_tokens(running)
        step = Step(self._config.max_num_batched_tokens - num_single)
        if num_single < len(running) and self._config.chunked_prefill:
            self._let_short_prompts_pass(step)
        self._turns.begin_step()
        admitting, index, place = True, 0, 0  # The waiting before `place` were passed over.
        while True:
            candidate = waiting[place] if admitting and place < len(waiting) else None
            index = self._advance_decoding(step, index, candidate)
            if candidate and (index == len(running) or candidate.precedence < running[index].precedence):
                is_absent = candidate in self.held or self._awaits_tower(candidate)
                if is_absent or (min_victims := self._turns.count_victims(candidate, running)) is None:
                    place += 1
                    continue
                admitting = self._admit(step, place, index, min_victims)
            if index == len(running):
                break
            if not self._advance(step, running[index]):
                admitting = False
            index = min(index + 1, len(running))
        self._num_deferred = place
        if self._tower:
            self._tower.complete(step.plan, step.sequences)
        if self._speculator:
            step.provisional = self._find_provisional(step)
            self._speculator.add_drafts(step.sequences, step.plan.chunks, step.spare_tokens, step.provisional)
        return step

    def settle(self, step: Step, result: StepResult) -> None:
        """Complete a step's provisional chunks from the result of the step before, ahead of that one's `update`."""
        for one in step.provisional:
            assert one.chunk.awaited is not None
            one.settle(as_result(result.entries[one.chunk.awaited]), self._cache)

    def update(self, step: Step, result: StepResult, bare_tokens: list[int]) -> list[SequenceUpdate]:
        """An update with nothing but a token may go to `bare_tokens` instead, as `from_bare_tokens` reads them."""
        results: list[Result] = []
        num_before = len(bare_tokens)
        for sequence, entry in zip(step.repeated, result.entries, strict=False):
            if type(entry) is int and entry >= 0 and sequence.plain_until and entry not in sequence.stop_ids:
                sequence.token_ids.append(entry)
                bare_tokens += (sequence.sequence_id, entry, sequence.num_cached_tokens or 0)
            else:
                results.append((sequence, sequence.repeated_chunk(), as_result(entry)))
        is_watched, entries = self._speculator is not None, result.entries[len(step.repeated) :]
        for sequence, chunk, entry in zip(step.sequences, step.plan.chunks, entries, strict=True):
            if not isinstance(entry, int):
                results.append((sequence, chunk, entry))
                continue
            token_ids = sequence.token_ids
            is_midway = sequence.num_prompt_tokens < chunk.end == len(token_ids) < sequence.plain_until
            if is_midway and not (is_watched or entry < 0 or entry in sequence.stop_ids):
                token_ids.append(entry)
                bare_tokens += (sequence.sequence_id, entry, sequence.num_cached_tokens or 0)
            else:
                results.append((sequence, chunk, as_result(entry)))
        self._totals.generated_tokens += (len(bare_tokens) - num_before) // 3
        if step.void:
            results = [one for one in results if one[0] not in step.void]
        return self._absorb(self.held.hold_back_slow(results))

    def find_late_masks(self, step: Step) -> dict[int, bytes | None]:
        """For a plan's `late_masks`, once the step before it has been updated. Only overlap.py plans any."""
        return {}

    def update_held(self) -> list[SequenceUpdate]:
        """Take the results whose masks came after their step."""
        return self._absorb(self.held.release())

    def discard_plans(self) -> None:
        """Recover from a plan that did not run to its end: blocks that it was to fill may have been published."""
        while self._running:
            self._requeue(-1)
        for sequence in self._waiting:
            if sequence not in self.held:  # A held result is whole.
                sequence.discard_plans()
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> bool:
        if self._running:
            return False
        self._cache.forget_keys()
        if self._tower:
            self._tower.clear()
        return True

    def reset_encoder_cache(self) -> None:
        if self._tower:
            self._tower.drop_unclaimed()

    def stats(self) -> EngineStats:
        pool, totals, has_adapters = self._cache.pool, self._totals, self._config.max_adapters > 0
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._waiting) + self._jobs.num_in_backlog,
            cache_usage=1 - pool.num_free / pool.num_blocks,
            prompt_tokens=totals.prompt_tokens,
            cached_prompt_tokens=totals.cached_prompt_tokens,
            generated_tokens=totals.generated_tokens,
            prefix_cache_queries=totals.prefix_cache_queries,
            prefix_cache_hits=totals.prefix_cache_hits,
            num_preemptions=totals.num_preemptions,
            running_adapters=adapter_names(self._running) if has_adapters else frozenset(),
            waiting_adapters=adapter_names(self._waiting) if has_adapters else frozenset(),
            num_deferred=min(self._num_deferred, len(self._waiting)),
            **(self._speculator.counts() if self._speculator else {}),
        )

    def _find_provisional(self, step: Step) -> Sequence[Provisional]:
        """Only overlap.py plans any."""
        return ()

    def _absorb(self, results: Iterable[Result]) -> list[SequenceUpdate]:
        updates, totals = [], self._totals
        for sequence, chunk, outcome in results:
            if sequence.finished or (update := sequence.absorb(chunk, outcome)) is None:
                continue
            updates.append(update)
            if self._speculator:
                self._speculator.learn(sequence, chunk, outcome)
            totals.generated_tokens += len(update.token_ids)
            if chunk.end == sequence.num_prompt_tokens:
                totals.prompt_tokens += chunk.end
                totals.cached_prompt_tokens += update.num_cached_tokens
            if update.finish_reason is not None:
                self.remove(update.sequence_id)
        return updates

    def _let_short_prompts_pass(self, step: Step) -> None:
        """Set half of the budget aside, shortest first, for other jobs' prompts of at most half a long one's gap."""
        long = next((sequence for sequence in self._running if sequence.gap > step.spare_tokens + 1), None)
        if long is None or long.precedence.index_in_job > 0:  # Every newcomer comes before a job's later sequences.
            return
        share = step.spare_tokens // 2
        short = [
            (gap, other.precedence, other) for other, gap in self._first_prompts_behind(long) if 2 * gap <= long.gap
        ]
        for _, precedence, sequence in sorted(short):
            if (share := min(share, step.spare_tokens - 1)) <= 0:
                break
            place = bisect_left(self._waiting, precedence, key=_precedence)
            if self._waiting[place : place + 1] == [sequence]:
                index = bisect_left(self._running, precedence, key=_precedence)
                if self._awaits_tower(sequence):
                    continue
                if self._turns.count_victims(sequence, self._running) != 0 or not self._admit(step, place, index, 0):
                    continue
            if sequence.gap > 1:
                step.set_aside[sequence] = num_tokens = min(sequence.gap, share)
                step.spare_tokens -= num_tokens
                share -= num_tokens

    def _first_prompts_behind(self, long: SequenceState) -> Iterator[tuple[SequenceState, int]]:
        """Each later job's first sequence, if it is as urgent and is next for a seat, and its tokens to compute."""
        end = (long.precedence.priority, 1)
        for sequence in self._running:
            if long.precedence < sequence.precedence < end and sequence.gap > 1:
                yield sequence, sequence.gap
        self._turns.begin_step()
        for place, sequence in enumerate(self._waiting):
            num_ahead = place + bisect_left(self._running, sequence.precedence, key=_precedence)
            if sequence.precedence > end or num_ahead >= self._config.max_num_seqs:
                return
            may_start = sequence not in self.held and self._turns.count_victims(sequence, self._running) == 0
            if may_start and sequence.precedence > long.precedence:
                if sequence.num_uncached_tokens is None:
                    cached = self._cache.find_prefix(sequence.lease, sequence.max_reusable)
                    sequence.num_uncached_tokens = sequence.num_tokens - cached
                yield sequence, sequence.num_uncached_tokens

    def _awaits_tower(self, sequence: SequenceState) -> bool:
        if (tower := self._tower) is None or not sequence.request.tile_spans:
            return False
        if tower.is_shut_out(sequence):
            return True
        cache, lease, limit = self._cache, sequence.lease, sequence.max_reusable
        if cache.tiers and cache.tiers.must_wait(lease, cache.find_prefix(lease, limit), limit):
            return True  # What comes from a tier needs no tower.
        return not tower.is_ready(sequence, cache.find_prefix(lease, limit))

    def _admit(self, step: Step, place: int, index: int, min_victims: int) -> bool:
        """Move `waiting[place]` to `running[index]`, if need be at the cost of those from there on."""
        config, cache, sequence = self._config, self._cache, self._waiting[place]
        if sequence.preempted_in == self._round and self._running:
            return False  # Until someone leaves, whatever room it finds would soon be taken back.
        if step.num_resumed_tokens >= MAX_RESUMED_TOKENS:
            return False
        worse = self._running[index:][::-1]
        seats_short = len(self._running) + 1 - config.max_num_seqs
        if seats_short > len(worse):
            return False

        cached, num_tokens = cache.find_prefix(sequence.lease, sequence.max_reusable), sequence.num_tokens
        if cache.must_wait(sequence.lease, cached, sequence.max_reusable):
            return False
        num_victims = cache.count_victims(sequence.lease, cached, num_tokens, [other.lease for other in worse])
        if num_victims is None:
            return False
        victims = worse[: max(num_victims, seats_short, min_victims)]
        if step.spare_tokens + _count_single_tokens(victims) < (1 if config.chunked_prefill else num_tokens - cached):
            return False

        for _ in victims:
            self._preempt_worst(step)
        self._running.insert(index, self._waiting.pop(place))
        self._turns.start(sequence, self._jobs.num_tickets)
        self._resume_at(sequence, cached)
        step.spare_tokens -= sequence.gap == 1
        step.num_resumed_tokens += cached
        if sequence.num_cached_tokens is None:
            step.started_ids.append(sequence.request.sequence_id)
            sequence.num_cached_tokens = cached if cache.prefix_caching else 0
            self._totals.prefix_cache_queries += num_tokens if cache.prefix_caching else 0
            self._totals.prefix_cache_hits += sequence.num_cached_tokens
            if follower := self._jobs.note_seated(sequence):
                insort(self._waiting, follower, key=_precedence)
        return True

    def _advance_decoding(self, step: Step, index: int, candidate: SequenceState | None) -> int:
        """The quick way of `_advance`, for those from `index` on that precede the candidate and need just one token.

        Returns the index of the first that it has left alone.
        """
        running, extend, chunks = self._running, self._cache.extend, step.plan.chunks
        repeated, places = step.repeated, step.plan.repeated
        if self._config.num_stages > 1:
            return index
        stop = len(running) if candidate is None else bisect_left(running, candidate.precedence, index, key=_precedence)
        for sequence in running[index:stop]:
            start = sequence.num_computed
            if start < sequence.repeats_until or (sequence.repeats_until and self._repeat_further(step, sequence)):
                places.append(sequence.awaited)
                sequence.num_computed, sequence.awaited = start + 1, len(repeated)
                repeated.append(sequence)
                continue
            lease, end = sequence.lease, len(sequence.token_ids) + sequence.num_pending_tokens
            is_ready = end <= lease.quiet_until and lease.state_route is None
            if end - start != 1 or not (is_ready or extend(lease, start, end)):
                return running.index(sequence, index)
            chunks.append(sequence.plan_chunk(end))
            step.sequences.append(sequence)
        return stop

    def _repeat_further(self, step: Step, sequence: SequenceState) -> bool:
        """For one that has reached `repeats_until`: whether it can be repeated on, in a new block if need be."""
        start = sequence.num_computed
        if start >= sequence.last_position - 1 or not self._cache.extend(sequence.lease, start, start + 1):
            return False
        sequence.allow_repeats()
        step.plan.grown.append(len(step.repeated))
        return True

    def _advance(self, step: Step, sequence: SequenceState) -> bool:
        """Plan as much of a running sequence as the budget and the pool allow. Returns whether that is all of it."""
        end = num_tokens = sequence.num_tokens
        gap = num_tokens - sequence.num_computed
        if gap == 0:  # Its next token is in flight.
            return True
        if sequence.num_computed >= max(sequence.num_prompt_tokens, num_tokens - 1):
            if step.num_decoding * self._config.num_stages >= len(self._running):
                return True
            step.num_decoding += 1
        if gap > 1:
            step.spare_tokens += step.set_aside.pop(sequence, 0)
            if step.spare_tokens == 0:
                return False
            # A better sequence that arrived later may have overtaken this one on a common prefix.
            cached = self._cache.find_prefix(sequence.lease, sequence.max_reusable)
            if cached > sequence.num_computed:
                self._resume_at(sequence, cached)
            end = min(num_tokens, sequence.num_computed + step.spare_tokens)
            if sequence.is_scoring and self._config.chunked_prefill:
                end = sequence.num_computed + self._take_scored_rows(step, end - sequence.num_computed)
            if self._tower and sequence.request.tile_spans and end > sequence.num_computed:
                end = self._tower.whole_spans(sequence, end, may_overrun=not step.has_overrun)
            if end == sequence.num_computed:
                return False
            next_in_line = (other.lease for other in self._waiting[:FORESEEN_SEQUENCES])
            self._cache.foresee(sequence.lease, sequence.num_computed, end, next_in_line)
        while not self._cache.extend(sequence.lease, sequence.num_computed, end):
            if self._preempt_worst(step) is sequence:
                return False
        if gap > 1:
            step.has_overrun |= end - sequence.num_computed > step.spare_tokens
            step.spare_tokens = max(step.spare_tokens - (end - sequence.num_computed), 0)
        step.plan.chunks.append(sequence.plan_chunk(end))
        step.sequences.append(sequence)
        return end == num_tokens

    def _take_scored_rows(self, step: Step, wanted: int) -> int:
        if step.spare_scored_rows is None:
            budget, nearest = self._config.max_num_batched_tokens, self._waiting[: self._config.max_num_seqs]
            firsts = (other for other in (*self._running, *nearest) if other.precedence.index_in_job == 0)
            step.spare_scored_rows = budget if all(other.is_scoring for other in firsts) else -(-budget // SCORED_SHARE)
        granted = min(wanted, step.spare_scored_rows)
        step.spare_scored_rows -= granted
        return granted

    def _resume_at(self, sequence: SequenceState, position: int) -> None:
        self._cache.resume_at(sequence.lease, position)
        sequence.num_computed = position

    def _preempt_worst(self, step: Step) -> SequenceState:
        step.spare_tokens += (self._running[-1].gap == 1) + step.set_aside.pop(self._running[-1], 0)
        self._totals.num_preemptions += 1
        victim = self._requeue(-1)
        victim.preempted_in = self._round
        return victim

    def _requeue(self, index: int) -> SequenceState:
        sequence = self._running.pop(index)
        self._turns.stop(sequence)
        self._cache.release(sequence.lease)
        if self._tower:
            self._tower.release(sequence)
        sequence.num_computed, sequence.num_uncached_tokens = 0, None
        sequence.stop_awaiting()
        insort(self._waiting, sequence, key=_precedence)
        return sequence


def _count_single_tokens(sequences: list[SequenceState]) -> int:
    others = [one for one in sequences if one.num_computed >= one.repeats_until]
    gaps = [len(one.token_ids) + one.num_pending_tokens - one.num_computed for one in others]
    return len(sequences) - len(others) + gaps.count(1)
