"""The M axis of a product: pairs of a token's row and a member of a stack, in tiles that share a member."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.runtime.device import Gpu

SMALL_BLOCK_M = 16
_BLOCK_MS = (SMALL_BLOCK_M, 32, 64, 128)
PAIR_NUMBERS = ["num_rows", "per_row", "sorted_block_m"]
"""They change with the batch, so kernels are not specialised for them."""


@dataclass(frozen=True)
class Pairs:
    """Row r takes part in the `per_row` pairs from `r * per_row` on, and pair p gives row p of the result.

    A dense product has one pair a row, a grouped one a pair for each group, and experts a pair for each route.
    """

    num_rows: int
    per_row: int
    block_m: int
    """The most pairs in a tile of `_matmul`. The other kernels take tiles of `SMALL_BLOCK_M`."""
    order: torch.Tensor | None = None
    """If pairs are sorted by expert, [tiles, block_m]: each tile's pairs, padded with -1."""
    tile_members: torch.Tensor | None = None
    """With `order`, [tiles]: each tile's expert, or -1 if the tile is not needed."""

    @classmethod
    def in_groups(cls, num_rows: int, groups: int) -> "Pairs":
        return cls(num_rows, groups, choose_block_m(num_rows))

    def __len__(self) -> int:
        return self.num_rows * self.per_row

    def num_tiles(self, block_m: int) -> int:
        if self.order is None:
            return self.per_row * -(-self.num_rows // block_m)
        return self.order.numel() // block_m

    def arguments(self, gpu: Gpu) -> dict[str, Any]:
        """The keywords of a kernel that calls `find_tile`."""
        return {
            "order": or_placeholder(gpu, self.order, torch.int32),
            "tile_members": or_placeholder(gpu, self.tile_members, torch.int32),
            "is_sorted": self.order is not None,
            "num_rows": self.num_rows,
            "per_row": self.per_row,
            "sorted_block_m": self.block_m,
        }


def choose_block_m(pairs_per_member: float) -> int:
    """The least that takes a member's pairs in one tile, so that its weights are read and converted once."""
    return next((block_m for block_m in _BLOCK_MS if block_m >= pairs_per_member), _BLOCK_MS[-1])


def choose_expert_block_m(num_pairs: int, num_experts: int) -> int:
    """`num_experts` are those of all ranks. An expert's count scatters about the mean by about its root."""
    mean = num_pairs / num_experts
    return choose_block_m(mean + math.sqrt(mean))


def or_placeholder(gpu: Gpu, tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """For an argument that is read only if a flag says so. None would make Triton build another binary."""
    return gpu.empty(1, dtype=dtype) if tensor is None else tensor


@triton.jit
def find_tile(
    m_tile: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_block_m: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's member and its [BLOCK_M] pairs, padded with -1. If the member is negative, the pairs may be anything."""
    if is_sorted:
        member = tl.load(tile_members + m_tile * BLOCK_M // sorted_block_m)
        pairs = tl.load(order + m_tile * BLOCK_M + tl.arange(0, BLOCK_M))
        # A tile that is lower than the sorted ones may hold only their padding.
        member = tl.where(tl.load(order + m_tile * BLOCK_M) < 0, -1, member)
    else:
        tiles_per_member = (num_rows + (BLOCK_M - 1)) // BLOCK_M
        member = m_tile // tiles_per_member
        rows = m_tile % tiles_per_member * BLOCK_M + tl.arange(0, BLOCK_M)
        pairs = tl.where(rows < num_rows, rows * per_row + member, -1)
    return member, pairs
