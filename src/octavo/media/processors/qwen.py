"""Qwen's models: one tile of nearly the picture's own size, within a budget of pixels."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from octavo.core.pictures import VisionInfo
from octavo.media.errors import PictureError
from octavo.media.processors.base import Options, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class QwenProcessor(Processor):
    defaults = MappingProxyType(  # CLIP's.
        {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
    )
    # Scripts pass a video's fps along with the picture's keywords.
    own_keys = ("min_pixels", "max_pixels", "size", "patch_size", "merge_size", "fps")

    min_pixels: int
    max_pixels: int

    @staticmethod
    def respelled(values: dict[str, Any]) -> dict[str, Any]:
        """Despite their names, the edges in `size` are counts of pixels."""
        size = Options(values).section("size")
        size.require(height=None, width=None)
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {names.get(key, key): value for key, value in size.values.items()} | values

    @staticmethod
    def own_fields(options: Options, vision: VisionInfo) -> dict[str, Any]:
        options.require(patch_size=vision.patch_size, merge_size=vision.merge_size)
        max_pixels = min(options.count("max_pixels", 1280 * 28**2), vision.max_tile_tokens * vision.token_size**2)
        return {"min_pixels": min(options.count("min_pixels", 56**2), max_pixels), "max_pixels": max_pixels}

    @property
    def mention(self) -> str:
        return f"<|vision_start|>{self.image_token}<|vision_end|>"

    def cut(self, image: "Image") -> tuple[list["Image"], str]:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise PictureError(
                f"has {image.width} x {image.height} pixels; one side may be {MAX_ASPECT_RATIO} times the other"
            )
        unit, area = self.vision.token_size, image.width * image.height
        columns, rows = (round(side / unit) for side in image.size)
        if columns * rows * unit**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            columns, rows = (max(1, math.floor(side / shrink / unit)) for side in image.size)
        elif columns * rows * unit**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(side * growth / unit) for side in image.size)
        return [self.resized(image, columns * unit, rows * unit)], self.image_token
