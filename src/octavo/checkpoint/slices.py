"""Parts of weights, in the format of the whole wherever that loses nothing.

Any run of rows can stay packed. A run of columns can unless it cuts across what the format ties together: its inputs
are reordered, rotated in larger blocks, or left with runs too short for the kernels.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TypeAlias, cast

import numpy as np

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, PackedTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.formats import (
    BLOCK_WIDTH_UNIT,
    FLOAT32,
    RUN_UNIT,
    WHOLE,
    Format,
    IntegerFormat,
    Packing,
    RunFormat,
)
from octavo.checkpoint.tensors import Tensors

FormatOf: TypeAlias = Callable[[str], Format]


@dataclass(frozen=True, slots=True)
class Slice:
    """Of a vector, a matrix, or each member of a stack."""

    rows: tuple[range, ...] = ()
    """Equally long runs, to be joined. With none, it has all rows."""
    columns: range | None = None
    """It starts at a multiple of its length."""

    def of(self, weight: HostMatrix) -> HostMatrix:
        if self.rows:
            weight = _join([_take_rows(weight, run) for run in self.rows])
        return weight if self.columns is None else _take_columns(weight, self.columns)


def narrowed(kind: Format, columns: int) -> Format | None:
    """The format of each run of this many columns, or None if they cannot stay packed."""
    if isinstance(kind, Packing):
        width = _shorter(kind.block[1], columns, BLOCK_WIDTH_UNIT)
        if width is None or (kind.name == "fp4" and columns % 2):
            return None
        return replace(kind, block=(kind.block[0], width))
    if isinstance(kind, IntegerFormat):
        run = _shorter(kind.run, columns, RUN_UNIT)
        if run is None or kind.input_order is not None or columns % kind.rotation:
            return None
        offsets = kind.offsets and _narrowed_runs(kind.offsets, columns)
        return replace(kind, run=run, scales=_narrowed_runs(kind.scales, columns), offsets=offsets)
    return kind


def sliced_formats(format_of: FormatOf, slices: Mapping[str, Slice]) -> FormatOf:
    def sliced(name: str) -> Format:
        kind, columns = format_of(name), slices[name].columns if name in slices else None
        narrow = kind if columns is None else narrowed(kind, len(columns))
        return FLOAT32 if narrow is None else narrow

    return sliced


class SlicedTensors:
    """`Tensors` that gives the named slice of each weight, or else all of it."""

    def __init__(self, tensors: Tensors, slices: Mapping[str, Slice]) -> None:
        self._tensors = tensors
        self._slices = slices
        self._format_of = sliced_formats(tensors.format, slices)

    def format(self, name: str) -> Format:
        return self._format_of(name)

    def read(self, name: str, member: int | None = None) -> HostMatrix:
        weight = self._tensors.read(name, member)
        if isinstance(weight, PackedTensor) and isinstance(self.format(name), np.dtype):
            weight = weight.widen()
        return self._slices[name].of(weight) if name in self._slices else weight

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return self._tensors.read_ids(name, bound)


def _shorter(run: int, columns: int, unit: int) -> int | None:
    """The longest run that no cut falls inside."""
    shorter = WHOLE if run == WHOLE else math.gcd(run, columns)
    return shorter if shorter % unit == 0 or shorter == columns else None


def _narrowed_runs(values: RunFormat, columns: int) -> RunFormat:
    return values if columns % (values.base_inputs or 1) == 0 else replace(values, base_inputs=None)


def _take_rows(weight: HostMatrix, run: range) -> HostMatrix:
    return weight.take_rows(run.start, run.stop) if isinstance(weight, PackedTensor) else weight[run.start : run.stop]


def _take_columns(weight: HostMatrix, columns: range) -> HostMatrix:
    start, stop = columns.start, columns.stop
    if isinstance(weight, QuantisedTensor):
        (height, width), per_byte = weight.block, 2 if weight.kind == "fp4" else 1
        shorter = math.gcd(width, len(columns))
        codes = np.ascontiguousarray(weight.codes[:, start // per_byte : stop // per_byte])
        scales = weight.scales.take(np.arange(start, stop, shorter) // width, axis=1)
        return replace(weight, codes=codes, scales=scales, block=(height, shorter))
    if isinstance(weight, IntegerTensor):
        shorter = math.gcd(weight.run, len(columns))
        runs = np.arange(start, stop, shorter) // weight.run

        def take(values: RunValues) -> RunValues:
            return RunValues(values.base.take(runs, 1), None if values.steps is None else values.steps.take(runs, 1))

        codes, offsets = np.ascontiguousarray(weight.codes[:, start:stop]), weight.offsets and take(weight.offsets)
        return replace(weight, codes=codes, run=shorter, scales=take(weight.scales), offsets=offsets)
    return np.ascontiguousarray(weight[:, start:stop])


def _join(parts: list[HostMatrix]) -> HostMatrix:
    def joined(path: str) -> HostTensor:
        return np.concatenate([attrgetter(path)(part) for part in parts])

    def joined_runs(path: str, values: RunValues) -> RunValues:
        return RunValues(joined(f"{path}.base"), None if values.steps is None else joined(f"{path}.steps"))

    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, QuantisedTensor):
        return replace(first, codes=joined("codes"), scales=joined("scales"))
    if isinstance(first, IntegerTensor):
        offsets = first.offsets and joined_runs("offsets", first.offsets)
        return replace(first, codes=joined("codes"), scales=joined_runs("scales", first.scales), offsets=offsets)
    return np.concatenate(cast(list[HostTensor], parts))
