"""Keeps the bytecode of dataclasses' generated methods, which Python compiles again at every start.

`dataclasses` writes each method as text and passes it to `exec`. That is over a thousand compilations in a server's
start. Here the text is the key, so no entry can be outdated, and a Python that does not call `exec` is unaffected.

The file is a list of records: a length, a CRC-32, and the marshalled text and code. Each is appended in one write, so
processes need no lock. As the code is run, only a file that nobody else could have written is used.
"""

import dataclasses
import marshal
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import MAGIC_NUMBER
from io import FileIO
from pathlib import Path
from types import CodeType
from typing import Any

from octavo.core.cache_folder import cache_root

MAX_BYTES = 8 << 20
"""Several times what a start needs. A file that has grown past it, as versions came and went, is begun again."""
_HEAD = struct.Struct("<II")


@contextmanager
def cached_dataclass_methods() -> Iterator[None]:
    """It changes the `dataclasses` of the whole process, so it is for a command and not for a library."""
    if root := cache_root():
        vars(dataclasses)["exec"] = _MethodCache(root / f"dataclasses-{os.geteuid()}-{MAGIC_NUMBER.hex()}").run
    try:
        yield
    finally:
        vars(dataclasses).pop("exec", None)


class _MethodCache:
    """Any failure of the file costs only time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._codes: dict[str, CodeType] = {}
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES or not self._take_records(content):
                self._codes.clear()
                path.unlink()

    def run(self, source: str, *namespaces: dict[str, Any]) -> None:
        if (code := self._codes.get(source)) is None:
            self._codes[source] = code = compile(source, "<string>", "exec", dont_inherit=True)
            record = marshal.dumps((source, code))
            with suppress(OSError), self._open("ab") as file:
                file.write(_HEAD.pack(len(record), zlib.crc32(record)) + record)
        exec(code, *namespaces)

    def _take_records(self, content: bytes) -> bool:
        """Whether all are whole."""
        end = 0
        while end + _HEAD.size < len(content):
            length, checksum = _HEAD.unpack_from(content, end)
            end += _HEAD.size + length
            record = content[end - length : end]
            if not record or zlib.crc32(record) != checksum:  # A crash may leave zeros, whose CRC would match.
                return False
            source, code = marshal.loads(record)
            self._codes[source] = code
        return end == len(content)

    @contextmanager
    def _open(self, mode: str) -> Iterator[FileIO]:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

        with FileIO(self._path, mode, opener=opener) as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022 and status.st_nlink == 1
            if not (is_private and stat.S_ISREG(status.st_mode)):
                raise PermissionError(self._path)
            yield file
