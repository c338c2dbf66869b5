"""The cache of a model with recurrent layers: blocks as ever, and slots for its states.

A running sequence has a slot of its own, which each chunk overwrites. A state can't be wound back, so a sequence can
resume only where there is a snapshot as well as blocks. Snapshots sit at the ends of spans, under the blocks' names.
They are taken where a later prompt is likely to need one, and never at the cost of a seat:

- in the middle of a chunk, by one more write: shortly before the prompt's end, at waypoints whose distance from that
  end doubles, and where the prompt parts from a cached or a waiting one;
- between chunks, for nothing: the sequence's slot becomes the snapshot, and the next chunk writes to another.

A slot that a step reads or writes is held until the next step is planned, and a snapshot that a step writes is
published only then. So no chunk touches a slot that another chunk of its step writes.

When steps overlap, a chunk may be planned before the tokens that name its boundary are in. It then writes to another
slot all the same, and the old one becomes the snapshot once they are.
"""

from bisect import bisect_left
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo.core.cache_layout import CacheLayout
from octavo.core.plan import StateRoute
from octavo.engine.block_keys import KeyChain
from octavo.engine.cache_manager import CacheManager, Lease
from octavo.engine.slot_pool import SlotPool, Worth

REPLY_HEADER_TOKENS = 8
"""A chat's prompt ends by opening the reply, which the next turn's prompt may spell otherwise."""
FIRST_WAYPOINT_SPANS = 4
"""A prompt's waypoints lie at least this far from its end."""
OUTPUT_WAYPOINT_SPANS = 16
"""An output's end is not known, so its waypoints are evenly spaced."""
_WAIT_SHARE = 16
"""A wait for a snapshot holds up admissions. Two steps in a row allow one only if it saves this part of a step."""


@dataclass(slots=True)
class _Holding:
    """A running sequence's slots."""

    slot: int
    source: int | None
    """What its next chunk reads: its own slot, a snapshot that it holds, or nothing at position 0."""
    position: int
    """Of the state in `source`. Accepted drafts may have taken the sequence further."""
    last_boundary: int
    """The last at which a snapshot was considered."""
    marks: dict[int, Worth]
    """Where snapshots are still wanted."""
    latest_key: bytes | None = None

    def borrowed(self) -> list[int]:
        return [] if self.source is None or self.source == self.slot else [self.source]


class _Unwritten(NamedTuple):
    position: int
    slot: int
    worth: Worth


class _Unnamed(NamedTuple):
    boundary: int
    slot: int
    num_pending: int


class SnapshottingCacheManager(CacheManager):
    def __init__(self, layout: CacheLayout, *, max_chunk: int, prefix_caching: bool, key_lookahead: int = 0) -> None:
        super().__init__(layout, max_chunk=max_chunk, prefix_caching=prefix_caching, key_lookahead=key_lookahead)
        self.slots = SlotPool(layout.slots.count, grow_before_evicting=prefix_caching)
        self.pools.append(self.slots)
        self._holdings: dict[Lease, _Holding] = {}
        self._held_for_step: list[int] = []
        self._unwritten: dict[bytes, _Unwritten] = {}
        """The snapshots that the last step planned, by key."""
        self._unnamed: dict[Lease, _Unnamed] = {}
        """The slots that the last step's chunks have left behind, at boundaries whose tokens were in flight."""
        self._step_waits = self._last_step_waited = False

    def begin_step(self) -> None:
        for key, (_, slot, worth) in self._unwritten.items():
            self.slots.publish_snapshot(slot, key, worth)
        self._unwritten.clear()
        self._unnamed.clear()
        self.slots.release(self._held_for_step)
        self._held_for_step.clear()
        self._last_step_waited, self._step_waits = self._step_waits, False

    def forget_keys(self) -> None:
        self.begin_step()
        super().forget_keys()
        self.slots.forget_keys()

    def find_prefix(self, lease: Lease, limit: int, elsewhere: Container[Hashable] = ()) -> int:
        def has_snapshot(boundary: int) -> bool:
            assert lease.chain is not None
            return self.slots.find(key := self._name(lease.chain, boundary)) is not None or key in elsewhere

        position = super().find_prefix(lease, limit, elsewhere)
        while position and not has_snapshot(position):
            limit = next(filter(has_snapshot, range(position - self._span, 0, -self._span)), 0)
            position = super().find_prefix(lease, limit, elsewhere)  # A window's blocks may be gone there.
        return position

    def list_needed(self, lease: Lease, position: int) -> list[list[Hashable]]:
        assert lease.chain is not None
        return [*super().list_needed(lease, position), [self._name(lease.chain, position)]]

    def must_wait(self, lease: Lease, position: int, limit: int) -> bool:
        least = position + 1 + self._last_step_waited * (self._max_chunk // _WAIT_SHARE)
        self._step_waits = lease.chain is not None and any(
            least <= snapshot.position <= limit and self._name(lease.chain, snapshot.position) == key
            for key, snapshot in self._unwritten.items()
        )
        return self._step_waits or super().must_wait(lease, position, limit)

    def count_victims(self, lease: Lease, position: int, num_tokens: int, victims: Sequence[Lease]) -> int | None:
        """There are more slots than seats, so only those that are held for a step or two can leave too few."""
        source = self._find_snapshot(lease, position)
        if self.slots.num_free < 1 + (source is not None and self.slots.num_holders(source) == 0):
            return None
        return super().count_victims(lease, position, num_tokens, victims)

    def resume_at(self, lease: Lease, position: int) -> None:
        super().resume_at(lease, position)
        marks = self._choose_marks(lease, position)
        state_position = position
        if (source := self._find_snapshot(lease, position)) is not None:
            slots = self.slots
            slots.share([source])
            state_position -= slots.num_pending[source]
            if slots.worth[source] <= Worth.WAYPOINT:
                slots.worth[source] = Worth.FORK
            elif Worth.END in marks.values():
                self._supersede_ends(lease, position)
        self._holdings[lease] = _Holding(self.slots.allocate(), source, state_position, position, marks)

    def foresee(self, lease: Lease, start: int, end: int, waiting: Iterable[Lease]) -> None:
        marks = self._holdings[lease].marks
        if (chain := lease.chain) is None or not marks:
            return
        # A fork lies in the chunk if the boundary after it is the first to differ. Near the end, that snapshot serves.
        first = self._boundary(start) + self._span
        boundaries = range(first, min(end + self._span, max(marks)) + 1, self._span)
        for other in waiting:
            if other.chain and 0 < (shared := self._count_shared(chain, other.chain, boundaries)) < len(boundaries):
                marks[boundaries[shared - 1]] = Worth.FORK

    def extend(self, lease: Lease, start: int, end: int) -> bool:
        if not super().extend(lease, start, end):
            return False
        holding = self._holdings[lease]
        if start >= holding.last_boundary + self._span and lease.chain is not None:
            if (boundary := self._boundary(start)) <= lease.chain.reach:
                self._leave_snapshot(holding, lease.chain, boundary)
            elif holding.source == holding.slot:
                self._leave_unnamed(lease, boundary, holding.position)
        saves = self._plan_snapshots(holding, lease.chain, end) if holding.marks and lease.chain else ()
        lease.state_route = StateRoute(holding.source, start - holding.position, (*saves, (end, holding.slot)))
        self._held_for_step += holding.borrowed()
        holding.source = holding.slot
        holding.position = end
        return True

    def move_on(self, lease: Lease, count: int) -> None:
        assert lease.state_route is not None
        holding, (source, num_pending, _) = self._holdings[lease], lease.state_route
        start = holding.position - 1
        if source == holding.slot and lease.chain is not None:
            self._leave_unnamed(lease, self._boundary(start + count), start - num_pending)
            self._held_for_step += holding.borrowed()
        holding.source = holding.slot
        holding.position += count
        lease.state_route = StateRoute(source, num_pending + count, ((holding.position, holding.slot),))

    def publish(self, lease: Lease, end: int) -> None:
        super().publish(lease, end)
        if lease.chain and lease in self._unnamed and self._unnamed[lease].boundary <= lease.published:
            holding, (boundary, slot, num_pending) = self._holdings[lease], self._unnamed.pop(lease)
            if not self._raise_worth(key := self._name(lease.chain, boundary), worth := self._usual_worth(boundary)):
                if (latest := self._find_latest(holding)) is not None:
                    self.slots.forget(latest)
                self.slots.publish_snapshot(slot, key, worth, num_pending)
                holding.latest_key = key

    def release(self, lease: Lease) -> None:
        if (holding := self._holdings.pop(lease, None)) is not None:
            if lease.chain is not None and self.prefix_caching:
                self._leave_last_snapshot(holding, lease.chain, lease.published)
            self.slots.release([*holding.borrowed(), holding.slot])
        super().release(lease)

    def _missing_in_span(self, chain: KeyChain, start: int) -> Iterator[tuple[Hashable, bool]]:
        yield from super()._missing_in_span(chain, start)
        if self.slots.find(key := self._name(chain, start + self._span)) is None:
            yield key, False

    def _choose_marks(self, lease: Lease, position: int) -> dict[int, Worth]:
        if lease.chain is None:
            return {}
        reach = lease.chain.reach
        end = self._boundary(reach - REPLY_HEADER_TOKENS)
        marks = {}
        if self.prefix_caching:
            distance = FIRST_WAYPOINT_SPANS * self._span
            while distance < reach - position:
                marks[reach - distance - reach % distance] = Worth.WAYPOINT
                distance *= 2
            fork = super().find_prefix(lease, max(end, 0))
            if fork > position + self._span:
                marks[fork] = Worth.FORK
        marks.setdefault(end, Worth.END)
        return {boundary: worth for boundary, worth in marks.items() if boundary > position}

    def _supersede_ends(self, lease: Lease, position: int) -> None:
        for boundary in range(position, 0, -self._span):
            if (slot := self._find_snapshot(lease, boundary)) is not None and self.slots.worth[slot] is Worth.END:
                self.slots.worth[slot] = Worth.SUPERSEDED

    def _plan_snapshots(self, holding: _Holding, chain: KeyChain, end: int) -> list[tuple[int, int]]:
        """Those within a chunk. One at its very end is left to `_leave_snapshot`."""
        due = [(holding.marks.pop(position), position) for position in list(holding.marks) if position < end]
        saves = []
        for worth, position in sorted(due, reverse=True):
            key = self._name(chain, position)
            if not self._raise_worth(key, worth) and self.slots.has_room_for(worth):
                slot = self.slots.allocate()
                self._held_for_step.append(slot)
                self._unwritten[key] = _Unwritten(position, slot, worth)
                saves.append((position, slot))
        if saves and (latest := self._find_latest(holding)) is not None:
            self.slots.worth[latest] = Worth.WAYPOINT
            holding.latest_key = None
        return sorted(saves)

    def _leave_snapshot(self, holding: _Holding, chain: KeyChain, boundary: int) -> None:
        """Turn the sequence's slot into the snapshot at a boundary that it has just reached, and give it another."""
        can_freeze = self._can_freeze(holding, boundary) and (self.prefix_caching or boundary in holding.marks)
        holding.last_boundary = boundary
        worth = holding.marks.pop(boundary, self._usual_worth(boundary))
        if not can_freeze or self._raise_worth(key := self._name(chain, boundary), worth):
            return
        if (latest := self._find_latest(holding)) is not None:
            self.slots.forget(latest)
        if self.slots.has_room_for(worth):
            self.slots.publish_snapshot(holding.slot, key, worth, boundary - holding.position)
            holding.slot = self.slots.allocate()
            holding.latest_key = key

    def _leave_unnamed(self, lease: Lease, boundary: int, state_position: int) -> None:
        """`_leave_snapshot`, but for the name, which `publish` gives it."""
        holding = self._holdings[lease]
        is_new = boundary >= state_position and boundary > holding.last_boundary
        if is_new and self.prefix_caching and self.slots.has_room_for(self._usual_worth(boundary)):
            self._unnamed[lease] = _Unnamed(boundary, holding.slot, boundary - state_position)
            holding.slot, holding.last_boundary = self.slots.allocate(), boundary

    def _usual_worth(self, boundary: int) -> Worth:
        return Worth.LATEST if boundary % (OUTPUT_WAYPOINT_SPANS * self._span) else Worth.WAYPOINT

    def _leave_last_snapshot(self, holding: _Holding, chain: KeyChain, boundary: int) -> None:
        """It takes no snapshot away, as a sequence that is being admitted may have just found that one."""
        if self._can_freeze(holding, boundary):
            if (latest := self._find_latest(holding)) is not None:
                self.slots.worth[latest] = Worth.SUPERSEDED
            if not self._raise_worth(key := self._name(chain, boundary), Worth.END):
                self.slots.publish_snapshot(holding.slot, key, Worth.END, boundary - holding.position)
        elif holding.latest_key is not None:
            self._raise_worth(holding.latest_key, Worth.END)

    def _can_freeze(self, holding: _Holding, boundary: int) -> bool:
        """Whether the sequence's own slot gives the state at a boundary that it has newly reached."""
        return holding.source == holding.slot and boundary >= holding.position and boundary > holding.last_boundary

    def _raise_worth(self, key: bytes, worth: Worth) -> bool:
        """Returns whether there is such a snapshot, or will be."""
        if (slot := self.slots.find(key)) is not None:
            self.slots.worth[slot] = max(self.slots.worth[slot], worth)
            self.slots.note_use(slot)
        return slot is not None or key in self._unwritten

    def _find_latest(self, holding: _Holding) -> int | None:
        slot = self.slots.find(holding.latest_key)
        return slot if slot is not None and self.slots.worth[slot] is Worth.LATEST else None

    def _find_snapshot(self, lease: Lease, position: int) -> int | None:
        return self.slots.find(self._name(lease.chain, position)) if position and lease.chain else None

    def _count_shared(self, chain: KeyChain, other: KeyChain, boundaries: range) -> int:
        def differs(boundary: int) -> bool:
            return boundary > other.reach or self._name(chain, boundary) != self._name(other, boundary)

        return 0 if not boundaries or differs(boundaries[0]) else bisect_left(boundaries, True, key=differs)

    def _name(self, chain: KeyChain, boundary: int) -> bytes:
        return chain.digest(boundary // self._span - 1)

    def _boundary(self, position: int) -> int:
        return position - position % self._span
