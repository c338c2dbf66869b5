"""Plans a step while the one before it is still running, so that the device need not wait for the host.

A sequence whose next token is in flight is planned as if it had arrived, and its chunk tells the runner where in the
previous step to find it. So a stop is seen one step late, and that step's result for the sequence is dropped. Its
blocks may be handed on at once all the same, as steps run in order.

A sequence with nothing else to tell is only repeated: the plan has its last place and no chunk, and it stays pending
from step to step. It gets a chunk again for its last token.

A grammar's mask follows from that token, but only the draw needs it. So the pass starts without it, and the mask is
supplied once the previous step's result is in. If the grammar is too slow for that, its chunk is void.

A drafter's drafts come with that result, and where a sequence goes on depends on how many of the last were accepted.
Its chunk is provisional until then (see speculation/provisional.py). Lookups, and a grammar's masks along drafts, need
the tokens themselves, so for those a sequence sits out a step. If many would, the whole step waits instead.
"""

from collections.abc import Sequence
from itertools import count

from octavo.core.plan import Chunk, StepResult
from octavo.core.sequence import SequenceUpdate
from octavo.engine.scheduler import Scheduler, Step
from octavo.engine.speculation.provisional import Provisional
from octavo.engine.speculation.speculator import Speculator

WAITING_COST = 1 / 8
"""About how much longer a step takes when it is planned only after the last has ended."""


class OverlappingScheduler(Scheduler):
    """At most two steps may be in flight."""

    _latest: Step | None = None
    """The last step planned, until its result arrives."""

    def schedule(self) -> Step:
        latest = self._latest or Step(0)
        has_guides = self._await_tokens(latest)
        if self._speculator and not self._leave_out_drafting(self._speculator, latest, has_guides):
            for sequence in latest.sequences:
                sequence.stop_awaiting()
            return Step(0)
        step = super().schedule()
        if has_guides:
            owners = enumerate(zip(step.sequences, step.plan.chunks, strict=True))
            step.plan.late_masks = [place for place, (one, chunk) in owners if one.guide and chunk.awaited is not None]
        if step.sequences or step.repeated:
            self._latest = step
        return step

    def update(self, step: Step, result: StepResult, bare_tokens: list[int]) -> list[SequenceUpdate]:
        if step is self._latest:
            self._latest = None
        return super().update(step, result, bare_tokens)

    def find_late_masks(self, step: Step) -> dict[int, bytes | None]:
        masks = {}
        for place in step.plan.late_masks:
            sequence, chunk = step.sequences[place], step.plan.chunks[place]
            assert sequence.guide is not None
            if sequence.finished:
                continue
            if len(sequence.token_ids) == chunk.end:
                masks[place] = sequence.guide.mask
                continue
            step.void.add(sequence)
            if chunk.draft_order:  # The drafter will write over its last guess.
                sequence.guesser = None
            if chunk.state_route is None:  # The position is simply computed again.
                sequence.num_computed = chunk.end - 1
            else:  # A recurrent state cannot be wound back, so it is never risked again.
                sequence.is_planned_ahead = False
                self._requeue(self._running.index(sequence))
        return masks

    def discard_plans(self) -> None:
        self._latest = None
        super().discard_plans()

    def _await_tokens(self, latest: Step) -> bool:
        """Give a pending token to each sequence that may go on after the one in flight. True if any has a guide."""
        has_guides = False
        for place, sequence, chunk in zip(count(len(latest.repeated)), latest.sequences, latest.plan.chunks):
            is_next = chunk.end == sequence.num_computed == len(sequence.token_ids) < sequence.last_position
            if not (is_next and chunk.samples) or sequence.finished:
                continue
            if sequence.guide is not None:
                if sequence in self.held or not sequence.is_planned_ahead:
                    continue
                has_guides = True
            elif self._speculator is None and _may_repeat(chunk):
                sequence.allow_repeats()
            sequence.num_pending_tokens = 1
            sequence.awaited = place
        return has_guides

    def _leave_out_drafting(self, speculator: Speculator, latest: Step, has_guides: bool) -> bool:
        """Take the pending token from those who are to sit out. False means that the whole step had better wait."""
        pairs = zip(latest.sequences, latest.plan.chunks, strict=True)
        awaiting = [pair for pair in pairs if pair[0].num_pending_tokens]
        gains = speculator.expect_gains(awaiting) if has_guides or not speculator.has_drafter else [0.0] * len(awaiting)
        loss = 0.0  # The tokens that this step would give if it waited, and does not now.
        for (sequence, chunk), gain in zip(awaiting, gains, strict=True):
            if speculator.has_drafter and sequence.guide is None:
                latest_end = chunk.end + len(chunk.drafts) + 1
                sits_out = bool(chunk.drafts) and not self._cache.reserve(sequence.lease, chunk.start, latest_end)
            else:
                sits_out = bool(chunk.drafts) or gain > 1
                loss += gain
            if sits_out:
                sequence.stop_awaiting()
                loss += 1
        return loss <= WAITING_COST * len(latest.sequences)

    def _find_provisional(self, step: Step) -> Sequence[Provisional]:
        in_flight = self._latest.plan.chunks if self._latest else []  # With a speculator, no row is repeated.
        return [
            Provisional(sequence, chunk, earlier)
            for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True)
            if chunk.awaited is not None and sequence.guide is None
            if (earlier := in_flight[chunk.awaited]).drafts or earlier.draft_order
        ]


def _may_repeat(chunk: Chunk) -> bool:
    rule = chunk.rule
    is_plain = chunk.state_route is None and chunk.pictures is None and rule.is_plain
    return is_plain and chunk.end >= chunk.num_prompt_tokens + rule.min_tokens
