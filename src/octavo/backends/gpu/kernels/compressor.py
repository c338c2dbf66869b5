"""The compressor of a latent cache: it writes one entry for each group of tokens that a row completes."""

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import FLOAT32, CacheDtype
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    locate,
    pool_arguments,
    state_arguments,
    write_entry,
    writing_arguments,
)
from octavo.backends.gpu.kernels.latent_store import store
from octavo.backends.gpu.kernels.rows import rope_terms, rotation_arguments
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Compressor, Entries, carry_size

_POOLED_TOKENS = 8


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
