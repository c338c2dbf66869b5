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
from octavo.engine.sequence_state import SequenceState
from octavo.engine.speculation.speculator import Speculator

WAITING_COST = 1 / 8
"""About how much longer a step takes when it is planned only after the last has ended."""


class OverlappingScheduler(Scheduler):
    """At most two steps may be in flight."""

    _latest: Step | None = None
    """The last step planned, until its result arrives."""

    def schedule(self) -> Step:
        awaited = {} if self._latest is None else self._awaited_tokens(self._latest)
        if self._speculator and self._latest and not _leave_out_drafting(self._speculator, self._latest, awaited):
            return Step(0)
        try:
            for sequence in awaited:
                sequence.num_pending_tokens = 1
            step = super().schedule()
        finally:
            for sequence in awaited:
                sequence.num_pending_tokens = 0
        step.plan.late_masks = late_masks = []
        for place, (sequence, chunk) in enumerate(zip(step.sequences, step.plan.chunks, strict=True)):
            if chunk.end > len(sequence.token_ids):
                chunk.awaited = awaited[sequence]
                if sequence.guide is not None:
                    chunk.mask = None
                    late_masks.append(place)
        if step.sequences:
            self._latest = step
        return step

    def update(self, step: Step, result: StepResult) -> list[SequenceUpdate]:
        if step is self._latest:
            self._latest = None
        return super().update(step, result)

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
            step.void_places.add(place)
            if chunk.state_route is None:  # The position is simply computed again.
                sequence.num_computed = chunk.end - 1
            else:  # A recurrent state cannot be wound back, so it is never risked again.
                sequence.is_planned_ahead = False
                self._requeue(self._running.index(sequence))
        return masks

    def discard_plans(self) -> None:
        self._latest = None
        super().discard_plans()

    def _awaited_tokens(self, latest: Step) -> dict[SequenceState, int]:
        """The running sequences that may go on after the token in flight, each with its chunk's place in that step."""
        return {
            sequence: place
            for place, (sequence, chunk) in enumerate(zip(latest.sequences, latest.plan.chunks, strict=True))
            if chunk.samples
            and chunk.end == sequence.num_computed == len(sequence.token_ids) < sequence.last_position
            and sequence.is_planned_ahead
            and not sequence.finished
        }


def _leave_out_drafting(speculator: Speculator, latest: Step, awaited: dict[SequenceState, int]) -> bool:
    """Take those who are to sit out from `awaited`. False means that the whole step had better wait."""
    if speculator.has_drafter:  # It follows every sequence, from the tokens on the host.
        return not awaited
    loss = 0.0  # The tokens that this step would give if it waited, and does not now.
    for sequence, place in list(awaited.items()):
        chunk = latest.plan.chunks[place]
        gain = speculator.expect_gain(sequence, chunk, len(latest.sequences))
        if chunk.drafts or gain > 1:
            del awaited[sequence]
        loss += gain + (sequence not in awaited)
    return loss <= WAITING_COST * len(latest.sequences)
