"""What a model is, and what it may ask for while it is being built.

A model's constructor names each weight and cache state that it needs, and keeps the opaque handles that it gets back.
It never sees a file or an array. So the same constructor serves to list a model without allocating it, and to load it.
"""

from collections.abc import Mapping
from typing import Protocol

from octavo.backends.base import Array, Backend, Cache, DeviceBatch, Floats, Matrix, Rope, Vector


class Builder(Protocol):
    """Modules go by their checkpoint names, without the closing `.weight` or `.bias`."""

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Matrix:
        """One or more modules, each with its number of outputs, stacked into one product."""

    def gated_matrix(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix: ...

    def vector(self, module: str, size: int) -> Vector: ...

    def rope(self, inverse_frequencies: Floats, magnitude: float) -> Rope: ...

    def state(self, values_per_token: int, window: int | None) -> int:
        """Declare something kept in the cache, and return its index in `CacheLayout.places`."""


class Model(Protocol):
    def forward(self, ops: Backend, cache: Cache, batch: DeviceBatch) -> Array:
        """The final hidden rows of the batch's `output_rows`. It calls the same ops whatever the batch holds."""

    def logits(self, ops: Backend, hidden: Array) -> Array:
        """[rows, hidden] to [rows, vocabulary]."""

    def is_spare(self, tensor_name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""
