"""Which row meets which member of a stack.

Every product is a list of such pairs. Row r takes part in pairs `r * per_row` onward, and pair p gives row p of the
result. A dense product has one pair a row, a grouped one a pair for each group, and experts a pair for each route.
Kernels take tiles of pairs that share a member, so one kernel serves all three.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu

PAIR_NUMBERS = ["num_rows", "per_row", "sorted_height"]
"""For `do_not_specialize`."""
LOW_TILE = 16

_SCAN = 1024


@dataclass(frozen=True)
class Pairs:
    num_rows: int
    per_row: int
    height: int
    """The pairs in a tile of the main product. Other kernels may take tiles of `LOW_TILE`."""
    order: torch.Tensor | None = None
    """If pairs are sorted by expert, [tiles, height]: each tile's pairs, padded with -1."""
    tile_members: torch.Tensor | None = None
    """With `order`, [tiles]: each tile's expert, or -1 if the tile is not needed."""

    def __len__(self) -> int:
        return self.num_rows * self.per_row

    def num_tiles(self, height: int) -> int:
        if self.order is None:
            return self.per_row * -(-self.num_rows // height)
        return self.order.numel() // height

    def arguments(self, gpu: Gpu) -> dict[str, Any]:
        """The keywords of a kernel that calls `find_tile`."""
        return {
            "order": or_unread(gpu, self.order, torch.int32),
            "tile_members": or_unread(gpu, self.tile_members, torch.int32),
            "is_sorted": self.order is not None,
            "num_rows": self.num_rows,
            "per_row": self.per_row,
            "sorted_height": self.height,
        }


def or_unread(gpu: Gpu, tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """For an argument that a flag guards: None would make Triton build another binary."""
    return gpu.empty(1, dtype=dtype) if tensor is None else tensor


def in_groups(num_rows: int, groups: int) -> Pairs:
    return Pairs(num_rows, groups, _tile_height(num_rows))


def by_expert(gpu: Gpu, routes: torch.Tensor, first_expert: int, num_experts: int) -> Pairs:
    """Sort the routes that lead to these experts. There is room for the worst case, so no count reaches the host."""
    num_rows, per_row = len(routes), routes.shape[1] // 2
    num_pairs = num_rows * per_row
    height = _tile_height(num_pairs // num_experts)
    num_tiles = (num_pairs + min(num_experts, num_pairs) * (height - 1)) // height
    counts = gpu.empty(num_experts, dtype=torch.int32)
    order, members = gpu.empty(num_tiles, height, dtype=torch.int32), gpu.empty(num_tiles, dtype=torch.int32)
    if num_pairs:
        shared = routes, counts, num_pairs, per_row, first_expert
        gpu.launch(_count_pairs, (num_experts,), *shared, SCAN=_SCAN)
        gpu.launch(_sort_pairs, (num_experts,), *shared, order, members, num_tiles, height, SCAN=_SCAN)
    return Pairs(num_rows, per_row, height, order, members)


def _tile_height(pairs_per_member: int) -> int:
    return LOW_TILE if pairs_per_member <= 32 else 64 if pairs_per_member <= 192 else 128


@triton.jit
def find_tile(
    tile: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_height: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's member and its pairs, padded with -1. If the member is negative, the pairs may be anything."""
    if is_sorted:
        member = tl.load(tile_members + tile * HEIGHT // sorted_height)
        pairs = tl.load(order + tile * HEIGHT + tl.arange(0, HEIGHT))
    else:
        tiles_per_member = (num_rows + (HEIGHT - 1)) // HEIGHT
        member = tile // tiles_per_member
        rows = tile % tiles_per_member * HEIGHT + tl.arange(0, HEIGHT)
        pairs = tl.where(rows < num_rows, rows * per_row + member, -1)
    return member, pairs


@triton.jit
def _leads_to(
    expert: tl.tensor, routes: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, per_row: tl.tensor
) -> tl.tensor:
    ids = tl.load(routes + pairs // per_row * per_row + pairs, mask=pairs < num_pairs, other=-1)
    return (ids.to(tl.int32) == expert).to(tl.int32)


@triton.jit(do_not_specialize=["num_pairs", "per_row", "first_expert"])
def _count_pairs(
    routes: tl.tensor,
    counts: tl.tensor,
    num_pairs: tl.tensor,
    per_row: tl.tensor,
    first_expert: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    member, found = tl.program_id(0), tl.zeros([SCAN], tl.int32)
    for start in range(0, num_pairs, SCAN):
        found += _leads_to(first_expert + member, routes, start + tl.arange(0, SCAN), num_pairs, per_row)
    tl.store(counts + member, tl.sum(found))


@triton.jit(do_not_specialize=["num_pairs", "per_row", "first_expert", "num_tiles", "height"])
def _sort_pairs(
    routes: tl.tensor,
    counts: tl.tensor,
    num_pairs: tl.tensor,
    per_row: tl.tensor,
    first_expert: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    num_tiles: tl.tensor,
    height: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    """A program fills one expert's tiles, and the last also marks the spare ones. No place is written twice."""
    member, lanes = tl.program_id(0), tl.arange(0, SCAN)
    first_tile = 0
    for start in range(0, member, SCAN):
        earlier = tl.load(counts + start + lanes, mask=start + lanes < member, other=0)
        first_tile += tl.sum((earlier + height - 1) // height)
    count = tl.load(counts + member)
    end_tile = first_tile + (count + height - 1) // height
    marked = tl.where(member == tl.num_programs(0) - 1, num_tiles, end_tile)
    for start in range(first_tile, marked, SCAN):
        tl.store(
            tile_members + start + lanes, tl.where(start + lanes < end_tile, member, -1), mask=start + lanes < marked
        )
    if count > 0:
        place = first_tile * height
        for start in range(0, num_pairs, SCAN):
            is_mine = _leads_to(first_expert + member, routes, start + lanes, num_pairs, per_row)
            tl.store(order + place + tl.cumsum(is_mine, 0) - 1, start + lanes, mask=is_mine > 0)
            place += tl.sum(is_mine)
        tl.store(order + place + lanes, -1, mask=place + lanes < end_tile * height)
