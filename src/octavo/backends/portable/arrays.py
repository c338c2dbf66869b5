"""The little that the array API leaves to each library: getting arrays in and out."""

import importlib
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Array

LibraryName = Literal["numpy", "torch"]


class ArrayLibrary:
    def __init__(self, name: LibraryName) -> None:
        self.name = name
        # numpy follows the standard by itself, so the GPU's tests have their oracle in any Python.
        self.xp: Any = np if name == "numpy" else importlib.import_module(f"array_api_compat.{name}")
        self.version: str = importlib.import_module(name).__version__

    def wrap(self, host: NDArray[Any]) -> Array:
        """The library's view of a writable numpy array."""
        if self.name == "torch" and host.dtype.name == "bfloat16":  # torch does not know ml_dtypes.
            return self.xp.asarray(host.view(np.int16)).view(self.xp.bfloat16)
        return self.xp.asarray(host)

    def floats(self, host: NDArray[Any]) -> Array:
        """A float32 copy."""
        return self.wrap(np.array(host, np.float32))

    def indices(self, host: NDArray[Any]) -> Array:
        return self.wrap(np.array(host, np.int64))

    def to_host(self, x: Array) -> NDArray[Any]:
        return np.asarray(x).copy()
