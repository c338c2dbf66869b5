"""What layers keep between steps, and where it lives.

The cache is one pool of equal pages. Layers that keep their state for equally long form a group, or several if that
fills the pages better. A sequence has one block table per group, and a block holds a run of tokens for all the group's
layers in one page. Groups may put different numbers of tokens in a block, so that a wide, short-lived state and a
narrow, compressed history fill the same pages. Every kind of state is addressed by position:

    keys and values, or a latent   window=None
    a sliding window               window=its length
    compressed entries             window=None, tokens_per_entry=the ratio
    a compressor's carry           window=the tokens that an open group can still need

A recurrent state sums up all the positions before it, so it can't be paged. After the pages come slots, each of which
holds every recurrent layer's state at one position of one sequence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate


@dataclass(frozen=True)
class LayerState:
    """One thing that a layer keeps. A layer may declare several."""

    entry_bytes: int
    tokens_per_entry: int = 1
    window: int | None = None
    """Position p reads positions p - window + 1 to p. None means the whole history."""


@dataclass(frozen=True)
class RecurrentState:
    """What a recurrent op keeps in a slot, counted in float32 values."""

    values: int
    row_values: int
    """A token's inputs. Those of a draft are kept as a pending row, until it is known whether the state takes it in."""

    def num_bytes(self, max_pending: int) -> int:
        return _round_up(4 * (self.values + max_pending * self.row_values), _ALIGNMENT)


@dataclass(frozen=True)
class SlotLayout:
    """A state's part of slot s starts at byte `CacheLayout.slots_start + s * slot_bytes + offset` of the pool."""

    offsets: tuple[int, ...] = ()
    """One for each `RecurrentState`, in the order of `ModelInfo.recurrent_states`."""
    slot_bytes: int = 0
    """A multiple of 64, as every offset is."""
    max_pending: int = 0
    """The pending rows that each state has room for. Without speculation there are none."""
    count: int = 0

    @property
    def total_bytes(self) -> int:
        return self.count * self.slot_bytes


@dataclass(frozen=True)
class CacheGroup:
    """States that share a block table."""

    block_size: int
    window: int | None = None


@dataclass(frozen=True)
class StatePlace:
    """A state's part of block b of its group starts at byte `b * page_bytes + offset_bytes` of the pool."""

    group: int
    offset_bytes: int


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[StatePlace, ...]
    """One for each `LayerState`, in the order of `ModelInfo.states`."""
    page_bytes: int
    """A multiple of 64, as every offset is."""
    num_blocks: int
    slots: SlotLayout = SlotLayout()

    @property
    def slots_start(self) -> int:
        return self.num_blocks * self.page_bytes

    @property
    def total_bytes(self) -> int:
        return self.slots_start + self.slots.total_bytes

    @property
    def largest_block_size(self) -> int:
        return max(group.block_size for group in self.groups)


_ALIGNMENT = 64
_FULL_ENOUGH = 0.85


@dataclass(frozen=True)
class _Packing:
    """One way to put the states of one window in pages, as groups with the same block size."""

    block_size: int
    groups: list[list[int]]
    """The states of each group, by their numbers."""
    fullness: float
    """Counted only up to `_FULL_ENOUGH`, since more groups cost time in every step."""


def lay_out_cache(states: Sequence[LayerState], block_size: int, num_blocks: int = 0) -> CacheLayout:
    """Cut pages to fit a block of the longest-lived states, which grow with the context, and pack the others in them.

    The largest block is `block_size`, rounded up to keep every entry whole, and the others divide it.
    """
    return replace(_lay_out(tuple(states), block_size), num_blocks=num_blocks)


@lru_cache(16)  # Sizing asks for the same layout many times.
def _lay_out(states: tuple[LayerState, ...], block_size: int) -> CacheLayout:
    if not states:  # Prefixes are still named by their blocks.
        return CacheLayout((CacheGroup(block_size),), (), _ALIGNMENT, 0)
    whole_entries = math.lcm(*(state.tokens_per_entry for state in states))
    largest = _round_up(block_size, whole_entries)
    windows = {state.window: {n: s for n, s in enumerate(states) if s.window == state.window} for state in states}
    history = windows[max(windows, key=lambda window: window or math.inf)]
    widest_entry = max(_part_bytes(state, state.tokens_per_entry) for state in states)

    options = {}
    for size in _block_sizes(history, largest):
        page_bytes = max(widest_entry, sum(_part_bytes(state, size) for state in history.values()))
        packings = [_best_packing(members, largest, page_bytes) for members in windows.values()]
        if any(packing.block_size == largest for packing in packings):
            options[page_bytes] = packings
    page_bytes = max(options, key=lambda page: (min(packing.fullness for packing in options[page]), page))

    groups: list[CacheGroup] = []
    places = {}
    for window, packing in zip(windows, options[page_bytes], strict=True):
        for numbers in packing.groups:
            offset = 0
            for number in numbers:
                places[number] = StatePlace(len(groups), offset)
                offset += _part_bytes(states[number], packing.block_size)
            groups.append(CacheGroup(packing.block_size, window))
    return CacheLayout(tuple(groups), tuple(places[number] for number in range(len(states))), page_bytes, 0)


def lay_out_slots(states: Sequence[RecurrentState], max_pending: int = 0, count: int = 0) -> SlotLayout:
    *offsets, slot_bytes = accumulate((state.num_bytes(max_pending) for state in states), initial=0)
    return SlotLayout(tuple(offsets), slot_bytes, max_pending, count)


def _block_sizes(states: Mapping[int, LayerState], largest: int) -> set[int]:
    divisors = (d for low in range(1, math.isqrt(largest) + 1) if largest % low == 0 for d in (low, largest // low))
    return {size for size in divisors if all(size % state.tokens_per_entry == 0 for state in states.values())}


def _best_packing(states: Mapping[int, LayerState], largest: int, page_bytes: int) -> _Packing:
    packings = (
        _pack(states, size, page_bytes)
        for size in _block_sizes(states, largest)
        if all(_part_bytes(state, size) <= page_bytes for state in states.values())
    )
    return max(packings, key=lambda packing: (packing.fullness, -len(packing.groups), packing.block_size))


def _pack(states: Mapping[int, LayerState], block_size: int, page_bytes: int) -> _Packing:
    groups: list[list[int]] = []
    room = used = 0
    for number, state in states.items():
        part = _part_bytes(state, block_size)
        if part > room:
            groups.append([])
            room = page_bytes
        groups[-1].append(number)
        room = room - part
        used = used + part
    return _Packing(block_size, groups, min(used / (len(groups) * page_bytes), _FULL_ENOUGH))


def _part_bytes(state: LayerState, block_size: int) -> int:
    return _round_up(state.entry_bytes * (block_size // state.tokens_per_entry), _ALIGNMENT)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
