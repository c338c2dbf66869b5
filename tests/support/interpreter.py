"""Changes to Triton's interpreter, for tests. None changes what a kernel is asked to compute."""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def adjust(patch):
    builder = interpreter.interpreter_builder
    # Its checks for overflow report only when debugging, but are computed for every sum of integers.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_patch_builtin", functools.partial(_patch_once, interpreter._patch_builtin))
    patch.setattr(builder, "create_dot", functools.partial(_dot_in_float64, builder.create_dot))
    for name in ("cast_impl", "create_fp_to_fp"):
        patch.setattr(builder, name, functools.partial(_cast, getattr(builder, name)))
    for name in ("binary_op", "create_fma"):
        patch.setattr(builder, name, functools.partial(_compute, getattr(builder, name)))


def round_as_instructions_do(patch):
    """A card's 16-bit matrix instructions round the running sum after each 16 inputs, however many a tile has."""
    whole = interpreter.interpreter_builder.create_dot

    def in_steps(a, b, total, *options):
        for first in range(0, len(b.data), 16):
            step = slice(first, first + 16)
            parts = interpreter.TensorHandle(a.data[:, step], a.dtype), interpreter.TensorHandle(b.data[step], b.dtype)
            total = whole(*parts, total, *options)
        return total

    patch.setattr(interpreter.interpreter_builder, "create_dot", in_steps)


def _patch_once(usual, package, *rest):
    """It searches whole modules for built-ins at every call of a device function, which takes most of its time."""
    if any(tl.core.is_builtin(getattr(package, name)) for name in _some_builtins(package)):
        usual(package, *rest)


@functools.cache
def _some_builtins(package):
    return [name for name in dir(package) if tl.core.is_builtin(getattr(package, name, None))][::20]


def _dot_in_float64(usual, a, b, total, *options):
    """Its BLAS rounds a row by its place in the tile, as no card does."""
    a, b = _widened(a), _widened(b)
    if a.data.dtype.kind != "f":
        return usual(a, b, total, *options)
    exact = a.data.astype(np.float64) @ b.data + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)


# It keeps bfloat16 as 16-bit integers, computes with those integers, and truncates what it converts.


def _is_bfloat16(value):
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value):
    if not _is_bfloat16(value):
        return value
    return interpreter.TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounded(value):
    return interpreter.TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _cast(usual, value, kind, *options):
    if kind.scalar != tl.bfloat16 and not _is_bfloat16(value):
        return usual(value, kind, *options)
    if kind.scalar == tl.bfloat16:
        return _rounded(_widened(value))
    return interpreter.TensorHandle(_widened(value).data.astype(interpreter._get_np_dtype(kind)), kind.scalar)


def _compute(usual, *arguments):
    result = usual(*map(_widened, arguments))
    return _rounded(result) if _is_bfloat16(arguments[0]) and result.data.dtype.kind == "f" else result
