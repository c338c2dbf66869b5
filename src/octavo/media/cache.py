"""Prepared pictures, kept so that a conversation's later turns pay for no decoding or resizing."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from octavo.media.processors.base import Picture

_ENTRY_BYTES = 2048
"""What a picture costs beside its pixels."""


class PictureCache:
    """The least recently used make room. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._pictures: OrderedDict[Hashable, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Picture | None:
        with self._lock:
            if (picture := self._pictures.get(key)) is not None:
                self._pictures.move_to_end(key)
            return picture

    def add(self, key: Hashable, picture: Picture) -> Picture:
        """The picture, or its twin if another thread was first, so that the two requests share their pixels."""
        if _size(picture) > self._max_bytes:
            return picture
        with self._lock:
            if key in self._pictures:
                return self._pictures[key]
            self._pictures[key] = picture
            self._num_bytes += _size(picture)
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= _size(self._pictures.popitem(last=False)[1])
        return picture

    def clear(self) -> None:
        with self._lock:
            self._pictures.clear()
            self._num_bytes = 0


def _size(picture: Picture) -> int:
    return picture.num_bytes + _ENTRY_BYTES
