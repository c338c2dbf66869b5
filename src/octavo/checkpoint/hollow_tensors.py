"""Weights that have shapes and formats but take no memory, for listing a model's kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.formats import WHOLE, Format, IntegerFormat, Packing, RunFormat, Shape, Weight


class HollowTensors:
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def format(self, name: str) -> Format:
        return self._weights[name].format

    def read(self, name: str, member: int | None = None) -> HostMatrix:
        shape, kind = self._weights[name]
        shape = shape if member is None else shape[1:]
        if isinstance(kind, Packing):
            block = kind.block[0], shape[-1] if kind.block[1] == WHOLE else kind.block[1]
            scales = _zeros(kind.scales_shape(shape), np.float32)
            return QuantisedTensor(kind.name, _zeros(kind.codes_shape(shape), np.uint8), scales, block)
        return _integers(shape, kind) if isinstance(kind, IntegerFormat) else _zeros(shape, kind)

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return _zeros(self._weights[name].shape, np.int64)


def _integers(shape: Shape, kind: IntegerFormat) -> IntegerTensor:
    outputs, inputs = shape

    def values(form: RunFormat) -> RunValues:
        runs = outputs, -(-inputs // kind.run)
        return RunValues(_zeros(runs, form.dtype), _zeros(runs, np.int8) if form.has_steps else None)

    order = _zeros((inputs,), np.int32) if kind.input_order else None
    runs = min(kind.run, inputs), values(kind.scales), values(kind.offsets) if kind.offsets else None
    return IntegerTensor(kind.bits, _zeros(shape, np.uint8), kind.zero, *runs, order, kind.rotation)


def _zeros(shape: Shape, dtype: Any) -> NDArray[Any]:
    return np.broadcast_to(np.zeros((), dtype), shape)
