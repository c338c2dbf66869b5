"""Rounds a matrix to a packed format, with no calibration data.

Integers: each run of a row is rotated, and takes whichever of a few scales leaves the least squared error. The scale's
sign puts the run's peak at the negative end, which has one more level. Scales are bfloat16, which never underflows.
Every sum has a fixed order, so all machines, and the kernel and the array code, give the same bits.
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Floats, HostMatrix, HostTensor, IntegerTensor, PackedTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.formats import CODE_DTYPES, IntegerFormat, PackedFormat
from octavo.core.errors import StartupError

if TYPE_CHECKING:
    from octavo.backends.cpu.library import Library

DIVISORS = {
    4: np.array([-8, *np.arange(-7.0, -7.9, -0.2), *np.arange(-8.2, -9.7, -0.2)], np.float32),
    5: np.array([-16, -15, -15.4, -15.7, -16.3, -16.6, -17, -17.5, -18], np.float32),
    6: np.array([-32, -31, -31.5, -32.5, -33, -34], np.float32),
    8: np.array([-128, -125, -126, -127, -129, -130], np.float32),
}
"""The codes that a run's peak may aim at. Those past the last level clip it, for finer steps."""
FP8_LARGEST = 448
SLAB_VALUES = 2**19
"""So many weights are dequantised at a time."""
SMALLEST_SCALE = np.float32(1e-30)
LARGEST_WEIGHT = 1e30


def quantise(name: str, weight: HostMatrix, kind: PackedFormat, library: "Library | None") -> PackedTensor:
    """`kind` is symmetric integers, or FP8 with a scale for each row. Without the kernels, integers are far slower."""
    slabs = _slabs(name, weight)
    if not isinstance(kind, IntegerFormat):
        codes, scales = _join(map(_round_to_fp8, slabs), weight)
        return QuantisedTensor("fp8", codes, scales, kind.block)
    from octavo.backends.cpu import weights as kernel

    round_rows = _round_to_integers if library is None else partial(kernel.round_to_integers, library)
    rounded = (round_rows(slab, DIVISORS[kind.bits], kind.zero, kind.run, kind.rotation) for slab in slabs)
    codes, scales = _join(rounded, weight)
    return IntegerTensor(kind.bits, codes, kind.zero, kind.run, RunValues(scales), rotation=kind.rotation)


def _slabs(name: str, weight: HostMatrix) -> Iterator[Floats]:
    height = max(SLAB_VALUES // weight.shape[1] // 64, 1) * 64
    for start in range(0, weight.shape[0], height):
        stop = start + height
        values = weight.dequantise(start, stop) if isinstance(weight, PackedTensor) else weight[start:stop]
        slab = np.require(values, np.float32, ("C", "A"))
        if not -LARGEST_WEIGHT < slab.min() <= slab.max() < LARGEST_WEIGHT:
            raise StartupError(
                f"{name!r} holds a value that is not finite, or too large to quantise; download the checkpoint again."
            )
        yield slab


def _join(
    slabs: Iterator[tuple[NDArray[np.uint8], HostTensor]], weight: HostMatrix
) -> tuple[NDArray[np.uint8], HostTensor]:
    codes = np.empty(weight.shape, np.uint8)
    scales = []
    start = 0
    for slab_codes, slab_scales in slabs:
        codes[start : start + len(slab_codes)] = slab_codes
        scales.append(slab_scales)
        start += len(slab_codes)
    return codes, np.concatenate(scales)


def _round_to_fp8(rows: Floats) -> tuple[NDArray[np.uint8], HostTensor]:
    scales = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / FP8_LARGEST, SMALLEST_SCALE)
    return (rows / scales).astype(CODE_DTYPES["fp8"]).view(np.uint8), scales


def _round_to_integers(
    rows: Floats, divisors: Floats, zero: int, run: int, rotation: int
) -> tuple[NDArray[np.uint8], HostTensor]:
    """What kernels/quantise.c computes."""
    outputs, inputs = rows.shape
    runs = np.pad(rows, ((0, 0), (0, -inputs % run))).reshape(-1, run)  # Zeros change no scale.
    columns = _rotate_columns(np.ascontiguousarray(runs.T), rotation)

    def steps_and_levels(scales: Floats) -> tuple[Floats, Floats]:
        steps = columns * np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > SMALLEST_SCALE)
        return steps, np.rint(np.clip(steps, -zero, zero - 1))

    def error(scales: Floats) -> Floats:
        misses = np.subtract(*steps_and_levels(scales))
        with np.errstate(over="ignore"):
            return np.asarray(sum(misses * misses) * scales * scales)

    indices = np.arange(len(runs))
    peaks = columns[np.abs(columns).argmax(axis=0), indices]
    trials = ((peaks / divisors[:, None]).view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    best = trials[np.argmin([error(scales) for scales in trials], axis=0), indices]
    codes = (steps_and_levels(best)[1] + zero).astype(np.uint8).T.reshape(outputs, -1)
    return codes[:, :inputs], best.astype(ml_dtypes.bfloat16).reshape(outputs, -1)


def _rotate_columns(columns: Floats, size: int) -> Floats:
    """As `host_weights.rotate`, but not through a BLAS, whose order of sums depends on the machine."""
    for level in range(size.bit_length() - 1):
        low, high = columns.reshape(-1, 2, columns.shape[1] << level).swapaxes(0, 1)
        columns = np.stack([low + high, low - high], axis=1).reshape(columns.shape)
    return columns * np.float32(1 / np.sqrt(np.float32(size)))
