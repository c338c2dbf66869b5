"""Lists a model's tensors and cache states from its config, allocating nothing."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.backends.base import Floats, Matrix, Rope, Vector
from octavo.backends.cache_formats import UNROTATED, Coding
from octavo.checkpoint.formats import (
    CODE_DTYPES,
    FLOAT32,
    IDS,
    Format,
    PackedFormat,
    Packing,
    Shape,
    TensorType,
    Weight,
    sibling,
)
from octavo.core.cache_layout import LayerState
from octavo.models.base import Experts, FusedExperts, Stacked
from octavo.models.storage import Storage


@dataclass(frozen=True)
class Product:
    """A matrix, or a stack of `count` of them, as a back end will hold it."""

    sources: list[str]
    """The weights that it is made from, whose formats decide its own. With none, it is float32."""
    outputs: int
    inputs: int
    count: int = 1
    unpacked: bool = False
    name: str = ""
    """The tensor that it holds, where it has no sources."""
    plain: bool = False
    """As in `Builder.matrix`."""

    @property
    def label(self) -> str:
        return self.name or self.sources[0]


class Inventory:
    """A `Builder` that notes what is asked of it. Its handles are None."""

    def __init__(self, storage: Storage, cache_dtype: np.dtype[Any]) -> None:
        self.weights: dict[str, Weight] = {}
        self.products: list[Product] = []
        self.vector_sizes: list[int] = []
        self.states: list[LayerState] = []
        self.expert_counts: set[int] = set()
        self.widest_row = 0
        """The most values that a token brings to one product of a layer and takes from it."""
        self.cache_dtype = cache_dtype
        """What the states hold, which for latent ones may not be quite what was asked."""
        self._storage = storage
        self._asked_dtype = cache_dtype
        self._num_idle_parameters = 0

    def emptied(self) -> "Inventory":
        """A new one, for the same checkpoint and cache."""
        return Inventory(self._storage, self._asked_dtype)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Each weight's shape as the model sees it."""
        return {name: weight.shape for name, weight in self.weights.items()}

    @property
    def tensors(self) -> dict[str, TensorType]:
        """What a checkpoint's headers are expected to list, scales included. It leaves integer weights out."""
        tensors = {}
        for name, (shape, kind) in self.weights.items():
            if isinstance(kind, Packing):
                tensors[name] = TensorType(kind.codes_shape(shape), CODE_DTYPES[kind.name])
                scales = TensorType(kind.scales_shape(shape), self._storage.scale_dtype)
                tensors[sibling(name, self._storage.scale_name)] = scales
            elif isinstance(kind, np.dtype):
                tensors[name] = TensorType(shape, kind)
        return tensors

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def num_active_parameters(self) -> int:
        return self.num_parameters - self._num_idle_parameters

    def packing(self, module: str) -> Hashable:
        return kind if isinstance(kind := self._format(module), PackedFormat) else None

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, plain: bool = False) -> Matrix:
        sources = []
        for module, size in outputs.items():
            sources.append(self._linear(module, (size, inputs), plain=plain))
            if bias:
                self._vector(f"{module}.bias", (size,), self._storage.dtype)
        self.products.append(Product(sources, sum(outputs.values()), inputs, plain=plain))
        if not plain:  # The head is plain, and meets only a few of a step's rows at a time.
            self._note_row(inputs + sum(outputs.values()))

    def gated_matrix(
        self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False, limit: float | None = None
    ) -> Matrix:
        self.matrix({gate: outputs, up: outputs}, inputs, bias=bias)

    def experts(self, experts: Experts) -> tuple[Stacked, Stacked]:
        layout, count, hidden, width = experts.layout, experts.count, experts.hidden, experts.width
        if isinstance(layout, FusedExperts):
            gate_up = [self._linear(layout.gate_up, (count, 2 * width, hidden), is_expert=True)]
            down = [self._linear(layout.down, (count, hidden, width), is_expert=True)]
        else:
            modules = [layout.modules(expert) for expert in experts.ids]
            gate_up = [self._linear(half, (width, hidden), is_expert=True) for m in modules for half in (m.gate, m.up)]
            down = [self._linear(m.down, (hidden, width), is_expert=True) for m in modules]
        self.expert_counts.add(count)
        self._note_row(experts.per_token * (hidden + width))
        self._num_idle_parameters += (count - experts.per_token) * 3 * hidden * width
        return self._stack(Product(gate_up, 2 * width, hidden, count)), self._stack(Product(down, hidden, width, count))

    def grouped(self, module: str, groups: int, outputs: int, inputs: int) -> Stacked:
        self._note_row(groups * (inputs + outputs))
        return self._stack(Product([self._linear(module, (groups * outputs, inputs))], outputs, inputs, groups))

    def absorbed(self, module: str, heads: int, key_dim: int, value_dim: int, latent: int) -> tuple[Stacked, Stacked]:
        sources = [self._linear(module, (heads * (key_dim + value_dim), latent))]
        self._note_row(heads * (latent + max(key_dim, value_dim)))
        keys = self._stack(Product(sources, latent, key_dim, heads, unpacked=True))
        return keys, self._stack(Product(sources, value_dim, latent, heads, unpacked=True))

    def vector(self, module: str, size: int) -> Vector:
        self._vector(f"{module}.weight", (size,), self._storage.norm_dtype)

    def named_vector(self, name: str, shape: Shape) -> Vector:
        self._vector(name, shape, FLOAT32)

    def named_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        self.weights[name] = Weight((outputs, inputs), FLOAT32)
        self.products.append(Product([], outputs, inputs, name=name))

    def id_table(self, name: str, rows: int, columns: int, bound: int) -> Matrix:
        self.weights[name] = Weight((rows, columns), IDS)
        self.products.append(Product([], rows, columns, name=name))

    def constant(self, values: Floats) -> Vector:
        self.vector_sizes.append(values.size)

    def rope(self, inverse_frequencies: Floats, magnitude: float) -> Rope:
        """Rope has no weights."""

    def state(
        self,
        values_per_entry: int,
        window: int | None,
        *,
        coding: Coding = UNROTATED,
        tokens_per_entry: int = 1,
        float32: bool = False,
    ) -> int:
        self.cache_dtype = coding.stored_dtype(self._asked_dtype)
        dtype = FLOAT32 if float32 else self.cache_dtype
        self.states.append(LayerState(coding.entry_bytes(dtype, values_per_entry), tokens_per_entry, window))
        return len(self.states) - 1

    def _linear(self, module: str, shape: Shape, *, plain: bool = False, is_expert: bool = False) -> str:
        self.weights[name := f"{module}.weight"] = Weight(shape, self._format(module, plain, is_expert))
        return name

    def _format(self, module: str, plain: bool = False, is_expert: bool = False) -> Format:
        if (stated := self._storage.stated_format(f"{module}.weight")) is not None:
            return stated
        return self._storage.dtype if plain else self._storage.format(module, is_expert=is_expert)

    def _vector(self, name: str, shape: Shape, kind: Format) -> None:
        self.weights[name] = Weight(shape, kind)
        self.vector_sizes.append(math.prod(shape))

    def _note_row(self, values: int) -> None:
        self.widest_row = max(self.widest_row, values)

    def _stack(self, product: Product) -> Stacked:
        self.products.append(product)
        return Stacked(None, (None,) * product.count)
