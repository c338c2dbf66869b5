"""The special tokens that a tokenizer puts round a text or a pair, and truncation that keeps them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import tokenizers


@dataclass(frozen=True)
class Frame:
    """One text is `start + text + end`, and a pair is `pair_start + first + middle + second + pair_end`."""

    start: list[int]
    end: list[int]
    pair_start: list[int]
    middle: list[int]
    pair_end: list[int]
    num_typed_before_second: int | None
    """The last so many tokens of the middle have type 1, as the second text has. None if all have type 0."""

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> Self:
        """A post-processor cannot be asked, so it is tried on a letter."""
        one, two = backend.encode("a"), backend.encode("a", "a")
        text, first, second = _span(one.sequence_ids, 0), _span(two.sequence_ids, 0), _span(two.sequence_ids, 1)
        typed = second.start - two.type_ids.index(1) if 1 in two.type_ids else None
        pair = two.ids[: first.start], two.ids[first.stop : second.start], two.ids[second.stop :]
        return cls(one.ids[: text.start], one.ids[text.stop :], *pair, typed)

    @classmethod
    def shared_by(cls, one: list[int], other: list[int]) -> Self:
        """A template's, from its tokens for two unlike texts. It has none for a pair."""
        return cls(_common_start(one, other), _common_start(reversed(one), reversed(other))[::-1], [], [], [], None)

    @property
    def size(self) -> int:
        return len(self.start) + len(self.end)

    @property
    def pair_size(self) -> int:
        return len(self.pair_start) + len(self.middle) + len(self.pair_end)

    def holds(self, token_ids: list[int]) -> bool:
        """Whether they begin and end as this tokenizer's texts do."""
        return token_ids[: len(self.start)] == self.start and token_ids[len(token_ids) - len(self.end) :] == self.end

    def strip(self, token_ids: list[int]) -> list[int]:
        return token_ids[len(self.start) : len(token_ids) - len(self.end)]

    def join(self, first: list[int], second: list[int]) -> tuple[list[int], int | None]:
        """The pair's tokens, and the position from which they have type 1."""
        head = [*self.pair_start, *first, *self.middle]
        typed = self.num_typed_before_second
        return [*head, *second, *self.pair_end], None if typed is None else len(head) - typed


NO_FRAME = Frame([], [], [], [], [], None)


def cut(token_ids: list[int], count: int, *, keep_end: bool) -> list[int]:
    return token_ids[max(len(token_ids) - count, 0) :] if keep_end else token_ids[:count]


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which a pair is cut. As in transformers, the longer text gives way until they are equal."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (shorter, longer) if first <= second else (longer, shorter)


def _common_start(one: Iterable[int], other: Iterable[int]) -> list[int]:
    return [token_id for token_id, _ in takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False))]


def _span(sequence_ids: Sequence[int | None], wanted: int) -> range:
    places = [place for place, sequence in enumerate(sequence_ids) if sequence == wanted]
    return range(places[0], places[-1] + 1) if places else range(0)
