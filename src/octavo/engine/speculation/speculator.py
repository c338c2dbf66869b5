"""Adds drafts to a step that is otherwise planned, and learns from their fate.

A draft is worth its row if the chance of its being accepted, over the time that the row adds, beats the step's own
tokens per second. So drafts shrink as the batch grows and as guesses fail. They never preempt or delay a sequence,
and since an accepted draft is the token that the model drew, no choice made here can change an output.

Guessing costs something too. A sequence whose guesses do not pay makes them only now and then, to see if that changes.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from octavo.core.errors import ValidationError
from octavo.core.plan import Chunk, ChunkResult, DraftOrder
from octavo.core.sequence import Guide
from octavo.core.speculation import SpeculativeConfig
from octavo.engine.cache_manager import CacheManager
from octavo.engine.sequence_state import SequenceState
from octavo.engine.speculation import lookup
from octavo.engine.speculation.costs import Costs
from octavo.engine.speculation.guessers import Guesser, Odds
from octavo.engine.speculation.provisional import Provisional

_DRAFTER_CHANCES = (0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92, 0.97)
"""The first estimates, for each grade of `CONFIDENCE_STEPS`."""
_LEAST_CHANCE = 0.15
"""What a less likely token might gain is within the error of the costs."""
_WASTED_SHARE = 0.01
"""Of a step, what may go to rejected rows beyond what the slowest sequence gains."""
_MAX_SLOWDOWN = 1.5
"""How many times longer each of the slowest sequence's tokens may take, even if every draft is accepted."""
_GAIN_MEMORY = 16
_PROBING_SHARE = 0.01
"""Of the time, what may go to guesses that are not expected to pay."""
_STREAK, _STREAK_CHANCE = 2, 0.6
"""After so many right guesses in a row, the next is given this chance, whatever the longer record says."""


class Speculator:
    def __init__(self, config: SpeculativeConfig, costs: Costs, cache: CacheManager, max_context: int) -> None:
        """Nothing is guessed from position `max_context` on."""
        self._config = config
        self._costs = costs
        self._cache = cache
        self._max_context = max_context
        self.has_drafter = config.method != "ngram"
        chances = _DRAFTER_CHANCES if self.has_drafter else lookup.USUAL_CHANCES
        self._odds = {is_greedy: Odds(chances) for is_greedy in (False, True)}
        self._gain = 1.0
        """How many times faster than plain steps the recent ones were expected to be."""
        self._steps_since_probe = self._num_drafts = self._draft_tokens = 0
        self._accepted = [0] * config.num_speculative_tokens

    def add_drafts(
        self,
        sequences: Sequence[SequenceState],
        chunks: Sequence[Chunk],
        spare_tokens: int,
        provisional: Sequence[Provisional] = (),
    ) -> None:
        """Those of the chunks that are `provisional` get only the right to their drafts."""
        sampling = [pair for pair in zip(sequences, chunks, strict=True) if pair[1].samples]
        if not sampling or not (longest := self._config.longest_draft(len(sampling))):
            return
        context, num_sampling = sum(chunk.end for chunk in chunks) / len(chunks), len(sampling)
        is_probing = self._is_probing(num_sampling, context)
        if provisional:
            unsure = {one.sequence for one in provisional}
            sampling = [pair for pair in sampling if pair[0] not in unsure]
        offers = [self._offer(sequence, chunk, longest, is_probing) for sequence, chunk in sampling]
        hopes = [self._expect_chances(one.sequence, one.earlier)[:longest] for one in provisional]
        counts, price = self._choose([chances for _, chances in offers] + hopes, chunks, context, spare_tokens)
        chosen = [
            (sequence, chunk, token_ids[:count])
            for (sequence, chunk), (token_ids, _), count in zip(sampling, offers, counts, strict=False)
            if count
        ]
        # All the grammars are asked before any is waited for.
        forks = [_Fork(sequence.guide, drafts) if sequence.guide else None for sequence, _, drafts in chosen]
        for (sequence, chunk, drafts), fork in zip(chosen, forks, strict=True):
            self._attach(sequence, chunk, drafts, fork)
        if not self.has_drafter:
            return
        min_chance = self._min_chance(num_sampling, sum(counts), context)
        for sequence, chunk in sampling:
            if is_probing or self._hope(sequence) >= min_chance:
                self._order(sequence, chunk, longest, min_chance)
        spare_tokens -= sum(counts)
        for one, count in zip(provisional, counts[len(sampling) :], strict=True):
            # Rows that nobody is expected to need are there for guesses that turn out surer than usual.
            ordered = min(one.earlier.draft_order.count, longest) if one.earlier.draft_order else 0
            one.max_drafts, one.least_chance = min(ordered, count + spare_tokens), max(price, _LEAST_CHANCE)
            spare_tokens -= one.max_drafts - count
            self._provide(one, longest if is_probing or self._hope(one.sequence) >= min_chance else 0, min_chance)

    def expect_gains(self, in_flight: Sequence[tuple[SequenceState, Chunk]]) -> list[float]:
        """For each, the tokens that drafts would add to the step after its chunk's."""
        count = len(in_flight)
        if not count or not (longest := self._config.longest_draft(count)):
            return [0.0] * count
        context = sum(chunk.end for _, chunk in in_flight) / count
        least = max(_LEAST_CHANCE, self._min_chance(count, 0, context))
        if self.has_drafter:
            return [sum(chance for chance in self._expect_chances(*pair) if chance >= least) for pair in in_flight]
        gains = []
        for sequence, chunk in in_flight:
            # The first guess is at the token in flight.
            _, chances = self._offer(sequence, chunk, longest + 1, is_probing=self._steps_since_probe == 0)
            gains.append(sum(chance for chance in chances[1:] if chance >= least))
            if sequence.guesser is not None:
                sequence.guesser.is_promising = gains[-1] > 0
        return gains

    def learn(self, sequence: SequenceState, chunk: Chunk, result: ChunkResult) -> None:
        """Call it once the sequence has absorbed the result."""
        self._cache.publish(sequence.lease, min(sequence.num_computed, len(sequence.token_ids) - 1))
        if sequence.guesser is not None:
            sequence.guesser.learn(sequence.token_ids, chunk, result)
        if chunk.drafts:
            self._num_drafts += 1
            self._draft_tokens += len(chunk.drafts)
            for position in range(len(result.followers)):
                self._accepted[position] += 1

    def counts(self) -> dict[str, Any]:
        """Its fields of `EngineStats`."""
        accepted = tuple(self._accepted)
        return {"num_drafts": self._num_drafts, "draft_tokens": self._draft_tokens, "accepted_by_position": accepted}

    def _guesser(self, sequence: SequenceState) -> Guesser:
        if sequence.guesser is None:
            config, finder = self._config, None
            if not self.has_drafter:
                finder = lookup.Lookup(sequence.token_ids, config.prompt_lookup_min, config.prompt_lookup_max)
            sequence.guesser = Guesser(self._odds[sequence.request.rule.temperature == 0].branch(), finder)
        return sequence.guesser

    def _room(self, sequence: SequenceState, position: int) -> int:
        """The drafts that fit from `position` on. The last token of an output is only ever drawn."""
        return min(sequence.num_prompt_tokens + sequence.request.max_tokens, self._max_context) - 1 - position

    def _is_probing(self, sequences: int, context: float) -> bool:
        """Whether all are to guess in this step. They do it together, since a drafter's pass serves them all."""
        costs = self._costs
        period = costs.first_guesses(sequences, context) / costs.step(sequences, sequences, context) / _PROBING_SHARE
        self._steps_since_probe = (self._steps_since_probe + 1) * (self._steps_since_probe + 1 < period)
        return self._steps_since_probe == 0

    def _hope(self, sequence: SequenceState) -> float:
        """The chance that a drafter's next guess is right."""
        guesser = self._guesser(sequence)
        return max(guesser.odds.overall, _STREAK_CHANCE * (guesser.streak >= _STREAK))

    def _expect_chances(self, sequence: SequenceState, chunk: Chunk) -> list[float]:
        """What `_offer` should give, on average, once the drafter has answered the order of this chunk in flight."""
        if (order := chunk.draft_order) is None:
            return []
        chances = [hope := self._hope(sequence)]
        while len(chances) < order.count and chances[-1] >= order.min_chance:
            chances.append(chances[-1] * hope)
        return chances

    def _offer(
        self, sequence: SequenceState, chunk: Chunk, longest: int, is_probing: bool
    ) -> tuple[list[int], list[float]]:
        guesser = sequence.guesser
        if not (is_probing or self.has_drafter or (guesser and (guesser.is_in_use or guesser.is_promising))):
            return [], []
        count = min(longest, self._room(sequence, chunk.end))
        if count <= 0 or not sequence.num_prompt_tokens < chunk.end <= len(sequence.token_ids):
            return [], []
        return self._guesser(sequence).offer(chunk, count)

    def _choose(
        self, offers: list[list[float]], chunks: Sequence[Chunk], context: float, spare: int
    ) -> tuple[list[int], float]:
        """How many of each offer to check: the likeliest tokens first, for as long as they speed the step up.

        It also returns the chance that one more token would need.
        """
        counts, costs = [0] * len(offers), self._costs
        if not any(offers):
            self._gain += (1 - self._gain) / _GAIN_MEMORY
            return counts, 1.0
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        drafting = costs.draft(len(offers)) * max(map(len, offers))
        tokens, seconds = float(rows), costs.step(rows, len(chunks), context)
        plain_rate, plain_seconds = tokens / seconds, seconds
        taken = []
        ranked = sorted(((chance, index) for index, offer in enumerate(offers) for chance in offer), reverse=True)
        for chance, index in ranked[:spare]:
            longer = costs.step(rows + 1, len(chunks), context)
            if chance < _LEAST_CHANCE or chance * (seconds + drafting) <= tokens * (longer - seconds):
                break
            counts[index] += 1
            taken.append((index, chance, longer - seconds))
            rows, tokens, seconds = rows + 1, tokens + chance, longer
        self._gain += (tokens / (seconds + drafting) / plain_rate - self._gain) / _GAIN_MEMORY
        if taken and not self.has_drafter:
            _protect_slowest(counts, offers, taken, plain_seconds)
        return counts, tokens * (costs.step(rows + 1, len(chunks), context) - seconds) / (seconds + drafting)

    def _attach(self, sequence: SequenceState, chunk: Chunk, drafts: list[int], fork: "_Fork | None") -> None:
        masks: list[bytes | None] = []
        if fork is not None:
            masks = fork.masks()
            del drafts[len(masks) :]
        while drafts and not self._cache.reserve(sequence.lease, chunk.start, chunk.end + len(drafts)):
            drafts.pop()
        chunk.drafts, chunk.draft_masks = drafts, masks[: len(drafts)]

    def _min_chance(self, sequences: int, drafts: int, context: float) -> float:
        """How likely a run of guesses must be for one more to repay its pass of the drafter and its row."""
        costs, rows = self._costs, sequences + drafts
        rate = max(self._gain, 1) * sequences / costs.step(sequences, sequences, context)
        row_seconds = costs.step(rows + 1, sequences, context) - costs.step(rows, sequences, context)
        return rate * (costs.draft(sequences) / sequences + row_seconds)

    def _order(self, sequence: SequenceState, chunk: Chunk, longest: int, min_chance: float) -> None:
        end = chunk.end + len(chunk.drafts)
        count = min(longest, self._room(sequence, end + 1))
        while count > 0 and not self._cache.reserve(sequence.lease, chunk.start, end + count):
            count -= 1
        if count > 0:
            chunk.draft_order = self._new_order(sequence, chunk, count, min_chance)

    def _provide(self, one: Provisional, num_guesses: int, min_chance: float) -> None:
        """Take the blocks for its drafts and for the guesses after them, as far as there are any."""
        sequence, chunk, end = one.sequence, one.chunk, one.latest_end
        one.reach = min(end + one.max_drafts + num_guesses + bool(num_guesses), self._room(sequence, 0))
        while one.reach > end and not self._cache.reserve(sequence.lease, chunk.start, one.reach):
            one.reach -= 1
        if num_guesses:
            chunk.draft_order = self._new_order(sequence, chunk, num_guesses, min_chance)

    def _new_order(self, sequence: SequenceState, chunk: Chunk, count: int, min_chance: float) -> DraftOrder:
        guesser = self._guesser(sequence)
        odds = guesser.odds
        return DraftOrder(count, tuple(odds.chances), min_chance / odds.overall, guesser.count_fed(chunk))


def _protect_slowest(
    counts: list[int], offers: list[list[float]], taken: list[tuple[int, float, float]], seconds: float
) -> None:
    """Drop the least likely of the tokens taken, each of which has its offer, its chance and the time that it adds.

    Lookups favour a few sequences, while a batch ends only with its slowest, which pays for their rejected rows too.
    It also waits for their accepted rows, with which one request that repeats itself could fill every step.
    """
    least_gain = min(sum(offer[:count]) for offer, count in zip(offers, counts, strict=True))
    excess_waste = sum((1 - chance) * added for _, chance, added in taken) - seconds * (_WASTED_SHARE + least_gain)
    excess_time = sum(added for _, _, added in taken) - seconds * (_MAX_SLOWDOWN * (1 + least_gain) - 1)
    while max(excess_waste, excess_time) > 0 and taken:
        index, chance, added = taken.pop()
        counts[index] -= 1
        excess_waste -= (1 - chance) * added
        excess_time -= added


class _Fork:
    """A sequence's guide, sent ahead along its drafts."""

    def __init__(self, guide: Guide, drafts: Sequence[int]) -> None:
        self._guide, self._drafts = guide.fork(), tuple(drafts)
        self._pending = self._guide.look_ahead(self._drafts)

    def masks(self) -> list[bytes | None]:
        """The mask after each draft, as far as the grammar allows them and goes on. A slow grammar gets no drafts."""
        masks: list[bytes | None] = []
        if self._pending is None or self._pending.wait_briefly():
            with suppress(ValidationError):
                for token_id in self._drafts:
                    if self._guide.advance(token_id):
                        break
                    masks.append(self._guide.mask)
        return masks
