"""Gemma 4's tower: Gemma's layer over a picture of any shape, with a table and a rope for each of the two axes.

Some models were trained with the inputs and outputs of each product clipped, and keep the bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from octavo.backends.base import DeviceBatch, EncoderAttention, Rope, Vector
from octavo.backends.latent import Rotation
from octavo.core.model_config import ModelConfig, RopeConfig
from octavo.core.pictures import Tile, VisionInfo
from octavo.models.base import Builder
from octavo.models.layers.blocks import read_activation
from octavo.models.layers.rope import inverse_frequencies
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import WHOLE, ByInputs, ByOutputs, Split, Width
from octavo.models.towers.base import Pausing, TowerSpec
from octavo.models.towers.blocks import VitShape, read_axial_theta
from octavo.models.towers.patches import Patches, numbered
from octavo.models.towers.pieces import Pieces, Run, Sight

MAX_TILE_TOKENS = 1120
"""The largest of the budgets that the model was trained for."""


@dataclass(frozen=True)
class Gemma4Shape(VitShape):
    rope_theta: float
    num_positions: int
    is_clipped: bool
    is_standardised: bool
    pad_token_id: int


class Linear:
    def __init__(self, build: Builder, name: str, outputs: int, inputs: int, split: Split, *, clipped: bool) -> None:
        def bounds(side: str) -> list[Vector]:
            return [build.named_vector(f"{name}.{side}_{end}", (1,), split=WHOLE) for end in ("min", "max")]

        self.matrix = build.matrix({f"{name}.linear": outputs}, inputs, split=split)
        self.bounds = (bounds("input"), bounds("output")) if clipped else None

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        if self.bounds is None:
            return ops.linear(x, self.matrix)
        return ops.clip(ops.linear(ops.clip(x, *self.bounds[0]), self.matrix), *self.bounds[1])


class Layer:
    def __init__(self, build: Builder, name: str, shape: Gemma4Shape, rope: Rope) -> None:
        hidden, heads, width, dim = shape.hidden, shape.heads, Width(shape.width), shape.head_dim
        linear = partial(Linear, build, clipped=shape.is_clipped)
        self.shape = shape
        self.eps = shape.norm_eps
        self.activation = shape.activation
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self.norms = [build.vector(f"{name}.{norm}_layernorm", hidden, split=WHOLE) for norm in norms]
        self.qkv = [linear(f"{name}.self_attn.{part}_proj", heads.total, hidden, ByOutputs(heads)) for part in "qkv"]
        self.head_norms = [build.vector(f"{name}.self_attn.{part}_norm", dim, split=WHOLE) for part in "qk"]
        self.head_norms.append(build.constant(np.ones(dim, np.float32)))
        self.rotations = [Rotation(rope, dim, first, adjacent=False) for first in (0, dim // 2)]
        self.attention = EncoderAttention(build.count(heads), build.count(heads), dim, 1.0)
        self.o_proj = linear(f"{name}.self_attn.o_proj", hidden, heads.total, ByInputs(heads))
        self.gate_proj = linear(f"{name}.mlp.gate_proj", shape.width, hidden, ByOutputs(width))
        self.up_proj = linear(f"{name}.mlp.up_proj", shape.width, hidden, ByOutputs(width))
        self.down_proj = linear(f"{name}.mlp.down_proj", hidden, shape.width, ByInputs(width))

    def __call__(self, pieces: Pieces, x: Rows, sight: Sight, axes: Callable[[Run], list[DeviceBatch]]) -> Pausing:
        ops, shape = pieces.ops, self.shape

        def project(run: Run) -> Rows:
            return self._qkv(ops, ops.rms_norm(run.of(ops, x), self.norms[0], self.eps), axes(run))

        def finish(run: Run) -> Rows:
            return self._finish(ops, run.of(ops, x), run.of(ops, heads))

        qkv = yield from pieces.by_rows(sight.num_rows, shape.qkv_flops, project)
        heads: Rows = yield from pieces.attend(qkv, self.attention, sight, shape.pair_flops)
        del qkv  # A paused reading keeps its variables.
        return (yield from pieces.by_rows(sight.num_rows, shape.output_flops, finish))

    def _finish(self, ops: Ops, x: Rows, heads: Rows) -> Rows:
        _, after_attention, before_mlp, after_mlp = self.norms
        x = ops.rms_norm(self.o_proj(ops, heads), after_attention, self.eps, residual=x)
        normed = ops.rms_norm(x, before_mlp, self.eps)
        inner = ops.multiply(ops.activate(self.gate_proj(ops, normed), self.activation), self.up_proj(ops, normed))
        return ops.rms_norm(self.down_proj(ops, inner), after_mlp, self.eps, residual=x)

    def _qkv(self, ops: Ops, x: Rows, axes: list[DeviceBatch]) -> Rows:
        """The first half of a head turns with the patch's column, and the second with its row."""
        pairs = zip(self.qkv, self.head_norms, strict=True)
        queries, keys, values = (ops.rms_norm(linear(ops, x), norm, self.eps) for linear, norm in pairs)
        both = ops.join_columns([queries, keys])
        for rotation, positions in zip(self.rotations, axes, strict=True):
            both = ops.rotate(both, rotation, positions)
        return ops.join_columns([both, values])


class Gemma4Tower:
    def __init__(self, shape: Gemma4Shape, vision: VisionInfo, build: Builder) -> None:
        hidden = shape.hidden
        self.shape = shape
        self.vision = vision
        self.stand_in_token_id = shape.pad_token_id  # The per-layer embeddings of a picture's rows are this token's.
        name = "vision_tower.patch_embedder"
        self.input_proj = build.matrix({f"{name}.input_proj": hidden}, shape.patch_values, split=WHOLE)
        self.table = build.named_vector(
            f"{name}.position_embedding_table", (2, shape.num_positions, hidden), split=WHOLE
        )
        rope = build.rope(inverse_frequencies(RopeConfig(shape.rope_theta), shape.head_dim // 2), 1)
        self.layers = [Layer(build, f"vision_tower.encoder.layers.{i}", shape, rope) for i in range(shape.num_layers)]
        names = ("vision_tower.std_bias", "vision_tower.std_scale") if shape.is_standardised else ()
        self.standardisation = [build.named_vector(name, (hidden,), split=WHOLE) for name in names]
        self.ones = build.constant(np.ones(hidden, np.float32))
        outputs = {"embed_vision.embedding_projection": vision.embedding_width}
        self.projection = build.matrix(outputs, hidden, split=WHOLE)

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        patches = Patches(tile, self.vision)

        @cache
        def axes_of(run: Run) -> list[DeviceBatch]:
            return [numbered(ops, patches.columns[run.rows]), numbered(ops, patches.rows[run.rows])]

        axes = axes_of(Run(0, patches.count, patches.count))
        x = ops.linear(ops.from_host(2 * patches.values(channels_first=False) - 1), self.input_proj)
        for axis, positions in enumerate(axes):
            x = ops.add_embedding(x, self.table, positions, "positions", axis * self.shape.num_positions)
        pieces, sight = Pieces(ops, piece_flops), Sight(axes[0], patches.count, patches.count)
        for layer in self.layers:
            x = yield from layer(pieces, x, sight, axes_of)
        x = ops.scale(patches.pooled(ops, x), self.shape.hidden**0.5)
        if self.standardisation:
            bias, scale = self.standardisation
            tokens = numbered(ops, patches.token_order)
            # The bias is a table of one row, which every token gets.
            x = ops.scale(ops.add_embedding(ops.scale(x, -1), bias, tokens, "positions"), -1)
            x = ops.scale_columns(x, scale)
        return ops.linear(ops.rms_norm(x, self.ones, self.shape.norm_eps), self.projection)


def read_gemma4(settings: Settings, text: ModelConfig) -> TowerSpec:
    own = settings.section("vision_config").with_defaults(num_key_value_heads=12, head_dim=64)
    num_heads = own.size("num_attention_heads", 12)
    own.require(num_key_value_heads=num_heads)
    if own.size("head_dim") % 4:
        raise own.invalid("head_dim", "a multiple of 4")
    merge = own.size("pooling_kernel_size", 3)
    shape = Gemma4Shape(
        hidden=own.size("hidden_size", 768),
        width=own.size("intermediate_size", 3072),
        num_layers=own.size("num_hidden_layers", 16),
        num_heads=num_heads,
        head_dim=own.size("head_dim"),
        patch_size=own.size("patch_size", 16),
        activation=read_activation(own, "hidden_activation", "gelu_pytorch_tanh"),
        norm_eps=own.number("rms_norm_eps", 1e-6),
        is_gated=True,
        rope_theta=read_axial_theta(own, 100),
        num_positions=own.size("position_embedding_size", 10240, minimum=merge),
        is_clipped=own.flag("use_clipped_linears"),
        is_standardised=own.flag("standardize"),
        pad_token_id=settings.size("pad_token_id", 0, minimum=0),
    )
    if settings.has("use_bidirectional_attention"):  # The family admits only "vision".
        text = replace(text, both_ways="windows")
    token_id = settings.size("image_token_id", 258880, minimum=0)
    most = min(MAX_TILE_TOKENS, shape.num_positions // merge)
    vision = shape.describe("gemma4", text, token_id, merge, max_tile_tokens=most)
    return TowerSpec(vision, text, partial(Gemma4Tower, shape, vision), ("vision_tower.", "embed_vision."))
