"""Three changes to Triton's interpreter, for tests. None changes what a kernel is asked to compute."""

import functools
from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def adjust(patch):
    builder = interpreter.interpreter_builder
    # Its checks for overflow report only when debugging, but are computed for every sum of integers.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_patch_builtin", functools.partial(_patch_once, interpreter._patch_builtin))
    patch.setattr(builder, "create_dot", functools.partial(_dot_in_float64, builder.create_dot))


def _patch_once(usual, package, *rest):
    """It searches whole modules for built-ins at every call of a device function, which takes most of its time."""
    if any(tl.core.is_builtin(getattr(package, name)) for name in _some_builtins(package)):
        usual(package, *rest)


@functools.cache
def _some_builtins(package):
    return [name for name in dir(package) if tl.core.is_builtin(getattr(package, name, None))][::20]


def _dot_in_float64(usual, a, b, total, *options):
    """Its BLAS rounds a row by its place in the tile, as no card does."""
    if a.data.dtype.kind != "f":
        return usual(a, b, total, *options)
    exact = a.data.astype(np.float64) @ b.data + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)
