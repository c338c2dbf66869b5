"""The indexer of sparse attention: one kernel scores every visible key, and another keeps the best without sorting."""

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
from octavo.backends.gpu.routing import without_nan
from octavo.backends.gpu.widening import load_columns
from octavo.backends.latent import Entries

MAX_SCORES = 2**26
"""A long prompt's rows take turns with this many."""
_KEYS, _SCAN = 64, 2048


def select(
    gpu: Gpu,
    queries: torch.Tensor,
    weights: torch.Tensor,
    keys: Entries,
    count: int,
    cache: GpuCache,
    dtype: CacheDtype,
    batch: GpuBatch,
) -> torch.Tensor:
    """int32"""
    num_rows, num_heads = weights.shape
    num_tiles = batch.max_context // keys.tokens_per_entry // _KEYS + 1
    turn = max(MAX_SCORES // (num_tiles * _KEYS), 1)
    scores = gpu.empty(min(turn, num_rows), num_tiles * _KEYS, dtype=torch.int32)
    out, arrays = gpu.empty(num_rows, count, dtype=torch.int32), (queries.contiguous(), weights.contiguous())
    keywords = pool_arguments(cache, batch) | state_arguments(keys, cache, batch) | reading_arguments(gpu, keys, dtype)
    keywords |= {
        name: max(triton.next_power_of_2(size), 16) for name, size in (("HEADS", num_heads), ("DIM", keys.width))
    }
    for first_row in range(0, num_rows, turn):
        rows = min(turn, num_rows - first_row)
        shared = scores, scores.shape[1], first_row, count, keys.tokens_per_entry
        grid = rows, gpu.count_lanes(rows, num_tiles)
        gpu.launch(_score_keys, grid, *shared, *arrays, num_heads, **keywords, KEYS=_KEYS, num_stages=2)
        gpu.launch(_keep_best, (rows,), *shared, batch.positions, out, SCAN=_SCAN, num_warps=8)
    return out


@triton.jit(do_not_specialize=["first_row", "count", "ratio"])
def _score_keys(
    scores: tl.tensor,
    score_stride: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    ratio: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    NUM_HEADS: tl.constexpr,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pool: tl.tensor,
    page_bytes: tl.tensor,
    table_starts: tl.tensor,
    offset: tl.tensor,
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
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are stored as integers that order as they do."""
    row, heads = tl.program_id(0).to(tl.int64) + first_row, tl.arange(0, HEADS)
    visible = (tl.load(positions + row) + 1) // ratio
    if (visible <= count) | (tl.program_id(1) * KEYS >= visible):
        return
    query = as_operand(load_columns(queries, row * NUM_HEADS + heads, heads < NUM_HEADS, WIDTH, 0, DIM), EXACT)
    factors = tl.load(weights + row * NUM_HEADS + heads, mask=heads < NUM_HEADS, other=0).to(tl.float32)[None, :]
    table, scores = block_tables + tl.load(table_starts + row), scores + (row - first_row) * score_stride
    for tile in range(tl.program_id(1), (visible + (KEYS - 1)) // KEYS, tl.num_programs(1)):
        indices = tile * KEYS + tl.arange(0, KEYS)
        bodies, scales = locate(indices, indices < visible, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
        keys = read_entries(
            pool, bodies, scales, indices < visible, 0, DIM,
            FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, EXACT,
        )  # fmt: skip
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        totals = tl.sum(tl.where((products < 0) | (heads >= NUM_HEADS)[None, :], 0, products) * factors, 1)
        bits = tl.where(totals == 0, 0, without_nan(totals).to(tl.int32, bitcast=True))  # -0 ties with 0.
        tl.store(scores + indices, bits ^ (bits >> 31 & 0x7FFFFFFF))


@triton.jit(do_not_specialize=["first_row", "count", "ratio"])
def _keep_best(
    scores: tl.tensor,
    score_stride: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    ratio: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    """Raise a floor, two bits at a time, while at least `count` scores reach it. Then take those in one pass."""
    row, lanes = tl.program_id(0).to(tl.int64) + first_row, tl.arange(0, SCAN)
    scores, out = scores + (row - first_row) * score_stride, out + row * count
    visible = (tl.load(positions + row) + 1) // ratio
    floor, shift, reaching, surely_above = tl.full([], -(2**31), tl.int32), 30, visible, 0
    while (shift >= 0) & (reaching > count):
        floors = floor + (tl.arange(0, 4) << shift)
        tally = tl.zeros([4, SCAN], tl.int32)
        for start in range(0, visible, SCAN):
            seen = tl.load(scores + start + lanes, mask=start + lanes < visible, other=0)
            tally += ((seen[None, :] >= floors[:, None]) & (start + lanes < visible)[None, :]).to(tl.int32)
        counts = tl.sum(tally, 1)
        floor, reaching = (
            tl.max(tl.where(counts >= count, floors, floor)),
            tl.min(tl.where(counts >= count, counts, reaching)),
        )
        surely_above, shift = tl.max(tl.where(counts < count, counts, surely_above)), shift - 2

    num_taken, ties_left = 0, count - surely_above
    for start in range(0, visible, SCAN):
        is_visible = start + lanes < visible
        seen = tl.load(scores + start + lanes, mask=start + lanes < tl.where(visible > count, visible, 0), other=0)
        ties = (is_visible & (seen == floor)).to(tl.int32)
        taken = (is_visible & (seen >= floor) & ((seen > floor) | (tl.cumsum(ties, 0) <= ties_left))).to(tl.int32)
        tl.store(out + num_taken + tl.cumsum(taken, 0) - 1, start + lanes, mask=taken > 0)
        num_taken, ties_left = num_taken + tl.sum(taken), ties_left - tl.sum(ties)
    for start in range(num_taken, count, SCAN):
        tl.store(out + start + lanes, 0, mask=start + lanes < count)
