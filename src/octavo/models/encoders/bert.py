"""BERT, and the families that differ from it only in names, positions and heads: RoBERTa, XLM-R, DistilBERT, MPNet.

Positions are learned, and each norm follows its residual sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.backends.base import Activation, Cache, DeviceBatch, EncoderAttention, Floats, RelativeBias
from octavo.models.base import Builder, Role
from octavo.models.encoders import base
from octavo.models.encoders.base import EncoderConfig, EncoderFamily
from octavo.models.layers.blocks import read_activation
from octavo.models.layers.heads import Dense, HeadLayer, Norm
from octavo.models.ops import Ops, Rows
from octavo.models.settings import Settings

_WORDS = "embeddings.word_embeddings"
_BUCKETS = 32
_BUCKETED_DISTANCE = 128


class LayerNames(NamedTuple):
    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


_BERT_NAMES = LayerNames()
_TANH = Activation("tanh")


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    names: LayerNames = _BERT_NAMES
    first_position: int = 0
    """The row of the table of positions that the first token takes."""
    num_bias_buckets: int = 0


class BertLayer:
    def __init__(self, build: Builder, index: int, config: BertConfig, attention: EncoderAttention) -> None:
        names = LayerNames(*(f"{config.names.layers}.{index}.{name}" for name in config.names))
        hidden, width = config.hidden_size, config.intermediate_size
        projections = dict.fromkeys((names.query, names.key, names.value), hidden)
        self.qkv = build.projections(projections, hidden, bias=True, roles={names.value: Role.VALUES})
        self.attention = attention
        self.attention_output = build.matrix({names.attention_output: hidden}, hidden, bias=True)
        self.attention_norm = Norm(build, names.attention_norm, hidden, config.norm_eps)
        self.up = build.matrix({names.up: width}, hidden, bias=True, activation=config.activation)
        self.down = build.matrix({names.down: hidden}, width, bias=True, role=Role.MLP_OUTPUT)
        self.output_norm = Norm(build, names.output_norm, hidden, config.norm_eps)

    def __call__(self, ops: Ops, x: Rows, batch: DeviceBatch, *, is_last: bool) -> Rows:
        parts = [ops.linear(x, matrix) for matrix in self.qkv]
        heads = ops.encoder_attention(parts[0] if len(parts) == 1 else ops.join_columns(parts), self.attention, batch)
        if is_last:  # Only the rows that are pooled go on.
            heads, x = ops.select_outputs(heads, batch), ops.select_outputs(x, batch)
        x = self.attention_norm(ops, ops.linear(heads, self.attention_output, residual=x))
        return self.output_norm(ops, ops.linear(ops.linear(x, self.up), self.down, residual=x))


class BertModel(base.Encoder):
    def __init__(self, build: Builder, config: BertConfig) -> None:
        hidden, heads = config.hidden_size, config.num_heads
        self.words = build.matrix({_WORDS: config.vocab_size}, hidden, plain=True, role=Role.TABLE)
        self.first_position = config.first_position
        num_positions = config.first_position + config.max_context
        self.positions = build.named_vector("embeddings.position_embeddings.weight", (num_positions, hidden))
        self.has_types = config.num_token_types > 0
        if self.has_types:
            self.types = build.named_vector("embeddings.token_type_embeddings.weight", (config.num_token_types, hidden))
        self.norm = Norm(build, "embeddings.LayerNorm", hidden, config.norm_eps)
        bias = None
        if config.num_bias_buckets:
            table = build.named_vector("encoder.relative_attention_bias.weight", (config.num_bias_buckets, heads))
            bias = RelativeBias(table, build.constant(_distance_buckets()), heads)
        attention = EncoderAttention(heads, heads, config.head_dim, config.head_dim**-0.5, relative_bias=bias)
        self.layers = [BertLayer(build.in_bulk(), index, config, attention) for index in range(config.num_layers)]

    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        x = ops.embed(self.words, batch)
        if self.has_types:
            x = ops.add_embedding(x, self.types, batch, "token_types")
        x = self.norm(ops, ops.add_embedding(x, self.positions, batch, "positions", self.first_position))
        for layer in self.layers:
            x = layer(ops, x, batch, is_last=layer is self.layers[-1])
        return x


def _distance_buckets() -> Floats:
    """T5's buckets, for a key from 128 rows before its query to 128 after.

    Each direction has 16: one for each distance below 8, and then one for each factor of the square root of 2.
    """
    offsets = np.arange(-_BUCKETED_DISTANCE, _BUCKETED_DISTANCE + 1)
    half, exact = _BUCKETS // 2, _BUCKETS // 4
    # Whole numbers, since a logarithm may round to either side of a bucket's edge.
    far = [exact + (int(offset) ** 2 // exact**2).bit_length() - 1 for offset in offsets]
    buckets: Floats = np.where(abs(offsets) < exact, abs(offsets), np.minimum(far, half - 1)) + half * (offsets > 0)
    return buckets.astype(np.float32)


def read_bert(settings: Settings, first_position: int = 0) -> BertConfig:
    settings.require(position_embedding_type="absolute")
    settings.refuse("is_decoder", "add_cross_attention")
    hidden_size = settings.size("hidden_size", 768)
    return BertConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size", 3072),
        num_layers=settings.size("num_hidden_layers", 12),
        num_heads=base.read_heads(settings, "num_attention_heads", 12, hidden_size),
        max_context=settings.size("max_position_embeddings", 512, minimum=first_position + 1) - first_position,
        norm_eps=settings.number("layer_norm_eps", 1e-12),
        activation=read_activation(settings, "hidden_act", "gelu"),
        dtype=base.read_dtype(settings),
        num_token_types=settings.size("type_vocab_size", 2),
        first_position=first_position,
    )


def read_roberta(settings: Settings) -> BertConfig:
    return read_bert(settings, first_position=settings.size("pad_token_id", 1, minimum=0) + 1)


def read_mpnet(settings: Settings) -> BertConfig:
    attention = {name: f"attention.attn.{name[0]}" for name in ("query", "key", "value")}
    return replace(
        read_bert(settings, first_position=2),
        names=LayerNames(**attention, attention_output="attention.attn.o", attention_norm="attention.LayerNorm"),
        num_token_types=0,
        num_bias_buckets=settings.size("relative_attention_num_buckets", _BUCKETS, minimum=_BUCKETS),
    )


def read_distilbert(settings: Settings) -> BertConfig:
    hidden_size = settings.size("dim", 768)
    attention = "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"
    return BertConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.size("hidden_dim", 3072),
        num_layers=settings.size("n_layers", 6),
        num_heads=base.read_heads(settings, "n_heads", 12, hidden_size),
        max_context=settings.size("max_position_embeddings", 512),
        norm_eps=1e-12,
        activation=read_activation(settings, "activation", "gelu"),
        dtype=base.read_dtype(settings),
        names=LayerNames("transformer.layer", *attention, "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )


@dataclass(frozen=True)
class _Classifier:
    """A hidden layer, and then the labels' logits."""

    hidden: str
    output: str
    activation: Activation = _TANH

    def __call__(self, build: Builder, config: BertConfig, num_labels: int) -> Sequence[HeadLayer]:
        size = config.hidden_size
        first = Dense(build, self.hidden, size, size, activation=self.activation)
        return first, Dense(build, self.output, num_labels, size)


def _token_classifier(build: Builder, config: BertConfig, num_labels: int) -> Sequence[HeadLayer]:
    return (Dense(build, "classifier", num_labels, config.hidden_size),)


_ROBERTA_HEAD = _Classifier("classifier.dense", "classifier.out_proj")
_DISTILBERT_HEAD = _Classifier("pre_classifier", "classifier", Activation("relu"))
FAMILIES = tuple(
    EncoderFamily(
        model_type,
        architecture,
        read_config,
        BertModel,
        base.conventions(prefix, _WORDS, "lm_head.decoder"),
        known_as=known_as,
        build_classifier=classifier,
        build_token_classifier=_token_classifier,
    )
    for known_as, model_type, architecture, prefix, read_config, classifier in (
        ("BERT", "bert", "BertModel", "bert.", read_bert, _Classifier("pooler.dense", "classifier")),
        ("RoBERTa", "roberta", "RobertaModel", "roberta.", read_roberta, _ROBERTA_HEAD),
        ("XLM-R", "xlm-roberta", "XLMRobertaModel", "roberta.", read_roberta, _ROBERTA_HEAD),
        ("DistilBERT", "distilbert", "DistilBertModel", "distilbert.", read_distilbert, _DISTILBERT_HEAD),
        ("MPNet", "mpnet", "MPNetModel", "mpnet.", read_mpnet, _ROBERTA_HEAD),
    )
)
