"""The list of what one rank holds of a model: tensors, the matrices made from them, and cache states.

It has no values. Sizing, quantising, loading and the weight map all read this one list.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from octavo.backends.base import Activation
from octavo.checkpoint.formats import (
    CODE_DTYPES,
    FLOAT32,
    Format,
    PackedFormat,
    Packing,
    Shape,
    TensorType,
    Weight,
    common_format,
    sibling,
    stack_formats,
)
from octavo.checkpoint.slices import FormatOf, Slice
from octavo.checkpoint.text_names import is_of_a_tower
from octavo.core.cache_layout import LayerState, RecurrentState
from octavo.loading.storage import Storage
from octavo.models.base import Role
from octavo.models.splits import Units


class Part(NamedTuple):
    """A run of a matrix's outputs, and the rows that fill it. They count within the rank's slice of the tensor."""

    tensor: str
    num_rows: int
    module: str | None = None
    """Its name to adapters, if they may change it."""
    role: Role | None = None
    first_row: int | None = None
    """None if it takes all the rows."""
    member: int | None = None
    """The index along the first axis of a tensor that holds several experts."""


@dataclass(frozen=True)
class Product:
    """An [outputs, inputs] matrix, or a stack of them, as a back end will hold it."""

    members: tuple[tuple[Part, ...], ...]
    """The parts of each matrix."""
    outputs: int
    inputs: int
    is_stack: bool = False
    bias: bool = False
    plain: bool = False
    """As in `Builder.matrix`."""
    in_bulk: bool = False
    """As in `Backend.load_matrix`."""
    gated: bool = False
    activation: Activation | None = None
    separable: bool = False
    """Whether parts in unlike formats become matrices of their own."""
    dequantised: bool = False
    transposed: bool = False
    float32: bool = False
    id_bound: int | None = None
    """Set for a table of integers."""

    @property
    def parts(self) -> Iterator[Part]:
        return (part for member in self.members for part in member)

    def separated(self, format_of: FormatOf) -> list["Product"]:
        """The products that it is loaded as. Neighbours that are packed alike stay together."""
        if not self.separable:
            return [self]

        def packing(part: Part) -> Format | None:
            return kind if isinstance(kind := format_of(part.tensor), PackedFormat) else None

        runs = [tuple(run) for _, run in groupby(self.parts, packing)]
        return [replace(self, members=(run,), outputs=sum(part.num_rows for part in run)) for run in runs]

    def formats(self, format_of: FormatOf, conversion: np.dtype[Any] | None) -> list[Format]:
        """Of each member once it is loaded. `conversion` applies unless it can stay packed."""
        if self.float32:
            return [FLOAT32] * len(self.members)
        stored = [[format_of(part.tensor) for part in member] for member in self.members]
        if self.dequantised:
            return [common_format(formats, conversion, unpack=True) for formats in stored]
        return stack_formats(stored, conversion, gated=self.gated)


class Inventory:
    """`RankBuilder` fills it in."""

    def __init__(self, storage: Storage, cache_dtype: np.dtype[Any]) -> None:
        self.storage = storage
        self.asked_cache_dtype = cache_dtype
        self.cache_dtype = cache_dtype
        """What the states hold. A latent state may be stored in another type than was asked."""
        self.weights: dict[str, Weight] = {}
        """In the shapes that the rank holds."""
        self.slices: dict[str, Slice] = {}
        """The part of each tensor that the rank holds, where that is not all of it."""
        self.products: list[Product] = []
        self.unread_modules: dict[str, tuple[int, int]] = {}
        """The shapes of those that an adapter may name to no effect."""
        self.vectors: dict[str, bool] = {}
        """Whether each stays float32, whatever `--dtype` says."""
        self.vector_offsets: dict[str, float] = {}
        """Added to the stored values."""
        self.vector_sizes: list[int] = []
        """Of biases and constants too."""
        self.states: dict[str, LayerState] = {}
        self.recurrent_states: dict[str, RecurrentState] = {}
        self.widest_row = 0
        """The most values that a token brings to one product of a layer and takes from it."""
        self.num_idle_parameters = 0
        """Of the experts that a token is not routed to."""

        # What decides the layouts that the model allows.
        self.num_layers: int | None = None
        """None unless the model is a `LayeredModel`."""
        self.units: set[Units] = set()
        self.vocabularies: set[int] = set()
        self.expert_counts: set[int] = set()
        self.without_split: list[str] = []
        self.without_user: list[str] = []

    def emptied(self) -> "Inventory":
        """A new one, for the same checkpoint and cache."""
        return Inventory(self.storage, self.asked_cache_dtype)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Each weight's shape as the model sees it."""
        return {name: weight.shape for name, weight in self.weights.items()}

    @property
    def tensors(self) -> dict[str, TensorType]:
        """What a checkpoint's headers are expected to list, scales included. It leaves integers and NVFP4 out."""
        tensors = {}
        for name, (shape, kind) in self.weights.items():
            if isinstance(kind, Packing) and kind.name in CODE_DTYPES:
                tensors[name] = TensorType(kind.codes_shape(shape), CODE_DTYPES[kind.name])
                scales = TensorType(kind.scales_shape(shape), self.storage.scale_dtype)
                tensors[sibling(name, self.storage.scale_name)] = scales
            elif isinstance(kind, np.dtype):
                tensors[name] = TensorType(shape, kind)
        return tensors

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def num_tower_parameters(self) -> int:
        return sum(math.prod(weight.shape) for name, weight in self.weights.items() if is_of_a_tower(name))

    @property
    def num_active_parameters(self) -> int:
        return self.num_parameters - self.num_tower_parameters - self.num_idle_parameters

    @property
    def table_sizes(self) -> list[int]:
        """The parameters of each embedding or head."""
        tables = (one for one in dict.fromkeys(self.products) if next(one.parts).role is Role.TABLE)
        return [table.outputs * table.inputs for table in tables]
