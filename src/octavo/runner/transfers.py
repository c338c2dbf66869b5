"""A rank's side of the cache's lower tiers: threads that copy pages and slots to them and back, beside the steps.

Each tier has a thread that saves, so a slow disk keeps nothing out of host memory, and one more thread reads.
engine/tiers.py gives the orders. Whatever goes wrong here is a miss.
"""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from hashlib import sha256

import numpy as np

from octavo.backends.accelerator import Accelerator
from octavo.backends.base import Backend, Cache
from octavo.core.cache_layout import CacheLayout
from octavo.core.transfers import Answer, Item, Load, Place, Search, TransferOrder
from octavo.runner.stores import Store

logger = logging.getLogger(__name__)

STALL_SECONDS = 5.0
"""While one read has taken longer than this, requests do not wait for any."""


class Transfers:
    def __init__(
        self, backend: Backend, cache: Cache, layout: CacheLayout, stores: Sequence[Store], identity: bytes
    ) -> None:
        """`stores` come fastest first. `identity` covers all that decides this rank's bits, beside the keys."""
        self._backend = backend
        self._mark_steps = backend.mark_steps if isinstance(backend, Accelerator) else lambda: lambda: None
        self._cache = cache
        self._layout = layout
        self._stores = stores
        self._identity = identity
        self._changed = threading.Condition()
        """It guards what follows, and is held for a write to the cache, but never for a store's work."""
        self._is_closed = False
        self._unsaved: list[OrderedDict[Place, tuple[Item, Callable[[], None]]]] = [OrderedDict() for _ in stores]
        """Each with the wait for its content. A step's tokens can arrive before all its writes, such as a drafter's."""
        self._saving: dict[int, Place | None] = {}
        """By store: the place that its thread is busy with, or None once that has been reused."""
        self._reads: deque[Search | Load] = deque()
        """The first is under way. One that is no longer first has been given up."""
        self._answers: list[Answer] = []
        self._last_progress = 0.0
        self._is_reading = False
        for work in (self._read_next, *(partial(self._save_next, index) for index in range(len(stores)))):
            threading.Thread(target=self._repeat, args=(work,), name="octavo-transfers", daemon=True).start()

    def __call__(self, order: TransferOrder) -> list[Answer]:
        """Returns the answers that are ready."""
        await_content = self._mark_steps()
        with self._changed:
            if order.abandoned:
                self._reads = deque(read for read in self._reads if read.ticket not in order.abandoned)
            for index, unsaved in enumerate(self._unsaved):
                for place in order.reused:
                    unsaved.pop(place, None)
                if self._saving.get(index) in order.reused:
                    self._saving[index] = None
                for item in order.saves:
                    unsaved[item.place] = item, await_content
                    unsaved.move_to_end(item.place)
            self._reads += order.reads
            self._changed.notify_all()
            if order.flushes:
                self._changed.wait_for(lambda: not (self._saving or any(self._unsaved)), order.wait_seconds)
            elif order.wait_seconds:
                self._changed.wait_for(lambda: not self._reads, order.wait_seconds)
            if self._reads and self._is_reading and time.monotonic() - self._last_progress > STALL_SECONDS:
                self._answers += [Answer(read.ticket) for read in self._reads]
                self._reads.clear()
            answers, self._answers = self._answers, []
        return answers

    def close(self) -> None:
        """The threads end by themselves, since one may be stuck in a disk. None writes to the cache after this."""
        with self._changed:
            self._is_closed = True
            self._cache = None
            self._reads.clear()
            self._saving = dict.fromkeys(self._saving)
            self._changed.notify_all()

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._is_closed:
            try:
                work()
            except Exception:
                if not self._is_closed:
                    logger.exception("A copy of a cached prefix failed")

    def _save_next(self, index: int) -> None:
        store, unsaved = self._stores[index], self._unsaved[index]
        with self._changed:
            self._changed.wait_for(lambda: unsaved or self._is_closed)
            if self._is_closed:
                return
            place, (item, await_content) = unsaved.popitem(last=False)
            self._saving[index] = place
        try:
            if not store.renew(name := self._name(item.key), item.num_pending):
                start, size = self._extent(place)
                content = np.empty(size, np.uint8)
                await_content()
                self._backend.read_cache(self._cache, start, content)
                if self._saving[index] is not None:  # Or a step may have begun to overwrite it.
                    store.put(name, item.num_pending, content)
        finally:
            with self._changed:
                del self._saving[index]
                if not unsaved:
                    self._changed.notify_all()

    def _read_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._reads or self._is_closed)
            if self._is_closed:
                return
            read = self._reads[0]
            self._is_reading, self._last_progress = True, time.monotonic()
        found: dict[Hashable, int] = {}
        try:
            if isinstance(read, Search):
                self._search(read, found)
            else:
                self._load(read, found)
        finally:
            with self._changed:
                self._is_reading = False
                if self._is_wanted(read):
                    self._answers.append(Answer(self._reads.popleft().ticket, frozenset(found.items())))
                    self._changed.notify_all()

    def _search(self, search: Search, found: dict[Hashable, int]) -> None:
        for key, is_needed in search.keys:
            name = self._name(key)
            if any(name in store for store in self._stores):
                found[key] = 0
            elif is_needed:
                return
            self._last_progress = time.monotonic()

    def _load(self, load: Load, found: dict[Hashable, int]) -> None:
        self._mark_steps()()  # Queued steps may still use these places.
        for place, key, _ in load.items:
            name, (start, size) = self._name(key), self._extent(place)
            if (entry := next(filter(None, (store.get(name, size) for store in self._stores)), None)) is None:
                return
            with self._changed:
                if not self._is_wanted(load):
                    return
                self._backend.write_cache(self._cache, start, entry.content)
            found[key] = entry.note
            self._last_progress = time.monotonic()

    def _is_wanted(self, read: Search | Load) -> bool:
        return bool(self._reads) and self._reads[0] is read

    def _name(self, key: Hashable) -> bytes:
        return sha256(self._identity + repr(key).encode()).digest()

    def _extent(self, place: Place) -> tuple[int, int]:
        """Its first byte in the pool, and its size."""
        layout = self._layout
        first, size = (layout.slots_start, layout.slots.slot_bytes) if place.is_slot else (0, layout.page_bytes)
        return first + place.number * size, size
