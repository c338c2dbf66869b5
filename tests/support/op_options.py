"""Runs of the ops' options on any back end, for holding one back end to another. Each returns rows on the host."""

from dataclasses import dataclass, replace

import numpy as np

from octavo.backends.base import Activation, Batch, EncoderAttention, RelativeBias, RoutingRule
from tests.support.attention_rig import Context

ACTIVATIONS = [
    *map(Activation, ("silu", "gelu", "gelu_tanh", "relu", "relu2", "tanh")),
    Activation(alpha=1.702, limit=2, up_offset=1),
]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def activated(backend, activation):
    """A plain product with a residual, a gated one, and ungated experts, all with biases."""
    x = backend.from_host(normal(0, 5, 24))
    weights, bias = normal(1, 4, 37, 24) / 2, normal(2, 4, 37)
    plain = backend.load_matrix([weights[0]], bias[0], activation=activation)
    gated = backend.load_gated_matrix(weights[0], weights[1], bias[:2].ravel(), activation=activation)
    ups = [backend.load_matrix([w], b, activation=activation) for w, b in zip(weights, bias, strict=True)]
    downs = [backend.load_matrix([w.T.copy() / 8], b[:24]) for w, b in zip(weights, bias, strict=True)]
    scales = backend.load_vector(normal(3, 4))
    routes = backend.routing.route(backend.from_host(normal(4, 5, 4)), RoutingRule(2), expert_scales=scales)
    results = [
        backend.linear(x, plain, backend.from_host(normal(5, 5, 37))),
        backend.gated_linear(x, gated),
        backend.mix_experts(x, routes, backend.load_stack(ups), backend.load_stack(downs)),
    ]
    return np.concatenate([backend.to_host(result) for result in results], axis=1)


def packed(lengths, token_type_ids=None):
    """An encoder's batch."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    tables = np.zeros((0, len(lengths), 0), np.int32)
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    return Batch(positions, positions, starts, tables, positions[:0], token_type_ids=token_type_ids)


def row_ops(backend, width):
    """By name."""
    typed = backend.upload(packed([7, 2], np.array([0, 0, 1, 2, 1, 0, 0, 1, 1], np.int32)))
    untyped = backend.upload(packed([7, 2]))
    weight, bias, single, table = (backend.load_vector(normal(n, n)) for n in (width, width, 1, 8 * width))
    y = backend.from_host(normal(1, 9, width))
    calls = {
        "rms_norm": lambda x: backend.rms_norm(x, weight, 0.1, y),
        "layer_norm": lambda x: backend.layer_norm(x, weight, bias, 0.1),
        "layer_norm, no bias": lambda x: backend.layer_norm(x, weight, None, 0.1),
        "mean_squares": lambda x: backend.mean_squares(x, width // 2, width // 3),
        "multiply": lambda x: backend.multiply(x, y),
        "scale_columns": lambda x: backend.scale_columns(x, weight),
        "scale_columns, one factor": lambda x: backend.scale_columns(x, single),
        "scale_by_position": lambda x: backend.scale_by_position(x, width - 3, 0.3, 2, typed),
        "soft_cap": lambda x: backend.soft_cap(x, 2.5),
        "positions": lambda x: backend.add_embedding(x, table, typed, "positions", 2),
        "token_types": lambda x: backend.add_embedding(x, table, typed, "token_types"),
        "no token_types": lambda x: backend.add_embedding(x, table, untyped, "token_types"),
    }
    return {name: backend.to_host(call(backend.from_host(3 * normal(0, 9, width) + 1))) for name, call in calls.items()}


class OptionContext(Context):
    """A layer with the named options. With "shares_state", a second layer follows it and reads its state."""

    def __init__(self, backend, shape, options):
        super().__init__(backend, shape)
        self.options = options
        values = {"soft_cap": 1.5, "sinks": backend.load_vector(2 * normal(0, shape.heads)), "rope": None}
        changes = {name: values.get(name, True) for name in options if name not in ("partial_rope", "shares_state")}
        if "partial_rope" in options:
            changes["rope"] = backend.load_rope(np.linspace(1, 0, shape.dim // 4 + 1, dtype=np.float32), 1.1)
        if "norms_span_heads" in options:
            for name, heads in (("query_norm", shape.heads), ("key_norm", shape.kv_heads)):
                changes[name] = backend.load_vector(1 + normal(heads, heads * shape.dim) / 4)
        self.layer = replace(self.layer, norm_eps=0.01, **changes)
        self.qkv = [normal(length, length, self.layer.input_width) for length in shape.lengths]

    def forward(self, qkv, batch):
        backend, layer = self.backend, self.layer
        queries = backend.scale(backend.slice_columns(qkv, 0, layer.query_width), -0.5)
        squares = None
        if layer.norms_span_heads:
            squares = backend.mean_squares(qkv, layer.query_width, layer.num_kv_heads * layer.head_dim)
        out = backend.attention(qkv, layer, self.cache, batch, squares)
        if "shares_state" in self.options:
            return backend.attention(queries, replace(layer, shares_state=True), self.cache, batch)
        return out


ATTENTION_OPTIONS = [
    ("partial_rope", "output_gate", "soft_cap"),
    ("partial_rope", "adjacent_pairs", "sinks", "norms_span_heads"),
    ("rope", "sinks", "soft_cap"),
    ("normalises_values", "shares_state"),
]


@dataclass(frozen=True)
class EncoderShape:
    heads: int
    kv_heads: int
    dim: int
    lengths: tuple[int, ...]
    reach: int | None = None
    rope_and_norms: bool = False
    bias: bool = False


def encoded(backend, shape, lengths=None, queries=None):
    """A sequence's input follows from its length, so `lengths` may pick some of the shape's."""
    layer = EncoderAttention(shape.heads, shape.kv_heads, shape.dim, 1.5 * shape.dim**-0.5, reach=shape.reach)
    layer = replace(layer, queries=queries)
    if shape.rope_and_norms:
        rope = backend.load_rope(np.linspace(1, 0, shape.dim // 2, dtype=np.float32), 1.1)
        query_norm, key_norm = map(backend.load_vector, 1 + normal(0, 2, shape.dim) / 4)
        layer = replace(layer, rope=rope, query_norm=query_norm, key_norm=key_norm, norm_eps=0.01)
    if shape.bias:
        table = backend.load_vector(normal(1, 5 * (shape.heads + 2)))
        buckets = backend.load_vector(np.array([4, 3, 3, 0, 1, 1, 2], np.float32))
        layer = replace(layer, relative_bias=RelativeBias(table, buckets, shape.heads + 2, first_head=1))
    lengths = lengths or shape.lengths
    qkv = np.concatenate([normal(n, n, (shape.heads + 2 * shape.kv_heads) * shape.dim) for n in lengths])
    return backend.to_host(backend.encoder_attention(backend.from_host(qkv), layer, backend.upload(packed(lengths))))
