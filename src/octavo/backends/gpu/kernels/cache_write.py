"""What comes before grouped-query attention, in one kernel: the heads' norms, rope, and the write to the cache."""

from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.base import AttentionLayer
from octavo.backends.gpu.kernels.cache import key_offsets
from octavo.backends.gpu.kernels.primitives import absmax_scales, encode, saturate
from octavo.backends.gpu.kernels.rows import axis_arguments, column_positions, head_rope_arguments, head_rope_terms
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu

_ROWS = 8


def write_cache(
    gpu: Gpu,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    pages: dict[str, Any],
    batch: GpuBatch,
    mean_squares: torch.Tensor | None,
) -> torch.Tensor:
    """Returns the normalised and rotated queries."""
    queries = gpu.empty(len(qkv), layer.num_heads * layer.head_dim)
    num_tiles = triton.cdiv(len(qkv), _ROWS)
    num_kv_heads = 0 if layer.shares_state else layer.num_kv_heads
    hadamard_size = layer.head_dim & -layer.head_dim
    gpu.launch(
        _write_cache,
        (num_tiles, gpu.count_splits(num_tiles, layer.num_heads + num_kv_heads)),
        qkv,
        queries,
        layer.query_norm,
        layer.query_norm if layer.shares_state else layer.key_norm,
        mean_squares,
        float(layer.norm_eps),
        len(qkv),
        qkv.stride(0),
        layer.num_heads,
        num_kv_heads,
        **pages,
        **head_rope_arguments(layer.rope),
        **axis_arguments(layer.rope, batch),
        ADJACENT=layer.adjacent_pairs,
        HAS_GATES=layer.output_gate,
        NORMALISES_VALUES=layer.normalises_values,
        HADAMARD_LEVELS=hadamard_size.bit_length() - 1 if pages["scales"] is not None else 0,
        ROWS=_ROWS,
    )
    return queries


@triton.jit(do_not_specialize=["num_rows", "num_heads", "num_kv_heads"])
def _write_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    mean_squares: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    qkv_stride: tl.tensor,
    num_heads: tl.tensor,
    num_kv_heads: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    axes: tl.tensor,
    rope_offsets: tl.tensor,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    HAS_GATES: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr,
    HADAMARD_LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """qkv [rows, heads + 2 kv_heads, HEAD_DIM] to queries [rows, heads, HEAD_DIM] and the cache.

    Grid: (row tiles, n). Of the query and key heads, program (r, i) takes i, i + n, and so on, for ROWS rows. It writes
    each key's value with it.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = tl.load(positions + rows, mask=rows < num_rows, other=-1)
    table = block_tables + tl.load(table_starts + rows, mask=position >= 0, other=0)
    dims = tl.arange(0, DIM)[None, :]
    inside = (position >= 0)[:, None] & (dims < HEAD_DIM)
    turns = column_positions(position[:, None], rows[:, None], dims, inside, axes, rope_offsets, PAIRS, ADJACENT)
    partners, cos, sin = head_rope_terms(dims, turns, frequencies, magnitude, PAIRS, ADJACENT)

    for head in range(tl.program_id(1), num_heads + num_kv_heads, tl.num_programs(1)):
        source = qkv + rows[:, None] * qkv_stride + head * HEAD_DIM
        if HAS_GATES:
            source += tl.minimum(head, num_heads) * HEAD_DIM
        own = tl.load(source + dims, mask=inside, other=0).to(tl.float32)
        other = tl.load(source + partners, mask=inside, other=0).to(tl.float32)
        if query_norm is not None:
            is_query = head < num_heads
            if mean_squares is None:
                first_weight = 0
                squares = tl.sum(own * own, 1) / HEAD_DIM
            else:
                first_weight = tl.where(is_query, head, head - num_heads) * HEAD_DIM
                squares = tl.load(mean_squares + 2 * rows + tl.where(is_query, 0, 1), mask=position >= 0, other=1)
            factors = tl.rsqrt(squares + eps)[:, None]
            own = own * factors * norm_weights(query_norm, key_norm, first_weight + dims % HEAD_DIM, is_query)
            other = other * factors * norm_weights(query_norm, key_norm, first_weight + partners % HEAD_DIM, is_query)
        rotated = _hadamard(own * cos + other * sin, HADAMARD_LEVELS)
        if head < num_heads:
            if queries.dtype.element_ty == tl.float16:
                rotated = saturate(rotated, 65504.0)
            tl.store(queries + (rows[:, None] * num_heads + head) * HEAD_DIM + dims, rotated, mask=inside)
        else:
            values = tl.load(source + num_kv_heads * HEAD_DIM + dims, mask=inside, other=0).to(tl.float32)
            if NORMALISES_VALUES:
                values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + eps)[:, None]
            code_at, scale_at = key_offsets(table, position, position >= 0, head - num_heads, page_stride, BLOCK, WIDTH)
            _store(rotated, codes + code_at[:, None] + dims, scales, scale_at, position >= 0, inside, FORMAT)
            code_at += BLOCK * WIDTH
            _store(values, codes + code_at[:, None] + dims, scales, scale_at + BLOCK, position >= 0, inside, FORMAT)


@triton.jit
def norm_weights(query_norm: tl.tensor, key_norm: tl.tensor, dims: tl.tensor, is_query: tl.tensor) -> tl.tensor:
    """The two norms may differ in length."""
    for_query = tl.load(query_norm + tl.where(is_query, dims, 0))
    return tl.where(is_query, for_query, tl.load(key_norm + tl.where(is_query, 0, dims)))


@triton.jit
def _hadamard(heads: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The Walsh-Hadamard transform of each 2**LEVELS columns of [ROWS, DIM]."""
    if LEVELS > 0:
        heads *= (1 << LEVELS) ** -0.5
        is_low = tl.arange(0, 2)[None, :, None] == 0
        for level in tl.static_range(LEVELS):
            pairs = tl.reshape(heads, [heads.shape[0] * heads.shape[1] // (2 << level), 2, 1 << level])
            low = tl.sum(tl.where(is_low, pairs, 0.0), 1)[:, None, :]
            high = tl.sum(tl.where(is_low, 0.0, pairs), 1)[:, None, :]
            heads = tl.reshape(tl.where(is_low, low + high, low - high), heads.shape)
    return heads


@triton.jit
def _store(
    heads: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    scale_at: tl.tensor,
    is_row: tl.tensor,
    inside: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    """Quantises [ROWS, DIM] keys or values, with a scale for each row if the format has scales."""
    if scales is not None:
        heads = saturate(heads, 65504.0)
        factors = absmax_scales(heads, 127.0)
        tl.store(scales + scale_at, factors, mask=is_row)
        heads = tl.div_rn(heads, tl.broadcast_to(factors[:, None], heads.shape))
    tl.store(targets, encode(heads, FORMAT), mask=inside)
