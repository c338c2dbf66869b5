"""Keeps the packed cache private and within its size, beside other processes that use it.

A start holds a shared lock on its folder while it loads, and only a folder that nobody holds is evicted. A folder's
time of modification is that of its last use. The root may be any folder of the user's, so nothing in it is touched
but folders named as ours are.
"""

import contextlib
import fcntl
import logging
import math
import os
import re
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octavo.core.errors import SettingError

logger = logging.getLogger(__name__)

VARIABLE = "OCTAVO_PACKED_CACHE_GIB"
DEFAULT_GIB = 64
_FOLDER_NAME = re.compile(r".*-(int8|int4|fp8|packed)(-[det]p\d+\.\d+)*-[0-9a-f]{12}")
_SURVEY_SHARE = 0.01
"""Of the limit. A start measures the cache again when it has written this much, as others may be writing too."""


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get(VARIABLE, "").strip() or str(DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if 0 < (limit := float(text) * 2**30) < math.inf:
            return int(limit)
    raise SettingError(f"{VARIABLE} is {text!r}; set it to a number of GiB above 0, or unset it.")


class _Folder(NamedTuple):
    last_use: int
    num_bytes: int
    path: Path


class CacheSpace:
    def __init__(self, folder: Path) -> None:
        """`folder` is this start's own, and is held for as long as this object lasts."""
        self._folder = folder
        self._limit = size_limit()
        self._held: os.stat_result | None = None
        self._allowance = 0
        """The bytes that may be written before the next survey."""

    def hold(self) -> None:
        """Make the folder if need be, and mark it as used just now."""
        while self._held is None or not _is_at(self._held, self._folder):  # It may be evicted before it is locked.
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(self._folder, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                with contextlib.suppress(OSError):  # Without locks, an eviction costs only time.
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                self._held = os.fstat(descriptor)
        os.utime(self._folder)

    def reserve(self, num_bytes: int) -> bool:
        """Whether the cache may grow by so much, at the cost of the folders that were used longest ago."""
        if num_bytes > self._allowance:
            room = self.trim(num_bytes)
            self._allowance = min(room, max(num_bytes, int(self._limit * _SURVEY_SHARE)))
            if num_bytes > room:
                return False
        self._allowance -= num_bytes
        return True

    def trim(self, wanted: int = 0) -> int:
        """Evict until `wanted` bytes are free, or no more can be. Returns the bytes that are free."""
        folders = sorted(_survey(self._folder.parent))
        room = self._limit - sum(folder.num_bytes for folder in folders)
        for folder in folders:
            if room < wanted and folder.path != self._folder and _evict(folder.path):
                logger.info("Removed %s to keep the packed cache within %s", folder.path, VARIABLE)
                room += folder.num_bytes
        return room


def _survey(root: Path) -> Iterator[_Folder]:
    """This user's folders. Whatever in them is open to others is closed on the way."""
    try:
        paths = list(root.iterdir())
    except OSError:  # Such as another user's home, in a container.
        return
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.lstat()
            if _FOLDER_NAME.fullmatch(path.name) and stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                _make_private(path, status)
                yield _Folder(status.st_mtime_ns, sum(map(_private_size, path.iterdir())), path)


def _private_size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # Another start has just renamed it.
        if stat.S_ISREG((status := path.lstat()).st_mode):
            _make_private(path, status)
            return status.st_size
    return 0


def _make_private(path: Path, status: os.stat_result) -> None:
    if status.st_mode & 0o077:
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            path.chmod(status.st_mode & 0o700)


def _is_at(status: os.stat_result, path: Path) -> bool:
    try:
        return os.path.samestat(status, path.stat())
    except FileNotFoundError:
        return False


def _evict(folder: Path) -> bool:
    """Whether it is gone. A server that has its files mapped keeps their pages."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError:
        return not folder.exists()
    try:
        if _is_held(descriptor):
            return False
        for name in os.listdir(descriptor):  # noqa: PTH208
            os.unlink(name, dir_fd=descriptor)
        folder.rmdir()
    except OSError:
        return not folder.exists()
    finally:
        os.close(descriptor)
    return True


def _is_held(descriptor: int) -> bool:
    """If not, the caller now has the folder to itself."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means a file system with no locks.
        return isinstance(error, BlockingIOError)
    return False
