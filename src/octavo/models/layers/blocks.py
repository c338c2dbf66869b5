"""Norms, attention and MLPs. Attributes carry the checkpoints' names."""

from collections.abc import Sequence

from octavo.backends.base import (
    SILU,
    Activation,
    ActivationFunction,
    AttentionLayer,
    Cache,
    DeviceBatch,
    Matrix,
    Rope,
    Vector,
)
from octavo.backends.cache_formats import HeadCoding
from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, MlpNames, Role
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings
from octavo.models.splits import BY_TOKENS, WHOLE, ByInputs, ByOutputs, End, Heads, KvHeads, Units, Width

_ACTIVATIONS: dict[str, ActivationFunction] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}
"""By transformers' names."""


def build_tables(
    build: Builder, embedding: str, head: str, config: ModelConfig, *, embeds_at_end: bool
) -> tuple[Matrix, Matrix]:
    """The embedding and the head, which are one matrix if they are tied. An MTP layer embeds on the last stage."""

    def table(module: str, *users: End) -> Matrix:
        return build.used_by(*users).matrix(
            {module: config.vocab_size}, config.hidden_size, split=BY_TOKENS, plain=True, role=Role.TABLE
        )

    if config.tied_embeddings:
        return (tied := table(embedding, End.BEGIN, End.FINISH)), tied
    users = (End.BEGIN, End.FINISH) if embeds_at_end else (End.BEGIN,)
    return table(embedding, *users), table(head, End.FINISH)


class RmsNorm:
    def __init__(self, build: Builder, name: str, config: ModelConfig) -> None:
        self.weight = build.vector(name, config.hidden_size, split=WHOLE, offset=config.norm_offset)
        self.eps = config.norm_eps

    def __call__(self, ops: Ops, x: Rows, residual: Rows | None = None) -> Rows:
        return ops.rms_norm(x, self.weight, self.eps, residual)


class Attention:
    """Grouped-query attention, in two halves so that rows can be dropped between them."""

    def __init__(
        self, build: Builder, name: str, config: ModelConfig, rope: Rope, window: int | None, scale: float | None = None
    ) -> None:
        head_dim = config.head_dim
        heads = Heads(config.num_heads, head_dim)
        kv_heads = KvHeads(config.num_kv_heads, head_dim)
        self.qkv_proj = self.build_qkv(build, name, config, heads, kv_heads)
        self.o_proj = build.matrix(
            {f"{name}.o_proj": config.hidden_size}, heads.total, split=ByInputs(heads), bias=config.output_bias
        )
        self.layer = AttentionLayer(
            state=self.build_state(build, f"{name}.kv", kv_heads, window),
            num_heads=build.count(heads),
            num_kv_heads=build.count(kv_heads),
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            rope=rope,
            window=window,
            query_norm=build_qk_norm(build, f"{name}.q_norm", config, heads),
            key_norm=build_qk_norm(build, f"{name}.k_norm", config, kv_heads),
            norms_span_heads=config.qk_norm_spans_heads,
            norm_eps=config.norm_eps,
            output=self.o_proj,
            looks_ahead=config.both_ways == "all" or (config.both_ways == "windows" and window is not None),
        )

    def build_state(self, build: Builder, name: str, kv_heads: KvHeads, window: int | None) -> int:
        split = ByOutputs(kv_heads, kv_heads)
        return build.state(name, 2 * kv_heads.total, window, split=split, coding=HeadCoding(kv_heads.size))

    def build_qkv(
        self, build: Builder, name: str, config: ModelConfig, heads: Heads, kv_heads: KvHeads
    ) -> Sequence[Matrix]:
        """Their outputs, side by side, are the queries, the keys and the values."""
        return build.projections(
            {f"{name}.q_proj": heads.total, f"{name}.k_proj": kv_heads.total, f"{name}.v_proj": kv_heads.total},
            config.hidden_size,
            split=ByOutputs(heads, kv_heads, kv_heads),
            bias=config.qkv_bias,
            roles={f"{name}.v_proj": Role.VALUES},
        )

    def attend(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch) -> Rows:
        """[tokens, hidden] to [tokens, heads * head_dim]."""
        return ops.attention(self.qkv(ops, x, batch), self.layer, cache, batch)

    def project(self, ops: Ops, heads: Rows, residual: Rows | None) -> Rows:
        return ops.linear(heads, self.o_proj, residual)

    def qkv(self, ops: Ops, x: Rows, batch: DeviceBatch) -> Rows:
        products = [ops.linear(x, matrix) for matrix in self.qkv_proj]
        return products[0] if len(products) == 1 else ops.join_columns(products)


def read_activation(settings: Settings, key: str, default: str) -> Activation:
    if (name := settings.text(key, default)) not in _ACTIVATIONS:
        raise settings.invalid(key, f"one of {', '.join(_ACTIVATIONS)}")
    return Activation(_ACTIVATIONS[name])


def build_qk_norm(build: Builder, name: str, config: ModelConfig, heads: Units) -> Vector | None:
    if not config.qk_norm:
        return None
    if config.qk_norm_spans_heads:
        return build.vector(name, heads.total, split=ByOutputs(heads), offset=config.norm_offset)
    return build.vector(name, heads.size, split=WHOLE, offset=config.norm_offset)


class GatedMlp:
    def __init__(
        self,
        build: Builder,
        modules: MlpNames,
        hidden: int,
        width: int,
        *,
        bias: bool = False,
        activation: Activation = SILU,
    ) -> None:
        self.gate_up_proj = build.gated_matrix(
            modules.gate, modules.up, width, hidden, split=ByOutputs(Width(width)), bias=bias, activation=activation
        )
        self.down_proj = build.matrix(
            {modules.down: hidden}, width, split=ByInputs(Width(width)), bias=bias, role=Role.MLP_OUTPUT
        )

    def __call__(self, ops: Ops, x: Rows, residual: Rows | None) -> Rows:
        return ops.linear(ops.gated_linear(x, self.gate_up_proj), self.down_proj, residual)
