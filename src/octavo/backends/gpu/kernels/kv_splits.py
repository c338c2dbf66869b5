"""Split-KV attention (flash-decoding): which contexts are cut among programs, and how their softmaxes merge.

Attention's work comes in units, each with some (token, head) pairs and a span of keys. A plan, made on the device from
the step's own lengths, finds the shortest chunk for which the pieces of all longer spans fit the launch. So one long
context among many short ones is split, and the grid and the memory still follow from shapes alone. An item is one tile
of pairs over one piece. A split unit leaves partial results in slots, which a second kernel merges in order.

Under --batch-invariant there is a softmax for each segment. Segments sit at absolute positions: sixteen of `UNIT`
tokens, and then eight for each doubling of the context. Of n pieces, piece i has segments i, i + n, and so on. A
program that has a whole span merges its segments itself, in the same order, so the plan changes no bit.

A softmax's state is its largest score `row_max`, the sum `exp_sum` of its weights, and the sum `acc` of its weighted
values. Scores come times log2(e), so that a weight is an `exp2`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.runtime.device import Gpu

UNIT = tl.constexpr(256)
NO_MAX = tl.constexpr(-1e30)
"""The maximum of no scores. It is finite, since the difference of two infinities would be NaN."""

_PAIRS_PER_UNIT = 128
"""Split items may have this many pairs for each multiprocessor: several small tiles, or two large ones."""
_SEGMENTED_SLOTS_PER_UNIT = 1024
_MERGED_VALUES = 1024
_HEADER = tl.constexpr(4)
_SEARCH = tl.constexpr(256)


@dataclass(frozen=True)
class KvSplits:
    """The plan and the slots of one launch of an attention kernel. Each item runs once for each group of heads."""

    tile: int
    max_split_items: int
    plan: torch.Tensor
    """The chunk, the number of items, that of slots in use, and padding; then each unit's end among items and slots."""
    acc: torch.Tensor
    """[slots, groups, value_dim]. A unit's slots are [partial results, pairs]."""
    stats: torch.Tensor
    """[slots, groups, 2]: `row_max` and `exp_sum`."""
    links: torch.Tensor
    """[slots, groups, 3]: the pair of the output; its number of slots if this is its first, else 0; their stride."""

    @classmethod
    def allocate(cls, gpu: Gpu, num_units: int, groups: int, tile: int, value_dim: int) -> "KvSplits":
        items = max(_PAIRS_PER_UNIT // tile, 2) * gpu.target.num_units // groups
        slots = _SEGMENTED_SLOTS_PER_UNIT * gpu.target.num_units // groups if gpu.batch_invariant else items * tile
        return cls(
            tile,
            items,
            gpu.empty(_HEADER.value + 2 * num_units, dtype=torch.int32),
            gpu.empty(slots, groups, value_dim, dtype=torch.float32),
            gpu.empty(slots, groups, 2, dtype=torch.float32),
            gpu.empty(slots, groups, 3, dtype=torch.int32),
        )

    def planning_arguments(self, gpu: Gpu) -> dict[str, Any]:
        """The keywords of a kernel that calls `write_plan`. One program holds all units."""
        num_units = (len(self.plan) - _HEADER.value) // 2
        padded = 1024 if num_units <= 1024 else max(triton.next_power_of_2(num_units), 8192)
        numbers = num_units, self.tile, self.max_split_items, len(self.acc)
        keywords = dict(zip(PLANNING_NUMBERS, numbers, strict=True)) | {"plan": self.plan, "UNITS": padded}
        return keywords | {"SEGMENTED": gpu.batch_invariant, "num_warps": min(padded // 256, 16)}

    def arguments(self, gpu: Gpu) -> dict[str, Any]:
        """The keywords of a kernel that calls `find_item` and `store_partial`."""
        keywords = {"plan": self.plan, "slot_acc": self.acc, "slot_stats": self.stats, "slot_links": self.links}
        return keywords | {"groups": self.acc.shape[1], "SEGMENTED": gpu.batch_invariant}

    def merge(self, gpu: Gpu, sinks: torch.Tensor | None, num_heads: int, out: torch.Tensor) -> None:
        slots, groups, value_dim = self.acc.shape
        dim = triton.next_power_of_2(value_dim)
        sizes = {"VALUE_DIM": value_dim, "DIM": dim, "SLOTS": max(_MERGED_VALUES // dim, 1)}
        arrays = self.plan, self.acc, self.stats, self.links, sinks, out
        programs = gpu.count_splits(1, triton.cdiv(slots * groups, sizes["SLOTS"]))
        gpu.launch(_merge_slots, (programs,), *arrays, groups, num_heads, **sizes)


# Planning

PLANNING_NUMBERS = ["num_units", "tile", "max_split_items", "num_slots"]
"""A planning kernel is not specialised for them."""


@triton.jit
def write_plan(
    num_pairs: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    plan: tl.tensor,
    num_units: tl.tensor,
    tile: tl.tensor,
    max_split_items: tl.tensor,
    num_slots: tl.tensor,
    SEGMENTED: tl.constexpr,
) -> None:
    """Each unit has some pairs, perhaps none, which read keys from `lows`, a multiple of UNIT, to before `highs`."""
    tiles = tl.cdiv(num_pairs, tile)
    spans = tl.where(num_pairs > 0, highs - lows, 0)
    segments = segment_of(lows + spans - 1) - segment_of(lows) + 1
    shift = tl.full([], 7, tl.int32)
    items, slots = tiles * 0, tiles * 0
    is_too_many = shift > 0
    while is_too_many:
        shift += 1
        pieces = (spans - 1 >> shift) + 1
        if SEGMENTED:
            pieces = tl.minimum(pieces, segments)
        # The bounds keep the sums from overflowing.
        items = tl.where(pieces > 1, tl.minimum(tiles * pieces, max_split_items + 1), 0)
        slots = tl.where(pieces > 1, tl.minimum(num_pairs * (segments if SEGMENTED else pieces), num_slots + 1), 0)
        is_too_many = (tl.sum(items) > max_split_items) | (tl.sum(slots) > num_slots)
    items = tl.maximum(items, tiles)
    units = tl.arange(0, tiles.shape[0])
    tl.store(plan, 1 << tl.minimum(shift, 30))
    tl.store(plan + 1, tl.sum(items))
    tl.store(plan + 2, tl.sum(slots))
    tl.store(plan + _HEADER + 2 * units, tl.cumsum(items, 0), mask=units < num_units)
    tl.store(plan + _HEADER + 2 * units + 1, tl.cumsum(slots, 0), mask=units < num_units)


@triton.jit
def count_items(plan: tl.tensor) -> tl.tensor:
    return tl.load(plan + 1)


@triton.jit
def find_item(
    plan: tl.tensor, item: tl.tensor, first_unit: tl.tensor, end_unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The item's unit, which lies in the range; its number in the unit; and the unit's items and first slot."""
    ends = plan + _HEADER
    unit = first_unit
    for start in range(first_unit, end_unit, _SEARCH):
        units = start + tl.arange(0, _SEARCH)
        unit += tl.sum((tl.load(ends + 2 * units, mask=units < end_unit, other=item + 1) <= item).to(tl.int32))
    first_item = tl.load(ends + 2 * unit - 2, mask=unit > 0, other=0)
    first_slot = tl.load(ends + 2 * unit - 1, mask=unit > 0, other=0)
    return unit, item - first_item, tl.load(ends + 2 * unit) - first_item, first_slot


@triton.jit
def piece_of_span(
    plan: tl.tensor, low: tl.tensor, high: tl.tensor, piece: tl.tensor, num_pieces: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a piece of the unit's span begins and ends, if there are no segments."""
    begin = low + piece * tl.load(plan)
    return begin, tl.where(piece == num_pieces - 1, high, begin + tl.load(plan))


@triton.jit
def segment_of(position: tl.tensor) -> tl.tensor:
    """The inverse of `segment_start`. A float's exponent serves as the integer logarithm."""
    units = position // UNIT
    doublings = tl.maximum((units.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127 - 3, 0)
    return 8 * doublings + (units >> doublings)


@triton.jit
def segment_start(segment: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(segment // 8 - 1, 0)
    return ((segment - 8 * doublings) << doublings) * UNIT


# Softmaxes and their merging


@triton.jit
def start_softmax(sinks: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The [heads], [heads] and [heads, DIM] state before any key, which holds the sink if there is one."""
    if sinks is None:
        row_max = tl.full(heads.shape, NO_MAX, tl.float32)
        exp_sum = tl.zeros(heads.shape, tl.float32)
    else:
        row_max = tl.load(sinks + heads) * 1.4426950408889634
        exp_sum = tl.full(heads.shape, 1, tl.float32)
    return row_max, exp_sum, tl.zeros([heads.shape[0], DIM], tl.float32)


@triton.jit
def weigh_scores(
    scores: tl.tensor, scale: tl.tensor, row_max: tl.tensor, exp_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of an online softmax over [rows, keys] scores: their weights, the decay of `acc`, and the new state."""
    next_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    decay = tl.exp2(row_max - next_max)
    weights = tl.exp2(scores * scale - next_max[:, None])
    return weights, decay, next_max, exp_sum * decay + tl.sum(weights, 1)


@triton.jit
def merge_softmax(
    row_max: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_exp_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A piece in which a row sees nothing leaves that row exactly as it was."""
    both = tl.maximum(row_max, next_max)
    old, new = tl.exp2(row_max - both), tl.exp2(next_max - both)
    return both, exp_sum * old + next_exp_sum * new, acc * old[:, None] + next_acc * new[:, None]


@triton.jit
def store_result(
    row_max: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    pairs: tl.tensor,
    num_heads: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Adds the sinks to finished softmaxes, and writes these [n] pairs of out [rows, heads, VALUE_DIM], skipping -1."""
    factors = tl.full(row_max.shape, 1, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + tl.maximum(pairs, 0) % num_heads) * 1.4426950408889634
        both = tl.maximum(row_max, sink)
        factors = tl.exp2(row_max - both)
        exp_sum = exp_sum * factors + tl.exp2(sink - both)
    factors = factors / tl.where(exp_sum == 0, 1, exp_sum)  # A padding row has seen nothing.
    dims = tl.arange(0, acc.shape[1])[None, :]
    places = pairs.to(tl.int64)[:, None] * VALUE_DIM + dims
    tl.store(out + places, acc * factors[:, None], mask=(pairs >= 0)[:, None] & (dims < VALUE_DIM))


@triton.jit
def store_partial(
    row_max: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    pairs: tl.tensor,
    first_slots: tl.tensor,
    num_pairs: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    slot_acc: tl.tensor,
    slot_stats: tl.tensor,
    slot_links: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Leaves result `index` of `count` for these [n] of the unit's `num_pairs` pairs, skipping -1."""
    at = (first_slots + index * num_pairs) * groups + group
    is_pair = pairs >= 0
    dims = tl.arange(0, acc.shape[1])[None, :]
    tl.store(slot_links + 3 * at, pairs, mask=is_pair)
    tl.store(slot_links + 3 * at + 1, tl.where(index == 0, count, 0), mask=is_pair)
    tl.store(slot_links + 3 * at + 2, num_pairs * groups, mask=is_pair)
    tl.store(slot_stats + 2 * at, row_max, mask=is_pair)
    tl.store(slot_stats + 2 * at + 1, exp_sum, mask=is_pair)
    tl.store(slot_acc + at[:, None] * VALUE_DIM + dims, acc, mask=is_pair[:, None] & (dims < VALUE_DIM))


@triton.jit(do_not_specialize=["groups", "num_heads"])
def _merge_slots(
    plan: tl.tensor,
    slot_acc: tl.tensor,
    slot_stats: tl.tensor,
    slot_links: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    num_heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The slots to out [rows, heads, VALUE_DIM]. Grid: (n,). Whichever program finds a pair's first slot merges it."""
    in_use = tl.load(plan + 2) * groups
    dims = tl.arange(0, DIM)[None, :]
    for start in range(tl.program_id(0) * SLOTS, in_use, tl.num_programs(0) * SLOTS):
        at = start + tl.arange(0, SLOTS)
        counts = tl.load(slot_links + 3 * at + 1, mask=at < in_use, other=0)
        pairs = tl.load(slot_links + 3 * at, mask=counts > 0, other=-1)
        strides = tl.load(slot_links + 3 * at + 2, mask=counts > 0, other=0)
        row_max, exp_sum, acc = start_softmax(None, pairs, DIM)
        for index in tl.range(tl.max(counts), num_stages=4):
            own = at + index * strides
            next_max = tl.load(slot_stats + 2 * own, mask=index < counts, other=NO_MAX)
            next_exp_sum = tl.load(slot_stats + 2 * own + 1, mask=index < counts, other=0)
            inside = (index < counts)[:, None] & (dims < VALUE_DIM)
            next_acc = tl.load(slot_acc + own[:, None] * VALUE_DIM + dims, mask=inside, other=0)
            row_max, exp_sum, acc = merge_softmax(row_max, exp_sum, acc, next_max, next_exp_sum, next_acc)
        store_result(row_max, exp_sum, acc, pairs, num_heads, sinks, out, VALUE_DIM)
