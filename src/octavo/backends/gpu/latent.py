"""Latent, sparse and compressed attention. `LatentOps` documents the methods."""

from collections.abc import Sequence

import torch

from octavo.backends.cache_formats import UNROTATED, CacheDtype
from octavo.backends.gpu import indexer, latent_attention, latent_rows, latent_write
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache
from octavo.backends.gpu.device import Gpu
from octavo.backends.latent import Compressor, Entries, LatentAttention, Rotation


class GpuLatent:
    def __init__(self, gpu: Gpu, cache_dtype: CacheDtype) -> None:
        self._gpu = gpu
        self._dtype = UNROTATED.stored_dtype(cache_dtype)

    def slice_heads(self, x: torch.Tensor, head_dim: int, start: int, stop: int) -> torch.Tensor:
        heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim)
        return heads[:, :, start:stop].clone(memory_format=torch.contiguous_format).flatten(1)

    def layer_norm(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
        return latent_rows.layer_norm(self._gpu, x, weight, bias, eps)

    def rotate(self, x: torch.Tensor, rotation: Rotation, batch: GpuBatch, *, inverse: bool = False) -> torch.Tensor:
        return latent_rows.rotate(self._gpu, x, rotation, batch.positions, inverse)

    def store(self, parts: Sequence[torch.Tensor], entries: Entries, cache: GpuCache, batch: GpuBatch) -> None:
        latent_write.store(self._gpu, parts, entries, cache, self._dtype, batch)

    def compress(self, x: torch.Tensor, compressor: Compressor, cache: GpuCache, batch: GpuBatch) -> None:
        latent_write.compress(self._gpu, x, compressor, cache, self._dtype, batch)

    def select(
        self, queries: torch.Tensor, weights: torch.Tensor, keys: Entries, count: int, cache: GpuCache, batch: GpuBatch
    ) -> torch.Tensor:
        return indexer.select(self._gpu, queries, weights, keys, count, cache, self._dtype, batch)

    def attend(
        self,
        queries: Sequence[torch.Tensor],
        layer: LatentAttention,
        cache: GpuCache,
        batch: GpuBatch,
        selection: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return latent_attention.attend(self._gpu, queries, layer, cache, self._dtype, batch, selection)
