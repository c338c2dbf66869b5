"""Which tiles the vision tower reads in each step, and which of its outputs the runner keeps.

A sequence with pictures stays in the queue, holding no seat and no blocks, until the tower has read every tile that the
prefix cache does not cover. Others pass it meanwhile. It claims those tiles all at once, and gives them up when its
prompt is planned past them, so no two sequences wait for each other.

Outputs that nobody claims are kept, least recently used first out. Claims stay within the same capacity, except for a
single prompt that needs more. So that a large prompt holds up no small one, claims that find no room may pass it, up to
a further quarter of the capacity together.

The tower has a share of each step, counted in arithmetic, and a tile may take many steps. While one sequence's tiles
take long, every other step goes to one that has at most half as much left.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate

from octavo.core.errors import ValidationError
from octavo.core.pictures import Tile, VisionInfo, tower_piece_flops
from octavo.core.plan import Chunk, ChunkPictures, PlacedTile, StepPlan, TowerOrder, TowerRun
from octavo.core.sequence import SequenceRequest
from octavo.engine.sequence_state import SequenceState

_PIECES_PER_LAYER = 16
"""A tower stops no more often than this, unless its pieces are at their limit. Less would only make empty steps."""
_PASSING_SHARE = 0.25


@dataclass(slots=True)
class _Output:
    num_tokens: int
    flops: float
    tile: Tile | None
    """Until it has been sent to the runner."""
    progress: float = 0.0
    num_claims: int = 0

    @property
    def flops_left(self) -> float:
        return self.flops * (1 - self.progress)


class _Prompt:
    """Where one sequence's tiles lie."""

    def __init__(self, request: SequenceRequest, vision: VisionInfo) -> None:
        self.spans = request.tile_spans
        # Outputs are shared as blocks are, since the time that a request takes would tell of another's picture.
        salt = repr(request.cache_salt).encode()
        self.placed = [PlacedTile(sha256(span.tile.key + salt).digest(), *span[:3]) for span in self.spans]
        self.starts = [span.start for span in self.spans]
        self.stops = [span.stop for span in self.spans]
        self.rope_shifts = list(accumulate((tile.rope_shift * vision.has_mrope for tile in self.placed), initial=0))
        self.num_refused_tokens = 0
        """The size of its last claim, if that found no room."""

    def first_after(self, position: int) -> int:
        """The first span that has a token at or after the position."""
        return bisect_right(self.stops, position)

    def for_chunk(self, chunk: Chunk) -> ChunkPictures | None:
        first = self.first_after(chunk.start)
        tiles = tuple(self.placed[first : bisect_left(self.starts, chunk.end)])
        return ChunkPictures(self.rope_shifts[first], tiles) if tiles or self.rope_shifts[first] else None


class TowerQueue:
    def __init__(self, vision: VisionInfo, flops_per_step: float) -> None:
        self._vision = vision
        self._flops_per_step = flops_per_step
        self._piece_flops = tower_piece_flops(flops_per_step)
        self._prompts: dict[SequenceState, _Prompt] = {}
        self._claims: dict[SequenceState, dict[bytes, _Output]] = {}
        self._outputs: dict[bytes, _Output] = {}
        self._unclaimed: OrderedDict[bytes, None] = OrderedDict()
        self._num_tokens = self._num_claimed_tokens = 0
        self._first_refused: SequenceState | None = None
        """The best sequence whose claim found no room. A worse one may only pass it."""
        self._passing: dict[SequenceState, int] = {}
        """The tokens of each claim that is outside the capacity."""
        self._order = TowerOrder()
        self._is_short_turn = False

    def is_ready(self, sequence: SequenceState, position: int) -> bool:
        """Whether a waiting sequence can go on from `position`. If not, its tiles are queued as soon as they fit."""
        if (prompt := self._prompts.get(sequence)) is None:
            prompt = self._prompts[sequence] = _Prompt(sequence.request, self._vision)
        first = prompt.first_after(position)
        needed = {placed.key: span for placed, span in zip(prompt.placed[first:], prompt.spans[first:], strict=True)}
        if not needed.keys() <= self._claims.get(sequence, {}).keys():
            self.release(sequence)
            if not self._claim(sequence, {key: (span.num_tokens, span.tile) for key, span in needed.items()}):
                return False
        if self._first_refused is sequence:
            self._first_refused = None
        return all(self._outputs[key].progress == 1 for key in needed)

    def is_shut_out(self, sequence: SequenceState) -> bool:
        """Whether its claim would be refused again. This spares a long queue its look-ups in the prefix cache."""
        prompt = self._prompts.get(sequence)
        return prompt is not None and self._is_behind(sequence) and not self._may_pass(prompt.num_refused_tokens)

    def whole_spans(self, sequence: SequenceState, end: int, *, may_overrun: bool) -> int:
        """The end of a running sequence's chunk, moved out of any span whose tokens attend both ways.

        It moves back, unless that leaves nothing to compute and the step `may_overrun` its budget.
        """
        prompt = self._prompts[sequence]
        index = prompt.first_after(end)
        if not self._vision.attends_both_ways or index == len(prompt.starts) or end <= prompt.starts[index]:
            return end
        if prompt.starts[index] <= sequence.num_computed and may_overrun:
            return prompt.stops[index]
        return max(prompt.starts[index], sequence.num_computed)

    def complete(self, plan: StepPlan, sequences: Sequence[SequenceState]) -> None:
        """Add the pictures to a step's chunks, and the tower's work to its plan."""
        if not self._prompts:
            return
        self._spend_share()
        if self._order.runs or (plan.chunks and (self._order.dropped or self._order.clears)):
            self._order.piece_flops = self._piece_flops
            plan.tower, self._order = self._order, TowerOrder()
        for sequence, chunk in zip(sequences, plan.chunks, strict=True):
            if prompt := self._prompts.get(sequence):
                chunk.pictures = prompt.for_chunk(chunk)
                if chunk.end >= prompt.stops[-1]:
                    self.release(sequence)  # What this drops goes with a later plan.

    def release(self, sequence: SequenceState) -> None:
        self._passing.pop(sequence, None)
        for key, output in self._claims.pop(sequence, {}).items():
            output.num_claims -= 1
            if output.num_claims == 0:
                self._num_claimed_tokens -= output.num_tokens
                self._unclaimed[key] = None
                if output.progress < 1:
                    self._drop(key)
        self._trim()

    def remove(self, sequence: SequenceState) -> None:
        if self._prompts.pop(sequence, None):
            self.release(sequence)
        if self._first_refused is sequence:
            self._first_refused = None

    def clear(self) -> None:
        """Forget every output. No sequence may be running."""
        self._claims.clear()
        self._passing.clear()
        self._outputs.clear()
        self._unclaimed.clear()
        self._num_tokens = self._num_claimed_tokens = 0
        self._order = TowerOrder(clears=True)

    def drop_unclaimed(self) -> None:
        for key in list(self._unclaimed):
            self._drop(key)

    def _claim(self, sequence: SequenceState, needed: dict[bytes, tuple[int, Tile]]) -> bool:
        outputs = self._outputs
        extra = sum(size for key, (size, _) in needed.items() if key not in outputs or key in self._unclaimed)
        prompt, is_behind = self._prompts[sequence], self._is_behind(sequence)
        num_inside = self._num_claimed_tokens - sum(self._passing.values())
        is_alone = len(self._claims) == len(self._passing)
        if is_behind or (extra and not is_alone and num_inside + extra > self._vision.cache_tokens):
            if not self._may_pass(num_tokens := sum(size for size, _ in needed.values())):
                prompt.num_refused_tokens = num_tokens
                if not is_behind:
                    self._first_refused = sequence
                return False
            self._passing[sequence] = num_tokens
        prompt.num_refused_tokens = 0
        for key, (size, tile) in needed.items():
            if key not in outputs:
                outputs[key] = _Output(size, self._vision.flops(size), tile)
                self._num_tokens += size
            outputs[key].num_claims += 1
            self._unclaimed.pop(key, None)
        self._claims[sequence] = {key: outputs[key] for key in needed}
        self._num_claimed_tokens += extra
        self._trim()
        return True

    def _is_behind(self, sequence: SequenceState) -> bool:
        return self._first_refused is not None and self._first_refused.precedence < sequence.precedence

    def _may_pass(self, num_tokens: int) -> bool:
        return sum(self._passing.values()) + num_tokens <= _PASSING_SHARE * self._vision.cache_tokens

    def _trim(self) -> None:
        while self._unclaimed and self._num_tokens > self._vision.cache_tokens:
            self._drop(next(iter(self._unclaimed)))

    def _drop(self, key: bytes) -> None:
        del self._unclaimed[key]
        output = self._outputs.pop(key)
        self._num_tokens -= output.num_tokens
        if output.tile is None:
            self._order.dropped.append(key)

    def _spend_share(self) -> None:
        left = {one: sum(output.flops_left for output in claim.values()) for one, claim in self._claims.items()}
        if not (line := sorted((one for one in left if left[one]), key=lambda one: one.precedence)):
            return
        self._is_short_turn = not self._is_short_turn
        short = min(
            (one for one in line if one.precedence.priority == line[0].precedence.priority), key=left.__getitem__
        )
        if self._is_short_turn and 2 * left[short] <= left[line[0]]:
            line.insert(0, short)
        share, least = self._flops_per_step, 1 / (_PIECES_PER_LAYER * self._vision.num_layers)
        for key, output in (item for one in line for item in self._claims[one].items()):
            if output.progress < 1:
                advance = max(share / output.flops, min(least, self._piece_flops / output.flops))
                share -= min(output.flops_left, share)
                output.progress = min(output.progress + advance, 1.0)
                self._order.runs.append(TowerRun(key, output.tile, output.progress))
                output.tile = None
                if share <= 0:
                    return


def check_spans(request: SequenceRequest, vision: VisionInfo | None, why_no_vision: str) -> None:
    """Refuse tiles that the tower could not read, since a failed step would take other sequences with it."""
    if vision is None:
        raise ValidationError(f"This model takes no pictures, as {why_no_vision}.", "prompt")
    end = 0
    for span in request.tile_spans:
        tile = span.tile
        sides = [vision.tile_size or count * vision.token_size for count in (span.rows, span.columns)]
        is_readable = [tile.height, tile.width] == sides and 0 < span.num_tokens <= vision.max_tile_tokens
        if not is_readable or span != vision.span(span.start, tile):
            raise ValidationError(f"The model's tower reads no tile of {tile.width} x {tile.height} pixels.", "prompt")
        if span.start < end or span.stop > len(request.prompt_token_ids):
            raise ValidationError("The pictures' tokens must lie in order, and whole, within the prompt.", "prompt")
        end = span.stop
