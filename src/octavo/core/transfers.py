"""Copies between the cache and its lower tiers, as plain data: what the engine orders, and what each rank answers.

Ranks take orders in turn with plans, and carry them out beside the steps.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """A block's page, or a slot of recurrent states."""

    is_slot: bool
    number: int


class Item(NamedTuple):
    place: Place
    key: Hashable
    """As in the engine's pools. Its `repr` is the same in every process."""
    num_pending: int = 0
    """Of a snapshot that is saved."""


class Search(NamedTuple):
    """Which of these keys the tiers have. It ends at the first missing one that all later ones need."""

    ticket: int
    keys: list[tuple[Hashable, bool]]
    """Each with whether the later ones need it."""


class Load(NamedTuple):
    """Fill these places in order, as far as the tiers still can."""

    ticket: int
    items: list[Item]


class Answer(NamedTuple):
    ticket: int
    found: frozenset[tuple[Hashable, int]] = frozenset()
    """The keys that were found or loaded, the latter each with its `num_pending`."""


@dataclass(slots=True)
class TransferOrder:
    """Carried out in the order of its fields."""

    abandoned: list[int] = field(default_factory=list)
    """Tickets. Their loads write nothing more."""
    reused: list[Place] = field(default_factory=list)
    """Places that are about to be overwritten, so a save from one that is not complete by now is dropped."""
    saves: list[Item] = field(default_factory=list)
    """What a tier has already only counts as used, the last one latest."""
    reads: list[Search | Load] = field(default_factory=list)
    """Every rank answers each, sooner or later."""
    wait_seconds: float = 0
    """The longest to wait for an answer, or with `flushes` for the saves."""
    flushes: bool = False

    def find_nothing(self) -> list[Answer]:
        return [Answer(read.ticket) for read in self.reads]
