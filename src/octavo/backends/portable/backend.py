"""The portable back end. `Backend` documents its methods."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import (
    SILU,
    Activation,
    Array,
    AttentionLayer,
    Batch,
    BatchIndex,
    Collectives,
    DeviceBatch,
    Draw,
    EncoderAttention,
    Floats,
    HostMatrix,
    HostTensor,
    Ints,
    LowRank,
    RowRun,
    Scores,
    StepLimits,
)
from octavo.backends.cache_formats import FLOAT16, FLOAT32, CacheDtype
from octavo.backends.portable import arrays, products
from octavo.backends.portable.arrays import ArrayLibrary, LibraryName
from octavo.backends.portable.attention import PortableCache, PortableRope, attention, encoder_attention
from octavo.backends.portable.hyper_connections import PortableHyperConnections
from octavo.backends.portable.latent import PortableLatent
from octavo.backends.portable.products import PortableMatrix, PortableRouting, PortableStack
from octavo.backends.portable.recurrent import PortableRecurrent
from octavo.backends.portable.sampling import sample_row, score_row
from octavo.backends.shared_experts import ExpertExchange, SharedExperts, mix_on_host
from octavo.core import host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_info import DeviceInfo

ROUGH_FLOPS = 1e10


class PortableBackend:
    def __init__(self, *, exact: bool, library: LibraryName = "numpy", cache_dtype: CacheDtype | None = None) -> None:
        self.cache_dtype = (FLOAT32 if exact else FLOAT16) if cache_dtype is None else cache_dtype
        self._library = ArrayLibrary(library)
        self._xp = self._library.xp
        self._loaded_bytes = 0
        self.latent = PortableLatent(self._library)
        self.recurrent = PortableRecurrent(self._library)
        self.routing = PortableRouting(self._xp)
        self.hyper_connections = PortableHyperConnections(self._xp)
        self.ranks = PortableRanks(self._xp)

    def describe(self) -> DeviceInfo:
        return DeviceInfo(
            backend="portable",
            name=host.cpu_name(),
            kernels=f"{self._library.name} {self._library.version}",
            total_memory_bytes=host.total_memory_bytes(),
            free_memory_bytes=host.free_memory_bytes(),
            flops=ROUGH_FLOPS,
        )

    def close(self) -> None:
        """There are no threads to end."""

    # Loading

    def load_matrix(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None = None,
        *,
        activation: Activation | None = None,
        in_bulk: bool = False,
    ) -> PortableMatrix:
        kept, sizes = zip(*(products.keep(self._library, part) for part in parts), strict=True)
        self._loaded_bytes += sum(sizes)
        return PortableMatrix(kept, None if bias is None else self.load_vector(bias), activation=activation)

    def load_gated_matrix(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        bias: HostTensor | None = None,
        *,
        activation: Activation = SILU,
        in_bulk: bool = False,
    ) -> PortableMatrix:
        return replace(self.load_matrix([gate, up], bias, activation=activation), is_gated=True)

    def load_stack(self, matrices: Sequence[PortableMatrix]) -> PortableStack:
        return tuple(matrices)

    def set_adapter(self, matrix: PortableMatrix, slot: int, parts: Sequence[LowRank]) -> None:
        floats = self._library.floats
        matrix.adapters[slot] = [(part.first_output, floats(part.a), floats(part.b)) for part in parts]

    def load_vector(self, values: HostTensor) -> Array:
        self._loaded_bytes += values.size * np.dtype(np.float32).itemsize
        return self._library.floats(values)

    def load_rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> PortableRope:
        return PortableRope(np.array(inverse_frequencies, np.float32), magnitude, axes)

    def loaded_bytes(self) -> int:
        return self._loaded_bytes

    def allocate_cache(self, layout: CacheLayout) -> PortableCache:
        # An anonymous mapping takes memory only where it is written, and by small pages, unlike numpy's large arrays.
        try:
            pages = mmap.mmap(-1, layout.total_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        return PortableCache(np.frombuffer(pages, np.uint8), layout, self.cache_dtype)

    def read_cache(self, cache: PortableCache, start: int, out: NDArray[np.uint8]) -> None:
        out[:] = cache.pool[start : start + len(out)]

    def write_cache(self, cache: PortableCache, start: int, content: NDArray[np.uint8]) -> None:
        cache.pool[start : start + len(content)] = content

    # Running

    def upload(self, batch: Batch) -> Batch:
        return batch

    def capture(self, forward: Callable[[Batch], Array], limits: StepLimits) -> Callable[[Batch], Array]:
        return forward

    def from_host(self, rows: Floats) -> Array:
        return self._library.floats(rows)

    def to_host(self, x: Array) -> Floats:
        return self._library.to_host(x)

    def slice_rows(self, x: Array, start: int, stop: int) -> Array:
        return x[start:stop, :]

    def pad_rows(self, x: Array, count: int) -> Array:
        return self.put_rows(self._xp.empty((count, x.shape[1]), dtype=x.dtype), 0, x)

    def put_rows(self, x: Array, start: int, part: Array) -> Array:
        x[start : start + part.shape[0], :] = part
        return x

    def copy(self, x: Array) -> Array:
        return self._xp.asarray(x, copy=True)

    # A model's ops

    def embed(self, table: PortableMatrix, batch: Batch, first_token: int = 0) -> Array:
        (weight,) = table.parts
        out = self._xp.zeros((len(batch.token_ids), weight.shape[1]), dtype=self._xp.float32)
        for index, row in enumerate((batch.token_ids - first_token).tolist()):
            if 0 <= row < weight.shape[0]:
                out[index : index + 1, :] = products.weight_rows(self._library, weight, row, row + 1)
        return out

    def adapter_slots(self, batch: Batch) -> Array:
        slots = np.zeros_like(batch.token_ids) if batch.adapter_slots is None else batch.adapter_slots
        return self._library.floats(slots[:, None])

    def add_embedding(self, x: Array, table: Array, batch: Batch, index: BatchIndex, offset: int = 0) -> Array:
        rows = self._xp.reshape(table, (-1, x.shape[1]))
        given = batch.positions if index == "positions" else batch.token_type_ids
        ids = np.zeros_like(batch.positions) if given is None else given
        return x + self._xp.take(rows, self._library.indices(np.minimum(ids + offset, rows.shape[0] - 1)), axis=0)

    def place_pictures(self, x: Array, batch: Batch, first_column: int, *, add: bool) -> Array:
        if (pictures := batch.picture_rows) is not None:
            embeddings = self._library.floats(pictures.embeddings[:, first_column : first_column + x.shape[1]])
            for index, row in enumerate(pictures.rows.tolist()):
                x[row, :] = x[row, :] + embeddings[index, :] if add else embeddings[index, :]
        return x

    def rms_norm(self, x: Array, weight: Array, eps: float, residual: Array | None = None) -> Array:
        xp = self._xp

        def normalise(row: Array) -> Array:
            return xp.reshape(arrays.rms_norm(xp, xp.reshape(row, (-1, weight.shape[0])), weight, eps), (-1,))

        return self.scale(arrays.map_rows(xp, normalise, x, x.shape[1]), 1, residual)

    def layer_norm(self, x: Array, weight: Array, bias: Array | None, eps: float) -> Array:
        xp = self._xp
        return arrays.map_rows(xp, lambda row: arrays.layer_norm(xp, row, weight, bias, eps), x, x.shape[1])

    def mean_squares(self, x: Array, first: int, second: int) -> Array:
        xp = self._xp

        def means(row: Array) -> Array:
            return xp.stack([xp.mean(part * part) for part in (row[:first], row[first : first + second])])

        return arrays.map_rows(xp, means, x, 2)

    def linear(
        self, x: Array, matrix: PortableMatrix, residual: Array | None = None, *, slots: Array | None = None
    ) -> Array:
        return self.scale(products.product(self._library, x, matrix, slots), 1, residual)

    def gated_linear(self, x: Array, matrix: PortableMatrix, *, slots: Array | None = None) -> Array:
        return products.product(self._library, x, matrix, slots)

    def grouped_linear(self, x: Array, stack: PortableStack, *, slots: Array | None = None) -> Array:
        return products.grouped_product(self._library, x, stack, slots)

    def mix_experts(
        self,
        x: Array,
        routes: Array,
        gate_up: PortableStack,
        down: PortableStack,
        residual: Array | None = None,
        *,
        slots: Array | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> Array:
        experts = dict(enumerate(zip(gate_up, down, strict=True), first_expert))
        return self.scale(products.mix_experts(self._library, x, routes, experts, slots), 1, residual)

    def mix_shared_experts(self, x: Array, routes: Array, experts: SharedExperts, exchange: ExpertExchange) -> Array:
        return self.from_host(mix_on_host(self, self.to_host(x), self.to_host(routes), experts, exchange))

    def slice_columns(self, x: Array, start: int, stop: int) -> Array:
        return self.copy(x[:, start:stop])

    def join_columns(self, parts: Sequence[Array]) -> Array:
        return self._xp.concat(list(parts), axis=1)

    def scale(self, x: Array, factor: float, residual: Array | None = None) -> Array:
        return x * factor if residual is None else x * factor + residual

    def scale_columns(self, x: Array, factors: Array) -> Array:
        return x * self._xp.tile(factors, (x.shape[1] // factors.shape[0],))

    def scale_by_position(self, x: Array, columns: int, beta: float, period: int, batch: Batch) -> Array:
        factors = [1 + beta * math.log1p(position // period) for position in batch.positions.tolist()]
        x[:, :columns] *= self._library.floats(np.array(factors)[:, None])
        return x

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y

    def activate(self, x: Array, activation: Activation) -> Array:
        return arrays.map_rows(self._xp, lambda row: arrays.activate(self._xp, row, activation), x, x.shape[1])

    def clip(self, x: Array, low: Array, high: Array) -> Array:
        return self._xp.minimum(self._xp.maximum(x, low), high)

    def soft_cap(self, x: Array, cap: float) -> Array:
        return arrays.map_rows(self._xp, lambda row: cap * self._xp.tanh(row / cap), x, x.shape[1])

    def attention(
        self, qkv: Array, layer: AttentionLayer, cache: PortableCache, batch: Batch, mean_squares: Array | None = None
    ) -> Array:
        return attention(self._library, qkv, layer, cache, batch, mean_squares)

    def encoder_attention(self, qkv: Array, layer: EncoderAttention, batch: Batch) -> Array:
        return encoder_attention(self._library, qkv, layer, batch)

    def select_outputs(self, x: Array, batch: Batch) -> Array:
        return self._xp.take(x, self._library.indices(batch.output_rows), axis=0)

    # The runner's ops. Infinite and NaN logits have defined results, so numpy's warnings about them are noise.

    def sample(self, logits: Array, draws: Sequence[Draw], *, keep_processed: bool = False) -> Ints:
        token_ids = np.empty(len(draws), np.int32)
        with np.errstate(all="ignore"):
            for index, draw in enumerate(draws):
                token_ids[index], logits[draw.row, :] = sample_row(self._library, logits[draw.row, :], draw)
        return token_ids

    def spread_logits(self, logits: Array, token_ids: Array, vocab_size: int) -> Array:
        out = np.full((logits.shape[0], vocab_size), -np.inf, np.float32)
        out[:, self.to_host(token_ids).astype(np.intp)] = self.to_host(logits)
        return self.from_host(out)

    def score(self, logits: Array, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
        values = np.empty(len(rows), np.float32)
        token_ranks = np.empty(len(rows), np.int32)
        top_token_ids = np.empty((len(rows), count), np.int32)
        top_values = np.empty((len(rows), count), np.float32)
        with np.errstate(all="ignore"):
            for index, (row, token_id) in enumerate(zip(rows.tolist(), token_ids.tolist(), strict=True)):
                values[index], token_ranks[index], best, best_values = score_row(
                    self._xp, logits[row, :], token_id, count, normalise
                )
                top_token_ids[index] = self._library.to_host(best)
                top_values[index] = self.to_host(best_values)
        return Scores(values, token_ranks, top_token_ids, top_values)

    def mean_rows(self, x: Array, runs: Sequence[RowRun], sums_so_far: Floats | None = None) -> Floats:
        means = np.zeros((len(runs), x.shape[1]), np.float32) if sums_so_far is None else sums_so_far.copy()
        rows = self.to_host(x)
        with np.errstate(all="ignore"):
            for mean, run in zip(means, runs, strict=True):
                for row in rows[run.start : run.stop]:
                    mean += row
                mean /= run.divisor
                length = np.sqrt(np.sum(mean.astype(np.float64) ** 2))
                mean /= np.float32(np.nan if not np.isfinite(length) else max(length, 1e-12) if run.normalise else 1)
        return means


class PortableRanks:
    """`RankOps`, on arrays that a transport can take as they are."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def sum(self, x: Array, collectives: Collectives) -> Array:
        x = self._contiguous(x, x.shape[1])
        if x.shape[0]:
            collectives.sum(x)
        return x

    def gather(self, x: Array, width: int, collectives: Collectives) -> Array:
        xp = self._xp
        share = -(-width // collectives.size)
        parts = xp.empty((collectives.size, x.shape[0], share), dtype=xp.float32)
        if x.shape[0]:
            collectives.gather(self._contiguous(x, share), parts)
        return xp.concat([parts[rank, :, : width - rank * share] for rank in range(collectives.size)], axis=1)

    def send(self, x: Array, collectives: Collectives) -> None:
        collectives.send(self._contiguous(x, x.shape[1]))

    def receive(self, width: int, batch: DeviceBatch, collectives: Collectives) -> Array:
        x = self._xp.empty((len(batch.token_ids), width), dtype=self._xp.float32)
        collectives.receive(x)
        return x

    def _contiguous(self, x: Array, width: int) -> Array:
        """A copy, padded with zeros to `width` columns."""
        copy = self._xp.zeros((x.shape[0], width), dtype=self._xp.float32)
        copy[:, : x.shape[1]] = x
        return copy
