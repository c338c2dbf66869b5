"""Describes integer weights to the packer, which lays them out as kernels/integers.h says."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.backends.cpu import abi
from octavo.backends.host_weights import IntegerTensor, RunValues

_FORMATS = {4: abi.Format.INT4, 5: abi.Format.INT5, 6: abi.Format.INT6, 8: abi.Format.INT8}


class IntegerSource:
    """The arguments that pack some parts, and the arrays that they point at."""

    def __init__(self, parts: Sequence[IntegerTensor], *, exact: bool) -> None:
        first, inputs = parts[0], parts[0].shape[1]
        assert len({(p.bits, p.zero, p.run, p.rotation, p.offsets is None) for p in parts}) == 1, "stored alike"
        scale_inputs = abi.GROUP if first.run >= inputs else math.gcd(first.run, abi.GROUP)
        assert scale_inputs % 16 == 0 and math.gcd(inputs, abi.GROUP) % first.rotation == 0
        self.input_order = None if first.input_order is None else np.array(first.input_order, np.int32)
        codes = [np.ascontiguousarray(part.codes) for part in parts]
        self._rows = np.concatenate([abi.row_addresses(part) for part in codes])
        self._tables: list[NDArray[Any] | None] = [*codes]
        self._runs = np.arange(0, inputs, scale_inputs) // first.run
        self.arguments = arguments = abi.PackArguments(rows=abi.address(self._rows))
        matrix = arguments.matrix
        matrix.format, matrix.zero, matrix.scale_inputs = _FORMATS[first.bits], first.zero, scale_inputs
        matrix.rotation, matrix.input_order = first.rotation, abi.address(self.input_order)
        matrix.byte_products = not exact
        matrix.scales, arguments.scales = self._describe([part.scales for part in parts], scale_inputs)
        if offsets := [part.offsets for part in parts if part.offsets is not None]:
            matrix.offsets, arguments.offsets = self._describe(offsets, scale_inputs)

    def _describe(self, parts: Sequence[RunValues], scale_inputs: int) -> tuple[abi.RunLayout, abi.RunSource]:
        bases, base_inputs = self._join([part.base for part in parts]), scale_inputs
        steps = None
        if stepped := [part.steps for part in parts if part.steps is not None]:
            steps, per_group = self._join(stepped), abi.GROUP // scale_inputs
            bits = bases.view(f"u{bases.itemsize}")
            if np.array_equal(bits, bits[:, np.arange(bits.shape[1]) // per_group * per_group]):
                bases, base_inputs = np.ascontiguousarray(bases[:, ::per_group]), abi.GROUP
        self._tables += bases, steps
        layout = abi.RunLayout(abi.FLOAT_FORMATS[bases.dtype.type], steps is not None, base_inputs)
        return layout, abi.RunSource(abi.address(bases), abi.address(steps))

    def _join(self, tables: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """One table for all parts, with a run's value repeated wherever a group cuts the run."""
        joined = np.concatenate(tables)
        return np.ascontiguousarray(joined if joined.shape[1] == len(self._runs) else joined[:, self._runs])
