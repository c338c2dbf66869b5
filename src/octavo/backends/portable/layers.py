"""Products and norms.

Array libraries choose the order of a sum, and even the code for `exp`, by an array's shape and alignment. So whatever
is not exactly rounded is computed one row at a time, on a fresh copy, in shapes that only the model decides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.backends.base import Array

TILE_VALUES = 2**17
"""Weights are widened a tile at a time, and the tile stays in the processor's cache while every row passes it."""


@dataclass(frozen=True)
class PortableMatrix:
    weight: Array
    """[outputs, inputs], in the checkpoint's type."""
    bias: Array | None


def map_rows(xp: Any, function: Callable[[Array], Array], x: Array, width: int) -> Array:
    result = xp.empty((x.shape[0], width), dtype=xp.float32)
    for index in range(x.shape[0]):
        result[index, :] = function(xp.asarray(x[index, :], copy=True))
    return result


def product(xp: Any, x: Array, matrix: PortableMatrix) -> Array:
    """x W^T + bias."""
    outputs, inputs = matrix.weight.shape
    result = xp.empty((x.shape[0], outputs), dtype=xp.float32)
    rows = [xp.asarray(x[index, :], copy=True) for index in range(x.shape[0])]
    step = max(TILE_VALUES // inputs, 1)
    for start in range(0, outputs if rows else 0, step):
        stop = min(start + step, outputs)
        tile = xp.astype(matrix.weight[start:stop, :], xp.float32, copy=False)
        for index, row in enumerate(rows):
            result[index, start:stop] = tile @ row
    return result if matrix.bias is None else result + matrix.bias


def rms_norm(xp: Any, x: Array, weight: Array, eps: float) -> Array:
    """Over the last axis of one row, or of one row's heads."""
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def gate(xp: Any, row: Array) -> Array:
    """silu of a row's first half, times its second."""
    half = row.shape[0] // 2
    with np.errstate(over="ignore"):  # An infinite divisor gives the right answer, 0.
        return row[:half] / (1 + xp.exp(-row[:half])) * row[half:]
