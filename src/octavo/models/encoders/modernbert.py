"""ModernBERT: norms before each block, a gated MLP, rope, and a window on each side in two layers of three."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.backends.base import Activation, Cache, DeviceBatch, EncoderAttention
from octavo.core.model_config import RopeConfig
from octavo.models.base import Builder, MlpNames, Role
from octavo.models.encoders import base
from octavo.models.encoders.base import EncoderConfig, EncoderFamily
from octavo.models.layers.blocks import GatedMlp, read_activation
from octavo.models.layers.heads import Dense, HeadLayer, Norm
from octavo.models.layers.rope import FULL, SLIDING, build_rope, read_rope
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings

_WORDS = "embeddings.tok_embeddings"


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    layer_kinds: tuple[str, ...]
    full_rope: RopeConfig
    window_rope: RopeConfig
    reach: int
    attention_bias: bool
    mlp_bias: bool
    norm_bias: bool
    classifier_bias: bool
    classifier_activation: Activation


def _norm(build: Builder, module: str, config: ModernBertConfig) -> Norm:
    return Norm(build, module, config.hidden_size, config.norm_eps, bias=config.norm_bias)


class ModernBertLayer:
    def __init__(self, build: Builder, index: int, config: ModernBertConfig, attention: EncoderAttention) -> None:
        name, hidden = f"layers.{index}", config.hidden_size
        self.attn_norm = _norm(build, f"{name}.attn_norm", config) if index else None
        self.qkv = build.matrix({f"{name}.attn.Wqkv": 3 * hidden}, hidden, bias=config.attention_bias)
        self.attention = attention
        self.output = build.matrix({f"{name}.attn.Wo": hidden}, hidden, bias=config.attention_bias)
        self.mlp_norm = _norm(build, f"{name}.mlp_norm", config)
        modules = MlpNames("Wi", "Wi", "Wo").under(f"{name}.mlp")
        width = config.intermediate_size
        self.mlp = GatedMlp(build, modules, hidden, width, bias=config.mlp_bias, activation=config.activation)

    def __call__(self, ops: Ops, x: Rows, batch: DeviceBatch, *, is_last: bool) -> Rows:
        qkv = ops.linear(self.attn_norm(ops, x) if self.attn_norm else x, self.qkv)
        heads = ops.encoder_attention(qkv, self.attention, batch)
        if is_last:  # Only the rows that are pooled go on.
            heads, x = ops.select_outputs(heads, batch), ops.select_outputs(x, batch)
        x = ops.linear(heads, self.output, residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


class ModernBertModel(base.Encoder):
    def __init__(self, build: Builder, config: ModernBertConfig) -> None:
        self.words = build.matrix({_WORDS: config.vocab_size}, config.hidden_size, plain=True, role=Role.TABLE)
        self.norm = _norm(build, "embeddings.norm", config)
        shape = config.num_heads, config.num_heads, config.head_dim, config.head_dim**-0.5
        kinds = {
            FULL: EncoderAttention(*shape, build_rope(build, config.full_rope, config.head_dim)),
            SLIDING: EncoderAttention(*shape, build_rope(build, config.window_rope, config.head_dim), config.reach),
        }
        bulk = build.in_bulk()
        self.layers = [ModernBertLayer(bulk, i, config, kinds[kind]) for i, kind in enumerate(config.layer_kinds)]
        self.final_norm = _norm(build, "final_norm", config)

    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        x = self.norm(ops, ops.embed(self.words, batch))
        for layer in self.layers:
            x = layer(ops, x, batch, is_last=layer is self.layers[-1])
        return self.final_norm(ops, x)


def read_config(settings: Settings) -> ModernBertConfig:
    settings.refuse("is_causal", "causal_mask")
    hidden_size, num_layers = settings.size("hidden_size", 768), settings.size("num_hidden_layers", 22)
    num_heads = base.read_heads(settings, "num_attention_heads", 12, hidden_size)
    if hidden_size // num_heads % 2:
        raise settings.invalid("num_attention_heads", "a number that gives each head an even size")
    context = settings.size("max_position_embeddings", 8192)
    period = settings.size("global_attn_every_n_layers", 3)
    kinds = settings.layer_kinds("layer_types", num_layers, (FULL, SLIDING))
    if (pooling := settings.text("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise settings.invalid("classifier_pooling", "cls or mean")

    def rope(kind: str, theta: float) -> RopeConfig:
        """Older configs have a key for each base, and one scaling for both."""
        both = settings.section("rope_parameters")
        shared = both.without(FULL, SLIDING, "rope_theta").values
        return read_rope(both.section(kind).with_defaults(rope_theta=theta).replaced(**shared), context)

    return ModernBertConfig(
        vocab_size=settings.size("vocab_size", 50368),
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size", 1152),
        num_layers=num_layers,
        num_heads=num_heads,
        max_context=context,
        norm_eps=settings.number("norm_eps", 1e-5),
        activation=read_activation(settings, "hidden_activation", "gelu"),
        dtype=base.read_dtype(settings),
        classifier_pooling="CLS" if pooling == "cls" else "MEAN",
        layer_kinds=tuple(kinds or (SLIDING if index % period else FULL for index in range(num_layers))),
        full_rope=rope(FULL, settings.number("global_rope_theta", 160_000)),
        window_rope=rope(SLIDING, settings.number("local_rope_theta", 10_000)),
        reach=settings.size("local_attention", 128) // 2,
        attention_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
        norm_bias=settings.flag("norm_bias"),
        classifier_bias=settings.flag("classifier_bias"),
        classifier_activation=read_activation(settings, "classifier_activation", "gelu"),
    )


def _classifier(build: Builder, config: ModernBertConfig, num_labels: int) -> Sequence[HeadLayer]:
    size, activation = config.hidden_size, config.classifier_activation
    dense = Dense(build, "head.dense", size, size, bias=config.classifier_bias, activation=activation)
    return dense, _norm(build, "head.norm", config), Dense(build, "classifier", num_labels, size)


FAMILY = EncoderFamily(
    "modernbert",
    "ModernBertModel",
    read_config,
    ModernBertModel,
    base.conventions("model.", _WORDS, "decoder"),
    known_as="ModernBERT",
    build_classifier=_classifier,
    build_token_classifier=_classifier,
)
