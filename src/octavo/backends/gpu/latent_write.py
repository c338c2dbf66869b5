"""Writing entries: one for each token, or one for each group that a token finishes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import FLOAT32, CacheDtype
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.entries import locate, pool_arguments, state_arguments, write_entry, writing_arguments
from octavo.backends.gpu.latent_rows import rotation_arguments, turn
from octavo.backends.latent import Compressor, Entries, carry_size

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
    first, second = parts[0].contiguous(), parts[1].contiguous() if len(parts) > 1 else None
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
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    position = tl.load(positions + row)
    if position < 0:
        return
    values = load_side_by_side(first, second, row, columns < WIDTH, columns, FIRST_WIDTH, WIDTH)
    if gate_bias is not None:
        gates = columns - WIDTH // 2
        values += tl.load(
            gate_bias + position % RATIO * (WIDTH // 2) + gates, mask=(gates >= 0) & (columns < WIDTH), other=0
        )
    table = block_tables + tl.load(table_starts + row)
    body, scales = locate(position, position >= 0, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    write_entry(values, pool, body, scales, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, LARGEST, DIM)


@triton.jit
def load_side_by_side(
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    FIRST_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """In float32, from one or two arrays that have WIDTH columns between them, and then zeros."""
    values = tl.load(first + rows * FIRST_WIDTH + columns, mask=is_row & (columns < FIRST_WIDTH), other=0).to(
        tl.float32
    )
    if second is not None:
        places, mask = (
            rows * (WIDTH - FIRST_WIDTH) + columns - FIRST_WIDTH,
            (columns >= FIRST_WIDTH) & (columns < WIDTH),
        )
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
    FIRST_TURNED: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, DIM)
    end = tl.load(positions + row) + 1
    if (end == 0) | (end % RATIO != 0):
        return
    VALUES: tl.constexpr = WINDOW // RATIO * WIDTH
    floats, carry_table = pool.to(tl.pointer_type(tl.float32)), block_tables + tl.load(carry_table_starts + row)
    peak, total, sums = (
        tl.full([DIM], float("-inf"), tl.float32),
        tl.zeros([DIM], tl.float32),
        tl.zeros([DIM], tl.float32),
    )
    for start in range(tl.maximum(end - WINDOW, 0), end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        bodies, _ = locate(tokens, tokens < end, carry_table, carry_offset, page_bytes, CARRY_PER_BLOCK, 8 * VALUES, 0)
        # With overlap, a token's own group takes the second half of what it carries.
        places = (bodies // 4 + tl.where(tokens >= end - RATIO, VALUES - WIDTH, 0))[:, None] + columns[None, :]
        mask = (tokens < end)[:, None] & (columns < WIDTH)[None, :]
        gates = tl.where((tokens < end)[:, None], tl.load(floats + places + VALUES, mask=mask, other=0), float("-inf"))
        next_peak = tl.maximum(peak, tl.max(gates, 0))
        kept, weights, peak = tl.exp(peak - next_peak), tl.exp(gates - next_peak[None, :]), next_peak
        total = total * kept + tl.sum(weights, 0)
        sums = sums * kept + tl.sum(weights * tl.load(floats + places, mask=mask, other=0), 0)

    entry = sums / total
    entry *= tl.rsqrt(tl.sum(entry * entry) / WIDTH + eps) * tl.load(norm + columns, mask=columns < WIDTH, other=0)
    is_turned, partners, own, other = turn(columns, end - RATIO, frequencies, magnitude, FIRST_TURNED, PAIRS, ADJACENT)
    entry = tl.where(is_turned, entry * own + tl.gather(entry, partners, 0) * other, entry)
    table = block_tables + tl.load(table_starts + row)
    body, scales = locate(end // RATIO - 1, end > 0, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    write_entry(entry, pool, body, scales, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, LARGEST, DIM)
