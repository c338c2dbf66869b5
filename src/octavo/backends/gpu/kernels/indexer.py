"""The indexer of sparse attention: one kernel scores every visible key, and another keeps the best without sorting."""

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import CacheDtype
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    as_operand,
    locate,
    pool_arguments,
    read_entries,
    reading_arguments,
    state_arguments,
)
from octavo.backends.gpu.kernels.primitives import load_columns, without_nan
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries

MAX_SCORES = 2**26
"""Bounds the scores held at once. A long prompt's rows go through in chunks that fit."""
_KEYS = 64
_SCAN = 2048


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
    """[rows, count] int32, as `LatentOps.select` says."""
    num_rows, num_heads = weights.shape
    num_tiles = batch.max_context // keys.tokens_per_entry // _KEYS + 1
    chunk_rows = max(MAX_SCORES // (num_tiles * _KEYS), 1)
    scores = gpu.empty(min(chunk_rows, num_rows), num_tiles * _KEYS, dtype=torch.int32)
    out = gpu.empty(num_rows, count, dtype=torch.int32)
    arrays = (queries.contiguous(), weights.contiguous())
    keywords = pool_arguments(cache, batch) | state_arguments(keys, cache, batch) | reading_arguments(gpu, keys, dtype)
    keywords |= {
        name: max(triton.next_power_of_2(size), 16) for name, size in (("HEADS", num_heads), ("DIM", keys.width))
    }
    for first_row in range(0, num_rows, chunk_rows):
        rows = min(chunk_rows, num_rows - first_row)
        shared = scores, scores.shape[1], first_row, count, keys.tokens_per_entry
        grid = rows, gpu.count_splits(rows, num_tiles)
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
    OPERAND: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """queries [rows, NUM_HEADS, WIDTH] and weights [rows, NUM_HEADS] over the cache to scores [chunk rows, keys].

    Grid: (chunk rows, splits of the keys). Scores are stored as int32 that sort as the floats do.
    """
    row = tl.program_id(0).to(tl.int64) + first_row
    heads = tl.arange(0, HEADS)
    visible = (tl.load(positions + row) + 1) // ratio
    if (visible <= count) | (tl.program_id(1) * KEYS >= visible):
        return
    query = as_operand(load_columns(queries, row * NUM_HEADS + heads, heads < NUM_HEADS, WIDTH, 0, DIM), OPERAND)
    factors = tl.load(weights + row * NUM_HEADS + heads, mask=heads < NUM_HEADS, other=0).to(tl.float32)[None, :]
    table = block_tables + tl.load(table_starts + row)
    scores = scores + (row - first_row) * score_stride
    for tile in range(tl.program_id(1), (visible + (KEYS - 1)) // KEYS, tl.num_programs(1)):
        indices = tile * KEYS + tl.arange(0, KEYS)
        bodies, scales = locate(indices, indices < visible, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
        keys = read_entries(
            pool, bodies, scales, indices < visible, 0, DIM,
            FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, OPERAND,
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
    """A radix top-k: scores [chunk rows, keys] to out [rows, count]. Grid: (chunk rows,).

    It raises a floor, two bits at a time, while at least `count` scores reach it, and then takes those in one pass.
    """
    row = tl.program_id(0).to(tl.int64) + first_row
    offsets = tl.arange(0, SCAN)
    scores += (row - first_row) * score_stride
    out += row * count
    visible = (tl.load(positions + row) + 1) // ratio
    floor = tl.full([], -(2**31), tl.int32)
    shift = 30
    reaching = visible
    surely_above = 0
    while (shift >= 0) & (reaching > count):
        floors = floor + (tl.arange(0, 4) << shift)
        tally = tl.zeros([4, SCAN], tl.int32)
        for start in range(0, visible, SCAN):
            seen = tl.load(scores + start + offsets, mask=start + offsets < visible, other=0)
            tally += ((seen[None, :] >= floors[:, None]) & (start + offsets < visible)[None, :]).to(tl.int32)
        counts = tl.sum(tally, 1)
        floor = tl.max(tl.where(counts >= count, floors, floor))
        reaching = tl.min(tl.where(counts >= count, counts, reaching))
        surely_above = tl.max(tl.where(counts < count, counts, surely_above))
        shift -= 2

    num_taken, ties_left = 0, count - surely_above
    for start in range(0, visible, SCAN):
        is_visible = start + offsets < visible
        seen = tl.load(scores + start + offsets, mask=start + offsets < tl.where(visible > count, visible, 0), other=0)
        ties = (is_visible & (seen == floor)).to(tl.int32)
        taken = (is_visible & (seen >= floor) & ((seen > floor) | (tl.cumsum(ties, 0) <= ties_left))).to(tl.int32)
        tl.store(out + num_taken + tl.cumsum(taken, 0) - 1, start + offsets, mask=taken > 0)
        num_taken += tl.sum(taken)
        ties_left -= tl.sum(ties)
    for start in range(num_taken, count, SCAN):
        tl.store(out + start + offsets, 0, mask=start + offsets < count)
