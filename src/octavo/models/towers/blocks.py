"""The vision transformer that the towers vary: its shape, its pre-norm block, and attention that can pause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from octavo.backends.base import Activation, DeviceBatch, EncoderAttention, Rope
from octavo.core.model_config import ModelConfig
from octavo.core.pictures import TowerKind, VisionInfo
from octavo.models.base import Builder
from octavo.models.layers.decoder import FeedForward
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import ByInputs, ByOutputs, Heads, Width
from octavo.models.towers.base import Pausing

Normaliser: TypeAlias = Callable[[Ops, Rows], Rows]

_SCORES_PER_PIECE = 1 << 27
"""Attention pauses after about this many scores, or after each head if one has more."""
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

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.head_dim)

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    def describe(
        self,
        kind: TowerKind,
        text: ModelConfig,
        image_token_id: int,
        merge_size: int,
        *,
        max_tile_tokens: int,
        tile_size: int | None = None,
        gated: bool = False,
        num_full_layers: int | None = None,
        num_deepstack: int = 0,
    ) -> VisionInfo:
        """`num_full_layers` are those that attend to the whole tile, if not all do."""
        patches = merge_size**2
        weights = self.hidden * (4 * self.heads.total + (2 + gated) * self.width)
        full_layers = self.num_layers if num_full_layers is None else num_full_layers
        return VisionInfo(
            *(kind, image_token_id, self.patch_size, merge_size, tile_size, max_tile_tokens),
            has_mrope=text.rope.axes is not None,
            attends_both_ways=text.both_ways is not None,
            embedding_width=text.hidden_size * (1 + num_deepstack),
            num_layers=self.num_layers,
            token_flops=2 * patches * self.num_layers * weights,
            pair_flops=4 * patches**2 * full_layers * self.heads.total,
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


class Sight(NamedTuple):
    """What attention looks at."""

    batch: DeviceBatch
    num_scores: int
    """For one head, roughly."""


def attend(ops: Ops, qkv: Rows, layer: EncoderAttention, sight: Sight) -> Pausing:
    """A large picture spends most of its time here, so it takes a few heads at a time."""
    heads, dim = layer.num_heads, layer.head_dim
    if (at_once := max(_SCORES_PER_PIECE // sight.num_scores, 1)) >= heads:
        return ops.encoder_attention(qkv, layer, sight.batch)
    results = []
    for first in range(0, heads, at_once):
        yield first / heads
        count = min(at_once, heads - first)
        starts = [(part * heads + first) * dim for part in range(3)]
        some = ops.join_columns([ops.slice_columns(qkv, start, start + count * dim) for start in starts])
        results.append(ops.encoder_attention(some, replace(layer, num_heads=count, num_kv_heads=count), sight.batch))
    return ops.join_columns(results)


def within(work: Pausing, start: float, stop: float) -> Pausing:
    """The work as the part of a larger one from `start` to `stop`, with a pause at its end."""
    while True:
        try:
            share = next(work)
        except StopIteration as end:
            result: Rows = end.value
            break
        yield start + share * (stop - start)
    yield stop
    return result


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
    norm1: Normaliser
    attention: SelfAttention
    norm2: Normaliser
    mlp: FeedForward

    def __call__(self, ops: Ops, x: Rows, sight: Sight) -> Pausing:
        attention = self.attention
        qkv = ops.linear(self.norm1(ops, x), attention.qkv)
        heads = yield from within(attend(ops, qkv, attention.layer, sight), 0, 0.5)
        del qkv  # A paused reading keeps its variables.
        x = ops.linear(heads, attention.output, residual=x)
        return self.mlp(ops, self.norm2(ops, x), residual=x)


def as_layer(work: Pausing, index: int, num_layers: int) -> Pausing:
    return within(work, index / num_layers, (index + 1) / num_layers)
