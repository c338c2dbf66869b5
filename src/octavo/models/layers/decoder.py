"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 are and that MoE families vary, with its config keys."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

from octavo.backends.base import Cache, DeviceBatch, Rope
from octavo.core.errors import StartupError
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, Layer, LayeredModel, MlpNames
from octavo.models.layers.blocks import Attention, GatedMlp, RmsNorm, build_tables
from octavo.models.layers.rope import FULL as FULL
from octavo.models.layers.rope import SLIDING as SLIDING
from octavo.models.layers.rope import build_rope, read_rope, scaled_context
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import End
from octavo.models.towers.base import Tower

Config = TypeVar("Config", bound=ModelConfig)


class SelfAttention(Protocol):
    def attend(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch) -> Rows: ...

    def project(self, ops: Ops, heads: Rows, residual: Rows) -> Rows: ...


class FeedForward(Protocol):
    def __call__(self, ops: Ops, x: Rows, residual: Rows) -> Rows: ...


class DenseLayer:
    def __init__(
        self, build: Builder, name: str, config: ModelConfig, self_attn: SelfAttention, mlp: FeedForward
    ) -> None:
        self.input_layernorm = RmsNorm(build, f"{name}.input_layernorm", config)
        self.self_attn = self_attn
        self.post_attention_layernorm = RmsNorm(build, f"{name}.post_attention_layernorm", config)
        self.mlp = mlp

    def __call__(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Rows:
        heads = self.self_attn.attend(ops, self.input_layernorm(ops, x), cache, batch)
        return self.after_attention(ops, x, heads, batch, is_last=is_last)

    def after_attention(self, ops: Ops, x: Rows, heads: Rows, batch: DeviceBatch, *, is_last: bool) -> Rows:
        if is_last:  # The cache is complete, so only the rows that need logits go on.
            heads = ops.select_outputs(heads, batch)
            x = ops.select_outputs(x, batch)
        x = self.self_attn.project(ops, heads, residual=x)
        return self.mlp(ops, self.post_attention_layernorm(ops, x), residual=x)


class PostNormLayer:
    """Each block's output is normed before it joins the residual. Gemma norms its input too, and OLMo does not."""

    def __init__(
        self, build: Builder, name: str, config: ModelConfig, self_attn: Attention, mlp: GatedMlp, *, pre_norms: bool
    ) -> None:
        def pre_norm(module: str) -> Callable[[Ops, Rows], Rows]:
            return RmsNorm(build, f"{name}.{module}", config) if pre_norms else lambda ops, x: x

        self.input_layernorm = pre_norm("input_layernorm")
        self.self_attn = self_attn
        self.post_attention_layernorm = RmsNorm(build, f"{name}.post_attention_layernorm", config)
        self.pre_feedforward_layernorm = pre_norm("pre_feedforward_layernorm")
        self.mlp = mlp
        self.post_feedforward_layernorm = RmsNorm(build, f"{name}.post_feedforward_layernorm", config)

    def __call__(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Rows:
        heads = self.self_attn.attend(ops, self.input_layernorm(ops, x), cache, batch)
        if is_last:
            heads, x = ops.select_outputs(heads, batch), ops.select_outputs(x, batch)
        x = self.post_attention_layernorm(ops, self.self_attn.project(ops, heads, None), residual=x)
        return self.post_feedforward_layernorm(ops, self.feed_forward(ops, x), residual=x)

    def feed_forward(self, ops: Ops, x: Rows) -> Rows:
        return self.mlp(ops, self.pre_feedforward_layernorm(ops, x), None)


class DeepstackLayer:
    """After the layer, a picture's rows get some more of the tower's columns added."""

    def __init__(self, layer: Layer, first_column: int) -> None:
        self.layer = layer
        self.first_column = first_column

    def __call__(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Rows:
        return ops.place_pictures(self.layer(ops, x, cache, batch, is_last=is_last), batch, self.first_column, add=True)


class DenseModel(Generic[Config]):
    embeds_at_end = False
    tower: Tower | None = None

    def __init__(self, build: Builder, config: Config) -> None:
        # A tensor is in memory twice while it loads, so the two largest come first, when there is most room.
        self.embed_tokens, self.lm_head = build_tables(
            build, "model.embed_tokens", "lm_head", config, embeds_at_end=self.embeds_at_end
        )
        self.layers = self.build_layers(build, config)
        self.norm = RmsNorm(build.used_by(End.FINISH), "model.norm", config)
        self.residual_width = config.hidden_size
        self._is_tied = config.tied_embeddings

    def build_layers(self, build: Builder, config: Config) -> Sequence[Layer]:
        rope = build_rope(build, config.rope, config.head_dim)
        window_rope = build_rope(build, config.window_rope, config.head_dim) if config.window_rope else rope
        return [
            self.build_layer(build.used_by(index), config, index, window_rope if window else rope, window)
            for index, window in enumerate(config.windows)
        ]

    def build_layer(self, build: Builder, config: Config, index: int, rope: Rope, window: int | None) -> Layer:
        name = f"model.layers.{index}"
        self_attn = self.build_attention(build, f"{name}.self_attn", config, rope, window)
        return DenseLayer(build, name, config, self_attn, self.build_mlp(build, name, config, index))

    def build_attention(
        self, build: Builder, name: str, config: Config, rope: Rope, window: int | None
    ) -> SelfAttention:
        return Attention(build, name, config, rope, window)

    def build_mlp(self, build: Builder, layer: str, config: Config, index: int) -> FeedForward:
        modules = MlpNames().under(f"{layer}.mlp")
        return GatedMlp(build, modules, config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    def embed(self, ops: Ops, batch: DeviceBatch) -> Rows:
        return ops.embed(self.embed_tokens, batch)

    def attach(self, tower: Tower, num_deepstack: int) -> None:
        """Take pictures' embeddings from the batch. The last layer is no deepstack layer, since it drops rows."""
        self.tower = tower
        self.layers = [
            DeepstackLayer(layer, (index + 1) * self.residual_width) if index < num_deepstack else layer
            for index, layer in enumerate(self.layers)
        ]

    def begin(self, ops: Ops, batch: DeviceBatch) -> Rows:
        x = self.embed(ops, batch)
        return x if self.tower is None else ops.place_pictures(x, batch)

    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        return run_layers(self, ops, cache, batch)

    def finish(self, ops: Ops, x: Rows) -> Rows:
        return self.norm(ops, x)

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        return ops.linear(hidden, self.lm_head)

    def is_spare(self, tensor_name: str) -> bool:
        if tensor_name == "lm_head.weight":
            return self._is_tied
        return tensor_name.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"))


def run_layers(model: LayeredModel, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
    x = model.begin(ops, batch)
    for layer in model.layers:
        x = layer(ops, x, cache, batch, is_last=layer is model.layers[-1])
    return model.finish(ops, x)


def read_dense_config(settings: Settings, *, partial_rope: bool = False) -> ModelConfig:
    """A model with no biases and no windows. The family has added its own defaults, and goes on to add those."""
    _refuse_unsupported(settings)
    hidden_size = settings.size("hidden_size", 4096)
    num_layers = settings.size("num_hidden_layers", 32)
    num_heads = settings.size("num_attention_heads", 32)
    num_kv_heads = settings.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
    head_dim = settings.size("head_dim", hidden_size // num_heads)
    if head_dim % 2:
        raise settings.with_defaults(head_dim=head_dim).invalid("head_dim", "even")
    vocab_size = settings.size("vocab_size")
    max_positions = settings.size("max_position_embeddings")
    rope = read_rope(settings.section("rope_parameters"), max_positions, partial=partial_rope)
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_context=scaled_context(rope, max_positions),
        windows=(None,) * num_layers,
        tied_embeddings=settings.flag("tie_word_embeddings"),
        eos_token_ids=tuple(token for token in settings.items("eos_token_id", int) if 0 <= token < vocab_size),
        dtype=settings.text("dtype") if settings.has("dtype") else None,
    )


def with_windows(config: ModelConfig, settings: Settings, first_layer: int = 0) -> ModelConfig:
    """Give `sliding_window` to the layers that `layer_types` names, or else to all from `first_layer` on."""
    kinds = settings.items("layer_types", str) or [
        SLIDING if layer >= first_layer else FULL for layer in range(config.num_layers)
    ]
    if len(kinds) != config.num_layers or not set(kinds) <= {SLIDING, FULL}:
        raise settings.invalid("layer_types", f"{FULL} or {SLIDING} for each of the {config.num_layers} layers")
    window = settings.size("sliding_window", 0, minimum=0) or None
    return replace(config, windows=tuple(window if kind == SLIDING else None for kind in kinds))


def with_window_pattern(config: ModelConfig, settings: Settings, period: int) -> ModelConfig:
    """Unless `layer_types` says otherwise, every `period`-th layer has full attention, and the others the window."""
    usual = [SLIDING if (layer + 1) % period else FULL for layer in range(config.num_layers)]
    kinds = settings.items("layer_types", str) or usual
    if SLIDING in kinds and not settings.values.get("sliding_window"):
        raise settings.invalid("sliding_window", f"the length of the window that {SLIDING} layers have")
    return with_windows(config, settings.replaced(layer_types=kinds))


def with_one_window(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Every layer has the `sliding_window`, if there is one, whatever `layer_types` says."""
    return with_windows(config, settings.without("layer_types"))


def with_attention_bias(config: ModelConfig, settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    return replace(config, qkv_bias=bias, output_bias=bias)


def _refuse_unsupported(settings: Settings) -> None:
    if (activation := settings.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise StartupError(f"Octavo does not support the activation {activation!r}; use a model with silu.")
    if not settings.flag("is_causal", True):
        raise StartupError("The config sets is_causal to false, so the model cannot generate; use a causal model.")
    settings.refuse("per_layer_config", "attention_chunk_size", "llama_4_scaling")
    if settings.has("dual_chunk_attention_config"):
        raise StartupError(
            "Octavo does not support dual_chunk_attention_config; "
            "set it to null with --hf-overrides and keep --max-model-len within the model's original context."
        )
