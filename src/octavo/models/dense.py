"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 all are. Their own files say how they configure it."""

from octavo.backends.base import Array, Backend, Cache, DeviceBatch, Rope
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder
from octavo.models.blocks import Attention, GatedMlp, RmsNorm
from octavo.models.rope import inverse_frequencies, rope_magnitude


class DenseLayer:
    def __init__(self, build: Builder, name: str, config: ModelConfig, rope: Rope, window: int | None) -> None:
        self.input_layernorm = RmsNorm(build, f"{name}.input_layernorm", config)
        self.self_attn = Attention(build, f"{name}.self_attn", config, rope, window)
        self.post_attention_layernorm = RmsNorm(build, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMlp(build, f"{name}.mlp", config)

    def __call__(self, ops: Backend, x: Array, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Array:
        heads = self.self_attn.attend(ops, self.input_layernorm(ops, x), cache, batch)
        if is_last:  # The cache is complete, so only the rows that need logits go on.
            heads, x = ops.select_outputs(heads, batch), ops.select_outputs(x, batch)
        x = self.self_attn.project(ops, heads, residual=x)
        return self.mlp(ops, self.post_attention_layernorm(ops, x), residual=x)


class DenseModel:
    def __init__(self, build: Builder, config: ModelConfig) -> None:
        # A tensor is in memory twice while it loads, so the two largest come first, when there is most room.
        self.embed_tokens = self.lm_head = build.matrix({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        if not config.tied_embeddings:
            self.lm_head = build.matrix({"lm_head": config.vocab_size}, config.hidden_size)
        rope = build.rope(inverse_frequencies(config.rope, config.head_dim), rope_magnitude(config.rope))
        self.layers = [
            DenseLayer(build, f"model.layers.{index}", config, rope, window)
            for index, window in enumerate(config.windows)
        ]
        self.norm = RmsNorm(build, "model.norm", config)
        self._is_tied = config.tied_embeddings

    def forward(self, ops: Backend, cache: Cache, batch: DeviceBatch) -> Array:
        x = ops.embed(self.embed_tokens, batch)
        for layer in self.layers:
            x = layer(ops, x, cache, batch, is_last=layer is self.layers[-1])
        return self.norm(ops, x)

    def logits(self, ops: Backend, hidden: Array) -> Array:
        return ops.linear(hidden, self.lm_head)

    def is_spare(self, tensor_name: str) -> bool:
        if tensor_name == "lm_head.weight":
            return self._is_tied
        return tensor_name.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"))
