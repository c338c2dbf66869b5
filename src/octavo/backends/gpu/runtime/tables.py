"""Block tables that stay on the device from step to step, so that a decoding step sends only the blocks that it adds.

Each table has a run in one flat pool, with room to grow. Runs are never freed one by one: once the pool is used up, it
starts again with the tables of the step at hand. Work is queued on one stream, so earlier steps have read theirs first.
"""

from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np
import torch

from octavo.backends.base import Batch, Ints
from octavo.backends.gpu.runtime.device import Gpu

POOL_INTS = 1 << 22
_LEAST_ROOM = 32


class _Run:
    __slots__ = ("num_sent", "room", "start", "table")

    def __init__(self, table: Sequence[int], start: int, room: int) -> None:
        self.table = table
        """Held, so that no other list can get the `id` that serves as the key."""
        self.start = start
        self.room = room
        self.num_sent = 0


_NO_RUN = _Run([0], 0, -1)
"""It is out of date, and too small for any table."""


class TablePool:
    def __init__(self, gpu: Gpu, num_ints: int = POOL_INTS) -> None:
        self.entries = gpu.zeros(num_ints, dtype=torch.int32)
        """Graphs hold its address."""
        self._size = num_ints
        self._runs: dict[int, _Run] = {}
        self._used = 0
        self._last_listed: object = None
        self._last_starts: Ints = np.empty((0, 0), np.int32)
        """[sequences, groups], for the last `listed_tables` that were placed."""

    def place(self, batch: Batch) -> tuple[Ints, Ints] | None:
        """Where the tables begin, as [groups, sequences], and the [2, changes] places and blocks that must be written.

        None if the pool is too small for this batch alone.
        """
        for _ in range(2):
            placed = self._place_array(batch.block_tables) if batch.listed_tables is None else self._place_lists(batch)
            if self._used <= self._size:
                return placed
            self.clear()
        return None

    def has_room_for(self, batch: Batch) -> bool:
        """If so, `place` succeeds."""
        if batch.listed_tables is None:
            return batch.block_tables.size <= self._size
        return sum(map(_room_for, chain.from_iterable(batch.listed_tables))) <= self._size

    def clear(self) -> None:
        self._runs = {}
        self._used = 0
        self._last_listed = None

    def _place_lists(self, batch: Batch) -> tuple[Ints, Ints]:
        assert batch.listed_tables is not None
        listed, groups, repeated = batch.listed_tables, len(batch.block_tables), batch.repeated
        starts = np.empty((len(listed), groups), np.int32)
        if repeated is not None and repeated.listed_tables is self._last_listed:
            starts[: len(repeated.places)] = self._last_starts.take(repeated.places, 0)
            unknown = [*repeated.grown, *range(len(repeated.places), len(listed))]
        else:
            unknown = list(range(len(listed)))
        by_list, tables = self._runs, [table for index in unknown for table in listed[index]]
        runs = list(map(by_list.get, map(id, tables), repeat(_NO_RUN)))
        places: list[int] = []
        blocks: list[int] = []
        for index in [index for index, run in enumerate(runs) if run.num_sent != len(run.table)]:
            table = tables[index]
            if len(table) > (run := by_list.get(id(table), _NO_RUN)).room:
                run = by_list[id(table)] = _Run(table, self._used, _room_for(table))
                self._used += run.room
            places += range(run.start + run.num_sent, run.start + len(table))
            blocks += table[run.num_sent :]
            run.num_sent = len(table)
            runs[index] = run
        starts.put([index * groups + group for index in unknown for group in range(groups)], [r.start for r in runs])
        self._last_listed, self._last_starts = listed, starts
        return starts.T, np.array([places, blocks], np.int32)

    def _place_array(self, tables: Ints) -> tuple[Ints, Ints]:
        first = self._used
        self._used += tables.size
        places = np.arange(first, self._used, dtype=np.int32)
        return first + starts_in_array(tables), np.stack([places, tables.reshape(-1)])


def _room_for(table: Sequence[int]) -> int:
    return len(table) + max(len(table) // 4, _LEAST_ROOM)


def starts_in_array(tables: Ints) -> Ints:
    """[groups, sequences]: where each of the [groups, sequences, blocks] tables begins, once they are flattened."""
    groups, sequences, width = tables.shape
    return np.multiply(np.arange(groups * sequences).reshape(groups, sequences), width).astype(np.int32)
