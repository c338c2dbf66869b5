"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 all are, and that the simpler MoE families vary."""

from typing import Generic, Protocol, TypeVar

from octavo.backends.base import Array, Backend, Cache, DeviceBatch, Rope
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, MlpNames
from octavo.models.blocks import Attention, GatedMlp, RmsNorm
from octavo.models.rope import inverse_frequencies, rope_magnitude

Config = TypeVar("Config", bound=ModelConfig)


class SelfAttention(Protocol):
    def attend(self, ops: Backend, x: Array, cache: Cache, batch: DeviceBatch) -> Array: ...

    def project(self, ops: Backend, heads: Array, residual: Array) -> Array: ...


class FeedForward(Protocol):
    def __call__(self, ops: Backend, x: Array, residual: Array) -> Array: ...


class DenseLayer:
    def __init__(
        self, build: Builder, name: str, config: ModelConfig, self_attn: SelfAttention, mlp: FeedForward
    ) -> None:
        self.input_layernorm = RmsNorm(build, f"{name}.input_layernorm", config)
        self.self_attn = self_attn
        self.post_attention_layernorm = RmsNorm(build, f"{name}.post_attention_layernorm", config)
        self.mlp = mlp

    def __call__(self, ops: Backend, x: Array, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Array:
        heads = self.self_attn.attend(ops, self.input_layernorm(ops, x), cache, batch)
        if is_last:  # The cache is complete, so only the rows that need logits go on.
            heads, x = ops.select_outputs(heads, batch), ops.select_outputs(x, batch)
        x = self.self_attn.project(ops, heads, residual=x)
        return self.mlp(ops, self.post_attention_layernorm(ops, x), residual=x)


class DenseModel(Generic[Config]):
    def __init__(self, build: Builder, config: Config) -> None:
        # A tensor is in memory twice while it loads, so the two largest come first, when there is most room.
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embed_tokens = self.lm_head = build.matrix({"model.embed_tokens": vocab}, hidden, plain=True)
        if not config.tied_embeddings:
            self.lm_head = build.matrix({"lm_head": vocab}, hidden, plain=True)
        rope = build.rope(inverse_frequencies(config.rope, config.head_dim), rope_magnitude(config.rope))
        self.layers = []
        for index, window in enumerate(config.windows):
            name = f"model.layers.{index}"
            self_attn = self.build_attention(build, f"{name}.self_attn", config, rope, window)
            self.layers.append(DenseLayer(build, name, config, self_attn, self.build_mlp(build, name, config, index)))
        self.norm = RmsNorm(build, "model.norm", config)
        self.residual_width = hidden
        self._is_tied = config.tied_embeddings

    def build_attention(
        self, build: Builder, name: str, config: Config, rope: Rope, window: int | None
    ) -> SelfAttention:
        return Attention(build, name, config, rope, window)

    def build_mlp(self, build: Builder, layer: str, config: Config, index: int) -> FeedForward:
        modules = MlpNames().under(f"{layer}.mlp")
        return GatedMlp(build, modules, config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    def embed(self, ops: Backend, batch: DeviceBatch) -> Array:
        return ops.embed(self.embed_tokens, batch)

    def begin(self, ops: Backend, batch: DeviceBatch) -> Array:
        return self.embed(ops, batch)

    def forward(self, ops: Backend, cache: Cache, batch: DeviceBatch) -> Array:
        x = self.begin(ops, batch)
        for layer in self.layers:
            x = layer(ops, x, cache, batch, is_last=layer is self.layers[-1])
        return self.finish(ops, x)

    def finish(self, ops: Backend, x: Array) -> Array:
        return self.norm(ops, x)

    def logits(self, ops: Backend, hidden: Array) -> Array:
        return ops.linear(hidden, self.lm_head)

    def is_spare(self, tensor_name: str) -> bool:
        if tensor_name == "lm_head.weight":
            return self._is_tied
        return tensor_name.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"))
