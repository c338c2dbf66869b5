"""Runs a model with adapters, which it knows nothing of.

The back end keeps a few adapters in numbered slots. Before a step, those that the plan needs replace the ones used
longest ago. The model gets a view of the back end that adds the rows' slots to every product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from octavo.backends.base import Array, Backend, Batch, Cache, DeviceBatch, Matrix, Stack
from octavo.core.adapter import Adapter
from octavo.core.plan import Chunk
from octavo.models.base import Model
from octavo.runner.adapter_map import AdapterMap

BASE_SLOT = 0


@dataclass(frozen=True)
class _Resident:
    slot: int
    matrices: frozenset[int]


class AdapterSlots:
    def __init__(self, backend: Backend, adapter_map: AdapterMap, num_slots: int) -> None:
        self._backend = backend
        self._map = adapter_map
        self._num_slots = num_slots
        self._residents: dict[str, _Resident] = {}
        """By digest, the least recently used first. They do not keep an adapter's own tensors alive."""

    def prepare(self, chunks: Sequence[Chunk], batch: Batch) -> Batch:
        """Put the chunks' adapters in slots, and give each of the batch's rows its own."""
        needed = {chunk.adapter.digest: chunk.adapter for chunk in chunks if chunk.adapter}
        if not needed:
            return batch
        assert len(needed) <= self._num_slots, "the plan has too many adapters"
        residents = self._residents
        for digest in needed:
            if digest in residents:
                residents[digest] = residents.pop(digest)
        for digest, adapter in needed.items():
            if digest not in residents:
                self._swap_in(adapter)
        slots = [residents[chunk.adapter.digest].slot if chunk.adapter else BASE_SLOT for chunk in chunks]
        return replace(batch, adapter_slots=np.array(slots, np.int32).repeat(np.diff(batch.row_starts)))

    def _swap_in(self, adapter: Adapter) -> None:
        if len(self._residents) < self._num_slots:
            old = _Resident(len(self._residents) + 1, frozenset())
        else:
            old = self._residents.pop(next(iter(self._residents)))
        # Clearing comes first, so that the two adapters never take memory at once.
        for index in old.matrices:
            self._backend.set_adapter(self._map.matrix_at(index), old.slot, ())
        changed = []
        for index, parts in self._map.place(adapter.updates):
            self._backend.set_adapter(self._map.matrix_at(index), old.slot, parts)
            changed.append(index)
        self._residents[adapter.digest] = _Resident(old.slot, frozenset(changed))


def forward_with_adapters(model: Model, backend: Backend, cache: Cache, batch: DeviceBatch) -> Array:
    return model.forward(with_slots(backend, backend.adapter_slots(batch)), cache, batch)


def with_slots(backend: Backend, slots: Array) -> Backend:
    return cast(Backend, _SlottedOps(backend, slots))


class _SlottedOps:
    """Good for one pass. Products take token rows until the model first selects its outputs, and output rows after."""

    def __init__(self, backend: Backend, slots: Array) -> None:
        self._backend = backend
        self._slots = slots
        self._has_selected = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def select_outputs(self, x: Array, batch: DeviceBatch) -> Array:
        if not self._has_selected:
            self._slots, self._has_selected = self._backend.select_outputs(self._slots, batch), True
        return self._backend.select_outputs(x, batch)

    def linear(self, x: Array, matrix: Matrix, residual: Array | None = None) -> Array:
        return self._backend.linear(x, matrix, residual, slots=self._slots)

    def gated_linear(self, x: Array, matrix: Matrix) -> Array:
        return self._backend.gated_linear(x, matrix, slots=self._slots)

    def grouped_linear(self, x: Array, stack: Stack) -> Array:
        return self._backend.grouped_linear(x, stack, slots=self._slots)

    def mix_experts(self, *arguments: Any, **options: Any) -> Array:
        return self._backend.mix_experts(*arguments, slots=self._slots, **options)
