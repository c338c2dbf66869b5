"""The pool of cache pages, and how a kernel finds an entry in it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.batch import GpuBatch
from octavo.core.cache_layout import CacheLayout


@dataclass(frozen=True)
class StatePages:
    """One layer's state in one step. How a block's part is laid out is the business of the op that owns the state."""

    values: torch.Tensor
    """Flat, beginning at the state's part of block 0."""
    page_stride: int
    """In values."""
    block_size: int
    """In tokens."""
    table_starts: torch.Tensor
    block_tables: torch.Tensor


@dataclass
class GpuCache:
    pool: torch.Tensor
    """Flat bytes. It is replaced once, when a profiling run has shown how large it may be."""
    layout: CacheLayout

    def pages(self, state: int, dtype: torch.dtype, batch: GpuBatch) -> StatePages:
        place = self.layout.places[state]
        return StatePages(
            values=self.pool[place.offset_bytes :].view(dtype),
            page_stride=self.layout.page_bytes // dtype.itemsize,
            block_size=self.layout.groups[place.group].block_size,
            table_starts=batch.table_starts[place.group],
            block_tables=batch.block_tables,
        )


@triton.jit
def page_offsets(table: tl.tensor, places: tl.tensor, is_wanted: tl.tensor, page_stride: tl.tensor) -> tl.tensor:
    """Where the blocks at `places` of one sequence's table begin. Places out of reach may hold anything: mask them."""
    return tl.load(table + places, mask=is_wanted, other=0).to(tl.int64) * page_stride
