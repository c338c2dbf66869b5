"""Weights as a back end receives them, other than plain arrays: block-scaled matrices, and adapters' factors."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_CODES = np.arange(256, dtype=np.uint8)
_FP8_VALUES = _CODES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_FP4_VALUES = _CODES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([_FP4_VALUES[_CODES & 15], _FP4_VALUES[_CODES >> 4]], axis=1)


@dataclass(frozen=True)
class QuantisedTensor:
    """An [outputs, inputs] matrix whose values are narrow floats times the scale of their block."""

    kind: Literal["fp8", "fp4"]
    """E4M3, or E2M1 with two to a byte and the low nibble first."""
    codes: NDArray[np.uint8]
    scales: NDArray[np.float32]
    """[ceil(outputs / block[0]), ceil(inputs / block[1])]. Those of fp4 are powers of two."""
    block: tuple[int, int]
    """Its width is a multiple of 8, or spans all inputs."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.kind == "fp4" else 1)

    def widen(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """The values of rows `start` to `stop` - 1."""
        outputs, inputs = self.shape
        rows = np.arange(outputs)[start:stop]
        values = (_FP4_PAIRS if self.kind == "fp4" else _FP8_VALUES)[self.codes[start:stop]].reshape(len(rows), inputs)
        return np.asarray(values * self.scales[rows // self.block[0]][:, np.arange(inputs) // self.block[1]])


@dataclass(frozen=True)
class LowRank:
    """Adds b @ a to the outputs from `first_output` on. A gated matrix has the gate's outputs, and then the others."""

    first_output: int
    a: NDArray[np.float32]
    """[rank, inputs]"""
    b: NDArray[np.float32]
    """[outputs, rank], with the adapter's scaling folded in."""
