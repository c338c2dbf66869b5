"""Paged grouped-query attention, after `cache_write.py` has stored the step's keys and values.

A tile has (token, query head) pairs of one sequence that share a KV head. One kernel runs twice. Sequences with few
pairs are bound by memory, and take small tiles. Prompts are bound by arithmetic: they take large ones, and mask only
the keys at the edges of what a tile sees. Either kind may have its context split, as `kv_splits.py` says.

Under --batch-invariant one binary serves both kinds, with one loop, so that prompts and decoding give the same bits.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.base import AttentionLayer
from octavo.backends.cache_formats import FP8, CacheDtype
from octavo.backends.gpu.kernels.activations import tanh
from octavo.backends.gpu.kernels.cache import GpuCache, key_offsets, page_arguments
from octavo.backends.gpu.kernels.cache_write import write_cache
from octavo.backends.gpu.kernels.kv_splits import (
    PLANNING_NUMBERS,
    UNIT,
    KvSplits,
    count_items,
    find_item,
    merge_softmax,
    piece_of_span,
    segment_of,
    segment_start,
    start_softmax,
    store_partial,
    store_result,
    weigh_scores,
    write_plan,
)
from octavo.backends.gpu.kernels.primitives import decode
from octavo.backends.gpu.kernels.rows import gate_heads
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.cards import KIB
from octavo.backends.gpu.runtime.device import Gpu
from octavo.core.memory import MAX_COUNT

FEW_PAIRS = 64
"""A sequence with up to this many for each KV head decodes, or checks drafts."""


@dataclass(frozen=True)
class _Tile:
    pairs: int
    keys: int
    warps: int
    stages: int
    takes: range
    """The sequences that it serves, by their number of pairs."""

    @property
    def is_for_prompts(self) -> bool:
        return self.takes.start > 1


def attention(
    gpu: Gpu,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    cache: GpuCache,
    cache_dtype: CacheDtype,
    batch: GpuBatch,
    mean_squares: torch.Tensor | None,
) -> torch.Tensor:
    pages = page_arguments(layer, cache, cache_dtype, batch)
    queries = write_cache(gpu, qkv, layer, pages, batch, mean_squares)
    out = gpu.empty(*queries.shape)
    pages["HAS_FP8"] = cache_dtype == FP8 and gpu.target.has_fp8
    for tile in _choose_tiles(gpu, pages["DIM"], is_converted=pages["codes"].dtype != gpu.dtype):
        _run_attend(gpu, queries, layer, pages, batch, tile, out)
    return gate_heads(gpu, out, qkv, layer.head_dim) if layer.output_gate else out


def _choose_tiles(gpu: Gpu, dim: int, *, is_converted: bool) -> list[_Tile]:
    """The largest whose accumulators stay in registers, and whose keys and values in flight fit shared memory."""
    target = gpu.target
    head_bytes = dim * gpu.dtype.itemsize

    def tile(pairs: int, keys: int, warps: int, takes: range) -> _Tile:
        pairs, keys = max(pairs, 16), min(max(keys, 16), 64)
        room = target.shared_bytes - 8 * KIB - (pairs + is_converted * keys) * head_bytes
        return _Tile(pairs, keys, warps, target.paged_stages(room // (2 * keys * head_bytes)), takes)

    keys = 16 * KIB // head_bytes
    if gpu.batch_invariant:  # It has two accumulators.
        return [tile(min(keys, 64), keys if target.capability == 90 else keys // 2, 8, range(1, MAX_COUNT))]
    pairs = min((32 if target.shared_bytes > 64 * KIB else 16) * KIB // head_bytes, 128)
    return [
        tile(16, keys, 4, range(1, FEW_PAIRS + 1)),
        tile(pairs, keys // (1 + is_converted), 8, range(FEW_PAIRS + 1, MAX_COUNT)),
    ]


def _run_attend(
    gpu: Gpu,
    queries: torch.Tensor,
    layer: AttentionLayer,
    pages: dict[str, Any],
    batch: GpuBatch,
    tile: _Tile,
    out: torch.Tensor,
) -> None:
    queries_per_kv = layer.num_heads // layer.num_kv_heads
    num_sequences = len(batch.row_starts) - 1
    num_pairs = min(len(queries) * queries_per_kv, num_sequences * tile.takes[-1])
    if num_pairs < tile.takes.start:
        return
    window = min(layer.window or MAX_COUNT, MAX_COUNT)
    splits = KvSplits.allocate(gpu, num_sequences, layer.num_kv_heads, tile.pairs, layer.head_dim)
    numbers = queries_per_kv, window, tile.takes.start, tile.takes.stop
    gpu.launch(_plan_sequences, (1,), batch.row_starts, batch.positions, *numbers, **splits.planning_arguments(gpu))
    most_items = num_pairs // tile.pairs + min(num_sequences, num_pairs // tile.takes.start) + splits.max_split_items
    gpu.launch(
        _attend,
        (most_items * layer.num_kv_heads,),
        *(queries, layer.sinks, out, batch.row_starts, num_sequences, queries_per_kv, window),
        scale=layer.scale * math.log2(math.e),
        soft_cap=None if layer.soft_cap is None else layer.soft_cap * math.log2(math.e),
        lookahead=batch.lookahead if layer.looks_ahead else None,
        **pages,
        **splits.arguments(gpu),
        TILE=tile.pairs,
        KEYS=tile.keys,
        SKIPS_MASKS=tile.is_for_prompts,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=not gpu.batch_invariant,
    )
    splits.merge(gpu, layer.sinks, layer.num_heads, out)


@triton.jit
def _span(origin: tl.tensor, num_rows: tl.tensor, window: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a sequence reads, for `write_plan`. `origin` is its first row's position."""
    return tl.maximum(origin - window + 1, 0) // UNIT * UNIT, origin + num_rows


@triton.jit(do_not_specialize=["queries_per_kv", "window", "fewest", "too_many", *PLANNING_NUMBERS])
def _plan_sequences(
    row_starts: tl.tensor,
    positions: tl.tensor,
    queries_per_kv: tl.tensor,
    window: tl.tensor,
    fewest: tl.tensor,
    too_many: tl.tensor,
    plan: tl.tensor,
    num_units: tl.tensor,
    tile: tl.tensor,
    max_split_items: tl.tensor,
    num_slots: tl.tensor,
    UNITS: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:
    """A unit is a sequence, which counts only if its number of pairs is in the range. Grid: (1,)."""
    sequences = tl.arange(0, UNITS)
    first_rows = tl.load(row_starts + sequences, mask=sequences < num_units, other=0)
    num_rows = tl.load(row_starts + sequences + 1, mask=sequences < num_units, other=0) - first_rows
    num_pairs = num_rows * queries_per_kv
    num_pairs = tl.where((num_pairs >= fewest) & (num_pairs < too_many), num_pairs, 0)
    lows, highs = _span(tl.load(positions + first_rows, mask=num_pairs > 0, other=0), num_rows, window)
    write_plan(num_pairs, lows, highs, plan, num_units, tile, max_split_items, num_slots, SEGMENTED)


@triton.jit(do_not_specialize=["num_sequences", "queries_per_kv", "window", "groups"])
def _attend(
    queries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    num_sequences: tl.tensor,
    queries_per_kv: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    lookahead: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    plan: tl.tensor,
    slot_acc: tl.tensor,
    slot_stats: tl.tensor,
    slot_links: tl.tensor,
    groups: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:
    """queries [rows, heads, HEAD_DIM] over the cache to `out`, of the same shape, or to slots.

    Grid: (items * kv_heads,). A row sees the keys from its `firsts` to its `lasts`.
    """
    item = tl.program_id(0) // groups
    kv_head = tl.program_id(0) % groups
    if item >= count_items(plan):
        return
    sequence, number, num_items, first_slot = find_item(plan, item, item * 0, num_sequences)
    first_row = tl.load(row_starts + sequence)
    num_rows = tl.load(row_starts + sequence + 1) - first_row
    origin = tl.load(positions + first_row)
    table = block_tables + tl.load(table_starts + first_row)
    num_pairs = num_rows * queries_per_kv
    num_tiles = tl.cdiv(num_pairs, TILE)
    num_pieces = num_items // num_tiles
    piece = number % num_pieces

    # A prompt's last tiles have the most to do, so they start first.
    indices = (num_tiles - 1 - number // num_pieces) * TILE + tl.arange(0, TILE)
    tokens = tl.minimum(indices, num_pairs - 1) // queries_per_kv
    pairs = ((first_row + tokens) * groups + kv_head) * queries_per_kv + indices % queries_per_kv
    dims = tl.arange(0, DIM)[None, :]
    query = tl.load(queries + pairs.to(tl.int64)[:, None] * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0)
    firsts = tl.maximum(origin + tokens - window + 1, 0)
    lasts = origin + tokens
    if lookahead is not None:
        lasts += tl.load(lookahead + first_row + tokens)
    low, high = tl.min(firsts), tl.max(lasts) + 1
    span_low, span_high = _span(origin, num_rows, window)
    pairs = tl.where(indices < num_pairs, pairs, -1)

    row_max, exp_sum, acc = start_softmax(None, pairs, DIM)
    if SEGMENTED:
        first = segment_of(tl.where(num_pieces > 1, span_low, low))
        count = segment_of(tl.where(num_pieces > 1, span_high, high) - 1) + 1 - first
        for index in range(piece, count, num_pieces):
            own_max, own_sum, own_acc = start_softmax(None, pairs, DIM)
            begin = tl.maximum(segment_start(first + index), low // KEYS * KEYS)
            for start in range(begin, tl.minimum(segment_start(first + index + 1), high), KEYS):
                own_max, own_sum, own_acc = _take_keys(
                    own_max, own_sum, own_acc, query, start, firsts, lasts, low, high, scale, soft_cap,
                    codes, scales, table, kv_head, page_stride, BLOCK, WIDTH, HEAD_DIM, FORMAT, HAS_FP8, KEYS,
                )  # fmt: skip
            if num_pieces > 1:
                store_partial(
                    own_max, own_sum, own_acc, pairs, first_slot + indices, num_pairs, index, count, kv_head, groups,
                    slot_acc, slot_stats, slot_links, HEAD_DIM,
                )  # fmt: skip
            else:
                row_max, exp_sum, acc = merge_softmax(row_max, exp_sum, acc, own_max, own_sum, own_acc)
    else:
        begin, end = piece_of_span(plan, span_low, span_high, piece, num_pieces)
        begin, end = tl.maximum(begin, low // KEYS * KEYS), tl.minimum(end, high)
        # Every row sees all of the `clear` keys from `clear_begin` on. The second loop steps over them.
        clear_begin, clear = begin, begin * 0
        if SKIPS_MASKS:
            clear_begin = tl.maximum(begin, tl.cdiv(tl.max(firsts), KEYS) * KEYS)
            clear = tl.maximum(tl.minimum(end, tl.min(lasts) + 1) // KEYS * KEYS - clear_begin, 0)
            for start in range(clear_begin, clear_begin + clear, KEYS):
                row_max, exp_sum, acc = _take_keys(
                    row_max, exp_sum, acc, query, start, None, None, low, high, scale, soft_cap,
                    codes, scales, table, kv_head, page_stride, BLOCK, WIDTH, HEAD_DIM, FORMAT, HAS_FP8, KEYS,
                )  # fmt: skip
        for edge in range(begin, end - clear, KEYS):
            start = tl.where(edge < clear_begin, edge, edge + clear)
            row_max, exp_sum, acc = _take_keys(
                row_max, exp_sum, acc, query, start, firsts, lasts, low, high, scale, soft_cap,
                codes, scales, table, kv_head, page_stride, BLOCK, WIDTH, HEAD_DIM, FORMAT, HAS_FP8, KEYS,
            )  # fmt: skip
        if num_pieces > 1:
            store_partial(
                row_max, exp_sum, acc, pairs, first_slot + indices, num_pairs, piece, num_pieces, kv_head, groups,
                slot_acc, slot_stats, slot_links, HEAD_DIM,
            )  # fmt: skip
    if num_pieces == 1:
        store_result(row_max, exp_sum, acc, pairs, groups * queries_per_kv, sinks, out, HEAD_DIM)


@triton.jit
def _take_keys(
    row_max: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    query: tl.tensor,
    start: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    page_stride: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds KEYS keys from `start` on to the softmaxes. Without `firsts` and `lasts`, every row sees them all."""
    key_positions = start + tl.arange(0, KEYS)
    read = key_positions
    if lasts is not None:  # What lies outside may be unwritten or freed, so a key from inside stands in for it.
        read = tl.minimum(tl.maximum(key_positions, low), high - 1)
    code_at, scale_at = key_offsets(table, read, True, kv_head, page_stride, BLOCK, WIDTH)
    dims = tl.arange(0, query.shape[1])[None, :]
    sources = codes + code_at[:, None] + dims
    keys = _load(sources, dims < HEAD_DIM, scales, scale_at, FORMAT, HAS_FP8).to(query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if soft_cap is not None:
        scores = tanh(scores * (scale / soft_cap))
        scale = soft_cap
    if lasts is not None:
        is_seen = (key_positions[None, :] >= firsts[:, None]) & (key_positions[None, :] <= lasts[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))
    weights, decay, row_max, exp_sum = weigh_scores(scores, scale, row_max, exp_sum)
    values = _load(sources + BLOCK * WIDTH, dims < HEAD_DIM, scales, scale_at + BLOCK, FORMAT, HAS_FP8)
    acc = tl.dot(weights.to(query.dtype), values.to(query.dtype), acc * decay[:, None], input_precision="ieee")
    return row_max, exp_sum, acc


@triton.jit
def _load(
    sources: tl.tensor,
    is_code: tl.tensor,
    scales: tl.tensor,
    scale_at: tl.tensor,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """[KEYS, DIM] keys or values, dequantised."""
    heads = decode(tl.load(sources, mask=is_code, other=0), FORMAT, HAS_FP8)
    if scales is not None:
        heads = heads.to(tl.float32) * tl.load(scales + scale_at)[:, None]
    return heads
