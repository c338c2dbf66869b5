"""Weights with a `weight_scale` for each tensor, row, group or block: compressed-tensors', and plain FP8.

The codes are `weight`, in FP8 or int8, or `weight_packed`, whose 32-bit words run along the inputs. Integers may have a
`weight_zero_point`, as int8 or in words that run along the outputs. Whatever is in words was made unsigned first.
"""

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostMatrix, HostTensor, QuantisedTensor
from octavo.checkpoint.dialects.integers import WORDS, Bits, IntegerWeight, find_bits, num_words, unpack, words_of
from octavo.checkpoint.dialects.parts import Dialect, Parts
from octavo.checkpoint.formats import BLOCK_WIDTH_UNIT, WHOLE, Packing
from octavo.checkpoint.slices import Slice

INT8 = np.dtype(np.int8)
ZERO_POINTS = "weight_zero_point"


class ScaledIntegers(IntegerWeight):
    def __init__(self, parts: Parts, dialect: Dialect) -> None:
        bits: Bits = 8
        if "weight_packed" in parts:
            bits = find_bits(parts, "weight_packed", -1, parts.inputs)
            parts.require_shape("weight_packed", parts.outputs, num_words(parts.inputs, bits))
            shape = [*parts.stack, parts.outputs, parts.inputs]
            if "weight_shape" in parts and parts["weight_shape"].map().tolist() != shape:
                raise parts.fault("weight_shape", f"does not say {shape}")
        else:
            parts.require_shape("weight", parts.outputs, parts.inputs)
        block = parts.block("weight_scale", dialect)
        if ZERO_POINTS in parts:
            parts.require_type(ZERO_POINTS, (INT8, *WORDS))
            rows, groups = parts.grid(block)
            if parts[ZERO_POINTS].dtype != INT8:
                parts.require_shape(ZERO_POINTS, num_words(rows, bits), groups)
            else:
                parts.require_shape(ZERO_POINTS, *parts["weight_scale"].shape[len(parts.stack) :])
        # A whole tensor's zero point may be 0 by chance, and it must still match the tensors that it is stacked with.
        is_symmetric = ZERO_POINTS not in parts if block[0] == WHOLE else not _has_zero_points(parts)
        super().__init__(parts, bits, block, "weight_scale", "weight_g_idx", is_symmetric=is_symmetric)

    def codes(self, member: int | None, rows: range, columns: range) -> NDArray[np.uint8]:
        is_packed = "weight_packed" in self.parts
        stored = self._map_codes("weight_packed" if is_packed else "weight", member, rows, columns)[
            rows.start : rows.stop
        ]
        if not is_packed:
            return self._unsigned(stored[:, columns.start : columns.stop])
        words, wanted = words_of(columns, self.bits)
        return unpack(stored[:, words], self.bits, wanted.stop)[:, wanted]

    def scales(self, member: int | None) -> HostTensor:
        return self.parts.by_row(self.parts.scales("weight_scale", member), self.block)

    def zero_points(self, member: int | None) -> NDArray[np.uint8]:
        stored, rows = self.parts.map(ZERO_POINTS, member), self.parts.grid(self.block)[0]
        points = self._unsigned(stored) if stored.dtype == INT8 else unpack(stored.T, self.bits, rows).T
        return self.parts.by_row(points, self.block)

    def _unsigned(self, values: HostTensor) -> NDArray[np.uint8]:
        return np.asarray(np.add(values.view(np.uint8), self.format.zero))


class ScaledFloats:
    def __init__(self, parts: Parts, dialect: Dialect, scales: str) -> None:
        parts.require_shape("weight", parts.outputs, parts.inputs)
        self._parts, self._scales, self._block = parts, scales, parts.block(scales, dialect)
        height, width = self._block
        if width < parts.inputs and width % BLOCK_WIDTH_UNIT:
            raise parts.fault(scales, f"is for blocks {width} wide", f"use a multiple of {BLOCK_WIDTH_UNIT}")
        if _has_zero_points(parts):
            raise parts.fault(ZERO_POINTS, "makes FP8 weights asymmetric", "use a symmetric copy of the model")
        # One scale for a whole tensor is repeated by row, so that tensors with different scales can share a matrix.
        self.format = Packing("fp8", (height if height < parts.outputs else 1, width))

    def read(self, member: int | None, part: Slice) -> HostMatrix:
        parts, (height, width) = self._parts, self.format.block
        scales = parts.by_row(parts.scales(self._scales, member), self._block)[::height].astype(np.float32)
        codes = parts.map("weight", member, lazily=not part.is_whole).view(np.uint8)
        return part.of(QuantisedTensor("fp8", codes, scales, (height, min(width, parts.inputs))))


def _has_zero_points(parts: Parts) -> bool:
    """Older checkpoints store zeros for symmetric weights."""
    if ZERO_POINTS not in parts:
        return False
    return parts[ZERO_POINTS].dtype in WORDS or bool(parts[ZERO_POINTS].map().astype(np.float32).any())
