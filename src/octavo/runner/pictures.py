"""Runs the vision tower as a plan orders, keeps its outputs on the host, and puts them into batches.

The scheduler decides what is kept (see engine/tower_queue.py). Each tile is read by itself, so its embeddings depend on
no other tile, nor on where the tower paused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from octavo.backends.base import ROPE_AXES, Backend, Batch, Floats, Ints, PictureRows
from octavo.core.pictures import Tile, VisionInfo
from octavo.core.plan import Chunk, ChunkPictures, TowerOrder
from octavo.models.ops import Ops
from octavo.models.towers.base import Tower


class Pictures:
    def __init__(self, backend: Backend, vision: VisionInfo, tower: Tower | None, ops: Ops) -> None:
        """Only a pipeline's first stage has a `tower`. Its `ops` apply no adapters."""
        self._backend = backend
        self._vision = vision
        self._tower = tower
        self._ops = ops
        self._outputs: dict[bytes, Floats] = {}
        self._readings: dict[bytes, tuple[Iterator[float], float]] = {}
        """Those that have paused, each with how far it has come."""

    def run(self, order: TowerOrder) -> None:
        if self._tower is None:
            return
        for key in [*self._outputs, *self._readings] if order.clears else order.dropped:
            self._outputs.pop(key, None)
            self._readings.pop(key, None)
        for key, tile, until in order.runs:
            if tile is not None:
                self._readings[key] = self._read(self._tower, key, tile, order.piece_flops), 0.0
            reading, progress = self._readings.pop(key)
            while progress < until < 1:
                progress = next(reading, 1.0)
            if until < 1:
                self._readings[key] = reading, progress
            else:
                for _ in reading:
                    pass

    def prepare(self, chunks: Sequence[Chunk], batch: Batch) -> Batch:
        """The batch with the embeddings, the positions and the reach of its chunks' pictures."""
        first = len(batch.row_starts) - 1 - len(chunks)  # Repeated rows come before.
        pictured = [(index, chunk, chunk.pictures) for index, chunk in enumerate(chunks, first) if chunk.pictures]
        if not pictured:
            return batch
        num_rows = len(batch.token_ids)
        if self._vision.has_mrope:
            offsets = np.zeros((num_rows, ROPE_AXES), np.int32)
            for index, chunk, pictures in pictured:
                _fill_rope_offsets(offsets[batch.row_starts[index] : batch.row_starts[index + 1]], chunk, pictures)
            batch = replace(batch, rope_offsets=offsets)
        rows, ahead, embeddings = [], [], []
        for index, chunk, pictures in pictured:
            for tile in pictures.tiles:
                positions = np.arange(max(tile.start, chunk.start), min(tile.stop, chunk.end), dtype=np.int32)
                rows.append(positions + (batch.row_starts[index] - chunk.start))
                ahead.append(tile.stop - 1 - positions)
                if self._tower is not None:
                    embeddings.append(self._outputs[tile.key][positions[0] - tile.start :][: len(positions)])
        if not rows:
            return batch
        all_rows = np.concatenate(rows)
        if self._vision.attends_both_ways:
            lookahead = np.zeros(num_rows, np.int32)
            lookahead[all_rows] = np.concatenate(ahead)
            batch = replace(batch, lookahead=lookahead)
        if self._tower is None:  # The first stage sends no padding in this step.
            return replace(batch, op_by_op=True)
        token_ids = batch.token_ids.copy()
        token_ids[all_rows] = self._tower.stand_in_token_id
        return replace(batch, token_ids=token_ids, picture_rows=PictureRows(all_rows, np.concatenate(embeddings)))

    def _read(self, tower: Tower, key: bytes, tile: Tile, piece_flops: float) -> Iterator[float]:
        """Yields the share of the arithmetic that is done."""
        reading = tower.read(self._ops, tile, piece_flops)
        done, total = 0.0, self._vision.flops(self._vision.span(0, tile).num_tokens)
        try:
            while True:
                done += next(reading)
                yield done / total
        except StopIteration as end:
            embeddings = end.value
        self._outputs[key] = self._backend.to_host(self._ops.values(embeddings))


def _fill_rope_offsets(offsets: Ints, chunk: Chunk, pictures: ChunkPictures) -> None:
    """A tile's tokens all have the time at which it starts, plus their row and their column on the other two axes."""
    offsets[:] = pictures.rope_shift
    for tile in pictures.tiles:
        places = np.arange(max(chunk.start - tile.start, 0), min(tile.stop, chunk.end) - tile.start, dtype=np.int32)
        coordinates = np.stack([np.zeros_like(places), *np.divmod(places, tile.columns)], axis=1)
        offsets[places + (tile.start - chunk.start)] += coordinates - places[:, None]
        offsets[tile.stop - chunk.start :] += tile.rope_shift
