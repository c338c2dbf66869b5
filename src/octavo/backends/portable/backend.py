"""The portable back end. `Backend` documents its methods."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.backends.base import Array, AttentionLayer, Batch, Draw, Floats, HostTensor, Ints, Scores, StepLimits
from octavo.backends.portable import layers
from octavo.backends.portable.arrays import ArrayLibrary, LibraryName
from octavo.backends.portable.attention import PortableCache, PortableRope, attention
from octavo.backends.portable.latent import PortableLatent
from octavo.backends.portable.layers import PortableMatrix
from octavo.backends.portable.sampling import sample_row, score_row
from octavo.backends.portable.streams import PortableStreams
from octavo.core import host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_info import DeviceInfo

ROUGH_FLOPS = 1e10


class PortableBackend:
    def __init__(self, *, exact: bool, library: LibraryName = "numpy") -> None:
        self.cache_dtype: np.dtype[Any] = np.dtype(np.float32 if exact else np.float16)
        self._library = ArrayLibrary(library)
        self._xp = self._library.xp
        self._loaded_bytes = 0
        self.latent = PortableLatent(self._library)
        self.streams = PortableStreams(self._xp)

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

    def load_matrix(self, parts: Sequence[HostTensor], bias: HostTensor | None = None) -> PortableMatrix:
        weight = np.concatenate(parts)
        self._loaded_bytes += weight.nbytes
        return PortableMatrix(self._library.wrap(weight), None if bias is None else self.load_vector(bias))

    def load_gated_matrix(self, gate: HostTensor, up: HostTensor, bias: HostTensor | None = None) -> PortableMatrix:
        return self.load_matrix([gate, up], bias)

    def load_vector(self, values: HostTensor) -> Array:
        self._loaded_bytes += values.size * np.dtype(np.float32).itemsize
        return self._library.floats(values)

    def load_rope(self, inverse_frequencies: Floats, magnitude: float) -> PortableRope:
        return PortableRope(np.array(inverse_frequencies, np.float32), magnitude)

    def loaded_bytes(self) -> int:
        return self._loaded_bytes

    def allocate_cache(self, layout: CacheLayout) -> PortableCache:
        # An anonymous mapping takes memory only where it is written, and by small pages, unlike numpy's large arrays.
        try:
            pages = mmap.mmap(-1, layout.num_blocks * layout.page_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        pool = self._library.wrap(np.frombuffer(pages, self.cache_dtype))
        return PortableCache(pool, layout, self.cache_dtype.itemsize)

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

    def copy(self, x: Array) -> Array:
        return self._xp.asarray(x, copy=True)

    # A model's ops

    def embed(self, table: PortableMatrix, batch: Batch) -> Array:
        rows = self._xp.take(table.weight, self._library.indices(batch.token_ids), axis=0)
        return self._xp.astype(rows, self._xp.float32)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return layers.map_rows(self._xp, lambda row: layers.rms_norm(self._xp, row, weight, eps), x, x.shape[1])

    def linear(self, x: Array, matrix: PortableMatrix, residual: Array | None = None) -> Array:
        result = layers.product(self._xp, x, matrix)
        return result if residual is None else result + residual

    def gated_linear(self, x: Array, matrix: PortableMatrix) -> Array:
        halves = layers.product(self._xp, x, matrix)
        return layers.map_rows(self._xp, lambda row: layers.gate(self._xp, row), halves, halves.shape[1] // 2)

    def attention(self, qkv: Array, layer: AttentionLayer, cache: PortableCache, batch: Batch) -> Array:
        return attention(self._library, qkv, layer, cache, batch)

    def select_outputs(self, x: Array, batch: Batch) -> Array:
        return self._xp.take(x, self._library.indices(batch.output_rows), axis=0)

    # The runner's ops. Infinite and NaN logits have defined results, so numpy's warnings about them are noise.

    def sample(self, logits: Array, draws: Sequence[Draw], *, keep_processed: bool = False) -> Ints:
        token_ids = np.empty(len(draws), np.int32)
        with np.errstate(all="ignore"):
            for index, draw in enumerate(draws):
                token_ids[index], logits[draw.row, :] = sample_row(self._library, logits[draw.row, :], draw)
        return token_ids

    def score(self, logits: Array, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
        values, ranks = np.empty(len(rows), np.float32), np.empty(len(rows), np.int32)
        top_token_ids, top_values = np.empty((len(rows), count), np.int32), np.empty((len(rows), count), np.float32)
        with np.errstate(all="ignore"):
            for index, (row, token_id) in enumerate(zip(rows.tolist(), token_ids.tolist(), strict=True)):
                values[index], ranks[index], best, best_values = score_row(
                    self._xp, logits[row, :], token_id, count, normalise
                )
                top_token_ids[index], top_values[index] = self._library.to_host(best), self.to_host(best_values)
        return Scores(values, ranks, top_token_ids, top_values)
