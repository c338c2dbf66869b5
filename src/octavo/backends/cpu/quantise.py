"""Calls kernels/quantise.c."""

from ctypes import Structure, c_int32, c_void_p

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Floats, HostTensor
from octavo.backends.cpu import abi
from octavo.backends.cpu.library import Library


class _Arguments(Structure):
    _fields_ = abi.fields(c_void_p, "weights divisors codes scales") + abi.fields(
        c_int32, "outputs inputs num_divisors zero run rotation"
    )


def round_to_integers(
    library: Library, rows: Floats, divisors: Floats, zero: int, run: int, rotation: int
) -> tuple[NDArray[np.uint8], HostTensor]:
    outputs, inputs = rows.shape
    assert rows.flags.c_contiguous and rows.flags.aligned
    assert run <= abi.GROUP and run % rotation == inputs % rotation == 0
    codes, scales = np.empty(rows.shape, np.uint8), np.empty((outputs, -(-inputs // run)), ml_dtypes.bfloat16)
    addresses = abi.address(rows), abi.address(divisors), abi.address(codes), abi.address(scales)
    library.call("quantise", _Arguments(*addresses, outputs, inputs, len(divisors), zero, run, rotation))
    return codes, scales
