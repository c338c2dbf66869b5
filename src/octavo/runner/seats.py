"""What an accelerator's sampler keeps of each sequence between steps, so that a step's cost does not grow with history.

A seat is only a cache of what the plans say. It is found by the identity of a chunk's token list, which only grows.
Nobody tells the runner that a sequence has ended, so the seat that has been idle longest is the next to be given away.
"""

from collections.abc import Sequence

import numpy as np

from octavo.backends.base import Ints
from octavo.core.plan import Chunk, SamplingRule
from octavo.runner.batching import own_list

_NEVER = 2**31 - 1


class Seat:
    __slots__ = ("index", "plain_from", "rule", "token_ids")

    def __init__(self, index: int, chunk: Chunk) -> None:
        self.index = index
        self.rule = rule = chunk.rule
        self.token_ids = own_list(chunk.token_ids)
        """Held, so that no other list can get the `id` that serves as the key."""
        self.plain_from = chunk.num_prompt_tokens + rule.min_tokens if rule.is_plain else _NEVER
        """From this position on, it needs no edit and no report, unless it has a mask."""


class Seats:
    """Each array has a row for each seat."""

    def __init__(self, count: int, vocab_size: int) -> None:
        """No step has more than `count` places."""
        self.numbers = np.zeros((count, 4), np.uint64)
        self.filters = np.zeros((count, 3), np.float32)
        """For `Accelerator.draw`, but for the row of logits and the position."""
        self.strengths = np.zeros((count, 3), np.float32)
        """For `Penalties`."""
        self.penalises = np.zeros(count, bool)
        self.num_counted = np.zeros(count, np.int32)
        """The device has counted the tokens before this position. More than are known means that it must start anew."""
        self._vocab_size = vocab_size
        self._nobody = Seat(count, Chunk((), 0, 0, 0, (), SamplingRule(), False))
        self._seats = [self._nobody] * count
        self._by_list: dict[int, Seat] = {}
        self._last_used = np.zeros(count, np.int64)
        self._num_steps = 0

    def find(self, kept: Ints, chunks: Sequence[Chunk]) -> tuple[Ints, list[Seat]]:
        """The seats of a step's chunks that sample, and before that their indices, after those that are `kept`."""
        self._num_steps = now = self._num_steps + 1
        get, nobody, last_used = self._by_list.get, self._nobody, self._last_used
        last_used.put(kept, now)
        if not chunks:
            return kept, []
        seats = [get(id(own_list(chunk.token_ids)), nobody) for chunk in chunks]
        # All that have a seat keep it before any is given one.
        for place, seat in enumerate(seats):
            if seat.rule is chunks[place].rule and last_used[seat.index] != now:
                last_used[seat.index] = now
            else:
                seats[place] = nobody
        for place, seat in enumerate(seats):
            if seat is nobody:
                seats[place] = seat = self._give(int(last_used.argmin()), chunks[place])
                last_used[seat.index] = now
        return np.concatenate([kept, np.array([seat.index for seat in seats], np.int32)]), seats

    def index_of(self, token_ids: Sequence[int]) -> int:
        """For a sequence that has sampled in the latest step."""
        return self._by_list[id(own_list(token_ids))].index

    def _give(self, index: int, chunk: Chunk) -> Seat:
        old, rule = self._seats[index], chunk.rule
        if self._by_list.get(id(old.token_ids)) is old:
            del self._by_list[id(old.token_ids)]
        seat = self._seats[index] = Seat(index, chunk)
        self._by_list[id(seat.token_ids)] = seat
        self.numbers[index, 1] = min(rule.top_k, self._vocab_size)
        self.numbers[index, 2] = rule.seed
        self.filters[index] = rule.temperature, rule.top_p, rule.min_p
        self.strengths[index] = strengths = rule.repetition_penalty, rule.frequency_penalty, rule.presence_penalty
        self.penalises[index] = strengths != (1, 0, 0)
        self.num_counted[index] = _NEVER
        return seat
