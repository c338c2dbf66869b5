"""Pictures as the engine meets them: resized tiles of bytes, and the runs of a prompt's tokens that they stand behind.

A tile is what a vision tower reads at once. It is a whole picture for Qwen and Gemma, and one of up to 17 for SmolVLM.
"""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

TowerKind = Literal["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"]
_TOWER_SHARE = 0.25
PIECE_FLOPS = 30e9
_CACHE_TOKENS = 32768
_CACHE_BYTES = 512 << 20


class Normalisation(NamedTuple):
    """The tower reads (byte * rescale - mean) / std, for red, green and blue."""

    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    rescale: float = 1 / 255


@dataclass(frozen=True, slots=True)
class Tile:
    key: bytes
    """A SHA-256 of all the other fields."""
    pixels: bytes = field(repr=False, compare=False)
    """[height, width, 3], as Pillow's `tobytes` gives an RGB image."""
    height: int
    width: int
    normalisation: Normalisation

    @classmethod
    def of(cls, pixels: bytes, height: int, width: int, normalisation: Normalisation) -> "Tile":
        assert len(pixels) == height * width * 3
        digest = sha256(repr((height, width, normalisation)).encode())
        digest.update(pixels)
        return cls(digest.digest(), pixels, height, width, normalisation)


class TileSpan(NamedTuple):
    """The placeholders from position `start` on, whose embeddings the tower makes of a tile, row by row."""

    start: int
    rows: int
    columns: int
    tile: Tile

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True)
class VisionInfo:
    """What a model's tower takes."""

    kind: TowerKind
    """Which preprocessing and placeholders go with it. SmolVLM's are Idefics3's, and Qwen3.5's are Qwen3-VL's."""
    image_token_id: int
    patch_size: int
    merge_size: int
    """A token stands for a square of this many patches each way."""
    tile_size: int | None
    """The side of every tile, in pixels. None admits any sides that are multiples of `token_size`."""
    max_tile_tokens: int
    """A larger tile must be scaled down or refused."""
    has_mrope: bool = False
    """Whether a tile's tokens take rope's positions from its grid, so that the text after it moves closer."""
    attends_both_ways: bool = False
    """Whether a tile's tokens all see one another in the text model, so that no chunk may end among them."""
    embedding_width: int = 1
    """The float32 values that the tower makes for a token."""
    num_layers: int = 1
    token_flops: int = 1
    pair_flops: int = 0
    """For each ordered pair of a tile's tokens."""
    token_activation_bytes: int = 0
    """A generous estimate."""
    num_parameters: int = 0
    weight_bytes: int = 0
    """On the fullest rank. Unlike the parameters, they are counted in those of the `ModelInfo`."""

    @property
    def token_size(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def cache_tokens(self) -> int:
        """How many tokens' embeddings are kept."""
        return min(_CACHE_TOKENS, _CACHE_BYTES // (4 * self.embedding_width))

    @property
    def cache_bytes(self) -> int:
        return 4 * self.embedding_width * self.cache_tokens

    def flops(self, num_tokens: int) -> int:
        """Of reading one tile."""
        return num_tokens * (self.token_flops + num_tokens * self.pair_flops)

    def span(self, start: int, tile: Tile) -> TileSpan:
        return TileSpan(start, tile.height // self.token_size, tile.width // self.token_size, tile)


def tower_step_flops(token_budget: int, num_active_parameters: int) -> float:
    """What the tower may do beside a step's tokens: a share of the arithmetic that a full budget of them takes."""
    return _TOWER_SHARE * 2 * token_budget * num_active_parameters


def tower_piece_flops(step_flops: float) -> float:
    """The most that the tower does between two pauses. A fast device has a large share, and needs large pieces."""
    return max(PIECE_FLOPS, step_flops / 2)
