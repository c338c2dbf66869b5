"""Lays a plan's chunks out as one batch, with the tokens that they await from a step that may still be running."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from octavo.backends.base import NO_SLOT, Batch, Ints, Repeated, SlotAccess, dense_tables
from octavo.core.plan import Chunk, StepResult, as_result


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


def repeat_rows(previous: Batch, repeated: list[int], grown: Sequence[int], rest: Batch | None) -> Batch:
    """For an accelerator: a row for each sequence at these places in the previous batch, and then the `rest`."""
    assert previous.listed_tables is not None
    count, tables = len(repeated), previous.listed_tables
    row_starts = np.arange(count + 1, dtype=np.int32)
    places = rows = row_starts[:-1]
    if repeated != _in_order(len(tables)):
        places, tables = np.array(repeated, np.int32), list(map(tables.__getitem__, repeated))
    last_rows = previous.row_starts.take(places + 1) - 1
    token_ids, positions = np.zeros(count, np.int32), previous.positions.take(last_rows) + 1
    if rest is not None:
        token_ids, positions = np.concatenate([token_ids, rest.token_ids]), np.concatenate([positions, rest.positions])
        row_starts = np.concatenate([rows, rest.row_starts + count])
        rows = np.concatenate([rows, rest.output_rows + count])
        tables = [*tables, *(rest.listed_tables or ())]
    no_tables = np.empty((len(previous.block_tables), len(tables), 0), np.int32)
    batch = Batch(token_ids, positions, row_starts, no_tables, rows, listed_tables=tables)
    batch.repeated = Repeated(previous.listed_tables, places, grown)
    batch.adapter_slots = None if previous.adapter_slots is None else previous.adapter_slots.take(last_rows)
    return batch


@lru_cache(maxsize=4)
def _in_order(count: int) -> list[int]:
    return list(range(count))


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


def spell_out(
    repeated: Sequence[int], chunks: Sequence[Chunk], last_chunks: Sequence[Chunk], last_result: StepResult
) -> list[Chunk]:
    """A chunk for each of a plan's places, once the last step has ended. `last_chunks` are spelt out too."""
    repeats = [_repeat(last_chunks[place], place) for place in repeated]
    return [chunk if chunk.awaited is None else fill_in(chunk, last_result) for chunk in (*repeats, *chunks)]


def _repeat(last: Chunk, place: int) -> Chunk:
    tokens, end = last.token_ids, last.end
    if len(own_list(tokens)) >= end:  # The list has caught up, as it does with each new block.
        tokens = own_list(tokens)
    chunk = Chunk(tokens, last.num_prompt_tokens, end, end + 1, last.block_tables, last.rule, samples=True)
    chunk.adapter, chunk.awaited = last.adapter, place
    return chunk


def fill_in(chunk: Chunk, previous: StepResult) -> Chunk:
    """With its awaited token in its place."""
    assert chunk.awaited is not None
    # A chunk that drew no token has failed, and this chunk's result will be dropped.
    token_id = as_result(previous.entries[chunk.awaited]).token_id or 0
    return replace(chunk, token_ids=Continued(chunk.token_ids, chunk.end - 1, [token_id]))


def with_last_tokens(chunk: Chunk) -> Chunk:
    if not (last := chunk.last_tokens):
        return chunk
    return replace(chunk, token_ids=Continued(chunk.token_ids, chunk.end - len(last), [*last]))


def own_list(token_ids: Sequence[int]) -> Sequence[int]:
    """The object that stands for a sequence from plan to plan."""
    return token_ids.known if type(token_ids) is Continued else token_ids


class Continued(Sequence[int]):
    """The first `num_known` of a sequence's tokens and then some more, without the cost of a copy in every step."""

    __slots__ = ("known", "more", "num_known")

    def __init__(self, known: Sequence[int], num_known: int, more: list[int]) -> None:
        if isinstance(known, Continued):  # So that they never nest.
            more = [*known.more[: max(num_known - known.num_known, 0)], *more]
            num_known, known = min(num_known, known.num_known), known.known
        self.known: Sequence[int] = known
        self.num_known: int = num_known
        self.more: list[int] = more

    def __len__(self) -> int:
        return self.num_known + len(self.more)

    def __getitem__(self, index: Any) -> Any:
        places, edge = range(len(self))[index], self.num_known
        if isinstance(places, int):
            return self.known[places] if places < edge else self.more[places - edge]
        assert places.step == 1
        more = self.more[max(places.start - edge, 0) : max(places.stop - edge, 0)]
        return [*self.known[places.start : min(places.stop, edge)], *more]
