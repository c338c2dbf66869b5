"""EmbeddingGemma: Gemma 3 that attends both ways, with half of its window on each side."""

from dataclasses import dataclass

from octavo.backends.base import Cache, DeviceBatch, EncoderAttention, Rope
from octavo.models.base import Builder, Layer
from octavo.models.families import gemma3
from octavo.models.families.gemma2 import CONVENTIONS, GemmaConfig, GemmaModel, build_gemma_mlp
from octavo.models.family import Family
from octavo.models.layers.blocks import Attention
from octavo.models.layers.decoder import PostNormLayer
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import KvHeads


@dataclass(frozen=True, kw_only=True)
class EmbeddingGemmaConfig(GemmaConfig):
    pass


def read_config(settings: Settings) -> EmbeddingGemmaConfig:
    return EmbeddingGemmaConfig(**vars(gemma3.read_config(settings.without("use_bidirectional_attention"))))


class BidirectionalAttention(Attention):
    def __init__(self, build: Builder, name: str, config: GemmaConfig, rope: Rope, window: int | None) -> None:
        super().__init__(build, name, config, rope, window, config.softmax_scale)
        causal = self.layer
        self.both_ways = EncoderAttention(
            causal.num_heads,
            causal.num_kv_heads,
            causal.head_dim,
            causal.scale,
            rope,
            reach=None if window is None else window // 2,
            query_norm=causal.query_norm,
            key_norm=causal.key_norm,
            norm_eps=causal.norm_eps,
        )

    def build_state(self, build: Builder, name: str, kv_heads: KvHeads, window: int | None) -> int:
        """It keeps nothing, so the index is never read."""
        return 0

    def attend(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch) -> Rows:
        return ops.encoder_attention(self.qkv(ops, x, batch), self.both_ways, batch)


class EmbeddingGemmaModel(GemmaModel[EmbeddingGemmaConfig]):
    def build_layer(self, build: Builder, config: GemmaConfig, index: int, rope: Rope, window: int | None) -> Layer:
        build, name = build.in_bulk(), f"model.layers.{index}"
        self_attn = BidirectionalAttention(build, f"{name}.self_attn", config, rope, window)
        return PostNormLayer(build, name, config, self_attn, build_gemma_mlp(build, name, config), pre_norms=True)


FAMILY = Family(
    "gemma3_text", "Gemma3TextModel", read_config, EmbeddingGemmaModel, CONVENTIONS, known_as="EmbeddingGemma"
)
