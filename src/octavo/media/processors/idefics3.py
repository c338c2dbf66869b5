"""Idefics3 and SmolVLM: a grid of square tiles, each marked with its row and column, and then an overview."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from octavo.core.pictures import VisionInfo
from octavo.media.processors.base import LANCZOS, Options, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SIDE = 4096
_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True)
class Idefics3Processor(Processor):
    defaults = MappingProxyType({"resample": LANCZOS})
    own_keys = ("size", "do_image_splitting", "max_image_size")

    longest_edge: int
    tile_size: int
    splits: bool

    @staticmethod
    def own_fields(options: Options, vision: VisionInfo) -> dict[str, Any]:
        options.section("max_image_size").require(longest_edge=vision.tile_size)
        (size := options.section("size")).require(height=None, width=None)
        return {
            "longest_edge": size.count("longest_edge", 4 * 364),
            "tile_size": vision.tile_size,
            "splits": options.flag("do_image_splitting", True),
        }

    def cut(self, image: "Image") -> tuple[list["Image"], str]:
        side = self.tile_size
        image = self.resized(image, *self._scaled(*image.size))
        tiles, text = [], ""
        if self.splits:
            image = self.resized(image, *self._in_whole_tiles(*image.size))
        if self.splits and image.size != (side, side):
            for row in range(image.height // side):
                for column in range(image.width // side):
                    tiles.append(image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                    text += f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self.image_token}"
                text += "\n"
            text += "\n"
        return [*tiles, self.resized(image, side, side)], f"{text}{_BORDER}<global-img>{self.image_token}{_BORDER}"

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        size = _with_longest(width, height, self.longest_edge, multiple=2)
        return size if max(size) <= _MAX_SIDE else _with_longest(*size, _MAX_SIDE)

    def _in_whole_tiles(self, width: int, height: int) -> tuple[int, int]:
        side = self.tile_size
        width, height = _with_longest(width, height, _round_up(max(width, height), side))
        return _round_up(width, side), _round_up(height, side)


def _with_longest(width: int, height: int, longest: int, multiple: int = 1) -> tuple[int, int]:
    """The size with the same shape. The shorter side is cut to a whole number, and then raised to the multiple."""
    ratio = width / height
    if width >= height:
        return longest, max(_round_up(int(longest / ratio), multiple), 1)
    return max(_round_up(int(longest * ratio), multiple), 1), longest


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
