"""Attention both ways within each sequence, with no cache.

Tiles of queries and of keys are cut from a sequence's own start, so its bits do not depend on the batch.
"""

import math

import torch
import triton
import triton.language as tl

from octavo.backends.base import EncoderAttention
from octavo.backends.gpu.kernels.cache_write import norm_weights
from octavo.backends.gpu.kernels.kv_splits import start_softmax
from octavo.backends.gpu.kernels.rows import axis_arguments, column_positions, head_rope_arguments, head_rope_terms
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.cards import KIB
from octavo.backends.gpu.runtime.device import Gpu

_ROWS = 8
_ANY_REACH = 2**30
_TILE_BYTES = 16 * KIB
_SEQUENCES = tl.constexpr(128)


def encoder_attention(gpu: Gpu, qkv: torch.Tensor, layer: EncoderAttention, batch: GpuBatch) -> torch.Tensor:
    sizes = {"HEAD_DIM": layer.head_dim, "DIM": max(triton.next_power_of_2(layer.head_dim), 16)}
    first_value = (layer.num_heads + layer.num_kv_heads) * layer.head_dim
    qk = qkv
    if layer.rope is not None or layer.query_norm is not None:
        qk = gpu.empty(len(qkv), first_value)
        gpu.launch(
            _prepare_heads,
            (triton.cdiv(len(qkv), _ROWS), layer.num_heads + layer.num_kv_heads),
            *(qkv, qk, batch.positions, layer.query_norm, layer.key_norm, float(layer.norm_eps)),
            *(len(qkv), qkv.stride(0), layer.num_heads),
            **head_rope_arguments(layer.rope),
            **axis_arguments(layer.rope, batch),
            **sizes,
            ROWS=_ROWS,
        )
    wanted = layer.queries or range(len(qkv))
    out = gpu.empty(len(wanted), layer.num_heads * layer.head_dim)
    tile, stages = _choose_tile(gpu, sizes["DIM"] * out.element_size())
    num_sequences = len(batch.row_starts) - 1
    reach = _ANY_REACH if layer.reach is None else min(layer.reach, _ANY_REACH)
    bias = layer.relative_bias
    gpu.launch(
        _attend_both_ways,
        (len(qkv) // tile + num_sequences, layer.num_heads),
        *(qk, qkv[:, first_value:], out, batch.row_starts, qk.stride(0), qkv.stride(0)),
        *(wanted.start, wanted.stop),
        *(num_sequences, layer.num_heads // layer.num_kv_heads, reach, layer.scale * math.log2(math.e)),
        *(
            (bias.table, bias.buckets, len(bias.buckets) // 2, bias.first_head, bias.total_heads)
            if bias
            else [None] * 5
        ),
        **sizes,
        TILE=tile,
        num_stages=stages,
    )
    return out


def _choose_tile(gpu: Gpu, head_bytes: int) -> tuple[int, int]:
    """How many queries and keys a tile has, and how many tiles of keys and values are in flight."""
    tile = min(max(_TILE_BYTES // head_bytes, 16), 64)
    stages = 3 if gpu.target.shared_bytes > 128 * KIB else 2
    return tile, stages if tile * head_bytes <= _TILE_BYTES else 1


@triton.jit(do_not_specialize=["num_rows", "num_heads"])
def _prepare_heads(
    qkv: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    qkv_stride: tl.tensor,
    num_heads: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    axes: tl.tensor,
    rope_offsets: tl.tensor,
    PAIRS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Normalises and rotates, to out [rows, heads + kv_heads, HEAD_DIM]. Grid: (row tiles, heads + kv_heads)."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head = tl.program_id(1)
    dims = tl.arange(0, DIM)[None, :]
    inside = (rows < num_rows) & (dims < HEAD_DIM)
    position = tl.load(positions + rows, mask=rows < num_rows, other=0)
    position = column_positions(position, rows, dims, inside, axes, rope_offsets, PAIRS, False)
    partners, cos, sin = head_rope_terms(dims, position, frequencies, magnitude, PAIRS, False)
    source = qkv + rows * qkv_stride + head * HEAD_DIM
    own = tl.load(source + dims, mask=inside, other=0).to(tl.float32)
    other = tl.load(source + partners, mask=inside, other=0).to(tl.float32)
    if query_norm is not None:
        factors = tl.rsqrt(tl.sum(own * own, 1) / HEAD_DIM + eps)[:, None]
        own *= factors * norm_weights(query_norm, key_norm, dims % HEAD_DIM, head < num_heads)
        other *= factors * norm_weights(query_norm, key_norm, partners % HEAD_DIM, head < num_heads)
    tl.store(out + (rows * tl.num_programs(1) + head) * HEAD_DIM + dims, own * cos + other * sin, mask=inside)


@triton.jit(do_not_specialize=["first_wanted", "end_wanted", "num_sequences", "queries_per_kv", "reach"])
def _attend_both_ways(
    qk: tl.tensor,
    all_values: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    qk_stride: tl.tensor,
    value_stride: tl.tensor,
    first_wanted: tl.tensor,
    end_wanted: tl.tensor,
    num_sequences: tl.tensor,
    queries_per_kv: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    bias_table: tl.tensor,
    buckets: tl.tensor,
    bias_reach: tl.tensor,
    first_head: tl.tensor,
    total_heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """qk [rows, heads + kv_heads, HEAD_DIM] and all_values [rows, kv_heads, HEAD_DIM] to out [rows, heads, HEAD_DIM].

    `out` has only the rows from `first_wanted` to `end_wanted`. Grid: (tiles, heads).
    """
    head, num_heads = tl.program_id(1), tl.num_programs(1)
    first_row, first_query, length = _find_tile(row_starts, num_sequences, TILE)
    tile_row = first_row + first_query
    if (first_query >= length) | (tile_row >= end_wanted) | (tile_row + TILE <= first_wanted):
        return
    operand = out.dtype.element_ty
    dims = tl.arange(0, DIM)[None, :]
    places = first_query + tl.arange(0, TILE)
    rows = (first_row + places).to(tl.int64)[:, None]
    inside = (places < length)[:, None] & (dims < HEAD_DIM)
    query = tl.load(qk + rows * qk_stride + head * HEAD_DIM + dims, mask=inside, other=0).to(operand)
    columns = head // queries_per_kv * HEAD_DIM + dims

    row_max, exp_sum, acc = start_softmax(None, places, DIM)
    for start in range(tl.maximum(first_query - reach, 0), tl.minimum(first_query + TILE + reach, length), TILE):
        key_places = start + tl.arange(0, TILE)
        key_rows = (first_row + key_places).to(tl.int64)[:, None]
        is_key = (key_places < length)[:, None] & (dims < HEAD_DIM)
        keys = tl.load(qk + key_rows * qk_stride + num_heads * HEAD_DIM + columns, mask=is_key, other=0)
        scores = tl.dot(query, tl.trans(keys.to(operand)), input_precision="ieee") * scale
        ahead = key_places[None, :] - places[:, None]
        if bias_table is not None:
            bucket = tl.load(buckets + bias_reach + tl.minimum(tl.maximum(ahead, -bias_reach), bias_reach))
            scores += tl.load(bias_table + bucket.to(tl.int32) * total_heads + first_head + head) * 1.4426950408889634
        scores = tl.where((tl.abs(ahead) <= reach) & (key_places < length)[None, :], scores, -float("inf"))
        next_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - next_max[:, None])
        decay = tl.exp2(row_max - next_max)
        row_max = next_max
        exp_sum = exp_sum * decay + tl.sum(weights, 1)
        values = tl.load(all_values + key_rows * value_stride + columns, mask=is_key, other=0)
        acc = tl.dot(weights.to(operand), values.to(operand), acc * decay[:, None], input_precision="ieee")
    is_wanted = inside & (rows >= first_wanted) & (rows < end_wanted)
    tl.store(out + ((rows - first_wanted) * num_heads + head) * HEAD_DIM + dims, acc / exp_sum[:, None], mask=is_wanted)


@triton.jit
def _find_tile(
    row_starts: tl.tensor, num_sequences: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, as its first row; the tile's first token in it; and the sequence's length.

    Sequence s begins at tile `row_starts[s] // TILE + s`, which wastes a few but needs no table.
    """
    tile = tl.program_id(0)
    sequence = tl.full([], -1, tl.int32)
    for start in range(0, num_sequences, _SEQUENCES):
        numbers = start + tl.arange(0, _SEQUENCES)
        first_rows = tl.load(row_starts + numbers, mask=numbers < num_sequences, other=0)
        sequence += tl.sum(((numbers < num_sequences) & (first_rows // TILE + numbers <= tile)).to(tl.int32))
    first_row = tl.load(row_starts + sequence)
    return first_row, (tile - first_row // TILE - sequence) * TILE, tl.load(row_starts + sequence + 1) - first_row
