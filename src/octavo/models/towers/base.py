"""What a vision tower is: a second program on a model's ops, from a tile's pixels to embeddings of its tokens."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from octavo.core.model_config import ModelConfig
from octavo.core.pictures import Tile, VisionInfo
from octavo.models.base import Builder
from octavo.models.ops import Ops, Rows

Pausing: TypeAlias = Generator[float, None, Rows]
"""Work that can wait wherever it yields its FLOPs since the last pause. For a tile they sum to `VisionInfo.flops`."""


class Tower(Protocol):
    @property
    def stand_in_token_id(self) -> int:
        """What the text model embeds in a picture's rows, before the tower's embeddings take their place."""

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        """[tokens, hidden], row by row. Beside them lies what deepstack adds after each of the first text layers."""


@dataclass(frozen=True)
class TowerSpec:
    """A tower, between its config and its weights."""

    info: VisionInfo
    text: ModelConfig
    """The text model's config, with what pictures change in its rope or its attention."""
    build: Callable[[Builder], Tower]
    prefixes: tuple[str, ...]
    """Of its tensors' names."""
    num_deepstack: int = 0
