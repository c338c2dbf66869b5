"""DeepSeek-V3 and R1: latent attention, and experts chosen within groups after a few dense layers."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from octavo.backends.base import Cache, DeviceBatch, Rope, RoutingRule
from octavo.backends.cache_formats import LatentCoding
from octavo.backends.latent import Entries, LatentAttention, Rotation
from octavo.core.model_config import LinearScaling, Llama3Scaling, ModelConfig, RopeConfig, YarnScaling
from octavo.models.base import Builder, MlpNames, SeparateExperts
from octavo.models.family import Family
from octavo.models.layers.blocks import RmsNorm
from octavo.models.layers.decoder import DenseModel, FeedForward, SelfAttention, read_dense_config
from octavo.models.layers.moe import MixtureOfExperts, MoeConfig, MoeNames, read_expert_counts, read_groups
from octavo.models.layers.rope import build_rope
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import WHOLE, ByInputs, ByOutputs, End, Heads

LATENT_NORM_EPS = 1e-6
"""The norms inside attention do not follow `rms_norm_eps`."""

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "rope_interleave": True,
}


@dataclass(frozen=True, kw_only=True)
class SparseConfig(ModelConfig):
    moe: MoeConfig
    sparse_layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class V3Config(SparseConfig):
    """`head_dim` is only the rotated part of a query or key."""

    q_lora_rank: int | None
    latent_dim: int
    unrotated_dim: int
    value_dim: int
    adjacent_rope: bool
    softmax_scale: float


def read_config(settings: Settings) -> V3Config:
    settings = settings.with_defaults(**DEFAULTS)
    rope_dim = settings.size("qk_rope_head_dim")
    unrotated_dim = settings.size("qk_nope_head_dim", 128)
    if rope_dim % 2:
        raise settings.invalid("qk_rope_head_dim", "even")
    config = read_dense_config(Settings({**settings.values, "head_dim": rope_dim, "num_key_value_heads": 1}))
    bias = settings.flag("attention_bias")
    sharpening = _sharpening(settings.section("rope_parameters"), config.rope)
    return V3Config(
        **vars(with_experts(replace(config, qkv_bias=bias, output_bias=bias), settings)),
        q_lora_rank=settings.size("q_lora_rank") if settings.has("q_lora_rank") else None,
        latent_dim=settings.size("kv_lora_rank", 512),
        unrotated_dim=unrotated_dim,
        value_dim=settings.size("v_head_dim", 128),
        adjacent_rope=settings.flag("rope_interleave"),
        softmax_scale=(unrotated_dim + rope_dim) ** -0.5 * sharpening,
    )


def _sharpening(settings: Settings, rope: RopeConfig) -> float:
    """YaRN's magnitude, for queries and for keys. DeepSeek applies it to whole heads and not to the rotation."""
    if not isinstance(rope.scaling, LinearScaling | Llama3Scaling | YarnScaling) or not settings.values.get(
        "mscale_all_dim"
    ):
        return 1.0
    return (1 + 0.1 * settings.number("mscale_all_dim") * math.log(max(rope.scaling.factor, 1))) ** 2


def with_experts(config: ModelConfig, settings: Settings) -> SparseConfig:
    settings.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, mlp_bias=False)
    count, top_k = read_expert_counts(settings, "n_routed_experts")
    normalise = settings.flag("norm_topk_prob")
    scaling = settings.number("routed_scaling_factor", 2.5)
    routing = RoutingRule(top_k, "sigmoid", normalise, scaling, *read_groups(settings, count, top_k))
    width = settings.size("moe_intermediate_size", 2048)
    shared_width = width * settings.size("n_shared_experts", 0, minimum=0)
    return SparseConfig(
        **vars(config),
        moe=MoeConfig(config.hidden_size, count, width, routing, shared_width),
        sparse_layers=frozenset(range(settings.size("first_k_dense_replace", 3, minimum=0), config.num_layers)),
    )


def with_mlp_layer_types(config: V3Config, settings: Settings) -> V3Config:
    kinds = settings.layer_kinds("mlp_layer_types", config.num_layers, ["dense", "sparse"])
    listed = frozenset(index for index, kind in enumerate(kinds) if kind == "sparse")
    return replace(config, sparse_layers=listed) if kinds else config


class V3Attention:
    """Caches only a token's latent and its one rotated key.

    `kv_b_proj` would make each head's key and value from the latent. Instead its key half takes the queries into the
    latent space, and its value half is applied to what they read there.
    """

    def __init__(self, build: Builder, name: str, config: V3Config, rope: Rope) -> None:
        hidden = config.hidden_size
        heads = config.num_heads
        entry_dim = config.latent_dim + config.head_dim
        self.latent_dim = config.latent_dim
        self.unrotated_dim = config.unrotated_dim
        self.query_dim = config.unrotated_dim + config.head_dim

        self.q_a_proj = self.q_a_layernorm = None
        if config.q_lora_rank is not None:
            self.q_a_proj = build.matrix(
                {f"{name}.q_a_proj": config.q_lora_rank}, hidden, split=WHOLE, bias=config.qkv_bias
            )
            self.q_a_layernorm = build.vector(f"{name}.q_a_layernorm", config.q_lora_rank, split=WHOLE)
        queries = Heads(heads, self.query_dim)
        query_module = f"{name}.q_proj" if config.q_lora_rank is None else f"{name}.q_b_proj"
        self.q_proj = build.matrix(
            {query_module: queries.total}, config.q_lora_rank or hidden, split=ByOutputs(queries)
        )

        self.kv_a_proj = build.matrix(
            {f"{name}.kv_a_proj_with_mqa": entry_dim}, hidden, split=WHOLE, bias=config.qkv_bias
        )
        self.kv_a_layernorm = build.vector(f"{name}.kv_a_layernorm", config.latent_dim, split=WHOLE)
        by_head = ByOutputs(Heads(heads, config.unrotated_dim + config.value_dim))
        self.to_latent, self.from_latent = build.absorbed(
            f"{name}.kv_b_proj", heads, config.unrotated_dim, config.value_dim, config.latent_dim, split=by_head
        )
        values = Heads(heads, config.value_dim)
        self.o_proj = build.matrix(
            {f"{name}.o_proj": hidden}, values.total, split=ByInputs(values), bias=config.output_bias
        )

        self.rotation = Rotation(rope, config.head_dim, 0, config.adjacent_rope)
        coding = LatentCoding(rotated=config.head_dim)
        state = build.state(f"{name}.latent", entry_dim, None, split=WHOLE, coding=coding)  # All heads read it.
        self.entries = Entries(state, entry_dim, coding=coding)
        self.layer = LatentAttention(
            build.count(queries), config.latent_dim, config.softmax_scale, history=self.entries
        )

    def attend(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch) -> Rows:
        """[tokens, hidden] to [tokens, heads * value_dim]."""
        return self.attend_and_select(ops, x, cache, batch)[0]

    def attend_and_select(
        self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, selection: Rows | None = None
    ) -> tuple[Rows, Rows | None]:
        """The heads, and the selection that they read: an earlier layer's if that is given."""
        self._store(ops, x, cache, batch)
        query_source = x
        if self.q_a_layernorm is not None:
            query_source = ops.rms_norm(ops.linear(x, self.q_a_proj), self.q_a_layernorm, LATENT_NORM_EPS)
        selection = selection or self.select(ops, x, query_source, cache, batch)
        queries = self._queries(ops, query_source, batch)
        heads = ops.attend_absorbed(*queries, self.to_latent, self.from_latent, self.layer, cache, batch, selection)
        return heads, selection

    def query_heads(self, ops: Ops, source: Rows, batch: DeviceBatch) -> Rows:
        return ops.linear(source, self.q_proj)

    def project(self, ops: Ops, heads: Rows, residual: Rows) -> Rows:
        return ops.linear(heads, self.o_proj, residual)

    def select(self, ops: Ops, x: Rows, query_source: Rows, cache: Cache, batch: DeviceBatch) -> Rows | None:
        """The tokens that each token reads, or None for all."""
        return None

    def _store(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch) -> None:
        entry = ops.linear(x, self.kv_a_proj)
        latent = ops.rms_norm(ops.slice_columns(entry, 0, self.latent_dim), self.kv_a_layernorm, LATENT_NORM_EPS)
        key = ops.rotate(ops.slice_columns(entry, self.latent_dim, self.entries.width), self.rotation, batch)
        ops.store([latent, key], self.entries, cache, batch)

    def _queries(self, ops: Ops, source: Rows, batch: DeviceBatch) -> tuple[Rows, Rows]:
        heads = self.query_heads(ops, source, batch)
        unrotated = ops.slice_heads(heads, self.query_dim, 0, self.unrotated_dim)
        rotated = ops.slice_heads(heads, self.query_dim, self.unrotated_dim, self.query_dim)
        return unrotated, ops.rotate(rotated, self.rotation, batch)


Sparse = TypeVar("Sparse", bound=SparseConfig)
Config = TypeVar("Config", bound=V3Config)


class SparseModel(DenseModel[Sparse]):
    """V3's experts, with the usual attention."""

    def build_mlp(self, build: Builder, layer: str, config: Sparse, index: int) -> FeedForward:
        if index not in config.sparse_layers:
            return super().build_mlp(build, layer, config, index)
        names = MoeNames(
            router=f"{layer}.mlp.gate",
            experts=SeparateExperts(f"{layer}.mlp.experts"),
            shared=MlpNames().under(f"{layer}.mlp.shared_experts"),
            bias=f"{layer}.mlp.gate.e_score_correction_bias" if config.moe.routing.scoring == "sigmoid" else None,
        )
        return MixtureOfExperts(build, names, config.moe)


class V3Model(SparseModel[Config]):
    def build_attention(
        self, build: Builder, name: str, config: Config, rope: Rope, window: int | None
    ) -> SelfAttention:
        return V3Attention(build, name, config, rope)


class WithMtp(SparseModel[Any]):
    """The MTP layer shares the model's embedding and head. Checkpoints repeat the two under its name, unread."""

    embeds_at_end = True

    def __init__(self, build: Builder, config: SparseConfig) -> None:
        super().__init__(build, config)
        build = build.used_by(End.FINISH)
        index = config.num_layers
        name = f"model.layers.{index}"
        hidden = config.hidden_size
        self.enorm = RmsNorm(build, f"{name}.enorm", config)
        self.hnorm = RmsNorm(build, f"{name}.hnorm", config)
        self.eh_proj = build.matrix({f"{name}.eh_proj": hidden}, 2 * hidden, split=WHOLE, plain=True)
        rope = build_rope(build, config.rope, config.head_dim)
        self.mtp_layer = self.build_layer(build, replace(config, sparse_layers=frozenset({index})), index, rope, None)
        self.mtp_norm = RmsNorm(build, f"{name}.shared_head.norm", config)

    def predict(self, ops: Ops, cache: Cache, batch: DeviceBatch, previous: Rows) -> Rows:
        both = ops.join_columns([self.enorm(ops, self.embed(ops, batch)), self.hnorm(ops, previous)])
        return self.mtp_norm(ops, self.mtp_layer(ops, ops.linear(both, self.eh_proj), cache, batch, is_last=True))

    def predicted_logits(self, ops: Ops, hidden: Rows) -> Rows:
        return self.logits(ops, hidden)


class V3WithMtp(WithMtp, V3Model[Any]):
    """The MTP layer has latent attention too."""


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    read_config,
    V3Model,
    build_with_mtp=V3WithMtp,
    known_as="DeepSeek-V3, DeepSeek-R1, Kimi K2",
)
