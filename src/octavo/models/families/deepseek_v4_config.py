"""DeepSeek-V4's config and tensor names, as published and as transformers saves them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from octavo.backends.base import MAX_HC_MULT, Activation, RoutingRule
from octavo.checkpoint.heads import Tables
from octavo.core.model_config import ModelConfig, RopeConfig
from octavo.models.family import Conventions
from octavo.models.layers.decoder import SLIDING, read_dense_config
from octavo.models.layers.indexer import IndexerConfig, read_indexer
from octavo.models.layers.moe import MoeConfig, read_expert_counts
from octavo.models.layers.rope import read_rope
from octavo.models.settings import Settings

INDEXED = "compressed_sparse_attention"
COMPRESSED = "heavily_compressed_attention"
USUAL_RATIOS = {SLIDING: 0, INDEXED: 4, COMPRESSED: 128}

DEFAULTS = {
    "vocab_size": 129280,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "max_position_embeddings": 1048576,
    "eos_token_id": 1,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
}
FIXED = {
    "num_key_value_heads": 1,
    "attention_bias": False,
    "mlp_bias": False,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
}
SAVED_SPELLINGS = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    # The rest are those of transformers' model in memory, which a trainer sends.
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.sinks$", ".attn_sink"),
    (r"\.compressor\.indexer\.(?:scorer\.)?(?=weights_proj|q_b_proj)", ".indexer."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.position_bias$", ".ape"),
    (r"\.([qo])_([ab])_proj\.", r".w\1_\2."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.gate\.e_score_correction_bias$", ".gate.bias"),
    (r"(shared_experts|experts\.\d+)\.gate_proj\.", r"\1.w1."),
    (r"(shared_experts|experts\.\d+)\.down_proj\.", r"\1.w2."),
    (r"(shared_experts|experts\.\d+)\.up_proj\.", r"\1.w3."),
)


def published_name(name: str) -> str:
    for pattern, replacement in SAVED_SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


CONVENTIONS = Conventions(
    rename=published_name, scale_name="scale", expert_dtype="fp4", tables=Tables("embed.weight", "head.weight")
)


@dataclass(frozen=True)
class Compression:
    ratio: int
    is_indexed: bool
    """Indexed layers also pool overlapping groups."""


@dataclass(frozen=True, kw_only=True)
class V4Config(ModelConfig):
    """`rope` serves the layers with compression, in their windows too."""

    window_only_rope: RopeConfig
    rope_dim: int
    q_lora_rank: int
    output_groups: int
    o_lora_rank: int
    compressions: tuple[Compression | None, ...]
    indexer: IndexerConfig
    moe: MoeConfig
    hashed_layers: frozenset[int]
    hc_mult: int
    hc_eps: float
    sinkhorn_rounds: int


def read_config(settings: Settings) -> V4Config:
    settings = settings.with_defaults(**DEFAULTS)
    settings.require(**FIXED)
    window_only_rope, compressed_rope = _rope_sections(settings)
    width = settings.size("moe_intermediate_size", 2048)
    config = read_dense_config(
        Settings({**settings.values, "intermediate_size": width, "rope_parameters": compressed_rope.values})
    )
    rope_dim = _read_rope_dim(settings, config.head_dim)
    groups = settings.size("o_groups")
    if config.num_heads % groups:
        raise settings.invalid("o_groups", f"a divisor of the {config.num_heads} attention heads")
    if (hc_mult := settings.size("hc_mult", 4)) > MAX_HC_MULT:
        raise settings.invalid("hc_mult", f"at most {MAX_HC_MULT}")
    count, top_k = read_expert_counts(settings, "n_routed_experts")
    routing = RoutingRule(top_k, "sqrtsoftplus", scaling=settings.number("routed_scaling_factor", 1.5))
    return V4Config(
        **vars(replace(config, windows=(settings.size("sliding_window", 128),) * config.num_layers)),
        window_only_rope=read_rope(window_only_rope, settings.size("max_position_embeddings")),
        rope_dim=rope_dim,
        q_lora_rank=settings.size("q_lora_rank"),
        output_groups=groups,
        o_lora_rank=settings.size("o_lora_rank", 1024),
        compressions=_read_compressions(settings, config.num_layers),
        indexer=read_indexer(settings, config.hidden_size, rope_dim),
        moe=MoeConfig(
            config.hidden_size, count, width, routing, width, Activation(limit=settings.number("swiglu_limit", 10))
        ),
        hashed_layers=_read_hashed_layers(settings, config.num_layers),
        hc_mult=hc_mult,
        hc_eps=settings.number("hc_eps", 1e-6),
        sinkhorn_rounds=settings.size("hc_sinkhorn_iters", 20),
    )


def _rope_sections(settings: Settings) -> tuple[Settings, Settings]:
    """The rope of the window-only layers and that of the others, over whole heads.

    Saved configs keep them under `main` and `compress`. Published ones, and overrides, give the scaling beside those.
    """
    rope = settings.section("rope_parameters")
    for source, key, part in ((rope, "rope_theta", "main"), (settings, "compress_rope_theta", "compress")):
        theta = rope.section(part).values.get("rope_theta")
        if theta is not None and source.has(key) and source.values[key] != theta:
            raise source.invalid(key, f"the same as rope_parameters.{part}.rope_theta")
    scaling = {key: value for key, value in rope.values.items() if key not in ("rope_theta", "main", "compress")}
    main = {"rope_theta": rope.number("rope_theta", 10_000), **rope.section("main").values}
    # Published configs imply an attention factor of 1. A section that transformers saved states its own.
    is_saved = rope.section("compress").values.get("rope_type") == "yarn"
    compress = {
        "rope_theta": settings.number("compress_rope_theta", 160_000, above=1),
        **({} if is_saved else {"attention_factor": 1.0}),
        **rope.section("compress").values,
        **scaling,
    }
    return _whole(main), _whole(compress)


def _whole(rope: Mapping[str, object]) -> Settings:
    return Settings({**rope, "partial_rotary_factor": 1}, "rope_parameters.")


def _read_rope_dim(settings: Settings, head_dim: int) -> int:
    rope = settings.section("rope_parameters")
    source, key = settings, "qk_rope_head_dim"
    rope_dim = settings.size(key, max(head_dim // 8, 1))
    if rope.has("partial_rotary_factor"):
        source, key = rope, "partial_rotary_factor"
        rope_dim = int(head_dim * rope.number(key))
    if rope_dim % 2 or not 0 < rope_dim <= head_dim:
        raise source.invalid(key, f"such that an even number of a head's {head_dim} values rotate")
    for part in map(rope.section, ("main", "compress")):
        if part.has(key := "partial_rotary_factor") and int(head_dim * part.number(key)) != rope_dim:
            raise part.invalid(key, f"{rope_dim / head_dim}, as it is for the whole model")
    return rope_dim


def _read_compressions(settings: Settings, num_layers: int) -> tuple[Compression | None, ...]:
    kinds = settings.layer_kinds("layer_types", num_layers, list(USUAL_RATIOS))
    if not kinds and settings.has("compress_ratios"):
        by_ratio = {ratio: kind for kind, ratio in USUAL_RATIOS.items()}
        ratios = settings.items("compress_ratios", int)[:num_layers]  # The rest are the drafter's.
        if len(ratios) < num_layers or not set(ratios) <= set(by_ratio):
            raise settings.invalid("compress_ratios", f"0, 4 or 128 for each of the {num_layers} layers")
        kinds = [by_ratio[ratio] for ratio in ratios]
    kinds = kinds or [INDEXED if layer > 1 and layer % 2 else COMPRESSED for layer in range(num_layers)]
    rates = {
        kind: settings.size(older_key, settings.section("compress_rates").size(kind, USUAL_RATIOS[kind]))
        for kind, older_key in ((INDEXED, "compress_rate_csa"), (COMPRESSED, "compress_rate_hca"))
    }
    return tuple(None if kind == SLIDING else Compression(rates[kind], kind == INDEXED) for kind in kinds)


def _read_hashed_layers(settings: Settings, num_layers: int) -> frozenset[int]:
    if kinds := settings.layer_kinds("mlp_layer_types", num_layers, ["hash_moe", "moe"]):
        return frozenset(layer for layer, kind in enumerate(kinds) if kind == "hash_moe")
    return frozenset(range(min(settings.size("num_hash_layers", 3, minimum=0), num_layers)))
