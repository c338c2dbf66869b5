"""What the families' processors share: their contract, and the checked reading of their options."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from octavo.core.checks import check_flag, check_integer, check_number, wrong
from octavo.core.pictures import Normalisation, Tile, VisionInfo
from octavo.media.errors import PictureError
from octavo.media.settings import check_object

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
"""Pillow's numbers, which the processors' files use too."""
_SHARED_KEYS = (
    *("do_resize", "do_convert_rgb", "resample"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)


@dataclass(frozen=True)
class Picture:
    """A picture that is ready for a prompt."""

    tiles: tuple[Tile, ...]
    text: str
    """What takes the place of its placeholder, with one image token for each tile."""
    vision: VisionInfo
    """The tower that it was cut for."""

    @property
    def num_tokens(self) -> int:
        """Those of its tiles, without the markers between them."""
        return sum(self.vision.span(0, tile).num_tokens for tile in self.tiles)

    @property
    def num_bytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class Options:
    """A processor's file, with the keywords that override it. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def flag(self, key: str, default: bool) -> bool:
        return check_flag(key, self.values.get(key, default))

    def count(self, key: str, default: int, *, low: int = 1, high: int = 2**31) -> int:
        return check_integer(key, self.values.get(key, default), low, high)

    def number(self, key: str, default: float) -> float:
        return check_number(key, self.values.get(key, default), 1e-6, 1e6)

    def section(self, key: str) -> "Options":
        return Options(check_object(key, self.values.get(key, {})))

    def require(self, **supported: Any) -> None:
        for key, value in supported.items():
            if self.values.get(key, value) != value:
                raise wrong(key, f"{value} for this model", self.values[key])

    def channels(self, key: str, default: Any, low: float) -> tuple[float, float, float]:
        given = self.values.get(key, default)
        values = given if isinstance(given, list | tuple) else [given] * 3
        if len(values) != 3:
            raise wrong(key, "one number, or three", given)
        red, green, blue = (check_number(key, value, low, 1e6) for value in values)
        return red, green, blue


@dataclass(frozen=True)
class Processor(ABC):
    """Gives the pixels and the text that transformers' processor for the family does, with its Pillow back end.

    Equal processors give equal pictures, so one is part of a cache's key.
    """

    defaults: ClassVar[Mapping[str, Any]]
    """Those of `_SHARED_KEYS` in which families differ."""
    own_keys: ClassVar[Collection[str]]

    vision: VisionInfo
    image_token: str
    normalisation: Normalisation
    resample: int

    @classmethod
    def read(
        cls, vision: VisionInfo, image_token: str, stored: Mapping[str, Any], *overrides: Mapping[str, Any]
    ) -> Self:
        """Raises `ValidationError`. A file may hold keys that change nothing, but the user's keywords may not."""
        values = {**cls.defaults, **cls.respelled(Options(stored).values)}
        for keywords in overrides:
            if unknown := [key for key in keywords if key not in (*_SHARED_KEYS, *cls.own_keys)]:
                raise wrong("each key", f"one of {', '.join((*cls.own_keys, *_SHARED_KEYS))}", unknown[0])
            values |= cls.respelled(Options(keywords).values)
        options = Options(values)
        options.require(do_resize=True)
        rescale = options.number("rescale_factor", 1 / 255) if options.flag("do_rescale", True) else 1.0
        normalisation = Normalisation(rescale=rescale)
        if options.flag("do_normalize", True):
            mean, std = options.channels("image_mean", 0.5, -1e6), options.channels("image_std", 0.5, 1e-6)
            normalisation = Normalisation(mean, std, rescale)
        resample = options.count("resample", BICUBIC, low=0, high=5)
        return cls(vision, image_token, normalisation, resample, **cls.own_fields(options, vision))

    @staticmethod
    def respelled(values: dict[str, Any]) -> dict[str, Any]:
        """The values under one name each, so that a keyword overrides the file however either spells it."""
        return values

    @staticmethod
    @abstractmethod
    def own_fields(options: Options, vision: VisionInfo) -> dict[str, Any]: ...

    @property
    def placeholder(self) -> str:
        """The token that a prompt has once for each picture."""
        return self.image_token

    @property
    def mention(self) -> str:
        """What the family's chat template writes for a picture."""
        return self.placeholder

    @abstractmethod
    def cut(self, image: "Image") -> tuple[list["Image"], str]:
        """The tiles of an RGB picture, and `Picture.text`."""

    def prepare(self, image: "Image") -> Picture:
        parts, text = self.cut(image)
        tiles = tuple(Tile.of(part.tobytes(), part.height, part.width, self.normalisation) for part in parts)
        if (most := max(self.vision.span(0, tile).num_tokens for tile in tiles)) > self.vision.max_tile_tokens:
            raise PictureError(f"would take {most} tokens, and the model reads {self.vision.max_tile_tokens} at once")
        return Picture(tiles, text, self.vision)

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        return image if image.size == (width, height) else image.resize((width, height), self.resample)
