"""Keeps weights that were quantised at load on disk, a file for each.

A file is a stamp (the SHA-256 of all that its content depends on), the CRC-32 of stamp and content, and the content. It
is written aside and renamed, so processes need no lock. Nothing is flushed: what a crash tears fails the checksum.
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octavo.checkpoint.fingerprints import fingerprints
from octavo.core import host
from octavo.core.cache_folder import VARIABLE
from octavo.loading import cache_space

logger = logging.getLogger(__name__)

VERSION = 1
"""Raise it whenever the files' layout, the quantiser's results or the values read from a checkpoint change."""
STAMP_BYTES = 32
CHECKSUM_BYTES = 4
ABANDONED_SECONDS = 3600


class PackedCache:
    def __init__(self, root: Path, sources: Sequence[Path], variant: str, settings: object) -> None:
        """Each place and `variant` has a folder. A change to the files or the `settings` replaces what it holds."""
        first = sources[0].absolute()
        place = first.parent if first.suffix == ".safetensors" else first
        label = next((part for part in place.parts if part.startswith("models--")), place.name).removeprefix("models--")
        self.folder = root / f"{_file_name(label)[:80]}-{variant}-{digest(str(place)).hex()[:12]}"
        files = fingerprints(sources)
        self._identity = digest((VERSION, files, variant, settings))
        self._written: list[Path] = []
        self._is_writable = True
        self.num_rejected = 0
        """The files that were there, but damaged or outdated."""
        self._space = cache_space.CacheSpace(self.folder)
        with contextlib.suppress(OSError):  # It may be read-only, and `put` reports whatever stops it.
            self._space.hold()
            if not os.environ.get(VARIABLE):  # A folder that the user chose may be shared on purpose.
                root.chmod(0o700)
        self._space.trim()

    def get(self, name: str, details: object) -> NDArray[np.uint8] | None:
        """What `put` was given with the same name and details, if that is whole and current."""
        try:
            with (self.folder / _file_name(name)).open("rb") as file:
                stamp = file.read(STAMP_BYTES)
                checksum = file.read(CHECKSUM_BYTES)
                if stamp == self._stamp(name, details) and len(checksum) == CHECKSUM_BYTES:
                    pages = host.map_file(file.fileno())
                    content = np.frombuffer(pages, np.uint8, offset=STAMP_BYTES + CHECKSUM_BYTES)
                    if checksum == _checksum(stamp, [content]):
                        return content
        except OSError:
            return None
        self.num_rejected += 1
        return None

    def put(self, name: str, details: object, pieces: Sequence[NDArray[np.uint8]]) -> None:
        """The first failure is a warning, and the last attempt."""
        if self._is_writable:
            stamp = self._stamp(name, details)
            chunks = [memoryview(stamp + _checksum(stamp, pieces)), *(piece.data for piece in pieces)]
            self._write(name, sum(map(len, chunks)), chunks)

    def _write(self, name: str, num_bytes: int, chunks: Iterable[memoryview]) -> bool:
        path = self.folder / _file_name(name)
        aside = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            if not self._written:
                self._prepare_folder()
            old_bytes = path.stat().st_size if path.exists() else 0
            if not self._space.reserve(num_bytes - old_bytes):
                self._give_up("the cache is full", f"raise {cache_space.VARIABLE}")
                return False
            with open(aside, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(chunks)
            self._written.append(aside.replace(path))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Other programs need the space more.
                for written in self._written:
                    _remove(written)
            self._give_up(error.strerror, f"set {VARIABLE} to another folder, or to off")
            return False
        finally:
            _remove(aside)
        return True

    def _stamp(self, name: str, details: object) -> bytes:
        return digest((self._identity, name, details))

    def _prepare_folder(self) -> None:
        self._space.hold()
        for path in self.folder.glob("*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def _give_up(self, cause: str | None, remedy: str) -> None:
        self._is_writable = False
        logger.warning(
            "The quantised weights cannot all be kept in %s (%s), so the next start will quantise again; %s.",
            self.folder,
            cause,
            remedy,
        )


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


def _checksum(stamp: bytes, pieces: Sequence[NDArray[np.uint8]]) -> bytes:
    checksum = zlib.crc32(stamp)
    for piece in pieces:
        checksum = zlib.crc32(piece.data, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
