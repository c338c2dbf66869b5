"""The vision transformer that the towers vary: its shape and its pre-norm block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from octavo.backends.base import Activation, EncoderAttention, Rope
from octavo.core.model_config import ModelConfig
from octavo.core.pictures import TowerKind, VisionInfo
from octavo.models.base import Builder
from octavo.models.layers.decoder import FeedForward
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import ByInputs, ByOutputs, Heads, Width
from octavo.models.towers.base import Pausing
from octavo.models.towers.pieces import Pieces, Run, Sight

Normaliser: TypeAlias = Callable[[Ops, Rows], Rows]

_LIVE_ROWS = 3
"""A layer's buffers, in rows of the MLP's input and its inner values together."""


@dataclass(frozen=True)
class VitShape:
    hidden: int
    width: int
    """Of the MLP."""
    num_layers: int
    num_heads: int
    head_dim: int
    patch_size: int
    activation: Activation
    norm_eps: float
    is_gated: bool = field(default=False, kw_only=True)

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.head_dim)

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def qkv_flops(self) -> int:
        """Of one patch in one layer."""
        return 2 * self.hidden * 3 * self.heads.total

    @property
    def output_flops(self) -> int:
        """Likewise, for the products after attention."""
        return 2 * self.hidden * (self.heads.total + (2 + self.is_gated) * self.width)

    @property
    def pair_flops(self) -> int:
        """Of one query and one key, in all heads."""
        return 4 * self.heads.total

    def describe(
        self,
        kind: TowerKind,
        text: ModelConfig,
        image_token_id: int,
        merge_size: int,
        *,
        max_tile_tokens: int,
        tile_size: int | None = None,
        other_flops: int = 0,
        num_full_layers: int | None = None,
        num_deepstack: int = 0,
    ) -> VisionInfo:
        """`num_full_layers` are those that attend to the whole tile, if not all do.

        `other_flops` are what a token takes beyond those layers' attention and all layers' products.
        """
        patches = merge_size**2
        full_layers = self.num_layers if num_full_layers is None else num_full_layers
        return VisionInfo(
            *(kind, image_token_id, self.patch_size, merge_size, tile_size, max_tile_tokens),
            has_mrope=text.rope.axes is not None,
            attends_both_ways=text.both_ways is not None,
            embedding_width=text.hidden_size * (1 + num_deepstack),
            num_layers=self.num_layers,
            token_flops=patches * self.num_layers * (self.qkv_flops + self.output_flops) + other_flops,
            pair_flops=patches**2 * full_layers * self.pair_flops,
            token_activation_bytes=4 * _LIVE_ROWS * patches * (self.hidden + self.width),
        )


def read_head_dim(settings: Settings, hidden: int, heads_key: str, *, multiple: int = 1) -> int:
    """A rope over rows and columns needs a `multiple` of 4."""
    if hidden % (settings.size(heads_key) * multiple):
        raise settings.invalid(heads_key, f"a divisor of hidden_size{f' / {multiple}' * (multiple > 1)}")
    return hidden // settings.size(heads_key)


def read_axial_theta(settings: Settings, default: float) -> float:
    rope = settings.section("rope_parameters")
    if rope.text("rope_type", "axial") not in ("axial", "default"):
        raise rope.invalid("rope_type", "axial, for a tower")
    return rope.number("rope_theta", settings.number("rope_theta", default, above=1), above=1)


class Mlp:
    def __init__(self, build: Builder, up: str, down: str, shape: VitShape) -> None:
        width = Width(shape.width)
        self.up = build.matrix(
            {up: shape.width}, shape.hidden, split=ByOutputs(width), bias=True, activation=shape.activation
        )
        self.down = build.matrix({down: shape.hidden}, shape.width, split=ByInputs(width), bias=True)

    def __call__(self, ops: Ops, x: Rows, residual: Rows) -> Rows:
        return ops.linear(ops.linear(x, self.up), self.down, residual)


class SelfAttention:
    def __init__(self, build: Builder, qkv: Sequence[str], output: str, shape: VitShape, rope: Rope | None) -> None:
        """`qkv` names three projections, or one that is fused."""
        heads = shape.heads
        outputs = dict.fromkeys(qkv, 3 * heads.total // len(qkv))
        self.qkv = build.matrix(outputs, shape.hidden, split=ByOutputs(heads, heads, heads), bias=True)
        self.output = build.matrix({output: shape.hidden}, heads.total, split=ByInputs(heads), bias=True)
        count = build.count(heads)
        self.layer = EncoderAttention(count, count, shape.head_dim, shape.head_dim**-0.5, rope)


@dataclass(frozen=True)
class Block:
    shape: VitShape
    norm1: Normaliser
    attention: SelfAttention
    norm2: Normaliser
    mlp: FeedForward

    def __call__(self, pieces: Pieces, x: Rows, sight: Sight) -> Pausing:
        ops, shape, attention = pieces.ops, self.shape, self.attention

        def project(run: Run) -> Rows:
            return ops.linear(self.norm1(ops, run.of(ops, x)), attention.qkv)

        def finish(run: Run) -> Rows:
            attended = ops.linear(run.of(ops, heads), attention.output, residual=run.of(ops, x))
            return self.mlp(ops, self.norm2(ops, attended), residual=attended)

        qkv = yield from pieces.by_rows(sight.num_rows, shape.qkv_flops, project)
        heads: Rows = yield from pieces.attend(qkv, attention.layer, sight, shape.pair_flops)
        del qkv  # A paused reading keeps its variables.
        return (yield from pieces.by_rows(sight.num_rows, shape.output_flops, finish))
