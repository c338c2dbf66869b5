"""Responses that are kept in memory, to be fetched or continued. The least recently used make room for new ones."""

import asyncio
import reprlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from octavo.server.errors import ApiError

MAX_RESPONSES = 4096
MAX_BYTES = 256 << 20


class EventLog:
    """The events of a background response, which any number of clients may follow."""

    def __init__(self) -> None:
        self._events: list[str] = []
        self._news = asyncio.Event()
        self.is_closed = False
        self.num_bytes = 0

    def add(self, events: str, *, is_last: bool = False) -> None:
        self._events += [f"{event}\n\n" for event in events.split("\n\n")[:-1]]
        self.num_bytes += len(events)
        self.is_closed = is_last
        self._news.set()
        self._news.clear()

    async def follow(self, start: int) -> AsyncIterator[str]:
        while True:
            if events := self._events[start:]:
                start += len(events)
                yield "".join(events)
            elif self.is_closed:
                return
            else:
                await self._news.wait()


@dataclass
class Stored:
    response: dict[str, Any]
    items: list[dict[str, Any]]
    """The input, with that of the responses before it."""
    num_bytes: int
    log: EventLog | None = None
    task: asyncio.Task[None] | None = field(default=None, repr=False)
    """Both are set for a background response."""

    @property
    def is_running(self) -> bool:
        return self.response["status"] in ("queued", "in_progress")


class ResponseStore:
    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._num_bytes = 0

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._entries:
            message = f"The response {reprlib.repr(response_id)} was never stored, or has made room for newer ones."
            raise ApiError(404, "NotFoundError", message, param)
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def add(self, entry: Stored) -> None:
        """A running response is never dropped, so a store that is full of them refuses one more."""
        self._entries[entry.response["id"]] = entry
        self._num_bytes += entry.num_bytes
        if not self._make_room() and entry.is_running:
            self.remove(entry.response["id"])
            raise ApiError(503, "Service Unavailable", "The store is full of background responses; try again later.")

    def grow(self, entry: Stored, num_bytes: int) -> None:
        if entry.response["id"] in self._entries:
            entry.num_bytes += num_bytes
            self._num_bytes += num_bytes
            self._make_room()

    def remove(self, response_id: str) -> None:
        self._num_bytes -= self._entries.pop(response_id).num_bytes

    def _make_room(self) -> bool:
        while len(self._entries) > self._max_responses or self._num_bytes > self._max_bytes:
            if (oldest := next((key for key, one in self._entries.items() if not one.is_running), None)) is None:
                return False
            self.remove(oldest)
        return True
