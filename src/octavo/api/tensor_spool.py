"""Keeps the tensors that callers hand over, a temporary safetensors file each.

Files reach ranks in other processes, outlast a sleep, and leave the caller free to change its tensors at once.
"""

import itertools
import json
import math
import reprlib
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.checkpoint.safetensors_file import DTYPES, LENGTH_BYTES
from octavo.core.checks import wrong
from octavo.core.errors import ValidationError

NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]
Files: TypeAlias = dict[str, Path]
"""By the name of the tensor that each holds."""

_CODES = {np.dtype(dtype).name: code for code, dtype in DTYPES.items()}
"""numpy and torch give these types the same names."""


class TensorSpool:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._numbers = itertools.count()

    def write_all(self, tensors: NamedTensors, files: Files) -> None:
        """Adds to `files`. Each is written before the next is asked for, as a trainer may gather them in turn."""
        if not isinstance(tensors, Iterable) or isinstance(tensors, str):
            raise wrong("weights", "a dict of tensors, or pairs of a name and a tensor", tensors)
        for item in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
                raise wrong("weights", "pairs of a name and a tensor", type(item).__name__)
            name, tensor = item
            dtype_name, data = _as_bytes(name, tensor)
            self.write(name, dtype_name, tensor.shape, data, files)

    def write(self, name: str, dtype_name: str, shape: Sequence[int], data: NDArray[np.uint8], files: Files) -> None:
        entry = {"dtype": _code(name, dtype_name), "shape": list(shape), "data_offsets": [0, len(data)]}
        header = json.dumps({name: entry}).encode()
        header += b" " * (-(LENGTH_BYTES + len(header)) % 64)  # It aligns the values.
        remove([files.pop(name)] if name in files else [])
        try:
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="octavo-weights-")
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            files[name] = Path(self._folder, f"{next(self._numbers)}.safetensors")
            with files[name].open("xb") as file:
                file.writelines([len(header).to_bytes(LENGTH_BYTES, "little"), header, data.data])
        except OSError as error:
            message = f"The new weights cannot be kept in a temporary folder ({error.strerror}); set TMPDIR to another."
            raise ValidationError(message) from error

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def count_bytes(name: str, dtype_name: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * int(np.dtype(DTYPES[_code(name, dtype_name)]).itemsize)


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _code(name: str, dtype_name: str) -> str:
    if dtype_name not in _CODES:
        raise ValidationError(f"{reprlib.repr(name)} has the type {reprlib.repr(dtype_name)}, which no weight has.")
    return _CODES[dtype_name]


def _as_bytes(name: str, tensor: Any) -> tuple[str, NDArray[np.uint8]]:
    if isinstance(tensor, np.ndarray):
        _code(name, tensor.dtype.name)
        native = np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("=") if not tensor.dtype.isnative else None)
        return tensor.dtype.name, native.reshape(-1).view(np.uint8)
    if not hasattr(tensor, "detach"):
        raise wrong(name, "a numpy array or a torch tensor", type(tensor).__name__)
    return str(tensor.dtype).removeprefix("torch."), host_bytes(tensor).numpy()


def host_bytes(tensor: Any) -> Any:
    """A torch tensor's values in row-major order, as a tensor of bytes on the host."""
    import torch

    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
