"""Qwen's towers, which read a picture of any size whole, with rope over rows and columns. The text model has M-RoPE.

Qwen2.5-VL attends within windows in most blocks. Qwen3-VL and Qwen3.5 add a table of positions, stretched to the
picture, and Qwen3-VL also hands the outputs of some inner blocks to the first text layers, which is its deepstack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from octavo.backends.base import Activation, Floats, Ints, Rope
from octavo.core.model_config import ModelConfig, RopeConfig
from octavo.core.pictures import Tile, VisionInfo
from octavo.models.base import Builder, MlpNames
from octavo.models.layers.blocks import GatedMlp, read_activation
from octavo.models.layers.heads import Norm
from octavo.models.layers.rope import inverse_frequencies
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import WHOLE
from octavo.models.towers.base import Pausing, TowerSpec
from octavo.models.towers.blocks import Block, Mlp, Normaliser, SelfAttention, VitShape, read_axial_theta, read_head_dim
from octavo.models.towers.patches import Patches, numbered
from octavo.models.towers.pieces import Pieces, Run, Sight

MAX_TILE_TOKENS = 16384
"""What the published preprocessors allow."""
_NORM_EPS = 1e-6


class Merger:
    def __init__(self, build: Builder, first: str, second: str, inputs: int, outputs: int) -> None:
        self.first = build.matrix({first: inputs}, inputs, split=WHOLE, bias=True, activation=Activation("gelu"))
        self.second = build.matrix({second: outputs}, inputs, split=WHOLE, bias=True)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(ops.linear(x, self.first), self.second)


class _QwenTower:
    def __init__(self, build: Builder, shape: VitShape, vision: VisionInfo, settings: Settings, *, bias: bool) -> None:
        self.vision = vision
        self.shape = shape
        self.stand_in_token_id = vision.image_token_id
        self.embedding_flops = _embedding_flops(shape, settings)
        self.merger_flops = _merger_flops(shape, settings)
        self.frames = settings.size("temporal_patch_size")
        inputs = self.frames * shape.patch_values
        self.patch_embed = build.matrix({"visual.patch_embed.proj": shape.hidden}, inputs, split=WHOLE, bias=bias)
        frequencies = inverse_frequencies(RopeConfig(read_axial_theta(settings, 1e4)), shape.head_dim // 2)
        self.rope: Rope = build.rope(np.tile(frequencies, 2), 1, np.arange(2, dtype=np.int32).repeat(len(frequencies)))

    def build_attention(self, build: Builder, block: str) -> SelfAttention:
        return SelfAttention(build, [f"{block}.attn.qkv"], f"{block}.attn.proj", self.shape, self.rope)

    def embed(self, ops: Ops, patches: Patches, run: Run) -> Rows:
        return ops.linear(ops.from_host(patches.values(run.rows, frames=self.frames)), self.patch_embed)

    def merge(self, pieces: Pieces, patches: Patches, x: Rows, merger: Callable[[Ops, Rows], Rows]) -> Pausing:
        ops, num_tokens = pieces.ops, len(patches.token_order)
        return pieces.by_rows(num_tokens, self.merger_flops, lambda run: merger(ops, patches.merged(ops, x, run.rows)))


class Qwen25Tower(_QwenTower):
    def __init__(
        self, shape: VitShape, vision: VisionInfo, settings: Settings, full_blocks: frozenset[int], build: Builder
    ) -> None:
        super().__init__(build, shape, vision, settings, bias=False)
        self.window = settings.size("window_size") // vision.token_size
        self.full_blocks = full_blocks
        self.blocks = [self._build_block(build, f"visual.blocks.{index}") for index in range(shape.num_layers)]
        self.ln_q = self._build_norm(build, "visual.merger.ln_q")
        merged = shape.hidden * vision.merge_size**2
        self.merger = Merger(build, "visual.merger.mlp.0", "visual.merger.mlp.2", merged, vision.embedding_width)

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        pieces, patches = Pieces(ops, piece_flops), Patches(tile, self.vision, self.window)
        whole = Sight(patches.grid(ops), patches.count, patches.count)
        windows = Sight(patches.grid(ops, in_windows=True), patches.count, self.window**2 * patches.per_token)
        x = yield from pieces.by_rows(patches.count, self.embedding_flops, partial(self.embed, ops, patches))
        for index, block in enumerate(self.blocks):
            x = yield from block(pieces, x, whole if index in self.full_blocks else windows)
        return (yield from self.merge(pieces, patches, self.ln_q(ops, x), self.merger))

    def _build_block(self, build: Builder, name: str) -> Block:
        shape, modules = self.shape, MlpNames().under(f"{name}.mlp")
        return Block(
            self.shape,
            self._build_norm(build, f"{name}.norm1"),
            self.build_attention(build, name),
            self._build_norm(build, f"{name}.norm2"),
            GatedMlp(build, modules, shape.hidden, shape.width, bias=True, activation=shape.activation),
        )

    def _build_norm(self, build: Builder, name: str) -> Normaliser:
        weight = build.vector(name, self.shape.hidden, split=WHOLE)
        return lambda ops, x: ops.rms_norm(x, weight, _NORM_EPS)


class Qwen3Tower(_QwenTower):
    def __init__(
        self, shape: VitShape, vision: VisionInfo, settings: Settings, deepstack: Sequence[int], build: Builder
    ) -> None:
        super().__init__(build, shape, vision, settings, bias=True)
        num_positions = settings.size("num_position_embeddings")
        self.table_side = math.isqrt(num_positions)
        self.pos_embed = build.named_matrix("visual.pos_embed.weight", num_positions, shape.hidden, split=WHOLE)
        self.blocks = [self._build_block(build, f"visual.blocks.{index}") for index in range(shape.num_layers)]
        merged, outputs = shape.hidden * vision.merge_size**2, settings.size("out_hidden_size")

        def merger(name: str, normed: int) -> tuple[Norm, Merger]:
            norm = Norm(build, f"{name}.norm", normed, _NORM_EPS)
            return norm, Merger(build, f"{name}.linear_fc1", f"{name}.linear_fc2", merged, outputs)

        self.norm, self.merger = merger("visual.merger", shape.hidden)
        self.deepstack = {
            block: merger(f"visual.deepstack_merger_list.{place}", merged) for place, block in enumerate(deepstack)
        }

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        pieces, patches = Pieces(ops, piece_flops), Patches(tile, self.vision)
        sight = Sight(patches.grid(ops), patches.count, patches.count)
        x = yield from pieces.by_rows(patches.count, self.embedding_flops, partial(self._embed_placed, ops, patches))
        inner = []
        for index, block in enumerate(self.blocks):
            x = yield from block(pieces, x, sight)
            if index in self.deepstack:
                inner.append((yield from self.merge(pieces, patches, x, partial(self._merge_inner, index))))
        last = yield from self.merge(pieces, patches, self.norm(ops, x), self.merger)
        return ops.join_columns([last, *inner])

    def _merge_inner(self, block: int, ops: Ops, x: Rows) -> Rows:
        norm, merger = self.deepstack[block]
        return merger(ops, norm(ops, x))

    def _embed_placed(self, ops: Ops, patches: Patches, run: Run) -> Rows:
        x, side = self.embed(ops, patches, run), self.table_side
        for rows, row_weights in _bilinear(patches.rows[run.rows], patches.height, side):
            for columns, column_weights in _bilinear(patches.columns[run.rows], patches.width, side):
                corner = ops.embed(self.pos_embed, numbered(ops, rows * side + columns))
                x = ops.scale(ops.multiply(corner, ops.from_host((row_weights * column_weights)[:, None])), 1, x)
        return x

    def _build_block(self, build: Builder, name: str) -> Block:
        return Block(
            self.shape,
            Norm(build, f"{name}.norm1", self.shape.hidden, _NORM_EPS),
            self.build_attention(build, name),
            Norm(build, f"{name}.norm2", self.shape.hidden, _NORM_EPS),
            Mlp(build, f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2", self.shape),
        )


def _bilinear(indices: Ints, count: int, side: int) -> list[tuple[Ints, Floats]]:
    """The two neighbours of each of `count` places among `side`, with their weights. The ends meet."""
    places = indices * (side - 1) / max(count - 1, 1)
    before = places.astype(np.int32)
    beyond = (places - before).astype(np.float32)
    return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]


def _embedding_flops(shape: VitShape, own: Settings) -> int:
    """Of one patch."""
    return 2 * own.size("temporal_patch_size") * shape.patch_values * shape.hidden


def _merger_flops(shape: VitShape, own: Settings) -> int:
    """Of one token in one merger."""
    merged = shape.hidden * own.size("spatial_merge_size") ** 2
    return 2 * merged * (merged + own.size("out_hidden_size"))


def read_qwen2_5_vl(settings: Settings, text: ModelConfig) -> TowerSpec:
    defaults = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14, "window_size": 112}
    own, shape = _read_shape(settings, text, **defaults, hidden_act="silu", fullatt_block_indexes=[7, 15, 23, 31])
    full_blocks = frozenset(own.items("fullatt_block_indexes", int))
    axes = [axis % 3 for axis, count in enumerate(_sections(settings, [16, 24, 24])) for _ in range(count)]
    if len(axes) != (pairs := len(inverse_frequencies(text.rope, text.head_dim))):
        raise settings.section("rope_parameters").invalid("mrope_section", f"counts that add up to {pairs}")
    text = replace(text, rope=replace(text.rope, axes=tuple(axes)))
    shape, merge = replace(shape, is_gated=True), own.size("spatial_merge_size")
    token_size = shape.patch_size * merge
    window_keys = (own.size("window_size", minimum=token_size) // token_size * merge) ** 2
    window_flops = len(set(range(shape.num_layers)) - full_blocks) * window_keys * shape.pair_flops
    vision = shape.describe(
        *("qwen2_5_vl", text, settings.size("image_token_id", 151655, minimum=0), merge),
        max_tile_tokens=MAX_TILE_TOKENS,
        other_flops=merge**2 * (_embedding_flops(shape, own) + window_flops) + _merger_flops(shape, own),
        num_full_layers=len(full_blocks & set(range(shape.num_layers))),
    )
    return TowerSpec(vision, text, partial(Qwen25Tower, shape, vision, own, full_blocks), ("visual.",))


def read_qwen3_vl(settings: Settings, text: ModelConfig) -> TowerSpec:
    own = settings.section("vision_config").with_defaults(deepstack_visual_indexes=[8, 16, 24])
    return _read_qwen3(settings, text, 151655, [24, 20, 20], own.items("deepstack_visual_indexes", int))


def read_qwen3_5(settings: Settings, text: ModelConfig) -> TowerSpec:
    return _read_qwen3(settings, text, 248056, [11, 11, 10], [])


def _read_qwen3(
    settings: Settings, text: ModelConfig, token_id: int, sections: list[int], deepstack: list[int]
) -> TowerSpec:
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_position_embeddings": 2304}
    own, shape = _read_shape(settings, text, **defaults, patch_size=16, hidden_act="gelu_pytorch_tanh")
    if len(set(deepstack) & set(range(shape.num_layers))) != len(deepstack) or len(deepstack) >= text.num_layers:
        raise own.invalid("deepstack_visual_indexes", "distinct blocks, fewer than the text model's layers")
    # The axes take turns, and time has all the frequencies that are left.
    counts = _sections(settings, sections)
    pairs = range(len(inverse_frequencies(text.rope, text.head_dim)))
    text = replace(text, rope=replace(text.rope, axes=tuple(i % 3 * (i < 3 * counts[i % 3]) for i in pairs)))
    merge = own.size("spatial_merge_size")
    vision = shape.describe(
        *("qwen3_vl", text, settings.size("image_token_id", token_id, minimum=0), merge),
        other_flops=merge**2 * _embedding_flops(shape, own) + (1 + len(deepstack)) * _merger_flops(shape, own),
        max_tile_tokens=MAX_TILE_TOKENS,
        num_deepstack=len(deepstack),
    )
    return TowerSpec(vision, text, partial(Qwen3Tower, shape, vision, own, deepstack), ("visual.",), len(deepstack))


def _sections(settings: Settings, default: list[int]) -> list[int]:
    rope = settings.section("rope_parameters").with_defaults(mrope_section=default)
    if len(counts := rope.items("mrope_section", int)) != 3:
        raise rope.invalid("mrope_section", "three counts of frequencies")
    return counts


def _read_shape(settings: Settings, text: ModelConfig, **defaults: object) -> tuple[Settings, VitShape]:
    common = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584}
    own = settings.section("vision_config").with_defaults(**common, **defaults)
    own.require(in_channels=3)
    if own.size("out_hidden_size") != text.hidden_size:
        raise own.invalid("out_hidden_size", f"the text model's {text.hidden_size}")
    hidden = own.size("hidden_size")
    head_dim = read_head_dim(own, hidden, "num_heads", multiple=4)
    sizes = own.size("intermediate_size"), own.size("depth"), own.size("num_heads"), head_dim, own.size("patch_size")
    return own, VitShape(hidden, *sizes, read_activation(own, "hidden_act", "silu"), _NORM_EPS)
