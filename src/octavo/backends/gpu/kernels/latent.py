"""Latent attention: the heads of one token over one list of entries, the window's and then the history's.

This is the absorbed form, which reads each entry once for a tile of heads; `latent_prompts.py` has the other. A long
list is split as `kv_splits.py` says.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import FLOAT32, UNROTATED, CacheDtype
from octavo.backends.gpu.kernels import indexer, rows
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    as_operand,
    locate,
    pool_arguments,
    read_entries,
    reading_arguments,
    state_arguments,
    write_entry,
    writing_arguments,
)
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
from octavo.backends.gpu.kernels.rows import rope_terms, rotation_arguments
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.cards import KIB
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Compressor, Entries, LatentAttention, Rotation, carry_size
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
    # More heads would spill, as would a second accumulator for 32.
    heads = 32 if layer.num_heads > 16 and 128 * row_bytes <= room and not gpu.batch_invariant else 16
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
        values = _load_joined(first, second, pairs, is_pair, columns, FIRST_WIDTH, WIDTH)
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


# Writing entries: one for each token, or one for each group that a token completes

_POOLED_TOKENS = 8


def store(
    gpu: Gpu,
    parts: Sequence[torch.Tensor],
    entries: Entries,
    cache: GpuCache,
    dtype: CacheDtype,
    batch: GpuBatch,
    gate_bias: torch.Tensor | None = None,
) -> None:
    """A `gate_bias` is added to the second half of each entry, by the token's place in its group."""
    first = parts[0].contiguous()
    second = parts[1].contiguous() if len(parts) > 1 else None
    ratio = None if gate_bias is None else 2 * len(gate_bias) // entries.width
    keywords = pool_arguments(cache, batch) | state_arguments(entries, cache, batch) | writing_arguments(entries, dtype)
    gpu.launch(_store, (len(first),), first, second, gate_bias, **keywords, FIRST_WIDTH=first.shape[1], RATIO=ratio)


def compress(
    gpu: Gpu, x: torch.Tensor, compressor: Compressor, cache: GpuCache, dtype: CacheDtype, batch: GpuBatch
) -> None:
    """Two kernels, since a group's last token reads what its neighbours carry."""
    entries = compressor.entries
    width, window = carry_size(entries.width, entries.tokens_per_entry, overlap=compressor.overlap)
    carry = Entries(compressor.carry, width, window=window)
    store(gpu, [x], carry, cache, FLOAT32, batch, compressor.gate_bias)
    keywords = pool_arguments(cache, batch) | state_arguments(entries, cache, batch) | writing_arguments(entries, dtype)
    keywords |= state_arguments(carry, cache, batch, "carry_") | rotation_arguments(compressor.rotation)
    keywords |= {"RATIO": entries.tokens_per_entry, "WINDOW": window, "TOKENS": _POOLED_TOKENS}
    gpu.launch(_pool_group, (len(x),), compressor.norm, float(compressor.norm_eps), **keywords)


@triton.jit
def _store(
    first: tl.tensor,
    second: tl.tensor,
    gate_bias: tl.tensor,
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
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """first [rows, FIRST_WIDTH] and second [rows, WIDTH - FIRST_WIDTH] to an entry for each row. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, DIM)
    position = tl.load(positions + row)
    if position < 0:
        return
    values = _load_joined(first, second, row, columns < WIDTH, columns, FIRST_WIDTH, WIDTH)
    if gate_bias is not None:
        gates = columns - WIDTH // 2
        values += tl.load(
            gate_bias + position % RATIO * (WIDTH // 2) + gates, mask=(gates >= 0) & (columns < WIDTH), other=0
        )
    table = block_tables + tl.load(table_starts + row)
    body, scales = locate(position, position >= 0, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    write_entry(values, pool, body, scales, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, LARGEST, DIM)


@triton.jit
def _load_joined(
    first: tl.tensor,
    second: tl.tensor,
    row_indices: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    FIRST_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """In float32, from one or two arrays that have WIDTH columns between them, and then zeros."""
    in_first = is_row & (columns < FIRST_WIDTH)
    values = tl.load(first + row_indices * FIRST_WIDTH + columns, mask=in_first, other=0).to(tl.float32)
    if second is not None:
        places = row_indices * (WIDTH - FIRST_WIDTH) + columns - FIRST_WIDTH
        mask = (columns >= FIRST_WIDTH) & (columns < WIDTH)
        values = tl.where(mask, tl.load(second + places, mask=is_row & mask, other=0).to(tl.float32), values)
    return values


@triton.jit
def _pool_group(
    norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pool: tl.tensor,
    page_bytes: tl.tensor,
    table_starts: tl.tensor,
    offset: tl.tensor,
    carry_table_starts: tl.tensor,
    carry_offset: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    PER_BLOCK: tl.constexpr,
    CARRY_PER_BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    BODY: tl.constexpr,
    SCALES: tl.constexpr,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
    FIRST_ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The last WINDOW tokens' carried values and gates to one [WIDTH] entry, as `Compressor` says.

    Grid: (rows,). Only a row that completes a group of RATIO tokens does anything.
    """
    row = tl.program_id(0)
    columns = tl.arange(0, DIM)
    end = tl.load(positions + row) + 1
    if (end == 0) | (end % RATIO != 0):
        return
    VALUES: tl.constexpr = WINDOW // RATIO * WIDTH
    floats = pool.to(tl.pointer_type(tl.float32))
    carry_table = block_tables + tl.load(carry_table_starts + row)
    gate_max = tl.full([DIM], float("-inf"), tl.float32)
    exp_sum = tl.zeros([DIM], tl.float32)
    acc = tl.zeros([DIM], tl.float32)
    for start in range(tl.maximum(end - WINDOW, 0), end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        bodies, _ = locate(tokens, tokens < end, carry_table, carry_offset, page_bytes, CARRY_PER_BLOCK, 8 * VALUES, 0)
        # With overlap, a token's own group takes the second half of what it carries.
        places = (bodies // 4 + tl.where(tokens >= end - RATIO, VALUES - WIDTH, 0))[:, None] + columns[None, :]
        mask = (tokens < end)[:, None] & (columns < WIDTH)[None, :]
        gates = tl.where((tokens < end)[:, None], tl.load(floats + places + VALUES, mask=mask, other=0), float("-inf"))
        next_max = tl.maximum(gate_max, tl.max(gates, 0))
        decay = tl.exp(gate_max - next_max)
        weights = tl.exp(gates - next_max[None, :])
        gate_max = next_max
        exp_sum = exp_sum * decay + tl.sum(weights, 0)
        acc = acc * decay + tl.sum(weights * tl.load(floats + places, mask=mask, other=0), 0)

    entry = acc / exp_sum
    entry *= tl.rsqrt(tl.sum(entry * entry) / WIDTH + eps) * tl.load(norm + columns, mask=columns < WIDTH, other=0)
    is_rotated, partners, cos, sin = rope_terms(
        columns, end - RATIO, frequencies, magnitude, FIRST_ROTATED, PAIRS, ADJACENT
    )
    entry = tl.where(is_rotated, entry * cos + tl.gather(entry, partners, 0) * sin, entry)
    table = block_tables + tl.load(table_starts + row)
    body, scales = locate(end // RATIO - 1, end > 0, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    write_entry(entry, pool, body, scales, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, LARGEST, DIM)
