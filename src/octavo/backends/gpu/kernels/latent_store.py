"""Writes an entry for each token to a latent cache."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.backends.cache_formats import CacheDtype
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    locate,
    pool_arguments,
    state_arguments,
    write_entry,
    writing_arguments,
)
from octavo.backends.gpu.kernels.primitives import load_joined
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries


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
    values = load_joined(first, second, row, columns < WIDTH, columns, FIRST_WIDTH, WIDTH)
    if gate_bias is not None:
        gates = columns - WIDTH // 2
        values += tl.load(
            gate_bias + position % RATIO * (WIDTH // 2) + gates, mask=(gates >= 0) & (columns < WIDTH), other=0
        )
    table = block_tables + tl.load(table_starts + row)
    body, scales = locate(position, position >= 0, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
    write_entry(values, pool, body, scales, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, LARGEST, DIM)
