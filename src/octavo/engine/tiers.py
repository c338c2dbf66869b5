"""The engine's side of the cache's lower tiers: host memory and a folder (see runner/transfers.py).

Saving holds nothing up. A block or a snapshot is offered to the ranks once its step has ended, and again whenever a
sequence lets go of it. If its place is needed before it has been copied, the offer is withdrawn.

The engine keeps no index, since other servers may share the folder. When a prompt's turn comes, the ranks search for
what the cache lacks. What all of them have is loaded into free places and published, and the sequence is then admitted
as on any hit. Running sequences go on meanwhile. It waits as one waits for blocks, so nothing overtakes it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count

from octavo.core.transfers import Answer, Item, Load, Place, Search, TransferOrder
from octavo.engine.block_pool import BlockPool, Journal
from octavo.engine.cache_manager import CacheManager, Lease
from octavo.engine.slot_pool import SlotPool, Worth

MIN_SPANS = 2
"""Fewer are computed in about the time that a round of orders takes."""
SEARCH_SECONDS = 0.01
"""Planning waits this long for a search. One that finds nothing takes far less, and so delays no prompt by a step."""
IDLE_SECONDS = 0.02
"""With nothing to run, the engine waits for answers in turns of this length."""
FLUSH_SECONDS = 10.0


@dataclass(slots=True)
class _Fetch:
    """One waiting sequence's dealings with the tiers."""

    position: int
    """Where the cache alone would let it resume."""
    limit: int
    ticket: int | None = None
    """Of the search or the load that is under way."""
    found: frozenset[Hashable] = frozenset()
    loading: list[Item] = field(default_factory=list)
    held: list[Place] = field(default_factory=list)
    """While it loads: those places, and the ones in the cache that the prefix needs too."""


class Tiers:
    def __init__(self, cache: CacheManager, transfer: Callable[[TransferOrder], list[Answer]], num_ranks: int) -> None:
        """`transfer` gives an order to every rank, and returns the answers that have come so far."""
        self.num_restored_tokens = 0
        self._has_deferred = False
        self._cache = cache
        self._transfer = transfer
        self._num_ranks = num_ranks
        self._pools = cache.pools
        """By `Place.is_slot`."""
        self._journals = [Journal() for _ in self._pools]
        for pool, journal in zip(self._pools, self._journals, strict=True):
            pool.journal = journal
        cache.tiers = self
        self._order = TransferOrder()
        self._tickets = count()
        self._fetches: dict[Lease, _Fetch] = {}
        self._open: dict[int, tuple[Lease, list[Answer]]] = {}
        self._num_plans = 0
        self._unsaved: dict[Place, int] = {}
        """Each with the number of plans that must have ended before its content is there."""
        self._offered: set[Place] = set()

    # The engine's calls

    def poll(self) -> None:
        """Before steps are planned."""
        if self._open:
            self._exchange()
        self._has_deferred = False

    def precede_plan(self) -> None:
        """Ranks have to hear which places a plan reuses before they get it."""
        self._num_plans += 1
        self._read_journals(self._num_plans)
        if self._order != TransferOrder():
            self._exchange()

    def save(self, num_in_flight: int) -> None:
        """After a step has been taken in."""
        self._read_journals(self._num_plans)
        num_ended = self._num_plans - num_in_flight
        for place in [place for place, due in self._unsaved.items() if due <= num_ended]:
            del self._unsaved[place]
            if item := self._to_save(place):
                self._order.saves.append(item)
                self._offered.add(place)
        if self._order.saves:
            self._exchange()

    def wait(self) -> bool:
        """When nothing can run. Returns whether an answer may change that."""
        is_expecting = self._has_deferred or bool(self._open)
        if self._open:
            self._exchange(IDLE_SECONDS)
        return is_expecting

    def flush(self) -> None:
        """Give the saves that were ordered some time to finish, as the cache is about to go."""
        self._order.flushes = True
        self._exchange(FLUSH_SECONDS)

    # The cache manager's calls

    def must_wait(self, lease: Lease, position: int, limit: int) -> bool:
        """Whether the tiers may give more than the `position` that the cache does. This starts the load."""
        fetch = self._fetches.get(lease)
        if fetch is None or (fetch.ticket is None and position < fetch.position):  # The cache has lost some since.
            fetch = self._search(lease, position, limit)
        if fetch.ticket is None and fetch.found:
            self._load(lease, fetch, position, limit)
        self._has_deferred |= fetch.ticket is not None
        return fetch.ticket is not None

    def forget(self, lease: Lease) -> None:
        """The sequence is admitted, preempted or gone."""
        if (fetch := self._fetches.pop(lease, None)) is not None and fetch.ticket is not None:
            del self._open[fetch.ticket]
            self._order.abandoned.append(fetch.ticket)
            self._order.reads = [read for read in self._order.reads if read.ticket != fetch.ticket]
            self._let_go(fetch)

    def forget_all(self) -> None:
        for lease in list(self._fetches):
            self.forget(lease)

    def _search(self, lease: Lease, position: int, limit: int) -> _Fetch:
        fetch = self._fetches[lease] = _Fetch(position, limit)
        if limit - position >= MIN_SPANS * self._cache.span:
            self._ask(lease, Search(next(self._tickets), self._cache.list_missing(lease, position, limit)))
            self._exchange(SEARCH_SECONDS)
        return fetch

    def _load(self, lease: Lease, fetch: _Fetch, position: int, limit: int) -> None:
        """It takes only free places. Without enough, the sequence waits for blocks or goes on without."""
        cache = self._cache
        further = cache.find_prefix(lease, limit, fetch.found)
        if further < position + MIN_SPANS * cache.span:
            fetch.found = frozenset()
            return
        needed = [
            {key: pool.find(key) for key in keys}
            for pool, keys in zip(self._pools, cache.list_needed(lease, further), strict=True)
        ]
        if any(_count_taken(pool, places) > pool.num_free for pool, places in zip(self._pools, needed, strict=True)):
            return
        for is_slot, pool, places in zip((False, True), self._pools, needed, strict=False):
            present = [number for number in places.values() if number is not None]
            pool.share(present)
            fresh = {key: pool.allocate() for key, number in places.items() if number is None}
            fetch.loading += [Item(Place(is_slot, number), key) for key, number in fresh.items()]
            fetch.held += [Place(is_slot, number) for number in (*present, *fresh.values())]
        fetch.found = frozenset()
        fetch.position = position
        self._ask(lease, Load(next(self._tickets), fetch.loading))

    def _ask(self, lease: Lease, read: Search | Load) -> None:
        self._fetches[lease].ticket = read.ticket
        self._open[read.ticket] = lease, []
        self._order.reads.append(read)

    def _exchange(self, wait_seconds: float = 0) -> None:
        self._read_journals(self._num_plans + 1)  # A plan may be half made.
        order, self._order = self._order, TransferOrder()
        order.wait_seconds = wait_seconds
        for answer in self._transfer(order):
            if answer.ticket not in self._open:
                continue
            lease, answers = self._open[answer.ticket]
            answers.append(answer)
            if len(answers) == self._num_ranks:
                del self._open[answer.ticket]
                self._settle(lease, dict(frozenset.intersection(*(one.found for one in answers))))

    def _settle(self, lease: Lease, found: dict[Hashable, int]) -> None:
        fetch = self._fetches[lease]
        fetch.ticket = None
        if not fetch.held:
            fetch.found = frozenset(found)
            return
        for (is_slot, number), key, _ in fetch.loading:
            if key not in found or (pool := self._pools[is_slot]).find(key) is not None:
                continue
            if isinstance(pool, SlotPool):
                pool.publish_snapshot(number, key, Worth.END, found[key])
            else:
                pool.publish(number, key)
        self.num_restored_tokens += max(self._cache.find_prefix(lease, fetch.limit) - fetch.position, 0)
        self._let_go(fetch)

    def _let_go(self, fetch: _Fetch) -> None:
        for is_slot, number in reversed(fetch.held):
            self._pools[is_slot].release([number])
        fetch.loading, fetch.held = [], []

    def _read_journals(self, due: int) -> None:
        for is_slot, journal in zip((False, True), self._journals, strict=False):
            for number in journal.allocated:
                self._unsaved.pop(place := Place(is_slot, number), None)
                if place in self._offered:
                    self._offered.remove(place)
                    self._order.reused.append(place)
            for number in journal.used:
                self._unsaved.pop(place := Place(is_slot, number), None)
                self._unsaved[place] = due
            journal.clear()

    def _to_save(self, place: Place) -> Item | None:
        pool, number = self._pools[place.is_slot], place.number
        if (key := pool.key_of(number)) is None:
            return None
        if not isinstance(pool, SlotPool):
            return Item(place, key)
        is_passing = pool.worth[number] in (Worth.LATEST, Worth.SUPERSEDED)
        return None if is_passing else Item(place, key, pool.num_pending[number])


def _count_taken(pool: BlockPool, places: dict[Hashable, int | None]) -> int:
    """Of the free places, those that holding all of these would take."""
    return sum(number is None or pool.num_holders(number) == 0 for number in places.values())
