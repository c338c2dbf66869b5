"""A step's batch on the device: views of one buffer of integers, which one copy fills.

For a captured graph the views have fixed addresses and more rows than the step. A padding row is harmless: it has token
0, slot 0 and position -1, at which nothing is visible and nothing may be written. Its values reach no other row.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.backends.base import NO_SLOT, ROPE_AXES, Batch, Carried, Ints, dense_tables
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.patching import patch
from octavo.backends.gpu.runtime.tables import TablePool, starts_in_array

NO_POSITION = -1
_NO_CHANGES: Ints = np.empty((2, 0), np.int32)
_ALIGNED_INTS = 4
"""Triton builds another binary for an address that is not a multiple of 16 bytes."""


class GpuSlotAccess(NamedTuple):
    """`SlotAccess`, in which padding has no slot."""

    sources: torch.Tensor
    num_pending: torch.Tensor
    saves: torch.Tensor
    pending_slots: torch.Tensor
    pending_indices: torch.Tensor
    sequences: torch.Tensor
    """[rows]: the sequence of each, and 0 for padding."""


_SLOT_PARTS = len(GpuSlotAccess._fields)


@dataclass(frozen=True)
class GpuBatch:
    """All int32."""

    token_ids: torch.Tensor
    """[rows]"""
    positions: torch.Tensor
    """[rows]"""
    adapter_slots: torch.Tensor
    """[rows]"""
    token_type_ids: torch.Tensor
    """[rows]"""
    row_starts: torch.Tensor
    """[sequences + 1]. Padding sequences are empty, and padding rows belong to none."""
    output_rows: torch.Tensor
    """[outputs], padded with row 0."""
    table_starts: tuple[torch.Tensor, ...]
    """For each cache group, [rows]: where the block table of the row's sequence begins in `block_tables`."""
    block_tables: torch.Tensor
    """Flat. Past a table's own blocks it may hold anything (see tables.py)."""
    max_context: int
    """No position reaches this. In a graph it is the model's limit, so work that grows with it should end early."""
    slot_access: GpuSlotAccess
    rope_offsets: torch.Tensor
    """[rows * ROPE_AXES]"""
    lookahead: torch.Tensor
    """[rows]"""
    picture_rows: tuple[torch.Tensor, torch.Tensor] | None = None
    """int64 rows and their float32 embeddings. A step that has them runs op by op."""
    on_host: Batch | None = None
    """Only in a step that runs op by op, whose ops may then choose kernels by its lengths."""

    @property
    def num_rows(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class BatchShape:
    """The room that a buffer has for each part of a batch."""

    rows: int
    sequences: int
    outputs: int
    groups: int
    max_context: int

    @classmethod
    def of(cls, batch: Batch) -> "BatchShape":
        groups, sequences, _ = batch.block_tables.shape
        return cls(len(batch.token_ids), sequences, len(batch.output_rows), groups, int(batch.positions.max()) + 1)

    @property
    def tables_start(self) -> int:
        return int(self._parts[-1].start)

    def holds(self, batch: Batch) -> bool:
        groups, sequences, _ = batch.block_tables.shape
        positions = batch.positions
        fits = len(positions) <= self.rows and sequences <= self.sequences and len(batch.output_rows) <= self.outputs
        return fits and groups == self.groups and bool(positions[positions.argmax()] < self.max_context)

    def pack(self, batch: Batch, pooled_starts: Ints | None = None) -> Ints:
        """The buffer. It ends with the block tables, unless `pooled_starts` says where a `TablePool` has them."""
        parts = self._parts
        own_tables = batch.block_tables if pooled_starts is None else batch.block_tables[:, :, :0]
        token_ids, positions, slots, types, row_starts, output_rows, *rest = parts[_SLOT_PARTS:]
        rope_offsets, lookahead, *table_starts, _ = rest
        packed = np.concatenate([self._padding, own_tables.reshape(-1)], dtype=np.int32)
        num_rows = len(batch.token_ids)
        num_sequences = own_tables.shape[1]
        packed[token_ids][:num_rows] = batch.token_ids
        packed[positions][:num_rows] = batch.positions
        if batch.adapter_slots is not None:
            packed[slots][:num_rows] = batch.adapter_slots
        if batch.token_type_ids is not None:
            packed[types][:num_rows] = batch.token_type_ids
        if batch.rope_offsets is not None:
            packed[rope_offsets][: batch.rope_offsets.size] = batch.rope_offsets.reshape(-1)
        if batch.lookahead is not None:
            packed[lookahead][:num_rows] = batch.lookahead
        packed[row_starts] = num_rows
        packed[row_starts][: num_sequences + 1] = batch.row_starts
        packed[output_rows][: len(batch.output_rows)] = batch.output_rows
        owners: Ints = np.arange(num_sequences, dtype=np.int32)
        if num_rows != num_sequences:
            owners = owners.repeat(batch.row_starts[1:] - batch.row_starts[:-1])
        by_sequence = starts_in_array(own_tables) if pooled_starts is None else pooled_starts
        for part, starts in zip(table_starts, by_sequence, strict=True):
            packed[part][:num_rows] = starts.take(owners)
        packed[parts[_SLOT_PARTS - 1]][:num_rows] = owners
        if access := batch.slot_access:
            given = access.sources, access.num_pending, access.saves, access.pending_slots, access.pending_indices
            for part, values in zip(parts, given, strict=False):
                packed[part][: len(values)] = values
        return packed

    def view(self, buffer: torch.Tensor, pool: TablePool | None = None) -> GpuBatch:
        views = [buffer[part] for part in self._parts]
        token_ids, positions, slots, types, row_starts, outputs, offsets, ahead, *starts, tables = views[_SLOT_PARTS:]
        access = GpuSlotAccess(*views[:_SLOT_PARTS])
        tables = tables if pool is None else pool.entries
        by_row = token_ids, positions, slots, types
        return GpuBatch(*by_row, row_starts, outputs, tuple(starts), tables, self.max_context, access, offsets, ahead)

    @cached_property
    def _padding(self) -> Ints:
        """A buffer with no rows, up to its tables."""
        sources, _, saves, pending_slots, _, _, _, positions, *_ = self._parts
        padding = np.zeros(self.tables_start, np.int32)
        padding[sources] = padding[saves] = padding[pending_slots] = NO_SLOT
        padding[positions] = NO_POSITION
        return padding

    @cached_property
    def _parts(self) -> list[slice]:
        sizes = [self.sequences] * 2 + [self.rows] * 4  # GpuSlotAccess
        sizes += [self.rows] * 4 + [self.sequences + 1, self.outputs]
        sizes += [self.rows * ROPE_AXES, self.rows] + [self.rows] * self.groups
        *starts, end = accumulate((size + -size % _ALIGNED_INTS for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)] + [slice(end, None)]


# Copies between the host and the device that stall neither. Each takes its own pinned buffer from torch's pool, which
# does not hand it out again until the copy has run. All work is on one stream, so a copy into a graph's inputs cannot
# overtake the replay before it.


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """numpy takes microseconds to spell a type's name."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def send(gpu: Gpu, values: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
    """Queue a copy of `values` to a new tensor, or to the front of a flat one."""
    dtype = _torch_type(values.dtype)
    target = gpu.empty(*values.shape, dtype=dtype) if into is None else into[: len(values)]
    staged = torch.empty(values.shape, dtype=dtype, pin_memory=gpu.is_card)
    staged.numpy()[...] = values
    return target.copy_(staged, non_blocking=True)


def send_batch(gpu: Gpu, batch: Batch, pool: TablePool) -> GpuBatch:
    """For a step that runs op by op. An array of tables stays out of the pool, which a later batch may clear."""
    gpu.enter()  # Steps run on another thread than the one that opened the card.
    shape, starts, changes = BatchShape.of(batch), None, _NO_CHANGES
    if batch.listed_tables is not None:
        if placed := pool.place(batch):
            starts, changes = placed
        else:
            batch = replace(batch, block_tables=dense_tables(batch.listed_tables))
    on_device = shape.view(send(gpu, shape.pack(batch, starts)), None if starts is None else pool)
    send_changes(gpu, changes, batch.carried, on_device, pool)
    on_device = replace(on_device, on_host=batch)
    if (pictures := batch.picture_rows) is None:
        return on_device
    return replace(on_device, picture_rows=(send(gpu, pictures.rows.astype(np.int64)), send(gpu, pictures.embeddings)))


def send_changes(gpu: Gpu, changes: Ints, carried: Carried | None, on_device: GpuBatch, pool: TablePool) -> None:
    """What `TablePool.place` has asked for, and the carried tokens, in one copy and one launch."""
    pairs, drawn = changes, pool.entries
    if carried is not None:
        pairs = np.concatenate([changes[0], carried.rows, changes[1], carried.places], dtype=np.int32).reshape(2, -1)
        drawn = carried.token_ids
    if pairs.size:
        patch(gpu, send(gpu, pairs), changes.shape[1], pool.entries, on_device.token_ids, drawn)


class Download:
    """A copy to the host, queued at once. Waiting for it does not wait for work that is queued later."""

    def __init__(self, gpu: Gpu, source: torch.Tensor) -> None:
        self.on_device = source
        self._staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=gpu.is_card)
        if gpu.is_tracing:
            self._staged.zero_()
        else:
            self._staged.copy_(source, non_blocking=True)
        self._done = torch.cuda.current_stream(gpu.device).record_event() if gpu.is_card else None

    def wait(self) -> NDArray[Any]:
        if self._done is not None:
            self._done.synchronize()
        return self._staged.numpy().copy()
