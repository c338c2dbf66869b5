"""Keeps the adapters that a step needs in the back end's slots.

The back end keeps a few adapters in numbered slots. Before a step, those that the plan needs replace the ones used
longest ago. `models/ops.py` passes each row's slot to every product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from octavo.backends.base import Backend, Batch, Matrix
from octavo.core.adapter import Adapter
from octavo.core.plan import Chunk
from octavo.loading.weight_map import WeightMap

BASE_SLOT = 0


@dataclass(frozen=True)
class _Resident:
    slot: int
    matrices: Sequence[Matrix]


class AdapterSlots:
    def __init__(self, backend: Backend, weights: WeightMap, num_slots: int) -> None:
        self._backend = backend
        self._weights = weights
        self._num_slots = num_slots
        self._residents: dict[str, _Resident] = {}
        """By digest, the least recently used first. They do not keep an adapter's own tensors alive."""

    def prepare(self, chunks: Sequence[Chunk], batch: Batch) -> Batch:
        """Put the chunks' adapters in slots, and give each of the batch's rows its own.

        Repeated rows come first, and keep theirs: the batch has the slots of just those, or none for the base model.
        """
        needed = {chunk.adapter.digest: chunk.adapter for chunk in chunks if chunk.adapter}
        kept = [] if batch.adapter_slots is None else batch.adapter_slots.tolist()
        if not (needed or any(kept)):
            return replace(batch, adapter_slots=None) if kept else batch
        residents, kept_slots = self._residents, set(kept)
        in_use = {*needed, *(digest for digest, resident in residents.items() if resident.slot in kept_slots)}
        assert len(in_use) <= self._num_slots, "the plan has too many adapters"
        for digest in [digest for digest in residents if digest in in_use]:
            residents[digest] = residents.pop(digest)
        for digest, adapter in needed.items():
            if digest not in residents:
                self._swap_in(adapter)
        slots = kept or [BASE_SLOT] * (len(batch.row_starts) - 1 - len(chunks))
        slots += [residents[chunk.adapter.digest].slot if chunk.adapter else BASE_SLOT for chunk in chunks]
        return replace(batch, adapter_slots=np.array(slots, np.int32).repeat(np.diff(batch.row_starts)))

    def _swap_in(self, adapter: Adapter) -> None:
        if len(self._residents) < self._num_slots:
            old = _Resident(len(self._residents) + 1, ())
        else:
            old = self._residents.pop(next(iter(self._residents)))
        # Clearing comes first, so that the two adapters never take memory at once.
        for matrix in old.matrices:
            self._backend.set_adapter(matrix, old.slot, ())
        changed = []
        for matrix, parts in self._weights.place_adapter(adapter.updates):
            self._backend.set_adapter(matrix, old.slot, parts)
            changed.append(matrix)
        self._residents[adapter.digest] = _Resident(old.slot, changed)
