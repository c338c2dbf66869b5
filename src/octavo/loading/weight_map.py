"""The one map from a checkpoint's names to the weights that a rank has loaded.

The model gets its handles from it, and adapters find through it the matrices that they change.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octavo.backends.base import LowRank, Matrix, Stack, Vector
from octavo.backends.shared_experts import SharedExperts
from octavo.checkpoint.heads import EMBEDDINGS, HEADS
from octavo.checkpoint.slices import Slice
from octavo.core.adapter import WeightUpdate
from octavo.loading.inventory import Inventory, Part, Product


@dataclass(frozen=True, slots=True, eq=False)
class LoadedMatrix:
    """A matrix on the device, alone or in a stack, and what it was made from."""

    matrix: Matrix
    parts: Sequence[Part]
    product: Product


class WeightMap:
    """`Loader` fills it in."""

    def __init__(self, slices: Mapping[str, Slice]) -> None:
        self.slices = slices
        """The part of each tensor that the rank holds, where that is not all of it."""
        self.vectors: dict[str, Vector] = {}
        self.handles: dict[Product, list[Matrix | Stack]] = {}
        """One for each product, or several if it was separated."""
        self.loaded: list[LoadedMatrix] = []
        self.shared_experts: dict[str, SharedExperts] = {}
        """If replicas share the experts, each layer's, in the model's order. The builder fills it in."""

    @cached_property
    def matrices(self) -> Mapping[str, Sequence[LoadedMatrix]]:
        """Those that hold some of each weight or bias. Fused experts are also under the names that adapters use."""
        holders = defaultdict(list)
        for loaded in self.loaded:
            names = {part.tensor for part in loaded.parts}
            names |= {f"{part.module}.weight" for part in loaded.parts if part.module}
            if loaded.product.bias:
                names |= {f"{name.removesuffix('.weight')}.bias" for name in names}
            for name in names:
                holders[name].append(loaded)
        return dict(holders)

    def place_adapter(self, updates: Mapping[str, WeightUpdate]) -> Iterator[tuple[Matrix, list[LowRank]]]:
        """Each matrix of this rank that the updates change, with what they add to it."""
        # An adapter of a tied head has the embedding's name, and the weights may since have shown a separate head.
        head = next((name for name in HEADS if f"{name}.weight" in self.matrices), None)
        updates = {head if head and module in EMBEDDINGS else module: one for module, one in updates.items()}
        updates = {module: _sliced(one, self.slices.get(f"{module}.weight")) for module, one in updates.items()}
        changed = (loaded for module in updates for loaded in self.matrices.get(f"{module}.weight", ()))
        for loaded in dict.fromkeys(changed):
            yield loaded.matrix, _low_rank_parts(loaded, updates)


def adapter_targets(inventory: Inventory) -> dict[str, tuple[int, int]]:
    """The [outputs, inputs] of each module that adapters may change: the embedding only if it is the head too."""
    shapes = dict(inventory.unread_modules)
    for part in (part for product in inventory.products for part in product.parts):
        if part.module:
            *_, outputs, inputs = inventory.weights[part.tensor].shape
            shapes[part.module] = outputs if part.member is None else part.num_rows, inputs
    has_head = any(name in shapes for name in HEADS)
    return {name: shape for name, shape in shapes.items() if not (has_head and name in EMBEDDINGS)}


def _sliced(update: WeightUpdate, part: Slice | None) -> WeightUpdate:
    if part is None:
        return update
    a = update.a if part.columns is None else update.a[:, part.columns.start : part.columns.stop]
    return WeightUpdate(a, Slice(part.rows).of(update.b), update.scale)


def _low_rank_parts(loaded: LoadedMatrix, updates: Mapping[str, WeightUpdate]) -> list[LowRank]:
    factors: list[LowRank] = []
    first_output = 0
    previous = None
    for part in loaded.parts:
        if update := updates.get(part.module or ""):
            first = (part.first_row or 0) if part.member is None else 0  # A fused expert is a module of its own.
            b = update.b[first : first + part.num_rows].astype(np.float32, order="C") * np.float32(update.scale)
            if loaded.product.transposed:
                factors.append(LowRank(first_output, b.T.copy(), update.a.T.astype(np.float32, order="C")))
            elif previous and previous.a is update.a:  # Fused experts' gate and up need only one product with A.
                factors[-1] = LowRank(factors[-1].first_output, factors[-1].a, np.concatenate([factors[-1].b, b]))
            else:
                factors.append(LowRank(first_output, update.a.astype(np.float32, order="C"), b))
        first_output += part.num_rows
        previous = update
    return factors
