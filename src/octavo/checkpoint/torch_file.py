"""Reads a `torch.save` file without torch: a zip archive of one pickle, and a plain file for each storage.

The pickle runs no code. It may name only the few things that a dictionary of tensors needs, and gets stand-ins.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from octavo.checkpoint.safetensors_file import DTYPES, MAX_HEADER_BYTES, StoredTensor, damaged
from octavo.core.errors import StartupError

_STORAGES = {"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Long": "I64", "Int": "I32", "Bool": "BOOL"}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip archive. It ends with the lengths of the two fields that follow it."""


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            if _OLD_FORMAT_MAGIC in file.read(32):
                raise StartupError(
                    f"{path} is in the format of torch before 1.6; convert it with transformers' save_pretrained."
                )
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            [index] = (member for member in archive.infolist() if member.filename.endswith("/data.pkl"))
            if index.file_size > MAX_HEADER_BYTES:
                raise ValueError("its index is too long")
            tensors = _Unpickler(path, file, archive, index).load()
        if not all(isinstance(name, str) and isinstance(tensor, StoredTensor) for name, tensor in tensors.items()):
            raise ValueError("it holds more than tensors")
    except StartupError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged(path, f"cannot be read as torch's plain tensors ({error})") from None
    return dict(tensors)


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: io.BufferedReader, archive: zipfile.ZipFile, index: zipfile.ZipInfo) -> None:
        super().__init__(io.BytesIO(archive.read(index)))
        self._path = path
        self._file = file
        self._archive = archive
        self._prefix = index.filename.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _view(*arguments[:4])
        if module == "torch" and (kind := _STORAGES.get(name.removesuffix("Storage"))):
            return kind
        raise ValueError(f"it asks for {module}.{name}")

    def persistent_load(self, storage: Any) -> StoredTensor:
        _, kind, key, _, _ = storage
        member, dtype = self._archive.getinfo(f"{self._prefix}/{key}"), np.dtype(DTYPES[kind])
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        self._file.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return StoredTensor(self._path, dtype, (member.file_size // dtype.itemsize,), offset)


def _view(storage: StoredTensor, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> StoredTensor:
    if not all(type(number) is int and number >= 0 for number in (first, *shape)):
        raise ValueError("a tensor has no valid shape")
    if any(size > 1 and strides[axis] != math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
        raise ValueError("a tensor is not contiguous")
    if first + math.prod(shape) > storage.shape[0]:
        raise ValueError("a tensor is longer than its storage")
    return StoredTensor(storage.path, storage.dtype, tuple(shape), storage.offset + first * storage.dtype.itemsize)
