"""What an accelerator's sampler keeps of each sequence between steps, so that a step's cost does not grow with history.

A seat is only a cache of what the plans say. It is found by the identity of a chunk's token list, which only grows.
Nobody tells the runner that a sequence has ended, so the seat that has been idle longest is the next to be given away.
"""

import sys
from collections.abc import Sequence

import numpy as np

from octavo.backends.base import Ints
from octavo.core.plan import Chunk, SamplingRule

_NEVER = sys.maxsize


class Seat:
    __slots__ = ("index", "num_counted", "plain_from", "rule", "token_ids")

    def __init__(self, index: int, chunk: Chunk) -> None:
        rule = chunk.rule
        self.index = index
        self.rule = rule
        self.token_ids = chunk.token_ids
        """Held, so that no other list can get the `id` that serves as the key."""
        self.num_counted = _NEVER
        """The device has counted the tokens before this position. More than are known means that it must start anew."""
        has_lists = rule.logit_bias or rule.bad_words or rule.allowed_token_ids is not None
        is_plain = not has_lists and rule.num_logprobs is None
        self.plain_from = chunk.num_prompt_tokens + rule.min_tokens if is_plain else _NEVER
        """From this position on, it needs no edit and no report, unless it has a mask."""


class Seats:
    """Each array has a row for each seat."""

    def __init__(self, count: int, vocab_size: int) -> None:
        """No step has more than `count` chunks."""
        self.numbers = np.zeros((count, 4), np.uint64)
        self.filters = np.zeros((count, 3), np.float32)
        """For `Accelerator.draw`, but for the row of logits and the position."""
        self.strengths = np.zeros((count, 3), np.float32)
        """For `Penalties`."""
        self.penalises = np.zeros(count, bool)
        self._vocab_size = vocab_size
        self._nobody = Seat(count, Chunk((), 0, 0, 0, (), SamplingRule(), False))
        self._seats = [self._nobody] * count
        self._by_list: dict[int, Seat] = {}
        self._last_used = np.zeros(count + 1, np.int64)
        self._num_steps = 0

    def find(self, chunks: Sequence[Chunk]) -> tuple[Ints, dict[int, Seat]]:
        """The seat's index for each of a step's chunks that sample, and by their places the seats that need more.

        Most need nothing: they take the token in flight, which the device counts by itself, and draw the next.
        """
        get, nobody = self._by_list.get, self._nobody
        listed: list[int] = []
        unusual: dict[int, Seat] = {}
        for chunk in chunks:
            seat, end = get(id(chunk.token_ids), nobody), chunk.end
            follows = seat.plain_from <= end == seat.num_counted + 1 and seat.rule is chunk.rule
            if follows and chunk.awaited is not None and chunk.mask is None:
                seat.num_counted = end
                listed.append(seat.index)
            else:
                unusual[len(listed)] = seat
                listed.append(nobody.index)
        self._num_steps = now = self._num_steps + 1
        indices, last_used = np.array(listed, np.int32), self._last_used
        last_used[indices] = now
        # All that have a seat keep it before any is given one.
        for place, seat in unusual.items():
            if seat.rule is not chunks[place].rule or last_used[seat.index] == now:
                unusual[place] = nobody
            last_used[unusual[place].index] = now
        for place, seat in unusual.items():
            if seat is nobody:
                seat = unusual[place] = self._give(int(last_used.argmin()), chunks[place])
                last_used[seat.index] = now
            indices[place] = seat.index
        return indices, unusual

    def index_of(self, token_ids: Sequence[int]) -> int:
        """For a sequence that has sampled in the latest step."""
        return self._by_list[id(token_ids)].index

    def _give(self, index: int, chunk: Chunk) -> Seat:
        old, rule = self._seats[index], chunk.rule
        if self._by_list.get(id(old.token_ids)) is old:
            del self._by_list[id(old.token_ids)]
        seat = self._seats[index] = self._by_list[id(chunk.token_ids)] = Seat(index, chunk)
        self.numbers[index, 1] = min(rule.top_k, self._vocab_size)
        self.numbers[index, 2] = rule.seed
        self.filters[index] = rule.temperature, rule.top_p, rule.min_p
        self.strengths[index] = strengths = rule.repetition_penalty, rule.frequency_penalty, rule.presence_penalty
        self.penalises[index] = strengths != (1, 0, 0)
        return seat
