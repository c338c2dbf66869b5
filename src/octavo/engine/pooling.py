"""A sequence that ends in a vector. It is a prompt whose chunks hand back hidden rows, where others draw a token.

A pooling model has one step in flight, so a chunk's result is known before the next chunk is planned. A mean's sum
then travels from one to the next in the plan, and grows in the order of positions however the prompt is cut.
"""

from octavo.core.plan import Chunk, ChunkResult
from octavo.core.pooling import Pooled, PoolingOrder
from octavo.core.sequence import SequenceRequest, SequenceUpdate
from octavo.engine.cache_manager import Lease
from octavo.engine.sequence_state import Precedence, SequenceState


class PoolingState(SequenceState):
    """What it has pooled outlasts a preemption, but not a change of weights."""

    __slots__ = ("_pieces", "_rule", "_unpooled")

    def __init__(self, request: SequenceRequest, token_ids: list[int], lease: Lease, precedence: Precedence) -> None:
        super().__init__(request, token_ids, lease, precedence)
        assert request.pooling is not None
        self._rule = request.pooling
        self._unpooled = self._rule.positions(len(token_ids))
        self._pieces: list[Pooled] = []

    @property
    def max_reusable(self) -> int:
        """The cache holds no hidden rows, so a position that is still to be pooled has to be computed."""
        return self._unpooled.start if self._unpooled else len(self.token_ids) - 1

    def plan_chunk(self, end: int) -> Chunk:
        chunk = super().plan_chunk(end)
        positions = range(self._unpooled.start, min(self._unpooled.stop, end))
        sum_so_far = self._pieces[0] if self._pieces and self._rule.pooling_type == "MEAN" else None
        chunk.pooling = PoolingOrder(self._rule, positions, sum_so_far)
        return chunk

    def discard_plans(self) -> None:
        self._unpooled, self._pieces = self._rule.positions(len(self.token_ids)), []

    def absorb(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate | None:
        assert chunk.pooling is not None
        if positions := chunk.pooling.positions:
            self._unpooled = range(positions.stop, self._unpooled.stop)
            if self._rule.pooling_type == "MEAN":
                self._pieces.clear()
            self._pieces.append(result.pooled)
        if chunk.end < len(self.token_ids):
            return None
        cached = self.num_cached_tokens or 0
        return SequenceUpdate(
            self.request.sequence_id, num_cached_tokens=cached, finish_reason="stop", pooled=self._pieces
        )
