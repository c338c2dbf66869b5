"""EAGLE-3: a draft of one Llama layer, or a few, that guesses from the served model's own residual.

The residual at some of the model's layers (the features) goes through `fc`, and stands in for the draft's hidden row.
As in an MTP layer, the row at position p is joined with token p + 1, and predicts token p + 2. The head may cover only
the commonest tokens.

It reads the authors' format, which SpecForge and ModelOpt also write, and that of the `speculators` library.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from octavo.backends.base import Cache, DeviceBatch, Matrix, Vector
from octavo.core.errors import StartupError
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, MlpNames, Model, Role
from octavo.models.family import Conventions, Family
from octavo.models.layers.blocks import Attention, GatedMlp, RmsNorm
from octavo.models.layers.decoder import DenseLayer, read_dense_config, with_attention_bias, with_windows
from octavo.models.layers.rope import build_rope
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import BY_TOKENS, WHOLE, Heads, KvHeads

EMBEDDING, HEAD, DRAFT_TO_TARGET = "model.embed_tokens", "lm_head", "d2t"
LAYER_CONFIG = "transformer_layer_config"
_FEATURE_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(ModelConfig):
    draft_vocab_size: int
    feature_width: int
    feature_layers: tuple[int, ...]
    """The model's layers whose inputs are read, in rising order. Without any, `default_feature_layers` holds."""
    norm_before_residual: bool
    norm_before_fc: bool
    """One norm over all the features."""
    fc_norm: bool
    """A norm for each."""
    norm_output: bool
    """Whether a further guess starts from the row after the final norm, or else before it."""
    logit_scale: float
    has_embedding: bool = True
    has_head: bool = True
    """Only the weights tell. A draft that lacks either uses the model's."""

    @property
    def num_features(self) -> int:
        return len(self.feature_layers) or len(default_feature_layers(0))


def default_feature_layers(num_layers: int) -> tuple[int, ...]:
    return 2, num_layers // 2, num_layers - 3


def read_config(settings: Settings) -> Eagle3Config:
    """In the `speculators` format, the layer has a section of its own."""
    is_nested = settings.has(LAYER_CONFIG)
    layer, extras = settings.section(LAYER_CONFIG) if is_nested else settings, settings.section("eagle_config")
    names = " ".join([settings.text("speculators_model_type", ""), *settings.items("architectures", str)])
    if not (settings.has("draft_vocab_size") or "eagle3" in names.lower()):
        raise StartupError("Its config is not that of an EAGLE-3 draft; choose one, or the method draft_model.")
    settings.require(speculators_model_type="eagle3")
    extras.require(use_aux_hidden_state=True)
    kind = layer.text("model_type", "llama")
    if kind not in (("llama", "qwen3") if is_nested else ("llama",)):
        raise layer.invalid("model_type", "llama, or in the speculators format qwen3")
    layer = layer.with_defaults(num_hidden_layers=1, max_position_embeddings=2048)
    base = with_attention_bias(read_dense_config(layer), layer)
    base = with_windows(base, layer) if layer.has("layer_types") else base
    dtype = settings.text("dtype", "") or base.dtype
    base = replace(base, dtype=dtype, mlp_bias=layer.flag("mlp_bias"), qk_norm=kind == "qwen3", tied_embeddings=False)
    # Inside `eagle_config`, a number means a layer's output, which is the next one's input.
    layers = settings.items(_FEATURE_LAYERS, int) or [index + 1 for index in extras.items(_FEATURE_LAYERS, int)]
    return Eagle3Config(
        **vars(base),
        draft_vocab_size=settings.size("draft_vocab_size", base.vocab_size),
        feature_width=settings.size("target_hidden_size", base.hidden_size),
        feature_layers=tuple(sorted(layers)),
        norm_before_residual=settings.flag("norm_before_residual", is_nested),
        norm_before_fc=extras.flag("norm_before_fc", settings.flag("norm_before_fc")),
        fc_norm=settings.flag("fc_norm"),
        norm_output=settings.flag("norm_output"),
        logit_scale=settings.number("logit_scale", 1),
    )


class _JoinedAttention(Attention):
    """Its input is an embedding and a hidden row, side by side."""

    def build_qkv(
        self, build: Builder, name: str, config: ModelConfig, heads: Heads, kv_heads: KvHeads
    ) -> Sequence[Matrix]:
        return super().build_qkv(build, name, replace(config, hidden_size=2 * config.hidden_size), heads, kv_heads)


class Eagle3:
    target: Model
    """The served model. Whoever loads the draft sets it, and `embed_tokens` if the draft has none."""
    target_ids: Vector | None = None
    """Likewise, for a head that lacks some tokens: the token of each of its outputs."""

    def __init__(self, build: Builder, config: Eagle3Config) -> None:
        self.config = config
        hidden, features = config.hidden_size, config.num_features * config.feature_width

        def table(module: str, rows: int) -> Matrix:
            return build.matrix({module: rows}, hidden, split=BY_TOKENS, plain=True, role=Role.TABLE)

        def norm(module: str, width: int) -> RmsNorm:
            return RmsNorm(build, f"model.{module}", replace(config, hidden_size=width))

        self.embed_tokens = table(EMBEDDING, config.vocab_size) if config.has_embedding else None
        self.lm_head = table(HEAD, config.draft_vocab_size) if config.has_head else None
        self.input_norm = norm("input_norm", features) if config.norm_before_fc else None
        self.fc_norm = [norm(f"fc_norm.{n}", config.feature_width) for n in range(config.num_features * config.fc_norm)]
        self.fc = build.matrix({"model.fc": hidden}, features, split=WHOLE)
        self.hidden_norm = norm("layers.0.hidden_norm", hidden)
        rope = build_rope(build, config.rope, config.head_dim)
        self.layers = []
        for index, window in enumerate(config.windows):
            name = f"model.layers.{index}"
            self_attn = (Attention if index else _JoinedAttention)(build, f"{name}.self_attn", config, rope, window)
            modules = MlpNames().under(f"{name}.mlp")
            mlp = GatedMlp(build, modules, hidden, config.intermediate_size, bias=config.mlp_bias)
            self.layers.append(DenseLayer(build, name, config, self_attn, mlp))
        self.norm = norm("norm", hidden)

    def combine(self, ops: Ops, features: Rows) -> Rows:
        """[rows, features * width] to [rows, hidden]."""
        if self.input_norm:
            features = self.input_norm(ops, features)
        if self.fc_norm:
            width = self.config.feature_width
            parts = [ops.slice_columns(features, n * width, (n + 1) * width) for n in range(len(self.fc_norm))]
            features = ops.join_columns([norm(ops, part) for norm, part in zip(self.fc_norm, parts, strict=True)])
        return ops.linear(features, self.fc)

    def predict(self, ops: Ops, cache: Cache, batch: DeviceBatch, previous: Rows) -> Rows:
        """`previous` comes from `combine`, or from this method."""
        first, *others = self.layers
        normed = self.hidden_norm(ops, previous)
        both = ops.join_columns([first.input_layernorm(ops, ops.embed(self.embed_tokens, batch)), normed])
        residual = normed if self.config.norm_before_residual else previous
        heads = first.self_attn.attend(ops, both, cache, batch)
        x = first.after_attention(ops, residual, heads, batch, is_last=not others)
        for layer in others:
            x = layer(ops, x, cache, batch, is_last=layer is others[-1])
        return self.norm(ops, x) if self.config.norm_output else x

    def predicted_logits(self, ops: Ops, hidden: Rows) -> Rows:
        """[rows, hidden] to [rows, draft_vocab_size]."""
        hidden = hidden if self.config.norm_output else self.norm(ops, hidden)
        logits = ops.linear(hidden, self.lm_head) if self.config.has_head else self.target.logits(ops, hidden)
        return logits if self.config.logit_scale == 1 else ops.scale(logits, self.config.logit_scale)

    def is_spare(self, tensor_name: str) -> bool:
        """The loader reads `d2t` itself, and `t2d` says the same. Some trainers also save the model's own head."""
        return tensor_name in (DRAFT_TO_TARGET, "t2d") or tensor_name.startswith("model.verifier_")


def _rename(name: str) -> str:
    name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
    return name if name.startswith((HEAD, DRAFT_TO_TARGET, "t2d")) else f"model.{name}"


def _build(build: Builder, config: Eagle3Config) -> Any:
    """It is loaded as a model is, but never run as one."""
    return Eagle3(build, config)


FAMILY = Family("eagle3", "Eagle3LlamaForCausalLM", read_config, _build, Conventions(rename=_rename))
