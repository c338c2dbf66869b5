"""Block tables that stay on the device from step to step, so that a decoding step sends only the blocks that it adds.

Each table has a run in one flat pool, with room to grow. Runs are never freed one by one: once the pool is used up, it
starts again with the tables of the step at hand. Work is queued on one stream, so earlier steps have read theirs first.
"""

from collections.abc import Sequence

import numpy as np
import torch

from octavo.backends.base import Batch, Ints
from octavo.backends.gpu.runtime.device import Gpu

POOL_INTS = 1 << 22
_LEAST_ROOM = 32


class _Run:
    __slots__ = ("num_sent", "room", "start", "table")

    def __init__(self, table: Sequence[int], start: int) -> None:
        self.table = table
        """Held, so that no other list can get the `id` that serves as the key."""
        self.start = start
        self.room = len(table) + max(len(table) // 4, _LEAST_ROOM)
        self.num_sent = 0


class TablePool:
    def __init__(self, gpu: Gpu, num_ints: int = POOL_INTS) -> None:
        self.entries = gpu.zeros(num_ints, dtype=torch.int32)
        """Graphs hold its address."""
        self._size = num_ints
        self._runs: dict[int, _Run] = {}
        self._used = 0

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

    def clear(self) -> None:
        self._runs = {}
        self._used = 0

    def _place_lists(self, batch: Batch) -> tuple[Ints, Ints]:
        assert batch.listed_tables is not None
        runs = self._runs
        starts: list[int] = []
        places: list[int] = []
        blocks: list[int] = []
        for tables in batch.listed_tables:
            for table in tables:
                run = runs.get(id(table))
                if run is None or run.num_sent != len(table):
                    if run is None or len(table) > run.room:
                        run = runs[id(table)] = _Run(table, self._used)
                        self._used += run.room
                    places += range(run.start + run.num_sent, run.start + len(table))
                    blocks += table[run.num_sent :]
                    run.num_sent = len(table)
                starts.append(run.start)
        groups, sequences, _ = batch.block_tables.shape
        return np.array(starts, np.int32).reshape(sequences, groups).T, np.array([places, blocks], np.int32)

    def _place_array(self, tables: Ints) -> tuple[Ints, Ints]:
        first = self._used
        self._used += tables.size
        places = np.arange(first, self._used, dtype=np.int32)
        return first + starts_in_array(tables), np.stack([places, tables.reshape(-1)])


def starts_in_array(tables: Ints) -> Ints:
    """[groups, sequences]: where each of the [groups, sequences, blocks] tables begins, once they are flattened."""
    groups, sequences, width = tables.shape
    return np.arange(groups * sequences, dtype=np.int32).reshape(groups, sequences) * width
