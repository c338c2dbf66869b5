"""LoRA: the adapters on the device, the shrink, which is a kernel, and the expand, which is part of the epilogue.

Rows are not sorted by adapter. A tile visits each slot that occurs in it, and keeps that slot's rows with a select, not
with a factor of 0, so that a NaN in one adapter cannot reach another's rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends.base import LowRank
from octavo.backends.gpu.kernels.pairs import PAIR_NUMBERS, SMALL_BLOCK_M, Pairs, find_tile
from octavo.backends.gpu.kernels.primitives import load_columns
from octavo.backends.gpu.kernels.weights import Weights, alternate_halves
from octavo.backends.gpu.runtime.device import Gpu

LORA_BLOCK = tl.constexpr(16)

_SHRINK_BLOCK_K = 128
_SHRINK_K_PER_SPLIT = 1024
_SHRINK_MAX_SPLIT_K = 8


class Adapters:
    """LoRA's A and B for every slot of every member, at fixed addresses: a captured step sees adapters set later.

    The parts of a fused matrix each bring their own factors, so their LoRA ranks add up.
    """

    def __init__(self, gpu: Gpu, weights: Weights, num_parts: int) -> None:
        assert gpu.max_adapters > 0, "the device was opened with no room for adapters"
        assert not (gpu.is_card and torch.cuda.is_current_stream_capturing()), "a replay would clear the slots"
        self._gpu = gpu
        self._is_gated = weights.is_gated
        lora_capacity = _whole_blocks(num_parts * gpu.max_lora_rank)
        self.lora_ranks = gpu.zeros(weights.members, gpu.max_adapters, dtype=torch.int32)
        """Rounded up to multiples of LORA_BLOCK. Nothing past them is read."""
        self.lora_a = gpu.empty(weights.members, gpu.max_adapters, lora_capacity, weights.K)
        self.lora_b = gpu.empty(weights.members, gpu.max_adapters, weights.N, lora_capacity)

    def set(self, member: int, slot: int, parts: Sequence[LowRank]) -> None:
        """The copies join the stream, so steps that are already queued still see the old adapter."""
        _, num_slots, N, lora_capacity = self.lora_b.shape
        lora_rank = _whole_blocks(sum(len(part.a) for part in parts))
        place = (member, slot - 1)
        assert 1 <= slot <= num_slots and lora_rank <= lora_capacity
        self.lora_ranks[place].fill_(lora_rank)
        if not parts:
            return
        a = np.zeros((lora_rank, self.lora_a.shape[3]), np.float32)
        b = np.zeros((N, lora_rank), np.float32)
        first = 0
        for part in parts:
            a[first : first + len(part.a)] = part.a
            b[part.first_output : part.first_output + len(part.b), first : first + len(part.a)] = part.b
            first += len(part.a)
        self.lora_a[place][:lora_rank] = self._gpu.tensor(a)
        uploaded = self._gpu.tensor(b)
        self.lora_b[place][:, :lora_rank] = alternate_halves(uploaded) if self._is_gated else uploaded


def _whole_blocks(lora_rank: int) -> int:
    return int(lora_rank + -lora_rank % LORA_BLOCK.value)


@dataclass(frozen=True)
class Lora:
    """A product's adapters, and the [rows, 1] slots of its rows."""

    adapters: Adapters
    slots: torch.Tensor


def run_shrink(gpu: Gpu, x: torch.Tensor, pairs: Pairs, lora: Lora | None) -> dict[str, Any]:
    """Multiplies each pair by its adapter's A. Returns the keywords for `expand`."""
    if lora is None:
        return dict.fromkeys(("slots", "lora_ranks", "shrunk", "lora_b", "num_slots", "lora_capacity", "shrunk_splits"))
    adapters = lora.adapters
    _, num_slots, lora_capacity, K = adapters.lora_a.shape
    # A low LoRA rank gives few programs, so K is split too: by its size alone, and never by the batch.
    split_k = min(triton.cdiv(K, _SHRINK_K_PER_SPLIT), _SHRINK_MAX_SPLIT_K)
    shared = {
        "slots": lora.slots.contiguous(),
        "lora_ranks": adapters.lora_ranks,
        "shrunk": gpu.empty(split_k, len(pairs), lora_capacity, dtype=torch.float32),
        "num_slots": num_slots,
        "lora_capacity": lora_capacity,
    }
    grid = pairs.num_tiles(SMALL_BLOCK_M), num_slots * lora_capacity // LORA_BLOCK.value, split_k
    keywords = shared | pairs.arguments(gpu) | {"BLOCK_M": SMALL_BLOCK_M, "BLOCK_K": _SHRINK_BLOCK_K}
    gpu.launch(_shrink, grid, x, adapters.lora_a, K, len(pairs) // len(x), **keywords)
    return shared | {"lora_b": adapters.lora_b, "shrunk_splits": split_k}


@triton.jit(do_not_specialize=["pairs_per_x", "num_slots", *PAIR_NUMBERS])
def _shrink(
    x: tl.tensor,
    lora_a: tl.tensor,
    K: tl.tensor,
    pairs_per_x: tl.tensor,
    slots: tl.tensor,
    lora_ranks: tl.tensor,
    shrunk: tl.tensor,
    num_slots: tl.tensor,
    lora_capacity: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_block_m: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """x [M / pairs_per_x, K] and lora_a [members, slots, lora_capacity, K] to shrunk [split_k, M, lora_capacity].

    Grid: (M tiles, slots * lora_capacity / LORA_BLOCK, split_k).
    """
    member, pairs = find_tile(
        tl.program_id(0), order, tile_members, is_sorted, num_rows, per_row, sorted_block_m, BLOCK_M
    )
    if member < 0:
        return
    index = tl.program_id(1) % num_slots
    first_column = tl.program_id(1) // num_slots * LORA_BLOCK
    is_mine = slots_of(pairs, slots, per_row) == index + 1
    if tl.max(is_mine.to(tl.int32)) == 0:
        return
    adapter = member.to(tl.int64) * num_slots + index
    if first_column >= tl.load(lora_ranks + adapter):
        return

    split = tl.program_id(2)
    columns = first_column + tl.arange(0, LORA_BLOCK)
    k_tiles = (K + (BLOCK_K - 1)) // BLOCK_K
    x_rows = (pairs // pairs_per_x).to(tl.int64)
    acc = tl.zeros([BLOCK_M, LORA_BLOCK], tl.float32)
    for k_tile in range(split, k_tiles, tl.num_programs(2)):
        factors = load_columns(lora_a, adapter * lora_capacity + columns, columns < lora_capacity, K, k_tile, BLOCK_K)
        values = load_columns(x, x_rows, is_mine, K, k_tile, BLOCK_K).to(factors.dtype)
        acc = tl.dot(values, tl.trans(factors), acc, input_precision="ieee")
    places = split.to(tl.int64) * num_rows * per_row + pairs
    tl.store(shrunk + places[:, None] * lora_capacity + columns[None, :], acc, mask=is_mine[:, None])


@triton.jit
def expand(
    acc: tl.tensor,
    member: tl.tensor,
    pairs: tl.tensor,
    pair_slots: tl.tensor,
    columns: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    lora_ranks: tl.tensor,
    shrunk: tl.tensor,
    lora_b: tl.tensor,
    num_slots: tl.tensor,
    lora_capacity: tl.tensor,
    shrunk_splits: tl.tensor,
) -> tl.tensor:
    """Adds to a [BLOCK_M, BLOCK_N] tile each pair's row of `shrunk` times lora_b [members, slots, N, lora_capacity]."""
    for index in range(tl.max(pair_slots)):
        is_mine = pair_slots == index + 1
        adapter = member.to(tl.int64) * num_slots + index
        for step in range(tl.load(lora_ranks + adapter) // LORA_BLOCK * tl.max(is_mine.to(tl.int32))):
            low = tl.zeros([pairs.shape[0], LORA_BLOCK], tl.float32)
            for split in range(shrunk_splits):
                low += load_columns(shrunk, split * M + pairs, is_mine, lora_capacity, step, LORA_BLOCK)
            factors = load_columns(lora_b, adapter * N + columns, columns < N, lora_capacity, step, LORA_BLOCK)
            added = tl.dot(low.to(factors.dtype), tl.trans(factors), acc, input_precision="ieee")
            acc = tl.where(is_mine[:, None], added, acc)
    return acc


@triton.jit
def slots_of(pairs: tl.tensor, slots: tl.tensor, per_row: tl.tensor) -> tl.tensor:
    return tl.load(slots + pairs // per_row, mask=pairs >= 0, other=0).to(tl.int32)
