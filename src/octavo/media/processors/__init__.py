"""Each family's way to resize and cut a picture, and the markers that it puts round the pieces."""

from collections.abc import Mapping

from octavo.core.pictures import TowerKind
from octavo.media.processors.base import Processor
from octavo.media.processors.gemma import Gemma3Processor, Gemma4Processor
from octavo.media.processors.idefics3 import Idefics3Processor
from octavo.media.processors.qwen import QwenProcessor

PROCESSORS: Mapping[TowerKind, type[Processor]] = {
    "idefics3": Idefics3Processor,
    "qwen2_5_vl": QwenProcessor,
    "qwen3_vl": QwenProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
}
