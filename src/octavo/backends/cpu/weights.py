"""Packs weights into the panels that kernels/matrix.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo.backends.base import Floats, HostTensor
from octavo.backends.cpu import abi
from octavo.backends.cpu.library import Library
from octavo.backends.cpu.memory import Arena, Bytes, round_up

# float16 has more significant bits than the 12-bit code can hold.
_INTEGER_FORMATS = {abi.Format.BFLOAT16: abi.Format.FIXED12, abi.Format.FLOAT16: abi.Format.FIXED16}


@dataclass(frozen=True)
class PackedMatrix:
    native: abi.Matrix
    data: Bytes
    bias: Floats | None


class Packer:
    def __init__(self, library: Library, *, integer_products: bool) -> None:
        self.arena = Arena()
        self._library = library
        self._formats = _INTEGER_FORMATS if integer_products else {}

    def pack(self, parts: Sequence[HostTensor], bias: HostTensor | None, *, gated: bool) -> PackedMatrix:
        inputs, dtype = parts[0].shape[1], parts[0].dtype
        assert all(part.shape[1] == inputs and part.dtype == dtype and part.flags.c_contiguous for part in parts)
        rows = np.concatenate(
            [part.ctypes.data + inputs * dtype.itemsize * np.arange(len(part), dtype=np.uint64) for part in parts]
        )
        source = abi.FLOAT_FORMATS[dtype.name]
        outputs = len(rows) // 2 if gated else len(rows)
        native = abi.Matrix(None, None, self._formats.get(source, source), outputs, inputs, gated)
        data = self.arena.take(self._library.matrix_bytes(native))
        packed_bias = None if bias is None else _pack_bias(bias, 2 if gated else 1)
        native.data, native.bias = abi.address(data), abi.address(packed_bias)
        self._library.call("pack", abi.PackArguments(native, abi.address(rows), source))
        return PackedMatrix(native, data, packed_bias)


def _pack_bias(bias: HostTensor, halves: int) -> Floats:
    columns, outputs = abi.PANEL // halves, len(bias) // halves
    padded = np.zeros((halves, round_up(outputs, columns)), np.float32)
    padded[:, :outputs] = bias.reshape(halves, outputs)
    return padded.reshape(halves, -1, columns).transpose(1, 0, 2).flatten()
