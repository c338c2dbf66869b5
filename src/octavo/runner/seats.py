"""What an accelerator's sampler keeps of each sequence between steps, so that a step's cost does not grow with history.

A seat is only a cache of what the plans say. It is found by the identity of a chunk's token list, which only grows.
Nobody tells the runner that a sequence has ended, so the seat that has been idle longest is the next to be given away.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from octavo.core.plan import Chunk


class Seat:
    __slots__ = ("edited_until", "index", "key", "last_used", "num_counted", "penalises", "rule", "token_ids")

    def __init__(self, index: int, chunk: Chunk) -> None:
        rule = chunk.rule
        self.index = index
        self.token_ids, self.rule = chunk.token_ids, rule
        """Held, so that nothing else can get the ids in the key."""
        self.key = id(chunk.token_ids), id(rule)
        self.last_used = 0
        self.penalises = rule.repetition_penalty != 1 or rule.frequency_penalty != 0 or rule.presence_penalty != 0
        self.num_counted = sys.maxsize
        """The device has counted the tokens before this position. More than are known means that it must start anew."""
        has_lists = rule.logit_bias or rule.bad_words or rule.allowed_token_ids is not None
        self.edited_until = sys.maxsize if has_lists else chunk.num_prompt_tokens + rule.min_tokens
        """From this position on, only a mask and the penalties change its logits."""


class Seats:
    def __init__(self, count: int, vocab_size: int) -> None:
        """No step has more than `count` chunks."""
        self.numbers = np.zeros((count, 4), np.uint64)
        self.filters = np.zeros((count, 3), np.float32)
        """Each seat's row for `Accelerator.draw`, but for the row of logits and the position."""
        self.strengths = np.zeros((count, 3), np.float32)
        """Its row of `Penalties.strengths`."""
        self._count = count
        self._vocab_size = vocab_size
        self._taken: dict[tuple[int, int], Seat] = {}
        self._num_steps = 0

    def find(self, chunks: Sequence[Chunk]) -> list[Seat]:
        """A seat for each of a step's chunks that sample."""
        self._num_steps = now = self._num_steps + 1
        taken = self._taken
        found = [taken.get((id(chunk.token_ids), id(chunk.rule))) for chunk in chunks]
        seats = list(filter(None, found))
        for seat in seats:
            seat.last_used = now
        if len(seats) == len(chunks):
            return seats
        idle = [seat for seat in taken.values() if seat.last_used < now]
        idle.sort(key=attrgetter("last_used"), reverse=True)
        return [seat or self._give(chunk, idle) for seat, chunk in zip(found, chunks, strict=True)]

    def _give(self, chunk: Chunk, idle: list[Seat]) -> Seat:
        taken, rule = self._taken, chunk.rule
        if twin := taken.get((id(chunk.token_ids), id(rule))):
            return twin
        index = len(taken) if len(taken) < self._count else taken.pop(idle.pop().key).index
        seat = Seat(index, chunk)
        seat.last_used = self._num_steps
        taken[seat.key] = seat
        self.numbers[index, 1] = min(rule.top_k, self._vocab_size)
        self.numbers[index, 2] = rule.seed
        self.filters[index] = rule.temperature, rule.top_p, rule.min_p
        self.strengths[index] = rule.repetition_penalty, rule.frequency_penalty, rule.presence_penalty
        return seat
