"""Requests take turns to have their pictures read, a picture at a time, and the resized pixels of all are bounded.

A picture's file is far smaller than its pixels, so a burst of them waits here, and is no 503. Pixels count from their
reading to the end of their job. The oldest request that is still being read waits only for jobs, so it always ends.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager

from octavo.api.pictures import MAX_DOWNLOADS, PictureIntake, PictureOptions
from octavo.media.decoders import MAX_DECODERS
from octavo.media.processors.base import Picture
from octavo.media.sources import is_remote
from octavo.text.picture_marks import Attachment

MAX_PIXEL_BYTES = 1 << 30


class PictureQueue:
    def __init__(self) -> None:
        self._decoding, self._downloading = asyncio.Semaphore(MAX_DECODERS), asyncio.Semaphore(MAX_DOWNLOADS)
        self._job_bytes = 0
        self._read_bytes: dict[object, int] = {}
        """For each request that has pixels and no job yet, the oldest first."""
        self._freed = asyncio.Event()

    @contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        """For the life of a job."""
        self._job_bytes += _share(num_bytes)
        try:
            yield
        finally:
            self._job_bytes -= _share(num_bytes)
            if num_bytes:
                self._wake()

    @contextmanager
    def admitting(self) -> Iterator[object]:
        """A request's ticket for `read`. Its pixels count until the block ends, when a job may take them over."""
        ticket = object()
        try:
            yield ticket
        finally:
            if self._read_bytes.pop(ticket, None) is not None:
                self._wake()

    async def read(
        self, intake: PictureIntake, attachments: Sequence[Attachment], options: PictureOptions, ticket: object = None
    ) -> list[Picture]:
        """A request that only counts tokens keeps no pixels, and so needs no ticket and no room."""
        pictures: list[Picture] = []
        async with aclosing(intake.read_async(attachments, options)) as each:
            while len(pictures) < len(attachments):
                while not self._has_room(ticket):
                    await self._freed.wait()
                async with self._downloading if is_remote(attachments[len(pictures)].source) else self._decoding:
                    if not self._has_room(ticket):  # Those ahead in the line have taken it.
                        continue
                    pictures.append(picture := await anext(each))
                    if ticket is not None:
                        self._read_bytes[ticket] = self._read_bytes.get(ticket, 0) + picture.num_bytes
        return pictures

    def _has_room(self, ticket: object) -> bool:
        if ticket is None:
            return True
        is_oldest = next(iter(self._read_bytes), None) is ticket
        return self._job_bytes + (0 if is_oldest else sum(map(_share, self._read_bytes.values()))) < MAX_PIXEL_BYTES

    def _wake(self) -> None:
        self._freed.set()
        self._freed.clear()


def _share(num_bytes: int) -> int:
    """No one request can use the limit up."""
    return min(num_bytes, MAX_PIXEL_BYTES // 2)
