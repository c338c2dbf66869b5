"""Plans a step while the one before it is still running, so that the device need not wait for the host.

A sequence whose next token is in flight is planned as if it had arrived, and its chunk tells the runner where in the
previous step to find it. So a stop is seen one step late, and that step's result for the sequence is dropped. Its
blocks may be handed on at once all the same, as steps run in order.

A grammar's mask follows from that token, but only the draw needs it. So the pass starts without it, and the mask is
supplied once the previous step's result is in. If the grammar is too slow for that, its chunk is void.

Drafts follow from the token too, and where a sequence goes on after them depends on how many were accepted. Such a
sequence sits out a step. If many would, the whole step waits instead.
"""

from octavo.core.plan import StepResult
from octavo.core.sequence import SequenceUpdate
from octavo.engine.scheduler import Scheduler, Step
from octavo.engine.speculation.speculator import Speculator

WAITING_COST = 1 / 8
"""About how much longer a step takes when it is planned only after the last has ended."""


class OverlappingScheduler(Scheduler):
    """At most two steps may be in flight."""

    _latest: Step | None = None
    """The last step planned, until its result arrives."""

    def schedule(self) -> Step:
        latest = self._latest or Step(0)
        try:
            has_guides = self._await_tokens(latest)
            if self._speculator and not _leave_out_drafting(self._speculator, latest):
                return Step(0)
            step = super().schedule()
        finally:
            for sequence in latest.sequences:
                sequence.num_pending_tokens = 0
        if has_guides:
            owners = enumerate(zip(step.sequences, step.plan.chunks, strict=True))
            step.plan.late_masks = [place for place, (one, chunk) in owners if one.guide and chunk.awaited is not None]
        if step.sequences:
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
        has_guides, chunks = False, latest.plan.chunks
        for place, sequence in enumerate(latest.sequences):
            chunk = chunks[place]
            is_next = chunk.end == sequence.num_computed == len(sequence.token_ids) < sequence.last_position
            if not (is_next and chunk.samples) or sequence.finished:
                continue
            if sequence.guide is not None:
                if sequence in self.held or not sequence.is_planned_ahead:
                    continue
                has_guides = True
            sequence.num_pending_tokens = 1
            sequence.awaited = place
        return has_guides


def _leave_out_drafting(speculator: Speculator, latest: Step) -> bool:
    """Take the pending token from those who are to sit out. False means that the whole step had better wait."""
    awaiting = [pair for pair in zip(latest.sequences, latest.plan.chunks, strict=True) if pair[0].num_pending_tokens]
    if speculator.has_drafter:  # It follows every sequence, from the tokens on the host.
        return not awaiting
    loss = 0.0  # The tokens that this step would give if it waited, and does not now.
    for (sequence, chunk), gain in zip(awaiting, speculator.expect_gains(awaiting), strict=True):
        loss += gain
        if chunk.drafts or gain > 1:
            sequence.num_pending_tokens = 0
            loss += 1
    return loss <= WAITING_COST * len(latest.sequences)
