"""DeepSeek-V3.2: V3, with each token reading only the tokens that an indexer picks."""

from dataclasses import dataclass, replace

from octavo.backends.base import Array, Backend, Cache, DeviceBatch, Rope
from octavo.backends.latent import Entries, Rotation
from octavo.models import deepseek_v3
from octavo.models.base import Builder
from octavo.models.config_file import Settings
from octavo.models.deepseek_v3 import LATENT_NORM_EPS, V3Attention, V3Config, V3Model
from octavo.models.dense import SelfAttention
from octavo.models.indexer import Indexer, IndexerConfig, read_indexer
from octavo.models.storage import Conventions

CONVENTIONS = Conventions(float32_norms=True)


@dataclass(frozen=True, kw_only=True)
class V32Config(V3Config):
    indexer: IndexerConfig


def read_config(settings: Settings) -> V32Config:
    settings = settings.with_defaults(max_position_embeddings=163840, q_lora_rank=1536, index_topk=2048)
    settings.require(rope_interleave=True, indexer_rope_interleave=False)
    config = deepseek_v3.read_config(settings)
    settings.layer_kinds("layer_types", config.num_layers, ["indexed_attention"])
    if kinds := settings.layer_kinds("mlp_layer_types", config.num_layers, ["dense", "sparse"]):
        config = replace(config, sparse_layers=frozenset(i for i, kind in enumerate(kinds) if kind == "sparse"))
    return V32Config(**vars(config), indexer=read_indexer(settings, config.hidden_size, config.head_dim))


class V32Attention(V3Attention):
    def __init__(self, build: Builder, name: str, config: V32Config, rope: Rope) -> None:
        super().__init__(build, name, config, rope)
        name, key_dim = f"{name}.indexer", config.indexer.head_dim
        self.wk = build.matrix({f"{name}.wk": key_dim}, config.hidden_size)
        self.k_norm = build.vector(f"{name}.k_norm", key_dim)
        self.k_norm_bias = build.named_vector(f"{name}.k_norm.bias", (key_dim,))
        rotation = Rotation(rope, key_dim, 0, adjacent=False)  # Unlike attention's, in place and in pairing.
        self.indexer = Indexer(build, name, config.indexer, rotation, Entries(build.state(key_dim, None), key_dim))

    def select(self, ops: Backend, x: Array, query_source: Array, cache: Cache, batch: DeviceBatch) -> Array:
        key = ops.latent.layer_norm(ops.linear(x, self.wk), self.k_norm, self.k_norm_bias, LATENT_NORM_EPS)
        ops.latent.store([ops.latent.rotate(key, self.indexer.rotation, batch)], self.indexer.keys, cache, batch)
        return self.indexer(ops, x, query_source, cache, batch)


class V32Model(V3Model[V32Config]):
    def build_attention(
        self, build: Builder, name: str, config: V32Config, rope: Rope, window: int | None
    ) -> SelfAttention:
        return V32Attention(build, name, config, rope)
