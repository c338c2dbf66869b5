"""Fits the states that a model declares into pages of one size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from octavo.core.cache_layout import CacheGroup, CacheLayout, LayerState, StatePlace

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
    return CacheLayout(tuple(groups), tuple(places[number] for number in range(len(states))), page_bytes, num_blocks)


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
        room, used = room - part, used + part
    return _Packing(block_size, groups, min(used / (len(groups) * page_bytes), _FULL_ENOUGH))


def _part_bytes(state: LayerState, block_size: int) -> int:
    return _round_up(state.entry_bytes * (block_size // state.tokens_per_entry), _ALIGNMENT)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
