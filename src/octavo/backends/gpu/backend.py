"""The gpu back end. `Backend` documents its methods, and `device.py` the rules that all its ops keep."""

from collections.abc import Sequence

import numpy as np
import torch

from octavo.backends.base import Batch, Floats, HostTensor
from octavo.backends.gpu import rows
from octavo.backends.gpu.batch import BatchShape, GpuBatch
from octavo.backends.gpu.cache import GpuCache
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.latent import GpuLatent
from octavo.backends.gpu.products import ProductOps
from octavo.backends.gpu.rope import GpuRope
from octavo.backends.gpu.routing import GpuRouting
from octavo.backends.gpu.staging import Download, send
from octavo.backends.gpu.streams import GpuStreams
from octavo.core.cache_layout import CacheLayout


class GpuBackend(ProductOps):
    """`ProductOps` has whatever takes a matrix: loading, adapters, `embed`, the products, and `matrix_bytes`."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.gpu = gpu
        self.cache_dtype = np.dtype(np.float32 if gpu.dtype == torch.float32 else np.float16)
        self.latent = GpuLatent(gpu, self.cache_dtype)
        self.routing = GpuRouting(gpu)
        self.streams = GpuStreams(gpu)
        self._vector_bytes = 0

    def close(self) -> None:
        """There are no threads to end."""

    # Loading

    def load_vector(self, values: HostTensor) -> torch.Tensor:
        vector = self.gpu.tensor(values, torch.float32)
        self._vector_bytes += vector.nbytes
        return vector

    def load_rope(self, inverse_frequencies: Floats, magnitude: float) -> GpuRope:
        return GpuRope(self.gpu.tensor(inverse_frequencies, torch.float32), float(magnitude))

    def loaded_bytes(self) -> int:
        return self.matrix_bytes + self._vector_bytes

    def allocate_cache(self, layout: CacheLayout) -> GpuCache:
        return GpuCache(self.gpu.empty(layout.num_blocks * layout.page_bytes, dtype=torch.uint8), layout)

    # Running

    def upload(self, batch: Batch) -> GpuBatch:
        shape = BatchShape.of(batch)
        return shape.view(send(self.gpu, shape.pack(batch)))

    def from_host(self, rows: Floats) -> torch.Tensor:
        """float32, whatever the activations' type."""
        return send(self.gpu, rows)

    def to_host(self, x: torch.Tensor) -> Floats:
        return Download(self.gpu, x.float()).wait()

    def slice_rows(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[start:stop]

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    # A model's ops

    def adapter_slots(self, batch: GpuBatch) -> torch.Tensor:
        """float32, as the slots that the runner makes with `from_host` are."""
        return batch.adapter_slots[:, None].float()

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return rows.rms_norm(self.gpu, x, weight, eps)

    def slice_columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def join_columns(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), dim=1)

    def scale(self, x: torch.Tensor, factor: float, residual: torch.Tensor | None = None) -> torch.Tensor:
        return rows.scale(x, factor, residual)

    def select_outputs(self, x: torch.Tensor, batch: GpuBatch) -> torch.Tensor:
        """There may be none, so every op takes an array of no rows."""
        return x.index_select(0, batch.output_rows)
