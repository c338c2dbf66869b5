"""Gemma 4: Gemma 3's layer with normed values, larger heads in the full layers, and a factor on its output.

The small models give each layer its own embedding of the token, and their late layers read the keys and values of
earlier ones. The MoE form has experts beside each MLP.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache as memoised

from octavo.backends.base import Cache, DeviceBatch, Matrix, Rope
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, Experts, Layer, Role, SeparateExperts
from octavo.models.families import gemma2
from octavo.models.families.gemma2 import GemmaModel, build_gemma_mlp
from octavo.models.families.gemma4_config import Gemma4Config, read_config
from octavo.models.family import Family
from octavo.models.layers.blocks import Attention, RmsNorm, build_qk_norm
from octavo.models.layers.decoder import PostNormLayer
from octavo.models.layers.moe import MoeConfig
from octavo.models.layers.rope import build_rope
from octavo.models.ops import Ops, Rows
from octavo.models.splits import BY_TOKENS, WHOLE, ByInputs, ByOutputs, End, Heads, KvHeads, Width


class KeysAsValues(Attention):
    """One projection gives both. They differ in their norms, and only the keys are rotated."""

    def build_qkv(
        self, build: Builder, name: str, config: ModelConfig, heads: Heads, kv_heads: KvHeads
    ) -> Sequence[Matrix]:
        outputs = {f"{name}.q_proj": heads.total, f"{name}.k_proj": kv_heads.total}
        roles = {f"{name}.k_proj": Role.VALUES}
        return build.projections(
            outputs, config.hidden_size, split=ByOutputs(heads, kv_heads), bias=config.qkv_bias, roles=roles
        )

    def qkv(self, ops: Ops, x: Rows, batch: DeviceBatch) -> Rows:
        qk = super().qkv(ops, x, batch)
        first = self.layer.query_width
        return ops.join_columns(
            [qk, ops.slice_columns(qk, first, first + self.layer.num_kv_heads * self.layer.head_dim)]
        )


class SharingAttention(Attention):
    """It has only queries, which read the state that `source` writes."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, source: Attention) -> None:
        heads = Heads(config.num_heads, config.head_dim)
        hidden = config.hidden_size
        self.qkv_proj = [
            build.matrix({f"{name}.q_proj": heads.total}, hidden, split=ByOutputs(heads), bias=config.qkv_bias)
        ]
        self.o_proj = build.matrix(
            {f"{name}.o_proj": hidden}, heads.total, split=ByInputs(heads), bias=config.output_bias
        )
        for module in ("k_proj", "v_proj"):
            build.unread(f"{name}.{module}", config.num_kv_heads * config.head_dim, hidden)
        query_norm = build_qk_norm(build, f"{name}.q_norm", config, heads)
        self.layer = replace(source.layer, shares_state=True, query_norm=query_norm, key_norm=None, output=self.o_proj)


class RoutedExperts:
    """The router has a norm of its own, and each expert a factor."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, moe: MoeConfig) -> None:
        hidden, count = config.hidden_size, moe.num_experts
        self.rule = moe.routing
        self.eps = config.norm_eps
        self.logit_scale = hidden**-0.5
        self.scale = build.named_vector(f"{name}.router.scale", (hidden,), split=WHOLE)
        self.proj = build.matrix({f"{name}.router.proj": count}, hidden, split=WHOLE, plain=True)
        self.per_expert_scale = build.named_vector(f"{name}.router.per_expert_scale", (count,), split=WHOLE)
        self.pre_norm = RmsNorm(build, f"{name}.pre_feedforward_layernorm_2", config)
        experts = Experts(
            SeparateExperts(f"{name}.experts"), count, moe.routing.top_k, hidden, moe.expert_width, moe.activation
        )
        self.gate_up, self.down = build.experts(experts, split=ByOutputs(Width(moe.expert_width)))
        self.mlp_norm = RmsNorm(build, f"{name}.post_feedforward_layernorm_1", config)
        self.post_norm = RmsNorm(build, f"{name}.post_feedforward_layernorm_2", config)

    def __call__(self, ops: Ops, x: Rows, mlp_output: Rows) -> Rows:
        logits = ops.scale(ops.linear(ops.rms_norm(x, self.scale, self.eps), self.proj), self.logit_scale)
        routes = ops.route(logits, self.rule, expert_scales=self.per_expert_scale)
        mixed = ops.mix_experts(self.pre_norm(ops, x), routes, self.gate_up, self.down)
        return self.post_norm(ops, mixed, residual=self.mlp_norm(ops, mlp_output))


class PerLayerEmbeddings:
    """Every layer's input, side by side: a token's row of a table, plus a projection of its usual embedding."""

    def __init__(self, build: Builder, config: Gemma4Config) -> None:
        self.config = config
        width = config.num_layers * config.per_layer_dim
        table = {"model.embed_tokens_per_layer": config.per_layer_vocab_size}
        self.table = build.matrix(table, width, split=BY_TOKENS, plain=True, role=Role.TABLE)
        self.projection = build.matrix({"model.per_layer_model_projection": width}, config.hidden_size, split=WHOLE)
        self.norm = build.vector("model.per_layer_projection_norm", config.per_layer_dim, split=WHOLE)

    def __call__(self, ops: Ops, embedded: Rows, batch: DeviceBatch) -> Rows:
        config = self.config
        projected = ops.scale(ops.linear(embedded, self.projection), config.hidden_size**-0.5)
        normed = ops.rms_norm(projected, self.norm, config.norm_eps)
        return ops.scale(ops.scale(ops.embed(self.table, batch), config.per_layer_dim**0.5, normed), 0.5**0.5)


class PerLayerInput:
    """Adds a layer's own input to the residual, which gates it."""

    def __init__(self, build: Builder, name: str, config: Gemma4Config, index: int) -> None:
        hidden, width = config.hidden_size, config.per_layer_dim
        self.columns = index * width, (index + 1) * width
        self.gate = build.matrix(
            {f"{name}.per_layer_input_gate": width}, hidden, split=WHOLE, activation=config.activation
        )
        self.projection = build.matrix({f"{name}.per_layer_projection": hidden}, width, split=WHOLE)
        self.norm = RmsNorm(build, f"{name}.post_per_layer_input_norm", config)

    def __call__(self, ops: Ops, x: Rows, inputs: Rows) -> Rows:
        gated = ops.multiply(ops.linear(x, self.gate), ops.slice_columns(inputs, *self.columns))
        return self.norm(ops, ops.linear(gated, self.projection), residual=x)


class Gemma4Layer(PostNormLayer):
    def __init__(self, build: Builder, config: Gemma4Config, index: int, rope: Rope, source: Attention | None) -> None:
        name = f"model.layers.{index}"
        shape = config.layers[index]
        config = replace(
            config, head_dim=shape.head_dim, num_kv_heads=shape.num_kv_heads, intermediate_size=shape.mlp_width
        )
        attention: Attention
        if source:
            attention = SharingAttention(build, f"{name}.self_attn", config, source)
        else:
            kind = KeysAsValues if shape.keys_are_values else Attention
            attention = kind(build, f"{name}.self_attn", config, rope, config.windows[index], config.softmax_scale)
            attention.layer = replace(attention.layer, normalises_values=True)
        super().__init__(build, name, config, attention, build_gemma_mlp(build, name, config), pre_norms=True)
        self.experts = RoutedExperts(build, name, config, config.moe) if config.moe else None
        self.per_layer_input = PerLayerInput(build, name, config, index) if config.per_layer_dim else None
        self.layer_scalar = build.named_vector(f"{name}.layer_scalar", (1,), split=WHOLE)

    def feed_forward(self, ops: Ops, x: Rows) -> Rows:
        dense = super().feed_forward(ops, x)
        return self.experts(ops, x, dense) if self.experts else dense


class LayerRun:
    """Layers that a pipeline keeps on one stage. Between stages, the per-layer inputs travel beside the residual."""

    def __init__(self, layers: Sequence[Gemma4Layer], config: Gemma4Config) -> None:
        self.layers = layers
        self.hidden = config.hidden_size
        self.width = self.hidden + config.num_layers * config.per_layer_dim

    def __call__(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Rows:
        inputs = None
        if self.width > self.hidden:
            x, inputs = ops.slice_columns(x, 0, self.hidden), ops.slice_columns(x, self.hidden, self.width)
        for layer in self.layers:
            drops_rows = is_last and layer is self.layers[-1]
            x = layer(ops, x, cache, batch, is_last=drops_rows)
            if inputs and layer.per_layer_input:
                x = layer.per_layer_input(ops, x, ops.select_outputs(inputs, batch) if drops_rows else inputs)
            x = ops.scale_columns(x, layer.layer_scalar)
        return x if is_last or not inputs else ops.join_columns([x, inputs])


class Gemma4Model(GemmaModel[Gemma4Config]):
    def __init__(self, build: Builder, config: Gemma4Config) -> None:
        # The largest tensor comes first, when there is most room.
        self.per_layer = PerLayerEmbeddings(build.used_by(End.BEGIN), config) if config.per_layer_dim else None
        super().__init__(build, config)
        self.residual_width = self.all_layers.width
        shared = (index for index, shape in enumerate(config.layers) if shape.kv_source is not None)
        self._unread = tuple(f"model.layers.{index}.self_attn.{part}" for index in shared for part in ("k_", "v_"))

    def build_layers(self, build: Builder, config: Gemma4Config) -> Sequence[Layer]:
        """Each layer is a run of its own, up to the first whose keys others read. The rest are one run."""
        sources = [shape.kv_source for shape in config.layers if shape.kv_source is not None]
        last_run = min(sources, default=config.num_layers - 1)
        rope = memoised(lambda rope, head_dim: build_rope(build, rope, head_dim))
        layers: list[Gemma4Layer] = []
        for index, shape in enumerate(config.layers):
            source = None if shape.kv_source is None else layers[shape.kv_source].self_attn
            own = build.used_by(min(index, last_run))
            layers.append(Gemma4Layer(own, config, index, rope(shape.rope, shape.head_dim), source))
        self.all_layers = LayerRun(layers, config)
        return [*(LayerRun([layer], config) for layer in layers[:last_run]), LayerRun(layers[last_run:], config)]

    def begin(self, ops: Ops, batch: DeviceBatch) -> Rows:
        x = super().begin(ops, batch)
        return ops.join_columns([x, self.per_layer(ops, x, batch)]) if self.per_layer else x

    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        """As one run, which spares it a copy of the per-layer inputs in each layer."""
        return self.finish(ops, self.all_layers(ops, self.begin(ops, batch), cache, batch, is_last=True))

    def is_spare(self, tensor_name: str) -> bool:
        """The published files have key and value weights for the layers that share another's."""
        return tensor_name.startswith(self._unread) or super().is_spare(tensor_name)


def _rename(name: str) -> str:
    """Some quantised checkpoints have the experts under vLLM's name for the block."""
    return name.replace(".moe.experts.", ".experts.")


CONVENTIONS = replace(gemma2.CONVENTIONS, rename=_rename)
FAMILY = Family("gemma4_text", "Gemma4ForCausalLM", read_config, Gemma4Model, CONVENTIONS, known_as="Gemma 4")
