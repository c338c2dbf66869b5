"""Reads the safetensors format: the header's length in 8 bytes, a JSON header, and then every tensor's bytes."""

import json
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from octavo.backends.base import HostTensor
from octavo.core import host
from octavo.core.errors import StartupError

DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"{letter}{bits}": f"{letter.lower()}{bits // 8}" for letter in "IU" for bits in (8, 16, 32, 64)},
}
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
LFS_POINTER = b"version "
_STRIP = 128


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    is_transposed: bool = False
    """Whether the file has the last two axes of `shape` the other way round."""
    columns: tuple[int, int] | None = None
    """If a transposed matrix is only some of the file's columns: the first of them, and how many the file has."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def member(self, index: int) -> "StoredTensor":
        """One slice along the first axis."""
        return replace(self, shape=self.shape[1:], offset=self.offset + index * (self.num_bytes // self.shape[0]))

    def transposed(self) -> "StoredTensor":
        *stack, rows, columns = self.shape
        return replace(self, shape=(*stack, columns, rows), is_transposed=not self.is_transposed)

    def map(self, *, lazily: bool = False) -> HostTensor:
        """A read-only view of the file. It has its own mapping, so its pages are released as soon as it is dropped.

        All of it is read at once, which is far quicker than a fault a page, unless it is mapped `lazily`.
        """
        if not self.num_bytes:
            return np.empty(self.shape, self.dtype)
        if self.columns:
            (first, total), (count, height) = self.columns, self.shape
            whole = StoredTensor(self.path, self.dtype, (height, total), self.offset)
            return _transpose(whole.map(lazily=lazily)[:, first : first + count])
        if self.is_transposed:
            return _transpose(self.transposed().map())
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                pages = host.map_file(file.fileno(), lead + self.num_bytes, self.offset - lead, lazily=lazily)
        except (OSError, ValueError) as error:
            raise StartupError(f"{self.path} cannot be mapped ({error}); check the file and start again.") from error
        return np.frombuffer(pages, self.dtype, offset=lead).reshape(self.shape)


def _transpose(values: HostTensor) -> HostTensor:
    """A copy, made in strips that stay in the processor's cache, of integers, which numpy moves fastest."""
    source = values.view(f"u{values.itemsize}").swapaxes(-1, -2)
    result = np.empty(source.shape, source.dtype)
    for start in range(0, source.shape[-1], _STRIP):
        result[..., start : start + _STRIP] = source[..., start : start + _STRIP]
    return result.view(values.dtype)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors, once it is certain that they fill it exactly."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(LENGTH_BYTES)
            length = int.from_bytes(prefix, "little")
            if prefix == LFS_POINTER:
                raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.")
            if length > MAX_HEADER_BYTES:
                raise damaged(path, "is not a safetensors file")
            if size < LENGTH_BYTES + length:
                raise damaged(path, "is truncated within its header")
            text = file.read(length)
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check the file and its permissions.") from error
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "has a corrupt header")
    header.pop("__metadata__", None)
    data_start = LENGTH_BYTES + length
    tensors = {name: _parse_entry(path, name, entry, data_start) for name, entry in header.items()}
    _check_extents(path, tensors, data_start, size)
    return tensors


def _parse_entry(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise StartupError(f"{path} stores {name!r} as {dtype!r}, an unknown type; use an unquantised model.")
            tensor = StoredTensor(path, np.dtype(DTYPES[dtype]), tuple(shape), data_start + begin)
            if tensor.num_bytes == end - begin:
                return tensor
    raise damaged(path, f"has a corrupt header entry for {name!r}")


def _check_extents(path: Path, tensors: dict[str, StoredTensor], data_start: int, size: int) -> None:
    end = data_start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].num_bytes)):
        if tensor.offset != end:
            raise damaged(path, f"has a corrupt header, with a gap or an overlap before {name!r}")
        end += tensor.num_bytes
    if size < end:
        cut = min(
            (name for name, t in tensors.items() if t.offset + t.num_bytes > size), key=lambda n: tensors[n].offset
        )
        raise damaged(path, f"is truncated, at {size:,} of {end:,} bytes, within {cut!r}")
    if size > end:
        raise damaged(path, f"is corrupt, with {size - end:,} bytes after its last tensor")


def damaged(path: Path, fault: str) -> StartupError:
    # In the hub's cache the path is a link, and a new download would only link the same damaged file again.
    target = path.resolve() if path.is_symlink() else "it"
    return StartupError(f"{path} {fault}; delete {target} and download or copy it again.")
