"""Paged attention. Within a state's part of a page, tokens follow each other, each as its keys and then its values."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.backends.base import Array, AttentionLayer, Batch, Floats, Ints
from octavo.backends.portable.arrays import ArrayLibrary
from octavo.backends.portable.layers import rms_norm
from octavo.core.cache_layout import CacheLayout

FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class PortableRope:
    inverse_frequencies: Floats
    magnitude: float


@dataclass(frozen=True)
class PortableCache:
    pool: Array
    """Flat."""
    layout: CacheLayout
    value_bytes: int


class History:
    """One sequence's keys and values in one layer."""

    def __init__(self, xp: Any, cache: PortableCache, layer: AttentionLayer, block_tables: Ints) -> None:
        place = cache.layout.places[layer.state]
        self._xp = xp
        self._pool = cache.pool
        self._blocks = block_tables[place.group].tolist()
        self._block_size = cache.layout.groups[place.group].block_size
        self._page_values = cache.layout.page_bytes // cache.value_bytes
        self._offset = place.offset_bytes // cache.value_bytes
        self._entry_shape = (2, layer.num_kv_heads, layer.head_dim)
        self._entry_values = 2 * layer.num_kv_heads * layer.head_dim

    def write(self, position: int, keys: Array, values: Array) -> None:
        xp = self._xp
        entry = xp.reshape(xp.concat([keys, values]), (-1,))
        if self._pool.dtype == xp.float16:
            entry = xp.astype(xp.clip(entry, -FLOAT16_MAX, FLOAT16_MAX), xp.float16)
        self._pool[self._run(position, position + 1)] = entry

    def read(self, start: int, stop: int) -> Array:
        """[positions, 2, kv_heads, head_dim] in float32. Nothing outside these positions is touched."""
        xp, size = self._xp, self._block_size
        edges = [start, *range((start // size + 1) * size, stop, size), stop]
        entries = xp.concat([self._pool[self._run(first, end)] for first, end in itertools.pairwise(edges)])
        return xp.reshape(xp.astype(entries, xp.float32), (-1, *self._entry_shape))

    def _run(self, start: int, stop: int) -> slice:
        """Where some positions of one block lie in the pool."""
        block, slot = divmod(start, self._block_size)
        first = self._blocks[block] * self._page_values + self._offset + slot * self._entry_values
        return slice(first, first + (stop - start) * self._entry_values)


def attention(library: ArrayLibrary, qkv: Array, layer: AttentionLayer, cache: PortableCache, batch: Batch) -> Array:
    xp, positions = library.xp, batch.positions.tolist()
    sequences = [
        (range(first, end), History(xp, cache, layer, batch.block_tables[:, index]))
        for index, (first, end) in enumerate(itertools.pairwise(batch.row_starts.tolist()))
        if first < end
    ]
    queries = {}
    for rows, history in sequences:  # All writes come first, since one sequence may read what another writes.
        for row in rows:
            queries[row], keys, values = _prepare(library, qkv[row, :], layer, positions[row])
            history.write(positions[row], keys, values)

    result = xp.empty((qkv.shape[0], layer.num_heads * layer.head_dim), dtype=xp.float32)
    for rows, history in sequences:
        origin = _first_visible(layer, positions[rows[0]])
        entries = history.read(origin, positions[rows[-1]] + 1)
        for row in rows:
            visible = entries[_first_visible(layer, positions[row]) - origin : positions[row] + 1 - origin, ...]
            result[row, :] = _attend(xp, queries[row], visible, layer)
    return result


def _first_visible(layer: AttentionLayer, position: int) -> int:
    return 0 if layer.window is None else max(position - layer.window + 1, 0)


def _prepare(library: ArrayLibrary, row: Array, layer: AttentionLayer, position: int) -> tuple[Array, Array, Array]:
    """One token's queries, keys and values, each [heads, head_dim], normalised and rotated."""
    xp = library.xp
    heads = xp.reshape(row, (-1, layer.head_dim))
    first_value = layer.num_heads + layer.num_kv_heads
    queries, keys = heads[: layer.num_heads, :], heads[layer.num_heads : first_value, :]
    if layer.query_norm is not None:
        queries = rms_norm(xp, queries, layer.query_norm, layer.norm_eps)
        keys = rms_norm(xp, keys, layer.key_norm, layer.norm_eps)
    angles = library.wrap((np.float32(position) * layer.rope.inverse_frequencies).astype(np.float64))
    cos, sin = (xp.astype(wave(angles), xp.float32) * layer.rope.magnitude for wave in (xp.cos, xp.sin))

    def rotate(x: Array) -> Array:
        low, high = x[:, : layer.head_dim // 2], x[:, layer.head_dim // 2 :]
        return xp.concat([low * cos - high * sin, high * cos + low * sin], axis=1)

    return rotate(queries), rotate(keys), heads[first_value:, :]


def _attend(xp: Any, queries: Array, entries: Array, layer: AttentionLayer) -> Array:
    """One token's [heads, head_dim] queries over its [positions, 2, kv_heads, head_dim] entries."""
    grouped = xp.reshape(queries, (layer.num_kv_heads, -1, layer.head_dim))
    keys, values = entries[:, 0, :, None, :], entries[:, 1, :, None, :]
    scores = xp.sum(keys * grouped, axis=-1, keepdims=True) * layer.scale  # [positions, kv_heads, group, 1]
    weights = xp.exp(scores - xp.max(scores, axis=0))
    return xp.reshape(xp.sum(weights * values, axis=0) / xp.sum(weights, axis=0), (-1,))
