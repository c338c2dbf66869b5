"""One picture's way from what a request holds to its tiles: read, look up, decode, cut."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from octavo.media.cache import PictureCache
from octavo.media.decoders import Decoders
from octavo.media.errors import PictureError
from octavo.media.processors.base import Picture, Processor
from octavo.media.settings import Colour, MediaSettings
from octavo.media.sources import read_url, scheme_of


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
        self.decoders = Decoders(settings.max_pixels)

    def read(self, source: Any, recipe: Recipe) -> Picture:
        """`source` is a URL, a file's bytes, a PIL image, an array, or a `Picture`. Raises `PictureError`."""
        if isinstance(source, Picture):
            if source.vision != recipe.processor.vision:
                raise PictureError("was prepared for another model")
            return source
        if not isinstance(source, str | bytes):
            from octavo.media import decode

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
        return self.cache.add(key, self.decoders.prepare(data, recipe.processor, recipe.background))


def _encoded(url: str) -> bytes:
    return url.encode(errors="surrogatepass")
