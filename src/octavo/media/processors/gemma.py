"""Gemma 3 squeezes a picture into one square. Gemma 4 keeps its shape, and scales it to a number of tokens."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from octavo.core.checks import wrong
from octavo.core.pictures import VisionInfo
from octavo.media.processors.base import BILINEAR, Options, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_SOFT_TOKENS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class Gemma3Processor(Processor):
    """With pan and scan, strips of a long picture follow the whole, each as a picture of its own."""

    defaults = MappingProxyType({"resample": BILINEAR})
    own_keys = (
        *("size", "do_pan_and_scan", "pan_and_scan_min_crop_size"),
        *("pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"),
    )

    tile_size: int
    pans: bool
    min_crop_size: int
    max_crops: int
    min_ratio: float

    @staticmethod
    def own_fields(options: Options, vision: VisionInfo) -> dict[str, Any]:
        options.section("size").require(height=vision.tile_size, width=vision.tile_size)
        return {
            "tile_size": vision.tile_size,
            "pans": options.flag("do_pan_and_scan", False),
            "min_crop_size": options.count("pan_and_scan_min_crop_size", 256),
            "max_crops": options.count("pan_and_scan_max_num_crops", 4, high=64),
            "min_ratio": options.number("pan_and_scan_min_ratio_to_activate", 1.2),
        }

    @property
    def placeholder(self) -> str:
        return "<start_of_image>"

    def cut(self, image: "Image") -> tuple[list["Image"], str]:
        text = one = f"\n\n{self.placeholder}{self.image_token}<end_of_image>\n\n"
        if crops := self._crops(image):
            text = f"Here is the original image {one} and here are some crops to help you see better "
            text += " ".join([one] * len(crops))
        return [self.resized(part, self.tile_size, self.tile_size) for part in (image, *crops)], text

    def _crops(self, image: "Image") -> list["Image"]:
        short, long = sorted(image.size)
        if not self.pans or long / short < self.min_ratio:
            return []
        count = min(max(2, min(long // self.min_crop_size, math.floor(long / short + 0.5))), self.max_crops)
        if min(step := math.ceil(long / count), short) < self.min_crop_size:
            return []
        strips = [(start, min(start + step, long)) for start in range(0, long, step)]
        is_wide = image.width >= image.height
        return [image.crop((start, 0, end, short) if is_wide else (0, start, short, end)) for start, end in strips]


@dataclass(frozen=True)
class Gemma4Processor(Processor):
    defaults = MappingProxyType({"do_normalize": False, "image_mean": 0.0, "image_std": 1.0})
    own_keys = ("max_soft_tokens", "patch_size", "pooling_kernel_size")

    max_tokens: int

    @staticmethod
    def own_fields(options: Options, vision: VisionInfo) -> dict[str, Any]:
        options.require(patch_size=vision.patch_size, pooling_kernel_size=vision.merge_size)
        if (max_tokens := options.count("max_soft_tokens", 280)) not in _SOFT_TOKENS:
            raise wrong("max_soft_tokens", f"one of {', '.join(map(str, _SOFT_TOKENS))}", max_tokens)
        return {"max_tokens": max_tokens}

    def cut(self, image: "Image") -> tuple[list["Image"], str]:
        unit = self.vision.token_size
        scale = math.sqrt(self.max_tokens * unit**2 / (image.width * image.height))
        columns, rows = (math.floor(scale * side / unit) for side in image.size)
        if rows == 0:
            columns, rows = min(image.width // image.height, self.max_tokens), 1
        elif columns == 0:
            columns, rows = 1, min(image.height // image.width, self.max_tokens)
        return [self.resized(image, columns * unit, rows * unit)], f"<|image>{self.image_token}<image|>"
