"""SigLIP's encoder of square tiles, and the two ways in which its patches become tokens.

Idefics3 and SmolVLM put a token's patches side by side. Gemma 3 takes their mean, and its tokens then attend both ways.
"""

import math
from dataclasses import replace
from functools import partial

from octavo.core.model_config import ModelConfig
from octavo.core.pictures import Tile, VisionInfo
from octavo.models.base import Builder
from octavo.models.layers.blocks import read_activation
from octavo.models.layers.heads import Norm
from octavo.models.ops import Ops
from octavo.models.settings import Settings
from octavo.models.splits import WHOLE
from octavo.models.towers.base import Pausing, TowerSpec
from octavo.models.towers.blocks import Block, Mlp, SelfAttention, VitShape, read_head_dim
from octavo.models.towers.patches import Patches, numbered
from octavo.models.towers.pieces import Pieces, Sight

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


class Siglip:
    def __init__(self, build: Builder, name: str, shape: VitShape, vision: VisionInfo) -> None:
        hidden = shape.hidden
        num_patches = vision.max_tile_tokens * vision.merge_size**2
        self.patch_embedding = build.matrix(
            {f"{name}.embeddings.patch_embedding": hidden}, shape.patch_values, split=WHOLE, bias=True
        )
        self.position_embedding = build.named_vector(
            f"{name}.embeddings.position_embedding.weight", (num_patches, hidden), split=WHOLE
        )
        self.layers = [_build_layer(build, f"{name}.encoder.layers.{i}", shape) for i in range(shape.num_layers)]
        self.post_layernorm = Norm(build, f"{name}.post_layernorm", hidden, shape.norm_eps)

    def __call__(self, pieces: Pieces, patches: Patches) -> Pausing:
        ops = pieces.ops
        batch = numbered(ops, patches.rows * patches.width + patches.columns)
        x = ops.linear(ops.from_host(patches.values()), self.patch_embedding)
        x = ops.add_embedding(x, self.position_embedding, batch, "positions")
        for layer in self.layers:
            x = yield from layer(pieces, x, Sight(batch, patches.count, patches.count))
        return self.post_layernorm(ops, x)


def _build_layer(build: Builder, name: str, shape: VitShape) -> Block:
    qkv = [f"{name}.self_attn.{part}_proj" for part in "qkv"]
    return Block(
        shape,
        Norm(build, f"{name}.layer_norm1", shape.hidden, shape.norm_eps),
        SelfAttention(build, qkv, f"{name}.self_attn.out_proj", shape, None),
        Norm(build, f"{name}.layer_norm2", shape.hidden, shape.norm_eps),
        Mlp(build, f"{name}.mlp.fc1", f"{name}.mlp.fc2", shape),
    )


class Idefics3Tower:
    def __init__(self, shape: VitShape, vision: VisionInfo, build: Builder) -> None:
        self.vision = vision
        self.stand_in_token_id = vision.image_token_id
        self.vision_model = Siglip(build, "vision_model", shape, vision)
        outputs = {"connector.modality_projection.proj": vision.embedding_width}
        self.projection = build.matrix(outputs, shape.hidden * vision.merge_size**2, split=WHOLE)

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        patches = Patches(tile, self.vision)
        x = yield from self.vision_model(Pieces(ops, piece_flops), patches)
        return ops.linear(patches.merged(ops, x), self.projection)


class Gemma3Tower:
    def __init__(self, shape: VitShape, vision: VisionInfo, build: Builder) -> None:
        self.vision = vision
        self.stand_in_token_id = vision.image_token_id
        self.eps = shape.norm_eps
        self.vision_tower = Siglip(build, "vision_tower", shape, vision)
        self.norm = build.vector("multi_modal_projector.mm_soft_emb_norm", shape.hidden, split=WHOLE, offset=1)
        outputs = {"multi_modal_projector.mm_input_projection": vision.embedding_width}
        self.projection = build.matrix(outputs, shape.hidden, split=WHOLE)

    def read(self, ops: Ops, tile: Tile, piece_flops: float) -> Pausing:
        patches = Patches(tile, self.vision)
        x = yield from self.vision_tower(Pieces(ops, piece_flops), patches)
        return ops.linear(ops.rms_norm(patches.pooled(ops, x), self.norm, self.eps), self.projection)


def read_idefics3(settings: Settings, text: ModelConfig) -> TowerSpec:
    shape, tile_size = _read_siglip(settings, hidden_size=1152, num_attention_heads=16, patch_size=32)
    side = tile_size // shape.patch_size
    settings = settings.with_defaults(scale_factor=2)
    if side % (merge := settings.size("scale_factor")):
        raise settings.invalid("scale_factor", f"a divisor of the {side} patches along a tile")
    token_id = settings.size("image_token_id", 128257, minimum=0)
    vision = shape.describe(
        "idefics3", text, token_id, merge, tile_size=tile_size, max_tile_tokens=(side // merge) ** 2
    )
    return TowerSpec(vision, text, partial(Idefics3Tower, shape, vision), ("vision_model.", "connector."))


def read_gemma3(settings: Settings, text: ModelConfig) -> TowerSpec:
    shape, tile_size = _read_siglip(settings, hidden_size=768, num_attention_heads=12, patch_size=16)
    side = tile_size // shape.patch_size
    settings = settings.with_defaults(mm_tokens_per_image=256)
    num_tokens = settings.size("mm_tokens_per_image")
    if (across := math.isqrt(num_tokens)) ** 2 != num_tokens or side % across:
        raise settings.invalid("mm_tokens_per_image", f"the square of a divisor of the {side} patches along a tile")
    token_id = settings.size("image_token_id", settings.size("image_token_index", 262144, minimum=0), minimum=0)
    text = replace(text, both_ways="all")
    vision = shape.describe("gemma3", text, token_id, side // across, tile_size=tile_size, max_tile_tokens=num_tokens)
    return TowerSpec(vision, text, partial(Gemma3Tower, shape, vision), ("vision_tower.", "multi_modal_projector."))


def _read_siglip(settings: Settings, **defaults: int) -> tuple[VitShape, int]:
    """The shape, and a tile's side in pixels. What is left beyond whole patches is not read."""
    vision = settings.section("vision_config").with_defaults(**_DEFAULTS, **defaults)
    vision.require(num_channels=3)
    hidden, patch_size = vision.size("hidden_size"), vision.size("patch_size")
    shape = VitShape(
        hidden,
        vision.size("intermediate_size"),
        vision.size("num_hidden_layers"),
        vision.size("num_attention_heads"),
        read_head_dim(vision, hidden, "num_attention_heads"),
        patch_size,
        read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        vision.number("layer_norm_eps", 1e-6),
    )
    return shape, vision.size("image_size", minimum=patch_size)
