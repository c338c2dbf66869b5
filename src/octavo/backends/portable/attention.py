"""Paged attention, and the rounding of all that is cached. A token's entry holds its keys and then its values."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Array, AttentionLayer, Batch, EncoderAttention, Floats, Ints
from octavo.backends.cache_formats import FLOAT16, FLOAT32, INT8, LARGEST, CacheDtype, HeadCoding, LatentCoding
from octavo.backends.portable.arrays import ArrayLibrary, rms_norm, sigmoid
from octavo.core.cache_layout import CacheLayout

Bytes: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True)
class PortableRope:
    inverse_frequencies: Floats
    magnitude: float
    axes: Ints | None = None


@dataclass(frozen=True)
class PortableCache:
    pool: Bytes
    layout: CacheLayout
    dtype: CacheDtype


class PagedBytes:
    """One sequence's stored entries of one state. Within the state's part of a page they follow each other."""

    def __init__(
        self, cache: PortableCache, state: int, block_tables: Ints, entry_bytes: int, tokens_per_entry: int = 1
    ) -> None:
        place = cache.layout.places[state]
        self._blocks = block_tables[place.group]
        self._block_entries = cache.layout.groups[place.group].block_size // tokens_per_entry
        parts = cache.pool[: cache.layout.slots_start].reshape(-1, cache.layout.page_bytes)[:, place.offset_bytes :]
        self._entries = parts[:, : self._block_entries * entry_bytes].reshape(len(parts), -1, entry_bytes)

    def write(self, index: int, stored: Bytes) -> None:
        block, slot = divmod(index, self._block_entries)
        self._entries[self._blocks[block], slot] = stored

    def read(self, indices: Iterable[int]) -> Bytes:
        """[indices, bytes]. No other entry is touched."""
        blocks, slots = np.divmod(np.fromiter(indices, np.int64), self._block_entries)
        stored: Bytes = self._entries[self._blocks[blocks], slots]
        return stored


class History:
    """One sequence's keys and values in one layer."""

    def __init__(self, library: ArrayLibrary, cache: PortableCache, layer: AttentionLayer, block_tables: Ints) -> None:
        entry_bytes = HeadCoding(layer.head_dim).entry_bytes(cache.dtype, 2 * layer.num_kv_heads * layer.head_dim)
        self._library = library
        self._dtype = cache.dtype
        self._layer = layer
        self._stored = PagedBytes(cache, layer.state, block_tables, entry_bytes)

    def write(self, position: int, keys: Array, values: Array) -> None:
        heads = self._library.to_host(self._library.xp.concat([keys, values]))
        self._stored.write(position, encode_heads(heads, self._dtype).ravel())

    def read(self, start: int, stop: int) -> Array:
        """[positions, 2, kv_heads, head_dim] in float32."""
        stored = self._stored.read(range(start, stop)).reshape(stop - start, 2, self._layer.num_kv_heads, -1)
        return self._library.wrap(decode_heads(stored, self._dtype, self._layer.head_dim))


def attention(
    library: ArrayLibrary,
    qkv: Array,
    layer: AttentionLayer,
    cache: PortableCache,
    batch: Batch,
    mean_squares: Array | None,
) -> Array:
    xp = library.xp
    positions = batch.positions.tolist()
    sequences = [
        (range(first, end), History(library, cache, layer, batch.block_tables[:, index]))
        for index, (first, end) in enumerate(itertools.pairwise(batch.row_starts.tolist()))
        if first < end
    ]

    def prepare(heads: Array, norm: Array | None, mean_square: Array | None, row: int) -> Array:
        """One token's [heads, head_dim] queries or keys, normalised and rotated."""
        if mean_square is not None:
            heads = heads / xp.sqrt(mean_square + layer.norm_eps) * xp.reshape(norm, heads.shape)
        elif norm is not None:
            heads = rms_norm(xp, heads, norm, layer.norm_eps)
        heads = _rotate(library, heads, layer.rope, batch, row, adjacent=layer.adjacent_pairs)
        return library.wrap(hadamard(library.to_host(heads))) if cache.dtype == INT8 else heads

    queries = {}
    for rows, history in sequences:  # All writes come first, since one sequence may read what another writes.
        for row in rows:
            squares = (None, None) if mean_squares is None else mean_squares[row, :]
            heads = xp.reshape(qkv[row, : layer.query_width], (layer.num_heads, -1))[:, : layer.head_dim]
            queries[row] = prepare(heads, layer.query_norm, squares[0], row)
            if not layer.shares_state:
                keys, values = xp.reshape(qkv[row, layer.query_width :], (2, -1, layer.head_dim))
                if layer.normalises_values:
                    values = rms_norm(xp, values, 1, layer.norm_eps)
                history.write(positions[row], prepare(keys, layer.key_norm, squares[1], row), values)

    result = xp.empty((qkv.shape[0], layer.num_heads * layer.head_dim), dtype=xp.float32)
    ends = batch.positions + 1 + (batch.lookahead if layer.looks_ahead and batch.lookahead is not None else 0)
    for rows, history in sequences:
        origin = _first_visible(layer, positions[rows[0]])
        entries = history.read(origin, positions[rows[-1]] + 1)
        for row in rows:
            visible = entries[_first_visible(layer, positions[row]) - origin : int(ends[row]) - origin, ...]
            scores = _scores(xp, queries[row], visible[:, 0, ...]) * layer.scale
            if layer.soft_cap is not None:
                scores = layer.soft_cap * xp.tanh(scores / layer.soft_cap)
            result[row, :] = _weigh(xp, scores, visible[:, 1, ...], layer.sinks)
            if layer.output_gate:
                gates = xp.reshape(qkv[row, : layer.query_width], (layer.num_heads, -1))[:, layer.head_dim :]
                result[row, :] *= sigmoid(xp, xp.reshape(gates, (-1,)))
    return result


def encoder_attention(library: ArrayLibrary, qkv: Array, layer: EncoderAttention, batch: Batch) -> Array:
    xp = library.xp
    first_value = layer.num_heads + layer.num_kv_heads
    heads = xp.reshape(qkv, (qkv.shape[0], first_value + layer.num_kv_heads, layer.head_dim))

    def prepare(row: int, part: slice, norm: Array | None) -> Array:
        x = heads[row, part, :] if norm is None else rms_norm(xp, heads[row, part, :], norm, layer.norm_eps)
        return _rotate(library, x, layer.rope, batch, row, adjacent=False)

    wanted = layer.queries or range(qkv.shape[0])
    result = xp.empty((len(wanted), layer.num_heads * layer.head_dim), dtype=xp.float32)
    for first, end in itertools.pairwise(np.unique(batch.row_starts).tolist()):
        if not (rows := range(max(first, wanted.start), min(end, wanted.stop))):
            continue
        keys = xp.stack(
            [prepare(row, slice(layer.num_heads, first_value), layer.key_norm) for row in range(first, end)]
        )
        reach = end - first if layer.reach is None else layer.reach
        for row in rows:
            start, stop = max(first, row - reach), min(end, row + reach + 1)
            queries = prepare(row, slice(layer.num_heads), layer.query_norm)
            scores = _scores(xp, queries, keys[start - first : stop - first, ...]) * layer.scale
            if bias := layer.relative_bias:
                furthest = bias.buckets.shape[0] // 2
                distances = np.arange(start - row, stop - row).clip(-furthest, furthest)
                buckets = xp.astype(xp.take(bias.buckets, library.indices(furthest + distances)), xp.int64)
                added = xp.take(xp.reshape(bias.table, (-1, bias.total_heads)), buckets, axis=0)
                scores += xp.reshape(added[:, bias.first_head : bias.first_head + layer.num_heads], scores.shape)
            # The order of a sum follows the array's shape, and a tower may bring any number of its heads.
            values, each = heads[start:stop, first_value:, :], [slice(i, i + 1) for i in range(layer.num_kv_heads)]
            weighed = [_weigh(xp, scores[:, head, ...], values[:, head, :], None) for head in each]
            result[row - wanted.start, :] = xp.concat(weighed)
    return result


def _first_visible(layer: AttentionLayer, position: int) -> int:
    return 0 if layer.window is None else max(position - layer.window + 1, 0)


def _rotate(
    library: ArrayLibrary, heads: Array, rope: PortableRope | None, batch: Batch, row: int, *, adjacent: bool
) -> Array:
    if rope is None:
        return heads
    xp = library.xp
    pairs = len(rope.inverse_frequencies)
    offsets = 0 if rope.axes is None or batch.rope_offsets is None else batch.rope_offsets[row, rope.axes]
    angles = library.wrap(
        ((batch.positions[row] + offsets).astype(np.float32) * rope.inverse_frequencies).astype(np.float64)
    )
    cos, sin = (xp.astype(function(angles), xp.float32) * rope.magnitude for function in (xp.cos, xp.sin))
    low, high = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if adjacent else (slice(pairs), slice(pairs, 2 * pairs))
    )
    rotated = xp.asarray(heads, copy=True)
    rotated[:, low] = heads[:, low] * cos - heads[:, high] * sin
    rotated[:, high] = heads[:, high] * cos + heads[:, low] * sin
    return rotated


def _scores(xp: Any, queries: Array, keys: Array) -> Array:
    """[heads, head_dim] and [positions, kv_heads, head_dim] to [positions, kv_heads, group, 1]."""
    grouped = xp.reshape(queries, (keys.shape[1], -1, keys.shape[2]))
    return xp.sum(keys[:, :, None, :] * grouped, axis=-1, keepdims=True)


def _weigh(xp: Any, scores: Array, values: Array, sinks: Array | None) -> Array:
    """The [positions, kv_heads, head_dim] values, weighted by the softmax of the scores, as one row."""
    if sinks is not None:
        scores = xp.concat([scores, xp.reshape(sinks, (1, *scores.shape[1:]))])
    weights = xp.exp(scores - xp.max(scores, axis=0))
    weighted = weights[: values.shape[0], ...] * values[:, :, None, :]
    return xp.reshape(xp.sum(weighted, axis=0) / xp.sum(weights, axis=0), (-1,))


# float32 rows to the cache's bytes, and back. `cache_formats.py` gives the sizes.

SMALLEST_PEAK = np.float32(2**-24)
"""Keeps the scale of a run of zeros above zero."""


def encode_heads(heads: Floats, dtype: CacheDtype) -> Bytes:
    """[..., head_dim] keys or values to [..., bytes]."""
    if dtype != INT8:
        return _round(heads, dtype)
    heads = _saturate(heads, FLOAT16)
    scales = _scales(heads, dtype)
    return np.concatenate([_pad(_round(heads / scales, dtype), 4), scales.view(np.uint8)], axis=-1)


def decode_heads(stored: Bytes, dtype: CacheDtype, head_dim: int) -> Floats:
    if dtype != INT8:
        return _upcast(stored, dtype)
    return _upcast(stored[..., :head_dim], dtype) * _upcast(stored[..., -4:], FLOAT32)


def hadamard(heads: Floats) -> Floats:
    """The Walsh-Hadamard transform, over runs of the largest power of two that divides head_dim.

    An int8 cache applies it to keys and to queries. It changes none of their products, and it evens out a key's
    outliers, which would leave its other channels only a few levels.
    """
    run = heads.shape[-1] & -heads.shape[-1]
    result = heads * np.float32(run**-0.5)
    for level in range(run.bit_length() - 1):
        low, high = np.split(result.reshape(-1, 2 << level), 2, axis=1)
        result = np.concatenate([low + high, low - high], axis=1)
    return result.reshape(heads.shape)


def encode_entry(entry: Floats, dtype: CacheDtype, coding: LatentCoding) -> Bytes:
    """[width] to [bytes]."""
    if dtype.itemsize > 1:
        return _round(entry, dtype)
    count = len(entry) - coding.rotated
    groups = _pad(_saturate(entry[:count], FLOAT16), coding.group).reshape(-1, coding.group)
    scales = _scales(groups, dtype)
    stored_scales = scales.view(np.uint8).ravel()
    if coding.byte_scales:
        exponents = (scales.view(np.uint32) + 0x7FFFFF) >> 23  # Up to the next power of two.
        scales = (exponents << 23).view(np.float32)
        stored_scales = _pad(exponents.astype(np.uint8).ravel(), 8)
    codes = _round(groups / scales, dtype).ravel()[:count]
    return np.concatenate([_pad(codes, 4), _round(entry[count:], FLOAT16), stored_scales])


def decode_entries(stored: Bytes, dtype: CacheDtype, coding: LatentCoding, width: int) -> Floats:
    """[entries, bytes] to [entries, width]."""
    if dtype.itemsize > 1:
        return _upcast(stored, dtype)
    count = width - coding.rotated
    codes, rotated, scales = np.split(stored, coding.offsets(width), axis=1)
    factors = (scales.astype(np.uint32) << 23).view(np.float32) if coding.byte_scales else _upcast(scales, FLOAT32)
    scaled = _upcast(codes[:, :count], dtype) * factors[:, np.arange(count) // coding.group]
    return np.concatenate([scaled, _upcast(rotated, FLOAT16)], axis=1)


def _scales(runs: Floats, dtype: CacheDtype) -> Floats:
    """For each run, what takes its largest value to the type's largest."""
    peaks: Floats = np.maximum(np.abs(runs).max(axis=-1, keepdims=True), SMALLEST_PEAK)
    return peaks / np.float32(LARGEST[dtype])


def _saturate(values: Floats, dtype: CacheDtype) -> Floats:
    return values if dtype == FLOAT32 else values.clip(-LARGEST[dtype], LARGEST[dtype])


def _round(values: Floats, dtype: CacheDtype) -> Bytes:
    """To nearest, and ties to even."""
    values = _saturate(values, dtype)
    return (np.rint(np.nan_to_num(values)) if dtype == INT8 else values).astype(dtype, order="C").view(np.uint8)


def _upcast(stored: Bytes, dtype: CacheDtype) -> Floats:
    return np.ascontiguousarray(stored).view(dtype).astype(np.float32)


def _pad(values: NDArray[Any], multiple: int) -> NDArray[Any]:
    return np.concatenate([values, np.zeros((*values.shape[:-1], -values.shape[-1] % multiple), values.dtype)], axis=-1)
