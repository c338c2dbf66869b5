"""Norms and the activation.

Array libraries choose the order of a sum, and even the code for `exp`, by an array's shape and alignment. So whatever
is not exactly rounded is computed one row at a time, on a fresh copy, in shapes that only the model decides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.backends.base import Array


def map_rows(xp: Any, function: Callable[[Array], Array], x: Array, width: int) -> Array:
    result = xp.empty((x.shape[0], width), dtype=xp.float32)
    for index in range(x.shape[0]):
        result[index, :] = function(xp.asarray(x[index, :], copy=True))
    return result


def rms_norm(xp: Any, x: Array, weight: Array, eps: float) -> Array:
    """Over the last axis of one row, or of one row's heads."""
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def gate(xp: Any, row: Array, limit: float | None) -> Array:
    """silu of a row's first half, times its second."""
    half = row.shape[0] // 2
    gates, ups = row[:half], row[half:]
    if limit is not None:
        gates, ups = xp.clip(gates, max=limit), xp.clip(ups, -limit, limit)
    with np.errstate(over="ignore"):  # An infinite divisor gives the right answer, 0.
        return gates / (1 + xp.exp(-gates)) * ups
