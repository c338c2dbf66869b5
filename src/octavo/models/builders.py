"""The two ways to build a model: take its inventory, which allocates nothing, or load it onto a back end."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from octavo.backends.base import Backend, Floats, HostTensor, Matrix, Rope, Vector
from octavo.checkpoint.tensors import Shape, Tensors
from octavo.core.cache_layout import LayerState
from octavo.core.errors import StartupError


class Inventory:
    """A `Builder` that notes what is asked of it."""

    def __init__(self, cache_dtype: np.dtype[Any]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.products: list[list[str]] = []
        """The tensors that make up each matrix."""
        self.states: list[LayerState] = []
        self._cache_dtype = cache_dtype

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Matrix:
        self.products.append([f"{module}.weight" for module in outputs])
        for module, size in outputs.items():
            self.shapes[f"{module}.weight"] = (size, inputs)
            if bias:
                self.shapes[f"{module}.bias"] = (size,)

    def gated_matrix(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        self.matrix({gate: outputs, up: outputs}, inputs, bias=bias)

    def vector(self, module: str, size: int) -> Vector:
        self.shapes[f"{module}.weight"] = (size,)

    def rope(self, inverse_frequencies: Floats, magnitude: float) -> Rope:
        """Rope has no weights."""

    def state(self, values_per_token: int, window: int | None) -> int:
        self.states.append(LayerState(values_per_token * self._cache_dtype.itemsize, window=window))
        return len(self.states) - 1


class Loader:
    """A `Builder` that hands tensors to a back end, holding only those of one matrix at a time."""

    def __init__(
        self, backend: Backend, tensors: Tensors, dtype: np.dtype[Any] | None, on_read: Callable[[int], None]
    ) -> None:
        """Tensors are converted to `dtype`, if one is given. `on_read` is told each one's number of values."""
        self._backend = backend
        self._tensors = tensors
        self._dtype = dtype
        self._on_read = on_read
        self._num_states = 0

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Matrix:
        return self._backend.load_matrix(self._weights(outputs, inputs), self._bias(outputs) if bias else None)

    def gated_matrix(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        halves = {gate: outputs, up: outputs}
        gate_weight, up_weight = self._weights(halves, inputs)
        return self._backend.load_gated_matrix(gate_weight, up_weight, self._bias(halves) if bias else None)

    def vector(self, module: str, size: int) -> Vector:
        return self._backend.load_vector(self._read(f"{module}.weight", (size,)))

    def rope(self, inverse_frequencies: Floats, magnitude: float) -> Rope:
        return self._backend.load_rope(inverse_frequencies, magnitude)

    def state(self, values_per_token: int, window: int | None) -> int:
        self._num_states += 1
        return self._num_states - 1

    def _weights(self, outputs: Mapping[str, int], inputs: int) -> list[HostTensor]:
        parts = [self._read(f"{module}.weight", (size, inputs)) for module, size in outputs.items()]
        dtype = common_dtype(part.dtype for part in parts)
        return [part.astype(dtype, copy=False) for part in parts]

    def _bias(self, outputs: Mapping[str, int]) -> HostTensor:
        parts = [self._read(f"{module}.bias", (size,)) for module, size in outputs.items()]
        return np.concatenate([part.astype(np.float32) for part in parts])

    def _read(self, name: str, shape: Shape) -> HostTensor:
        tensor = self._tensors.read(name, shape)
        self._on_read(tensor.size)
        if self._dtype is None or tensor.dtype == self._dtype:
            return tensor
        with np.errstate(over="ignore"):
            converted = tensor.astype(self._dtype)
        if self._dtype == np.float16 and np.isinf(converted).any():
            raise StartupError(f"{name!r} holds values too large for float16; use --dtype auto or bfloat16.")
        return converted


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The type in which tensors can be stacked without loss."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else np.dtype(np.float32)
