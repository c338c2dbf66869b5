"""Chunks that are planned while the step before them still checks drafts, or has yet to guess the next ones.

Such a chunk is planned as if no draft were accepted, with blocks enough for all to be, and with rows set aside for the
guess to come. When the result arrives it is moved and filled in, which takes no decision and can't fail. So its plan is
submitted at once, and the result is taken in while the device works again.
"""

from dataclasses import dataclass

from octavo.core.plan import Chunk, ChunkResult, Guess
from octavo.engine.cache_manager import CacheManager
from octavo.engine.sequence_state import SequenceState


@dataclass(slots=True)
class Provisional:
    sequence: SequenceState
    chunk: Chunk
    earlier: Chunk
    """The sequence's chunk in flight."""
    max_drafts: int = 0
    least_chance: float = 0.0
    """A guessed token is checked only if it and all before it are this likely to be right."""
    reach: int = 0
    """Its drafts and the next guesses end before this position, up to which it has blocks."""

    @property
    def latest_end(self) -> int:
        """The chunk's `end`, if all the drafts in flight are accepted."""
        return self.chunk.end + len(self.earlier.drafts)

    def settle(self, result: ChunkResult, cache: CacheManager) -> None:
        """`result` is the earlier chunk's, which the sequence has not absorbed yet."""
        sequence, chunk = self.sequence, self.chunk
        # If a draw has failed, so has the sequence, and this chunk's result will be dropped.
        chunk.last_tokens = [drawn.token_id or 0 for drawn in (result, *result.followers)]
        chunk.awaited = None
        if num_accepted := len(result.followers):
            chunk.start += num_accepted
            chunk.end = sequence.num_computed = chunk.start + 1
            cache.move_on(sequence.lease, num_accepted)
            chunk.state_route = sequence.lease.state_route
        room = max(self.reach - chunk.end, 0)
        if result.guess:
            chunk.drafts = result.guess.token_ids[: min(self._count_likely(result.guess), self.max_drafts, room)]
        if order := chunk.draft_order:
            order.count = min(order.count, room - len(chunk.drafts) - 1)
            order.num_fed = len(result.guess.token_ids) if result.guess else 0
            if order.count <= 0:
                chunk.draft_order = None

    def _count_likely(self, guess: Guess) -> int:
        assert self.earlier.draft_order is not None
        chance, chances = 1.0, self.earlier.draft_order.chances
        for count, grade in enumerate(guess.grades):
            chance *= chances[grade]
            if chance < self.least_chance:
                return count
        return len(guess.grades)
