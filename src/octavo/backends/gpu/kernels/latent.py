"""Latent attention: the heads of one token over one list of entries, the window's and then the history's.

This is the absorbed form, which reads each entry once for a tile of heads; `latent_prompts.py` has the other. A long
list is split as `kv_splits.py` says.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import UNROTATED, CacheDtype
from octavo.backends.gpu.kernels import indexer, rows
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    as_operand,
    locate,
    pool_arguments,
    read_entries,
    reading_arguments,
    state_arguments,
)
from octavo.backends.gpu.kernels.compressor import compress
from octavo.backends.gpu.kernels.kv_splits import (
    PLANNING_NUMBERS,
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
from octavo.backends.gpu.kernels.latent_store import store
from octavo.backends.gpu.kernels.primitives import load_joined
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.cards import KIB
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Compressor, Entries, LatentAttention, Rotation
from octavo.core.memory import MAX_COUNT


class GpuLatent:
    """`LatentOps` documents the methods."""

    def __init__(self, gpu: Gpu, cache_dtype: CacheDtype) -> None:
        self._gpu = gpu
        self._dtype = UNROTATED.stored_dtype(cache_dtype)

    def slice_heads(self, x: torch.Tensor, head_dim: int, start: int, stop: int) -> torch.Tensor:
        heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim)
        return heads[:, :, start:stop].clone(memory_format=torch.contiguous_format).flatten(1)

    def rotate(self, x: torch.Tensor, rotation: Rotation, batch: GpuBatch, *, inverse: bool = False) -> torch.Tensor:
        return rows.rotate(self._gpu, x, rotation, batch.positions, inverse)

    def store(self, parts: Sequence[torch.Tensor], entries: Entries, cache: GpuCache, batch: GpuBatch) -> None:
        store(self._gpu, parts, entries, cache, self._dtype, batch)

    def compress(self, x: torch.Tensor, compressor: Compressor, cache: GpuCache, batch: GpuBatch) -> None:
        compress(self._gpu, x, compressor, cache, self._dtype, batch)

    def select(
        self, queries: torch.Tensor, weights: torch.Tensor, keys: Entries, count: int, cache: GpuCache, batch: GpuBatch
    ) -> torch.Tensor:
        return indexer.select(self._gpu, queries, weights, keys, count, cache, self._dtype, batch)

    def attend(
        self,
        queries: Sequence[torch.Tensor],
        layer: LatentAttention,
        cache: GpuCache,
        batch: GpuBatch,
        selection: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return attend(self._gpu, queries, layer, cache, self._dtype, batch, selection)


def attend(
    gpu: Gpu,
    queries: Sequence[torch.Tensor],
    layer: LatentAttention,
    cache: GpuCache,
    dtype: CacheDtype,
    batch: GpuBatch,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    window = layer.window
    history = layer.history
    entries = layer.window or layer.history
    assert entries is not None
    num_rows = len(queries[0])
    num_heads = layer.num_heads
    ratio = history.tokens_per_entry if history else 1
    reach = min(window.window or MAX_COUNT, MAX_COUNT) if window else 0
    limit = 0 if history is None else MAX_COUNT if selection is None else selection.shape[1]

    keywords = pool_arguments(cache, batch) | reading_arguments(gpu, entries, dtype)
    keywords |= state_arguments(window, cache, batch, "window_") | state_arguments(history, cache, batch)
    keywords |= _choose_tile(gpu, layer, entries.width, dtype, is_exact=keywords["OPERAND"] == "float32")
    keywords |= {"FIRST_WIDTH": queries[0].shape[1] // num_heads, "VALUE_DIM": layer.value_dim}
    keywords["IN_ONE_BLOCK"] = selection is None and window is None and keywords["PER_BLOCK"] % keywords["COUNT"] == 0
    tile = keywords["HEADS"]
    splits = KvSplits.allocate(gpu, num_rows, 1, tile, layer.value_dim)
    out = gpu.empty(num_rows, num_heads * layer.value_dim)
    first = queries[0].contiguous()
    second = queries[1].contiguous() if len(queries) > 1 else None
    numbers = num_heads, reach, ratio, limit
    gpu.launch(_plan_tokens, (1,), batch.positions, *numbers, **splits.planning_arguments(gpu))
    gpu.launch(
        _attend_latent,
        (num_rows * triton.cdiv(num_heads, tile) + splits.max_split_items,),
        *(first, second, selection, layer.sinks, out, num_rows, splits.max_split_items, *numbers),
        scale=layer.scale * math.log2(math.e),
        **keywords,
        **splits.arguments(gpu),
        enable_fp_fusion=not gpu.batch_invariant,
    )
    splits.merge(gpu, layer.sinks, num_heads, out)
    return out


def _choose_tile(gpu: Gpu, layer: LatentAttention, width: int, dtype: CacheDtype, is_exact: bool) -> dict[str, int]:
    """An entry is read as a FRONT, which holds the value, and a BACK. Nothing here depends on the batch."""
    front = max(triton.next_power_of_2(layer.value_dim), triton.next_power_of_2(width) // 2, 16)
    back = max(triton.next_power_of_2(width - front), 16) if width > front else 0
    row_bytes = (front + back) * (4 if is_exact else 2)
    room = gpu.target.shared_bytes - 12 * KIB
    copies = 2 if dtype.itemsize == 1 else 1  # Codes are held dequantised as well.
    is_crowded = copies > 1 or gpu.batch_invariant  # Beside those, or a second accumulator, 32 heads would spill.
    heads = 32 if layer.num_heads > 16 and 128 * row_bytes <= room and not is_crowded else 16
    count = 32 if (heads + 2 * copies * 32) * row_bytes <= room else 16
    stages = gpu.target.paged_stages(room // (count * row_bytes) - triton.cdiv(heads, count) - copies + 1)
    warps = 8 if front >= 256 else 4
    return {"FRONT": front, "BACK": back, "HEADS": heads, "COUNT": count, "num_warps": warps, "num_stages": stages}


@triton.jit
def _list_length(end: tl.tensor, reach: tl.tensor, ratio: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Of the token at position `end` - 1."""
    return tl.minimum(end, reach) + tl.minimum(end // ratio, limit)


@triton.jit(do_not_specialize=["num_heads", "reach", "ratio", "limit", *PLANNING_NUMBERS])
def _plan_tokens(
    positions: tl.tensor,
    num_heads: tl.tensor,
    reach: tl.tensor,
    ratio: tl.tensor,
    limit: tl.tensor,
    plan: tl.tensor,
    num_units: tl.tensor,
    tile: tl.tensor,
    max_split_items: tl.tensor,
    num_slots: tl.tensor,
    UNITS: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:
    """A unit is a row, padding included. Grid: (1,)."""
    units = tl.arange(0, UNITS)
    lengths = _list_length(tl.load(positions + units, mask=units < num_units, other=-1) + 1, reach, ratio, limit)
    num_pairs = tl.where(units < num_units, num_heads, 0)
    write_plan(num_pairs, units * 0, lengths, plan, num_units, tile, max_split_items, num_slots, SEGMENTED)


@triton.jit(do_not_specialize=["num_rows", "max_split_items", "num_heads", "reach", "ratio", "limit"])
def _attend_latent(
    first: tl.tensor,
    second: tl.tensor,
    selection: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    max_split_items: tl.tensor,
    num_heads: tl.tensor,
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
    plan: tl.tensor,
    slot_acc: tl.tensor,
    slot_stats: tl.tensor,
    slot_links: tl.tensor,
    groups: tl.tensor,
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
    OPERAND: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    IN_ONE_BLOCK: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:
    """Queries [rows, heads, WIDTH], as `first` and `second`, over the cache to out [rows, heads, VALUE_DIM] or slots.

    Grid: (items,). A `selection` is [rows, limit].
    """
    item = tl.program_id(0)
    if item >= count_items(plan):
        return
    # Every row has at least `tiles` items, so only a few rows can hold this one.
    tiles = (num_heads + (HEADS - 1)) // HEADS
    earliest = tl.maximum(item - max_split_items, 0) // tiles
    row, number, num_items, first_slot = find_item(plan, item, earliest, tl.minimum(item // tiles + 1, num_rows))
    # Neighbouring programs take the heads of one piece, so that they find its entries in the L2 cache.
    piece, num_pieces = number // tiles, num_items // tiles
    heads = number % tiles * HEADS + tl.arange(0, HEADS)
    pairs = tl.where(heads < num_heads, row * num_heads + heads, -1)
    end = tl.load(positions + row) + 1
    length = _list_length(end, reach, ratio, limit)
    query_rows, is_row = pairs.to(tl.int64)[:, None], (pairs >= 0)[:, None]
    front_query = _load_queries(first, second, query_rows, is_row, 0, FRONT, FIRST_WIDTH, WIDTH, OPERAND)
    if BACK > 0:
        back_query = _load_queries(first, second, query_rows, is_row, FRONT, BACK, FIRST_WIDTH, WIDTH, OPERAND)

    count = segment_of(tl.maximum(length - 1, 0)) + 1 if SEGMENTED else num_pieces
    all_max, all_exp_sum, all_acc = start_softmax(None, heads, FRONT)
    for index in range(piece if SEGMENTED else 0, count if SEGMENTED else 1, num_pieces if SEGMENTED else 1):
        if SEGMENTED:
            begin, stop = segment_start(index), tl.minimum(segment_start(index + 1), length)
        else:
            begin, stop = piece_of_span(plan, 0, length, piece, num_pieces)
        row_max, exp_sum, acc = start_softmax(None, heads, FRONT)
        for start in range(begin, stop, COUNT):
            places = start + tl.arange(0, COUNT)
            bodies, scales = _locate_places(
                start, row.to(tl.int64), end, tl.minimum(end, reach), length, selection, limit, block_tables,
                page_bytes, window_table_starts, window_offset, table_starts, offset,
                WINDOW_PER_BLOCK, PER_BLOCK, BODY, SCALES, COUNT, IN_ONE_BLOCK,
            )  # fmt: skip
            front = read_entries(
                pool, bodies, scales, places < length, 0, FRONT,
                FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, OPERAND,
            )  # fmt: skip
            scores = tl.dot(front_query, tl.trans(front), input_precision="ieee")
            if BACK > 0:
                back = read_entries(
                    pool, bodies, scales, places < length, FRONT, BACK,
                    FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, OPERAND,
                )  # fmt: skip
                scores = tl.dot(back_query, tl.trans(back), scores, input_precision="ieee")
            scores = tl.where((places < length)[None, :], scores, float("-inf"))
            weights, decay, row_max, exp_sum = weigh_scores(scores, scale, row_max, exp_sum)
            acc = tl.dot(weights.to(front.dtype), front, acc * decay[:, None], input_precision="ieee")
        if num_pieces > 1:
            store_partial(
                row_max, exp_sum, acc, pairs, first_slot + heads, num_heads, index if SEGMENTED else piece,
                count, 0, groups, slot_acc, slot_stats, slot_links, VALUE_DIM,
            )  # fmt: skip
        elif SEGMENTED:
            all_max, all_exp_sum, all_acc = merge_softmax(all_max, all_exp_sum, all_acc, row_max, exp_sum, acc)
        else:
            store_result(row_max, exp_sum, acc, pairs, num_heads, sinks, out, VALUE_DIM)
    if SEGMENTED:  # noqa: SIM102 (only the first is known when compiling)
        if num_pieces == 1:
            store_result(all_max, all_exp_sum, all_acc, pairs, num_heads, sinks, out, VALUE_DIM)


@triton.jit
def _load_queries(
    first: tl.tensor,
    second: tl.tensor,
    pairs: tl.tensor,
    is_pair: tl.tensor,
    START: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """[pairs, COLUMNS] from column START on. What one load gives can stay in shared memory, and takes no registers."""
    columns = START + tl.arange(0, COLUMNS)[None, :]
    if START + COLUMNS <= FIRST_WIDTH:
        values = tl.load(first + pairs * FIRST_WIDTH + columns, mask=is_pair, other=0)
    elif START >= FIRST_WIDTH:
        places = pairs * (WIDTH - FIRST_WIDTH) + (columns - FIRST_WIDTH)
        values = tl.load(second + places, mask=is_pair & (columns < WIDTH), other=0)
    else:
        values = load_joined(first, second, pairs, is_pair, columns, FIRST_WIDTH, WIDTH)
    return as_operand(values, OPERAND)


@triton.jit
def _locate_places(
    start: tl.tensor,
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
    COUNT: tl.constexpr,
    IN_ONE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`locate` for COUNT places from `start` on in a token's list."""
    places = start + tl.arange(0, COUNT)
    is_recent = places < num_recent
    bodies = tl.zeros(places.shape, tl.int64)
    scales = tl.zeros(places.shape, tl.int64)
    if IN_ONE_BLOCK:
        table = block_tables + tl.load(table_starts + row)
        body, scale = locate(start, True, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
        steps = tl.arange(0, COUNT)
        bodies, scales = body + steps * BODY, scale + steps * SCALES
    elif table_starts is not None:
        indices = places - num_recent
        is_old = ~is_recent & (places < length)
        if selection is not None:
            indices = tl.load(selection + row * limit + indices, mask=is_old, other=0).to(tl.int32)
        table = block_tables + tl.load(table_starts + row)
        bodies, scales = locate(indices, is_old, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    if window_table_starts is not None:
        table = block_tables + tl.load(window_table_starts + row)
        tokens = end - num_recent + places
        own_bodies, own_scales = locate(
            tokens, is_recent, table, window_offset, page_bytes, WINDOW_PER_BLOCK, BODY, SCALES
        )
        bodies = tl.where(is_recent, own_bodies, bodies)
        scales = tl.where(is_recent, own_scales, scales)
        if BODY % 16 == 0:  # Triton loses the alignment in a `where`, and would load value by value.
            bodies = tl.multiple_of(bodies, 16)
    return bodies, scales
