"""Hyper-connections, one row at a time. `StreamOps` documents the methods."""

from typing import Any

import numpy as np

from octavo.backends.base import Array
from octavo.backends.portable.layers import map_rows
from octavo.backends.streams import StreamGates


class PortableStreams:
    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def spread(self, x: Array, num_streams: int) -> Array:
        return self._xp.concat([x] * num_streams, axis=1)

    def collapse(self, streams: Array, logits: Array, gates: StreamGates) -> Array:
        count = gates.num_streams
        reading = self._sigmoid(logits[:, :count] * gates.scale[0] + gates.base[:count]) + gates.eps
        return _add_streams(0, reading, streams)

    def merge(self, streams: Array, update: Array, logits: Array, gates: StreamGates) -> Array:
        count = gates.num_streams
        writing = 2 * self._sigmoid(logits[:, count : 2 * count] * gates.scale[1] + gates.base[count : 2 * count])
        mixing_logits = logits[:, 2 * count :] * gates.scale[2] + gates.base[2 * count :]
        mixing = map_rows(self._xp, lambda row: self._sinkhorn(row, gates), mixing_logits, count * count)
        merged = [_add_streams(writing[:, j : j + 1] * update, mixing[:, j::count], streams) for j in range(count)]
        return self._xp.concat(merged, axis=1)

    def _sigmoid(self, x: Array) -> Array:
        with np.errstate(over="ignore"):  # An infinite divisor gives the right answer, 0.
            return map_rows(self._xp, lambda row: 1 / (1 + self._xp.exp(-row)), x, x.shape[1])

    def _sinkhorn(self, logits: Array, gates: StreamGates) -> Array:
        xp = self._xp
        square = xp.reshape(logits, (gates.num_streams, gates.num_streams))
        square = xp.exp(square - xp.max(square, axis=1, keepdims=True))
        square = square / xp.sum(square, axis=1, keepdims=True) + gates.eps
        for step in range(2 * gates.sinkhorn_rounds - 1):
            square = square / (xp.sum(square, axis=step % 2, keepdims=True) + gates.eps)
        return xp.reshape(square, (-1,))


def _add_streams(total: Array, weights: Array, streams: Array) -> Array:
    """`weights` has a column for each stream."""
    width = streams.shape[1] // weights.shape[1]
    for i in range(weights.shape[1]):
        total = total + weights[:, i : i + 1] * streams[:, i * width : (i + 1) * width]
    return total
