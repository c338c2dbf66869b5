"""One picture's way from what a request holds to its tiles: read, look up, decode, cut."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from octavo.media.cache import PictureCache
from octavo.media.errors import PictureError
from octavo.media.processors.base import Picture, Processor
from octavo.media.settings import Colour, MediaSettings
from octavo.media.sources import read_url, scheme_of

MAX_DECODERS = 4


@dataclass(frozen=True)
class Recipe:
    """All that a prepared picture depends on besides its file, and who may share it."""

    processor: Processor
    background: Colour
    cache_salt: str | None
    """A hit is quicker than a miss, which would tell one API key what another has sent."""


class PictureReader:
    """Any thread may use it. It blocks, for as long as a download and a decode take."""

    def __init__(self, settings: MediaSettings) -> None:
        self._settings = settings
        self.cache = PictureCache(settings.cache_bytes)
        self._decoding = _PixelGate(settings.max_pixels)

    def read(self, source: Any, recipe: Recipe) -> Picture:
        """`source` is a URL, a file's bytes, a PIL image, an array, or a `Picture`. Raises `PictureError`."""
        if isinstance(source, Picture):
            if source.vision != recipe.processor.vision:
                raise PictureError("was prepared for another model")
            return source
        from octavo.media import decode

        if not isinstance(source, str | bytes):
            image = decode.as_seen(decode.open_object(source, self._settings.max_pixels), recipe.background)
            key: Any = (recipe, image.size, sha256(image.tobytes()).digest())
            return self.cache.get(key) or self.cache.add(key, recipe.processor.prepare(image))

        # What other URLs name may change, so it is read every time.
        if isinstance(source, str) and scheme_of(source) != "data":
            source = read_url(source, self._settings)
        key = (recipe, type(source), sha256(source if isinstance(source, bytes) else _encoded(source)).digest())
        if picture := self.cache.get(key):
            return picture
        data = source if isinstance(source, bytes) else read_url(source, self._settings)
        image = decode.open_file(data, self._settings.max_pixels)
        with self._decoding.holding(image.width * image.height), closing(image):
            picture = self.cache.get(key) or recipe.processor.prepare(decode.as_seen(image, recipe.background))
            return self.cache.add(key, picture)


def _encoded(url: str) -> bytes:
    return url.encode(errors="surrogatepass")


class _PixelGate:
    """All the pictures that are being decoded have no more pixels together than one may have alone."""

    def __init__(self, max_pixels: int) -> None:
        self._free = max_pixels
        self._min_share = max_pixels // MAX_DECODERS
        self._turn = threading.Lock()  # Held while waiting, so that small pictures cannot starve a large one.
        self._freed = threading.Condition()

    @contextmanager
    def holding(self, num_pixels: int) -> Iterator[None]:
        share = max(num_pixels, self._min_share)
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._freed:
                self._free += share
                self._freed.notify()
