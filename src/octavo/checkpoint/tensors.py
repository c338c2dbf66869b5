"""A model's tensors by name: those of a checkpoint, or random ones."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np

from octavo.backends.base import HostTensor
from octavo.checkpoint.safetensors_file import StoredTensor, read_header
from octavo.core.errors import StartupError

Shape: TypeAlias = tuple[int, ...]

WEIGHT_DTYPES: Mapping[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


class Tensors(Protocol):
    def read(self, name: str, shape: Shape) -> HostTensor:
        """Drop the result soon: it may hold pages of a file in memory."""


class Checkpoint:
    """The tensors in some safetensors files. Opening them reads only their headers."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.stored: dict[str, StoredTensor] = {}
        for path in paths:
            for name, tensor in read_header(path).items():
                if name in self.stored:
                    raise StartupError(
                        f"Both {self.stored[name].path} and {path} hold {name!r}; remove the file that does not belong."
                    )
                self.stored[name] = tensor

    def check(self, expected: Mapping[str, Shape], is_spare: Callable[[str], bool]) -> None:
        """Refuse unless the tensors are exactly those expected, plus spare ones."""
        remedy = "check that config.json and any --hf-overrides describe these weights"
        for name, tensor in self.stored.items():
            if tensor.dtype.name not in WEIGHT_DTYPES and not is_spare(name):
                raise StartupError(
                    f"The checkpoint stores {name!r} as {tensor.dtype.name}, and Octavo reads only unquantised "
                    "bfloat16, float16 and float32 weights; use such a copy of the model."
                )
        if missing := [name for name in expected if name not in self.stored]:
            raise StartupError(f"The checkpoint lacks {_some(missing)}; {remedy}.")
        for name, shape in expected.items():
            if (found := self.stored[name].shape) != shape:
                raise StartupError(f"{name!r} has shape {list(found)} where {list(shape)} is expected; {remedy}.")
        if unused := [name for name in self.stored if name not in expected and not is_spare(name)]:
            raise StartupError(f"The model has no use for the checkpoint's {_some(unused)}; {remedy}.")

    def read(self, name: str, shape: Shape) -> HostTensor:
        return self.stored[name].map()


class RandomTensors:
    """Weights of a realistic size for `--load-format dummy`, the same on every run.

    Drawing billions of numbers takes minutes, so each tensor repeats one pool from its own offset. The pool's length is
    a prime above any vocabulary's, so no two rows of a tensor are alike.
    """

    POOL_SIZE = 1_000_003
    DEVIATION = 0.02

    def __init__(self, dtype: np.dtype[Any]) -> None:
        values = np.random.default_rng(0).standard_normal(self.POOL_SIZE, np.float32) * self.DEVIATION
        self._pool = np.tile(values.astype(dtype), 2)

    def read(self, name: str, shape: Shape) -> HostTensor:
        if name.endswith("norm.weight"):
            return np.ones(shape, self._pool.dtype)
        start = zlib.crc32(name.encode()) % self.POOL_SIZE
        return np.resize(self._pool[start : start + self.POOL_SIZE], shape)


def _some(names: Sequence[str]) -> str:
    return f"tensor {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
