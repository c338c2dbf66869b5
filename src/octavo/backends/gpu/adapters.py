"""LoRA. A matrix has room for every slot at fixed addresses, so a captured step sees adapters that are set later.

Rows are not sorted by adapter. A tile of pairs visits each slot that it holds, and keeps that slot's rows by selection,
so no adapter's values can reach another's rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends.base import LowRank
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.pairs import LOW_TILE, PAIR_NUMBERS, Pairs, find_tile
from octavo.backends.gpu.weights import Weights, alternate_halves
from octavo.backends.gpu.widening import load_columns

RANK_TILE = tl.constexpr(16)
_DEPTH, _INPUTS_PER_SPLIT, _MAX_SPLITS = 128, 1024, 8


class Adapters:
    """The factors of every slot of every member. A matrix's parts each bring their own ranks, which add up."""

    def __init__(self, gpu: Gpu, weights: Weights, num_parts: int) -> None:
        assert gpu.max_adapters > 0, "the device was opened with no room for adapters"
        assert not (gpu.is_card and torch.cuda.is_current_stream_capturing()), "a replay would clear the slots"
        self._gpu, self._is_gated = gpu, weights.is_gated
        room = _whole_tiles(num_parts * gpu.max_adapter_rank)
        self.ranks = gpu.zeros(weights.members, gpu.max_adapters, dtype=torch.int32)
        """Rounded up to whole tiles. Nothing past them is read."""
        self.a = gpu.empty(weights.members, gpu.max_adapters, room, weights.inputs)
        self.b = gpu.empty(weights.members, gpu.max_adapters, weights.outputs, room)

    def set(self, member: int, slot: int, parts: Sequence[LowRank]) -> None:
        """The copies join the stream, so steps that are already queued still see the old adapter."""
        _, num_slots, outputs, room = self.b.shape
        rank, place = _whole_tiles(sum(len(part.a) for part in parts)), (member, slot - 1)
        assert 1 <= slot <= num_slots and rank <= room
        self.ranks[place].fill_(rank)
        if not parts:
            return
        a, b, first = np.zeros((rank, self.a.shape[3]), np.float32), np.zeros((outputs, rank), np.float32), 0
        for part in parts:
            a[first : first + len(part.a)] = part.a
            b[part.first_output : part.first_output + len(part.b), first : first + len(part.a)] = part.b
            first += len(part.a)
        self.a[place][:rank] = self._gpu.tensor(a)
        self.b[place][:, :rank] = alternate_halves(self._gpu.tensor(b)) if self._is_gated else self._gpu.tensor(b)


@dataclass(frozen=True)
class Slotted:
    """A product's adapters, and the [rows, 1] slots of its rows."""

    adapters: Adapters
    slots: torch.Tensor


def shrink(gpu: Gpu, x: torch.Tensor, pairs: Pairs, slotted: Slotted | None) -> dict[str, Any]:
    """Multiply each pair by its adapter's A. Returns the keywords of a kernel that calls `expand`."""
    if slotted is None:
        return dict.fromkeys(("slots", "ranks", "shrunk", "b", "num_slots", "room", "shrunk_splits"))
    adapters = slotted.adapters
    _, num_slots, room, inputs = adapters.a.shape
    # A few ranks give few programs, so the inputs are split too: by the matrix's width, and never by the batch.
    splits = min(triton.cdiv(inputs, _INPUTS_PER_SPLIT), _MAX_SPLITS)
    shared = {
        "slots": slotted.slots.contiguous(),
        "ranks": adapters.ranks,
        "shrunk": gpu.empty(splits, len(pairs), room, dtype=torch.float32),
        "num_slots": num_slots,
        "room": room,
    }
    grid = pairs.num_tiles(LOW_TILE), num_slots * room // RANK_TILE.value, splits
    keywords = shared | pairs.arguments(gpu) | {"HEIGHT": LOW_TILE, "DEPTH": _DEPTH}
    gpu.launch(_shrink, grid, x, adapters.a, inputs, len(pairs) // len(x), **keywords)
    return shared | {"b": adapters.b, "shrunk_splits": splits}


def _whole_tiles(rank: int) -> int:
    return int(rank + -rank % RANK_TILE.value)


@triton.jit
def slots_of(pairs: tl.tensor, slots: tl.tensor, per_row: tl.tensor) -> tl.tensor:
    return tl.load(slots + pairs // per_row, mask=pairs >= 0, other=0).to(tl.int32)


@triton.jit(do_not_specialize=["pairs_per_x", "num_slots", *PAIR_NUMBERS])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    inputs: tl.tensor,
    pairs_per_x: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    shrunk: tl.tensor,
    num_slots: tl.tensor,
    room: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_height: tl.tensor,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    member, pairs = find_tile(
        tl.program_id(0), order, tile_members, is_sorted, num_rows, per_row, sorted_height, HEIGHT
    )
    if member < 0:
        return
    index, first_rank = tl.program_id(1) % num_slots, tl.program_id(1) // num_slots * RANK_TILE
    is_mine = slots_of(pairs, slots, per_row) == index + 1
    if tl.max(is_mine.to(tl.int32)) == 0:
        return
    adapter = member.to(tl.int64) * num_slots + index
    if first_rank >= tl.load(ranks + adapter):
        return

    split, own_ranks = tl.program_id(2), first_rank + tl.arange(0, RANK_TILE)
    num_steps = (inputs + (DEPTH - 1)) // DEPTH
    x_rows = (pairs // pairs_per_x).to(tl.int64)
    total = tl.zeros([HEIGHT, RANK_TILE], tl.float32)
    for step in range(split, num_steps, tl.num_programs(2)):
        factors = load_columns(a, adapter * room + own_ranks, own_ranks < room, inputs, step, DEPTH)
        values = load_columns(x, x_rows, is_mine, inputs, step, DEPTH).to(factors.dtype)
        total = tl.dot(values, tl.trans(factors), total, input_precision="ieee")
    places = split.to(tl.int64) * num_rows * per_row + pairs
    tl.store(shrunk + places[:, None] * room + own_ranks[None, :], total, mask=is_mine[:, None])


@triton.jit
def expand(
    total: tl.tensor,
    member: tl.tensor,
    pairs: tl.tensor,
    pair_slots: tl.tensor,
    columns: tl.tensor,
    num_pairs: tl.tensor,
    outputs: tl.tensor,
    ranks: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    num_slots: tl.tensor,
    room: tl.tensor,
    shrunk_splits: tl.tensor,
) -> tl.tensor:
    """Add to a [pairs, columns] tile what `shrink` left for each pair, times its adapter's B."""
    for index in range(tl.max(pair_slots)):
        is_mine, adapter = pair_slots == index + 1, member.to(tl.int64) * num_slots + index
        for step in range(tl.load(ranks + adapter) // RANK_TILE * tl.max(is_mine.to(tl.int32))):
            low = tl.zeros([pairs.shape[0], RANK_TILE], tl.float32)
            for split in range(shrunk_splits):
                low += load_columns(shrunk, split * num_pairs + pairs, is_mine, room, step, RANK_TILE)
            factors = load_columns(b, adapter * outputs + columns, columns < outputs, room, step, RANK_TILE)
            added = tl.dot(low.to(factors.dtype), tl.trans(factors), total, input_precision="ieee")
            total = tl.where(is_mine[:, None], added, total)
    return total
