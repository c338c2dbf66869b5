"""Latent attention: the heads of one token over one list of entries, the window's and then the history's.

The list is cut into the segments of `segments.py`, so prompts and decoding give the same bits. Entries are the first
operand of both products and heads the second: a rank may have only 16 heads, which is too few for the first.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import CacheDtype
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.entries import (
    as_operand,
    locate,
    pool_arguments,
    read_entries,
    reading_arguments,
    state_arguments,
)
from octavo.backends.gpu.latent_write import load_side_by_side
from octavo.backends.gpu.segments import count_segments, fold, merge_segments, segment_of, segment_start, start_softmax
from octavo.backends.gpu.target import KIB, Target
from octavo.backends.latent import LatentAttention
from octavo.core.memory import MAX_COUNT


def attend(
    gpu: Gpu,
    queries: Sequence[torch.Tensor],
    layer: LatentAttention,
    cache: GpuCache,
    dtype: CacheDtype,
    batch: GpuBatch,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    window, history, entries = layer.window, layer.history, layer.window or layer.history
    assert entries is not None
    num_rows, num_heads, ratio = len(queries[0]), layer.num_heads, history.tokens_per_entry if history else 1
    reach = min(window.window or MAX_COUNT, MAX_COUNT) if window else 0
    limit = 0 if history is None else MAX_COUNT if selection is None else selection.shape[1]
    num_segments = count_segments(min(reach, batch.max_context) + min(limit, batch.max_context // ratio))

    keywords = pool_arguments(cache, batch) | reading_arguments(gpu, entries, dtype)
    keywords |= state_arguments(window, cache, batch, "window_") | state_arguments(history, cache, batch)
    keywords |= _choose_tile(gpu.target, layer, entries.width, dtype, is_exact=keywords["EXACT"])
    keywords |= {"FIRST_WIDTH": queries[0].shape[1] // num_heads, "VALUE_DIM": layer.value_dim}
    head_tiles = triton.cdiv(num_heads, keywords["HEADS"])
    lanes = gpu.count_lanes(num_rows * head_tiles, num_segments)
    kept = (num_rows, num_heads, num_segments) if lanes > 1 else (1, 1, 1)
    sums, weights = gpu.empty(*kept, layer.value_dim, dtype=torch.float32), gpu.empty(*kept, 2, dtype=torch.float32)
    out, lasts = gpu.empty(num_rows, num_heads * layer.value_dim), gpu.empty(num_rows, dtype=torch.int32)
    first, second = queries[0].contiguous(), queries[1].contiguous() if len(queries) > 1 else None
    arrays = first, second, selection, layer.sinks, out, sums, weights, lasts
    numbers = num_heads, num_segments, reach, ratio, limit, layer.scale * math.log2(math.e)
    gpu.launch(_attend_latent, (num_rows * head_tiles, lanes), *arrays, *numbers, **keywords)
    if lanes > 1:
        merge_segments(gpu, sums, weights, layer.sinks, lasts, MAX_COUNT, out)
    return out


def _choose_tile(
    target: Target, layer: LatentAttention, width: int, dtype: CacheDtype, is_exact: bool
) -> dict[str, int]:
    """An entry is read as a FRONT, which holds the value, and a BACK. Nothing here depends on the batch."""
    front = max(triton.next_power_of_2(layer.value_dim), triton.next_power_of_2(width) // 2, 16)
    back = max(triton.next_power_of_2(width - front), 16) if width > front else 0
    row_bytes, room = (front + back) * (4 if is_exact else 2), target.shared_bytes - 12 * KIB
    heads = 32 if layer.num_heads > 16 and 160 * row_bytes <= room else 16
    copies = 2 if dtype.itemsize == 1 else 1  # Codes are held widened as well.
    count = next((count for count in (64, 32) if (heads + 2 * copies * count) * row_bytes <= room), 16)
    stages = 2 if (heads + 2 * count) * row_bytes <= room else 1
    warps = 8 if max(2 * heads, copies * count) * front > 16384 else 4
    return {"FRONT": front, "BACK": back, "HEADS": heads, "COUNT": count, "num_warps": warps, "num_stages": stages}


@triton.jit(do_not_specialize=["num_heads", "num_segments", "reach", "ratio", "limit"])
def _attend_latent(
    first: tl.tensor,
    second: tl.tensor,
    selection: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    segment_sums: tl.tensor,
    segment_weights: tl.tensor,
    lasts: tl.tensor,
    num_heads: tl.tensor,
    num_segments: tl.tensor,
    reach: tl.tensor,
    ratio: tl.tensor,
    limit: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pool: tl.tensor,
    page_bytes: tl.tensor,
    window_table_starts: tl.tensor,
    window_offset: tl.tensor,
    table_starts: tl.tensor,
    offset: tl.tensor,
    WINDOW_PER_BLOCK: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    BODY: tl.constexpr,
    SCALES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    EXACT: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    # Neighbouring programs take the heads of one token, so that they meet its entries in the L2 cache.
    head_tiles, lane, lanes = (num_heads + (HEADS - 1)) // HEADS, tl.program_id(1), tl.num_programs(1)
    row, head_tile = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(0) % head_tiles
    heads, dims = head_tile * HEADS + tl.arange(0, HEADS), tl.arange(0, FRONT)[None, :]
    pairs, is_head = row * num_heads + heads, heads < num_heads
    end = tl.load(positions + row) + 1
    num_recent = tl.minimum(end, reach)
    length = num_recent + tl.minimum(end // ratio, limit)
    last_segment = segment_of(tl.maximum(length - 1, 0))
    tl.store(lasts + row, length - 1, mask=(lane == 0) & (head_tile == 0))
    if lane > last_segment:
        return
    rows, is_row = pairs[:, None], is_head[:, None]
    front_query = as_operand(load_side_by_side(first, second, rows, is_row, dims, FIRST_WIDTH, WIDTH), EXACT)
    if BACK > 0:
        back_dims = FRONT + tl.arange(0, BACK)[None, :]
        back_query = as_operand(load_side_by_side(first, second, rows, is_row, back_dims, FIRST_WIDTH, WIDTH), EXACT)

    all_peak, all_total, all_sums = start_softmax(sinks, tl.minimum(heads, num_heads - 1), FRONT)
    for segment in range(lane, last_segment + 1, lanes):
        peak, total, _ = start_softmax(None, heads, FRONT)
        sums = tl.zeros([FRONT, HEADS], tl.float32)
        for start in range(segment_start(segment), tl.minimum(segment_start(segment + 1), length), COUNT):
            places = start + tl.arange(0, COUNT)
            bodies, scales = _locate_places(
                places, row, end, num_recent, length, selection, limit, block_tables, page_bytes,
                window_table_starts, window_offset, table_starts, offset, WINDOW_PER_BLOCK, PER_BLOCK, BODY, SCALES,
            )  # fmt: skip
            front = read_entries(
                pool, bodies, scales, places < length, 0, FRONT,
                FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, EXACT,
            )  # fmt: skip
            scores = tl.dot(front, tl.trans(front_query), input_precision="ieee")
            if BACK > 0:
                back = read_entries(
                    pool, bodies, scales, places < length, FRONT, BACK,
                    FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, EXACT,
                )  # fmt: skip
                scores = tl.dot(back, tl.trans(back_query), scores, input_precision="ieee")
            # Turned and turned back: for sm_90, Triton 3.3 fails to pass so narrow a result straight to a product.
            logits = tl.where((places < length)[None, :], tl.trans(scores) * scale, float("-inf"))
            next_peak = tl.maximum(peak, tl.max(logits, 1))
            kept, weights, peak = tl.exp2(peak - next_peak), tl.exp2(logits - next_peak[:, None]), next_peak
            total = total * kept + tl.sum(weights, 1)
            operand = tl.trans(weights.to(front.dtype))
            sums = tl.dot(tl.trans(front), operand, sums * kept[None, :], input_precision="ieee")
        if lanes > 1:
            at = pairs * num_segments + segment
            tl.store(segment_weights + 2 * at, peak, mask=is_head)
            tl.store(segment_weights + 2 * at + 1, total, mask=is_head)
            tl.store(segment_sums + at[:, None] * VALUE_DIM + dims, tl.trans(sums), mask=is_row & (dims < VALUE_DIM))
        else:
            all_peak, all_total, all_sums = fold(all_peak, all_total, all_sums, peak, total, tl.trans(sums))
    if (lanes == 1) | (length == 0):
        result = tl.where(length > 0, all_sums / all_total[:, None], 0)
        tl.store(out + rows * VALUE_DIM + dims, result, mask=is_row & (dims < VALUE_DIM))


@triton.jit
def _locate_places(
    places: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    num_recent: tl.tensor,
    length: tl.tensor,
    selection: tl.tensor,
    limit: tl.tensor,
    block_tables: tl.tensor,
    page_bytes: tl.tensor,
    window_table_starts: tl.tensor,
    window_offset: tl.tensor,
    table_starts: tl.tensor,
    offset: tl.tensor,
    WINDOW_PER_BLOCK: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    BODY: tl.constexpr,
    SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`locate` for some places in a token's list."""
    is_recent = places < num_recent
    bodies, scales = tl.zeros(places.shape, tl.int64), tl.zeros(places.shape, tl.int64)
    if table_starts is not None:
        indices, is_old = places - num_recent, ~is_recent & (places < length)
        if selection is not None:
            indices = tl.load(selection + row * limit + indices, mask=is_old, other=0).to(tl.int32)
        table = block_tables + tl.load(table_starts + row)
        bodies, scales = locate(indices, is_old, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    if window_table_starts is not None:
        table, tokens = block_tables + tl.load(window_table_starts + row), end - num_recent + places
        own_bodies, own_scales = locate(
            tokens, is_recent, table, window_offset, page_bytes, WINDOW_PER_BLOCK, BODY, SCALES
        )
        bodies, scales = tl.where(is_recent, own_bodies, bodies), tl.where(is_recent, own_scales, scales)
        if BODY % 16 == 0:  # The compiler forgets this in a selection, and would load value by value.
            bodies = tl.multiple_of(bodies, 16)
    return bodies, scales
