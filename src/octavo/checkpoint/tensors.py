"""A checkpoint's weights by name. Its headers decide each one's format: a weight is quantised if it has scales."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, QuantisedTensor
from octavo.checkpoint.dialects import REMEDY, Dialect, StoredWeight, recognise
from octavo.checkpoint.formats import (
    CODE_DTYPES,
    E8M0,
    FP4,
    IDS,
    SCALE_NAMES,
    WEIGHT_DTYPES,
    Format,
    Packing,
    Shape,
    Weight,
    sibling,
)
from octavo.checkpoint.safetensors_file import StoredTensor, read_header
from octavo.checkpoint.slices import ALL, Slice
from octavo.checkpoint.text_names import BOUNDS
from octavo.core.errors import StartupError

FLOAT_DTYPES = frozenset(WEIGHT_DTYPES.values())


class Tensors(Protocol):
    def format(self, name: str) -> Format: ...

    def read(self, name: str, member: int | None = None) -> HostMatrix:
        """A weight, or one `member` along its first axis. Drop it soon: it may hold pages of a file in memory."""

    def read_ids(self, name: str, bound: int) -> HostTensor:
        """An integer table, all of whose values lie from 0 to `bound` - 1."""


class Source(Tensors, Protocol):
    def read(self, name: str, member: int | None = None, part: Slice = ALL) -> HostMatrix:
        """It reads and unpacks no more than it must for the `part`, whose columns can stay in the weight's format."""


class Checkpoint:
    """The tensors in some safetensors files. Opening them reads only their headers."""

    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str], fp8_block: tuple[int, int]) -> None:
        """`rename` takes the files' names to the model's."""
        self._fp8 = Packing("fp8", fp8_block)
        self._paths = frozenset(paths)
        self.stored: dict[str, StoredTensor] = {}
        for path in paths:
            for spelling, tensor in read_header(path).items():
                if (name := rename(spelling)) in self.stored:
                    raise StartupError(
                        f"Both {self.stored[name].path} and {path} hold {name!r}; remove the file that does not belong."
                    )
                self.stored[name] = tensor
        self._in_dialects: dict[str, StoredWeight] = {}
        self._dialect_parts: set[str] = set()
        self._interleaved: tuple[str, ...] = ()

    def rearrange(self, *, transposed: tuple[str, ...], interleaved: tuple[str, ...]) -> None:
        """Show in the usual order the tensors whose names have these endings.

        `transposed` ones are stored [inputs, outputs], unless they are quantised. The rows of `interleaved` ones take
        turns between two halves.
        """
        for name, tensor in self.stored.items():
            if name.endswith(transposed) and tensor.dtype in FLOAT_DTYPES and len(tensor.shape) > 1:
                self.stored[name] = tensor.transposed()
        self._interleaved = interleaved

    def __contains__(self, name: str) -> bool:
        return name in self.stored or name in self._in_dialects

    def has_in_own_files(self, name: str) -> bool:
        """Others may have been added to `stored`, as a pooling model's modules are."""
        return name in self._in_dialects or (name in self.stored and self.stored[name].path in self._paths)

    def recognise(self, shapes: Mapping[str, Shape], dialect: Dialect) -> None:
        """Find and check the weights that AWQ, GPTQ and their like spell otherwise. It reads their zero points."""
        self._in_dialects, self._dialect_parts = recognise(self.stored, shapes, dialect)

    def check(self, expected: Mapping[str, Weight], is_spare: Callable[[str], bool]) -> None:
        """Refuse unless the tensors are exactly the expected weights, their scales, and spare ones."""
        if missing := [name for name in expected if name not in self]:
            raise StartupError(f"The checkpoint lacks {some_tensors(missing)}; {REMEDY}.")
        used = {*expected, *self._dialect_parts}
        for name, weight in expected.items():
            if name in self._in_dialects:
                continue
            if scales := self._scales_name(name):
                self._check_packed(name, scales, weight.shape)
                used.add(scales)
            else:
                self._check_plain(name, weight)
        if unused := [name for name in self.stored if name not in used and not is_spare(name)]:
            raise StartupError(f"The model has no use for the checkpoint's {some_tensors(unused)}; {REMEDY}.")

    def format(self, name: str) -> Format:
        if name in self._in_dialects:
            return self._in_dialects[name].format
        return self._packing(name) if self._scales_name(name) else self.stored[name].dtype

    def read(self, name: str, member: int | None = None, part: Slice = ALL) -> HostMatrix:
        if name.endswith(self._interleaved):
            whole = self._read(name, member, ALL)
            weight = part.of(Slice(tuple(range(first, whole.shape[0], 2) for first in (0, 1))).of(whole))
        else:
            weight = self._read(name, member, part)
        if not name.endswith(BOUNDS) and not is_finite(weight):
            raise StartupError(f"{name!r} holds NaN or infinity; download the checkpoint again, or use another.")
        return weight

    def read_ids(self, name: str, bound: int) -> HostTensor:
        ids = self.stored[name].map()
        if ids.min() < 0 or ids.max() >= bound:
            raise StartupError(f"{name!r} holds an id outside 0 to {bound - 1}; {REMEDY}.")
        return ids

    def _read(self, name: str, member: int | None, part: Slice) -> HostMatrix:
        if name in self._in_dialects:
            return self._in_dialects[name].read(member, part)
        values = self._map(name, member, lazily=not part.is_whole)
        if (scales_name := self._scales_name(name)) is None:
            return part.of(values)
        scales = self._map(scales_name, member).astype(np.float32)
        packing = self._packing(name)
        if not np.isfinite(scales).all():
            raise StartupError(f"{scales_name!r} holds a scale that is not finite; download the checkpoint again.")
        return part.of(QuantisedTensor(packing.name, values.view(np.uint8), scales, packing.block))

    def _map(self, name: str, member: int | None, *, lazily: bool = False) -> HostTensor:
        return (self.stored[name] if member is None else self.stored[name].member(member)).map(lazily=lazily)

    def _scales_name(self, name: str) -> str | None:
        if not name.endswith(".weight") or len(self.stored[name].shape) < 2:
            return None
        return next((scales for kind in SCALE_NAMES if (scales := sibling(name, kind)) in self.stored), None)

    def _packing(self, name: str) -> Packing:
        return FP4 if self.stored[name].dtype == CODE_DTYPES["fp4"] else self._fp8

    def _check_plain(self, name: str, weight: Weight) -> None:
        dtype = self.stored[name].dtype
        if weight.format is IDS:
            if dtype.kind not in "iu":
                raise _wrong_type(name, dtype, "where integers are expected")
        elif dtype in CODE_DTYPES.values():
            raise _wrong_type(name, dtype, f"with no {' or '.join(SCALE_NAMES)} beside it")
        elif dtype not in FLOAT_DTYPES:
            raise _wrong_type(name, dtype, "which Octavo does not read")
        self._check_shape(name, weight.shape)

    def _check_packed(self, name: str, scales: str, shape: Shape) -> None:
        packing = self._packing(name)
        dtype = self.stored[name].dtype
        scales_dtype = self.stored[scales].dtype
        if dtype != CODE_DTYPES[packing.name]:
            raise _wrong_type(name, dtype, f"which does not go with the scales in {scales!r}")
        if scales_dtype != E8M0 and (packing == FP4 or scales_dtype not in FLOAT_DTYPES):
            raise _wrong_type(scales, scales_dtype, f"which is no type for {packing.name.upper()} scales")
        if len(shape) < 2 or (packing == FP4 and shape[-1] % 2):
            raise _wrong_type(name, dtype, f"which cannot hold the shape {list(shape)}")
        self._check_shape(name, packing.codes_shape(shape))
        self._check_shape(scales, packing.scales_shape(shape))

    def _check_shape(self, name: str, shape: Shape) -> None:
        if (found := self.stored[name].shape) != shape:
            raise StartupError(f"{name!r} has shape {list(found)} where {list(shape)} is expected; {REMEDY}.")


def _wrong_type(name: str, dtype: np.dtype[Any], fault: str) -> StartupError:
    return StartupError(
        f"The checkpoint stores {name!r} as {dtype.name}, {fault}; "
        "use a copy of the model in bfloat16, float16, float32 or one of the quantised formats that Octavo reads."
    )


def some_tensors(names: Sequence[str]) -> str:
    return f"tensor {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


_FIRST_NOT_FINITE = {"float8_e4m3fn": 0x7F, "bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000}
"""By type, the lowest bits of a positive value that is not finite. No higher ones are finite either."""
_PIECE_BYTES = 4 << 20
"""Small enough to be in the processor's cache still when it is read for the second time."""
_MAX_THREADS = 8
"""One core cannot use all of memory's speed, and a large model's load would wait for it."""


def is_finite(weight: HostMatrix) -> bool:
    """Whether it has no NaN and no infinity. The check runs at the speed of memory."""
    if isinstance(weight, IntegerTensor):
        return all(_are_finite(runs.base) for runs in (weight.scales, weight.offsets) if runs)
    if isinstance(weight, QuantisedTensor):  # FP4 has no code that is not a number.
        has_finite_codes = weight.kind != "fp8" or _are_finite(weight.codes.view(ml_dtypes.float8_e4m3fn))
        return has_finite_codes and all(_are_finite(s) for s in (weight.scales, weight.row_scales) if s is not None)
    return _are_finite(weight)


def _are_finite(values: HostTensor) -> bool:
    """By their bits, as numpy has no vector code for narrow floats.

    The positive value of most magnitude is the largest signed integer, and the negative one the largest unsigned.
    """
    if values.dtype == E8M0:  # It has no sign.
        return bool(values.view(np.uint8).max() < 0xFF)
    limit = _FIRST_NOT_FINITE[values.dtype.name]
    size = values.dtype.itemsize
    flat = np.ravel(values)
    sign = 1 << 8 * size - 1
    step = _PIECE_BYTES // size

    def is_piece_finite(start: int) -> bool:
        piece = flat[start : start + step]
        return bool(piece.view(f"i{size}").max() < limit and piece.view(f"u{size}").max() < sign + limit)

    starts = range(0, len(flat), step)
    if (num_threads := min(len(starts) // 2, _MAX_THREADS)) < 2:
        return all(map(is_piece_finite, starts))
    with ThreadPoolExecutor(num_threads) as pool:
        return all(pool.map(is_piece_finite, starts))
