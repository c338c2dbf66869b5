"""Lays a plan's chunks out as one batch, with the tokens that they await from a step that may still be running."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.backends.base import NO_SLOT, Batch, Ints, SlotAccess, dense_tables
from octavo.core.plan import Chunk, StepResult


def build_batch(chunks: Sequence[Chunk], *, lists_tables: bool = False) -> Batch:
    """Its outputs are each sampling chunk's last row and its drafts' rows, and then the rows to score or pool.

    Token 0 stands in for an awaited one that is not known yet. `lists_tables` is for an accelerator.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    row_starts = [0]
    sampling_rows: list[int] = []
    scoring_rows: list[int] = []
    typed_rows: list[slice] = []
    tables = [chunk.block_tables for chunk in chunks]
    for chunk in chunks:
        if chunk.end - chunk.start == 1 and chunk.samples and not (chunk.drafts or chunk.scored):  # As most are.
            row, position = len(token_ids), chunk.start
            token_ids.append(chunk.token_ids[position] if position < len(chunk.token_ids) else 0)
            positions.append(position)
            sampling_rows.append(row)
            row_starts.append(row + 1)
            continue
        if chunk.scored:
            shift = len(token_ids) - chunk.start - 1
            scoring_rows += range(chunk.scored.start + shift, chunk.scored.stop + shift)
        if (order := chunk.pooling) is not None:
            shift = len(token_ids) - chunk.start
            scoring_rows += range(order.positions.start + shift, order.positions.stop + shift)
            if (second := order.rule.second_text) is not None:
                typed_rows.append(slice(max(second, chunk.start) + shift, chunk.end + shift))
        token_ids += chunk.token_ids[chunk.start : chunk.end]
        token_ids += [0] * (chunk.end - len(chunk.token_ids))
        if chunk.samples:
            sampling_rows += range(len(token_ids) - 1, len(token_ids) + len(chunk.drafts))
            token_ids += chunk.drafts
        positions += range(chunk.start, chunk.start + chunk.num_rows)
        row_starts.append(len(token_ids))
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        block_tables=np.empty((len(tables[0]), len(tables), 0), np.int32) if lists_tables else dense_tables(tables),
        listed_tables=tables if lists_tables else None,
        output_rows=np.array(sampling_rows + scoring_rows, np.int32),
        token_type_ids=_token_types(len(token_ids), typed_rows) if typed_rows else None,
        slot_access=None if chunks[0].state_route is None else _slot_access(chunks, row_starts),
    )


def _token_types(num_rows: int, typed_rows: Sequence[slice]) -> Ints:
    types = np.zeros(num_rows, np.int32)
    for rows in typed_rows:
        types[rows] = 1
    return types


def _slot_access(chunks: Sequence[Chunk], row_starts: Sequence[int]) -> SlotAccess:
    sources, num_pending = np.empty((2, len(chunks)), np.int32)
    saves, pending_slots, pending_indices = np.full((3, row_starts[-1]), NO_SLOT, np.int32)
    for index, chunk in enumerate(chunks):
        assert chunk.state_route is not None
        source, first_index, chunk_saves = chunk.state_route
        sources[index] = slot = NO_SLOT if source is None else source
        num_pending[index] = first_index
        first, stop = row_starts[index : index + 2]
        for position, slot in chunk_saves:
            first = row_starts[index] + position - chunk.start
            saves[first - 1] = slot
            first_index = 0
        if first < stop:
            pending_slots[first:stop] = slot
            pending_indices[first:stop] = range(first_index, first_index + stop - first)
    return SlotAccess(sources, num_pending, saves, pending_slots, pending_indices)


def fill_in(chunks: Sequence[Chunk], previous: StepResult) -> list[Chunk]:
    """With each awaited token in its place."""

    def fill(chunk: Chunk, place: int) -> Chunk:
        # A chunk that drew no token has failed, and this chunk's result will be dropped.
        entry = previous.entries[place]
        token_id = max(entry, 0) if isinstance(entry, int) else entry.token_id or 0
        return replace(chunk, token_ids=Continued(chunk.token_ids, chunk.end - 1, [token_id]))

    return [chunk if chunk.awaited is None else fill(chunk, chunk.awaited) for chunk in chunks]


class Continued(Sequence[int]):
    """The first `num_known` of a sequence's tokens and then some more, without the cost of a copy in every step."""

    __slots__ = ("known", "more", "num_known")

    def __init__(self, known: Sequence[int], num_known: int, more: list[int]) -> None:
        self.known = known
        self.num_known = num_known
        self.more = more

    def __len__(self) -> int:
        return self.num_known + len(self.more)

    def __getitem__(self, index: Any) -> Any:
        places, edge = range(len(self))[index], self.num_known
        if isinstance(places, int):
            return self.known[places] if places < edge else self.more[places - edge]
        assert places.step == 1
        more = self.more[max(places.start - edge, 0) : max(places.stop - edge, 0)]
        return [*self.known[places.start : min(places.stop, edge)], *more]
