"""Where grouped-query attention keeps its keys and values.

A block has [kv_heads, 2, tokens, width] codes, so that a head's keys lie together, and then its values. An int8 block
ends with [kv_heads, 2, tokens] float32 scales.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.base import AttentionLayer
from octavo.backends.cache_formats import INT8, CacheDtype
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache, page_offsets
from octavo.backends.gpu.cache_codes import storage_type

_SMALLEST_TILE = 16


def page_arguments(layer: AttentionLayer, cache: GpuCache, dtype: CacheDtype, batch: GpuBatch) -> dict[str, Any]:
    """The keywords that the writing and the reading kernel share."""
    pages = cache.pages(layer.state, storage_type(dtype), batch)
    width, scales = layer.head_dim, None
    if dtype == INT8:
        width += -width % 4
        scales = pages.values[2 * layer.num_kv_heads * pages.block_size * width :].view(torch.float32)
    return {
        "codes": pages.values,
        "scales": scales,
        "page_stride": pages.page_stride,
        "positions": batch.positions,
        "table_starts": pages.table_starts,
        "block_tables": pages.block_tables,
        "BLOCK": pages.block_size,
        "WIDTH": width,
        "HEAD_DIM": layer.head_dim,
        "DIM": max(triton.next_power_of_2(layer.head_dim), _SMALLEST_TILE),
        "FORMAT": dtype.name,
    }


@triton.jit
def key_offsets(
    table: tl.tensor,
    positions: tl.tensor,
    is_wanted: tl.tensor,
    kv_head: tl.tensor,
    page_stride: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of each position's key among the codes, and of its scale. The value's are a block of tokens further on."""
    pages = page_offsets(table, positions // BLOCK, is_wanted, page_stride)
    slots = 2 * kv_head * BLOCK + positions % BLOCK
    return pages + slots * WIDTH, pages // 4 + slots
