"""Steps captured in CUDA graphs. A batch is padded to the next of some sizes, each of which has a graph.

All graphs read one buffer of inputs, share one pool of memory and leave their results in one place, so a result lasts
only until the next step. Larger batches run op by op, as they keep the card busy for longer than Python needs to launch
them.

NCCL needs all the ranks of an exchange to replay the same capture, or none. So a batch's graph follows from what all
stages of a pipeline share, and not from its outputs, which differ on a stage that has a drafter.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from octavo.backends.base import Batch, StepLimits
from octavo.backends.gpu.runtime.batch import BatchShape, GpuBatch, send, send_batch, send_changes
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.tables import TablePool
from octavo.core.cache_layout import CacheLayout

Forward = Callable[[GpuBatch], torch.Tensor]

# A large step's time grows with its rows, so from 256 on, padding adds at most an eighth.
_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128))
_USUAL_ROWS = 1024
"""Enough for a full batch beside a prompt. More sequences than half of this get larger graphs."""
_DRIVER_BYTES_PER_GRAPH = 8 << 20
"""An allowance for the driver's own copy of a graph."""


def padded_rows(num_rows: int) -> int:
    """Those of the graph that would take a step of so many."""
    return next((rows for rows in _SIZES if rows >= num_rows), num_rows)


def graph_shapes(limits: StepLimits, groups: int, max_context: int) -> list[BatchShape]:
    """The smallest first. Every row may be an output, as for drafts, scored prompts and EAGLE-3's features."""
    most_rows = min(limits.max_tokens, max(_USUAL_ROWS, 2 * limits.max_sequences))
    return [
        BatchShape(rows, min(rows, limits.max_sequences), rows, groups, max_context)
        for smaller, rows in zip((0, *_SIZES), _SIZES, strict=False)
        if smaller < most_rows
    ]


@dataclass(frozen=True)
class _Graph:
    shape: BatchShape
    inputs: GpuBatch
    replay: Callable[[], torch.Tensor]


class CapturedStep:
    def __init__(self, gpu: Gpu, forward: Forward, limits: StepLimits, tables: TablePool) -> None:
        self._gpu = gpu
        self._forward = forward
        self._limits = limits
        self._tables = tables
        self._inputs = gpu.empty(0, dtype=torch.int32)
        self._graphs: list[_Graph] = []
        """The smallest first."""

    def __call__(self, batch: Batch) -> torch.Tensor:
        gpu, graph = self._gpu, self._graph_for(batch)
        gpu.enter()
        if graph is None or (placed := self._tables.place(batch)) is None:
            return self._forward(send_batch(gpu, batch, self._tables))
        starts, changes = placed
        send(gpu, graph.shape.pack(batch, starts), self._inputs)
        send_changes(gpu, changes, batch.carried, graph.inputs, self._tables)
        return graph.replay()[: len(batch.output_rows)]

    def can_replay(self, batch: Batch) -> bool:
        return self._graph_for(batch) is not None and self._tables.has_room_for(batch)

    def replay_padding(self, num_rows: int) -> None:
        graph = self._smallest_with(num_rows)
        assert graph is not None, "all replicas have the same graphs"
        self._gpu.enter()
        self._pad(graph.shape, self._inputs)
        graph.replay()

    def release(self) -> None:
        self._graphs = []

    def measure(self, layout: CacheLayout) -> int:
        """The bytes that `record` will take: those of the largest graph's ops, whose memory the others share."""
        gpu = self._gpu
        if not gpu.is_card:
            return 0
        shapes = graph_shapes(self._limits, len(layout.groups), self._limits.max_context)
        padding = self._pad(shapes[-1], gpu.empty(shapes[-1].tables_start, dtype=torch.int32))
        self._forward(padding)  # The first run also allocates what lasts.
        gpu.release_memory()
        before = torch.cuda.memory_reserved(gpu.device)
        self._forward(padding)
        return torch.cuda.memory_reserved(gpu.device) - before + len(shapes) * _DRIVER_BYTES_PER_GRAPH

    def record(self, layout: CacheLayout, max_context: int) -> None:
        """Graphs hold the cache's address, so a new cache needs new ones."""
        shapes = graph_shapes(self._limits, len(layout.groups), max_context)
        self._inputs = self._gpu.empty(shapes[-1].tables_start, dtype=torch.int32)
        recorder = _Recorder(self._gpu) if self._gpu.is_card else None
        for shape in reversed(shapes):  # The largest goes first, so that the others fit in the memory that it frees.
            inputs = self._pad(shape, self._inputs)
            self._graphs.insert(0, _Graph(shape, inputs, self._replayer(recorder, inputs)))

    def _graph_for(self, batch: Batch) -> _Graph | None:
        if batch.op_by_op or batch.picture_rows:
            return None
        graph = self._smallest_with(max(len(batch.token_ids), batch.least_rows))
        return graph if graph and graph.shape.holds(batch) else None

    def _smallest_with(self, num_rows: int) -> _Graph | None:
        index = bisect_left(_SIZES, num_rows)  # The graphs have the first so many of these.
        return self._graphs[index] if index < len(self._graphs) else None

    def _pad(self, shape: BatchShape, buffer: torch.Tensor) -> GpuBatch:
        """A batch of nothing but padding."""
        self._gpu.captured_rows = shape.rows
        none = np.empty(0, np.int32)
        padding = Batch(none, none, np.zeros(1, np.int32), np.empty((shape.groups, 0, 0), np.int32), none)
        send(self._gpu, shape.pack(padding), buffer)
        return shape.view(buffer, self._tables)

    def _replayer(self, recorder: "_Recorder | None", batch: GpuBatch) -> Callable[[], torch.Tensor]:
        """Without a card there are no graphs, and the ops run again on the same padded inputs."""
        forward = self._forward
        return (lambda: forward(batch)) if recorder is None else recorder.record(forward, batch)


@cache
def _capture_stream(device: torch.device) -> Any:
    """cuBLAS keeps a workspace for each stream that it meets, so a new one at every wake would leak memory."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Recorder:
    def __init__(self, gpu: Gpu) -> None:
        gc.collect()  # Freeing an older graph in mid-capture would end the capture.
        self._cuda: Any = torch.cuda
        self._stream = _capture_stream(gpu.device)
        self._pool = self._cuda.graph_pool_handle()
        self._largest_result: torch.Tensor | None = None

    def record(self, forward: Forward, batch: GpuBatch) -> Callable[[], torch.Tensor]:
        cuda = self._cuda
        graph = self._cuda.CUDAGraph()
        cuda.synchronize()
        with cuda.stream(self._stream):  # A warm-up compiles, and allocates what cuBLAS and adapters keep.
            forward(batch)
        cuda.synchronize()
        # Other threads, such as NCCL's watchdog, may go on calling the driver.
        with cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = forward(batch)
            if self._largest_result is None:
                self._largest_result = result
            else:  # Or each graph would keep a result of its own.
                result = self._largest_result[: len(result)].copy_(result)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay
