"""Paged grouped-query attention. One binary serves prompts and decoding, so the two give the same bits.

A tile has the (token, query head) pairs of one sequence that share a KV head. When tiles are too few to fill the card,
several programs share each tile's segments (see `segments.py`), and a second kernel folds their results.
"""

import math

import torch
import triton
import triton.language as tl

from octavo.backends.base import AttentionLayer
from octavo.backends.cache_formats import FP8, CacheDtype
from octavo.backends.gpu.attention_write import write_cache
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache
from octavo.backends.gpu.cache_codes import decode
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.head_pages import key_offsets, page_arguments
from octavo.backends.gpu.segments import (
    count_segments,
    fold,
    merge_segments,
    segment_of,
    segment_start,
    start_softmax,
)
from octavo.backends.gpu.target import KIB
from octavo.core.memory import MAX_COUNT

MAX_SPLIT_ROWS = 256
"""Bounds the memory that segments' results take."""
_TILE_BYTES = 16 * KIB
_SEQUENCES = tl.constexpr(128)


def attention(
    gpu: Gpu,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    cache: GpuCache,
    cache_dtype: CacheDtype,
    batch: GpuBatch,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`sinks` has a logit for each head, not scaled, that takes weight and has no value."""
    pages = page_arguments(layer, cache, cache_dtype, batch)
    queries = write_cache(gpu, qkv, layer, pages)
    out, window = gpu.empty(*queries.shape), min(layer.window or MAX_COUNT, MAX_COUNT)
    num_rows, num_sequences, group = len(qkv), len(batch.row_starts) - 1, layer.num_heads // layer.num_kv_heads
    tile = min(max(_TILE_BYTES // (pages["DIM"] * queries.element_size()), 16), 64)
    num_tiles, num_segments = num_rows * group // tile + num_sequences, count_segments(batch.max_context)
    lanes = gpu.count_lanes(num_tiles * layer.num_kv_heads, num_segments if num_rows <= MAX_SPLIT_ROWS else 1)
    kept = (num_rows, layer.num_heads, num_segments) if lanes > 1 else (1, 1, 1)
    sums, weights = gpu.empty(*kept, layer.head_dim, dtype=torch.float32), gpu.empty(*kept, 2, dtype=torch.float32)
    gpu.launch(
        _attend,
        (num_tiles, layer.num_kv_heads, lanes),
        *(queries, sinks, out, sums, weights, batch.row_starts),
        *(num_sequences, num_segments, group, window, layer.scale * math.log2(math.e)),
        **pages,
        HAS_FP8=cache_dtype == FP8 and gpu.target.has_fp8,
        TILE=tile,
        num_stages=3 if gpu.target.shared_bytes > 128 * KIB else 2,
    )
    if lanes > 1:
        merge_segments(gpu, sums, weights, sinks, batch.positions, window, out)
    return out


@triton.jit(do_not_specialize=["num_sequences", "num_segments", "group", "window"])
def _attend(
    queries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    segment_sums: tl.tensor,
    segment_weights: tl.tensor,
    row_starts: tl.tensor,
    num_sequences: tl.tensor,
    num_segments: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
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
    HAS_FP8: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    kv_head, lanes = tl.program_id(1), tl.num_programs(2)
    first_row, first_pair, num_pairs = _find_tile(row_starts, num_sequences, group, TILE)
    if first_pair >= num_pairs:
        return
    members = first_pair + tl.arange(0, TILE)
    is_pair, members = members < num_pairs, tl.minimum(members, num_pairs - 1)
    heads, dims = kv_head * group + members % group, tl.arange(0, DIM)[None, :]
    pairs = (first_row + members // group).to(tl.int64) * tl.num_programs(1) * group + heads
    inside = is_pair[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + pairs[:, None] * HEAD_DIM + dims, mask=inside, other=0)
    origin, table = tl.load(positions + first_row), block_tables + tl.load(table_starts + first_row)
    at = origin + members // group
    low = tl.maximum(origin + first_pair // group - window + 1, 0)
    high = origin + (tl.minimum(first_pair + TILE, num_pairs) - 1) // group + 1

    all_peak, all_total, all_sums = start_softmax(sinks, heads, DIM)
    for segment in range(segment_of(low) + tl.program_id(2), segment_of(high - 1) + 1, lanes):
        peak, total, sums = start_softmax(None, heads, DIM)
        begin, end = tl.maximum(segment_start(segment), low // TILE * TILE), segment_start(segment + 1)
        for start in range(begin, tl.minimum(end, high), TILE):
            seen = start + tl.arange(0, TILE)
            is_kept = (seen >= low) & (seen < high)
            code_at, scale_at = key_offsets(table, seen, is_kept, kv_head, page_stride, BLOCK, WIDTH)
            sources, is_code = codes + code_at[:, None] + dims, is_kept[:, None] & (dims < HEAD_DIM)
            keys = _load(sources, is_code, scales, scale_at, is_kept, FORMAT, HAS_FP8).to(query.dtype)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            ages = at[:, None] - seen[None, :]
            scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))
            next_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay, peak = tl.exp2(scores - next_peak[:, None]), tl.exp2(peak - next_peak), next_peak
            total = total * decay + tl.sum(weights, 1)
            values = _load(sources + BLOCK * WIDTH, is_code, scales, scale_at + BLOCK, is_kept, FORMAT, HAS_FP8)
            sums = tl.dot(
                weights.to(query.dtype), values.to(query.dtype), sums * decay[:, None], input_precision="ieee"
            )
        if lanes > 1:
            places = pairs * num_segments + segment
            tl.store(segment_weights + 2 * places, peak, mask=is_pair)
            tl.store(segment_weights + 2 * places + 1, total, mask=is_pair)
            tl.store(segment_sums + places[:, None] * HEAD_DIM + dims, sums, mask=inside)
        else:
            all_peak, all_total, all_sums = fold(all_peak, all_total, all_sums, peak, total, sums)
    if lanes == 1:
        tl.store(out + pairs[:, None] * HEAD_DIM + dims, all_sums / all_total[:, None], mask=inside)


@triton.jit
def _find_tile(
    row_starts: tl.tensor, num_sequences: tl.tensor, group: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, as its first row; the tile's first pair in it; and the sequence's number of pairs.

    Sequence s begins at tile `row_starts[s] * group // TILE + s`. That leaves a few tiles idle, but needs no table.
    """
    tile, sequence = tl.program_id(0), tl.full([], -1, tl.int32)
    for start in range(0, num_sequences, _SEQUENCES):
        numbers = start + tl.arange(0, _SEQUENCES)
        first_tiles = tl.load(row_starts + numbers, mask=numbers < num_sequences, other=0) * group // TILE + numbers
        sequence += tl.sum(((numbers < num_sequences) & (first_tiles <= tile)).to(tl.int32))
    first_row = tl.load(row_starts + sequence)
    num_pairs = (tl.load(row_starts + sequence + 1) - first_row) * group
    return first_row, (tile - first_row * group // TILE - sequence) * TILE, num_pairs


@triton.jit
def _load(
    sources: tl.tensor,
    is_code: tl.tensor,
    scales: tl.tensor,
    scale_at: tl.tensor,
    is_kept: tl.tensor,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    heads = decode(tl.load(sources, mask=is_code, other=0), FORMAT, HAS_FP8)
    if scales is not None:
        heads = heads.to(tl.float32) * tl.load(scales + scale_at, mask=is_kept, other=0)[:, None]
    return heads
