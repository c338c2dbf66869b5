"""Where a rank keeps copies of pages and slots, by name and within a size: in host memory, or in a folder.

One thread puts and renews, while another looks and gets. The least recently renewed entries go first.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
import stat
import struct
import time
import uuid
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from octavo.core.errors import SettingError

logger = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"octavokv"
_HEADER = struct.Struct("<8sI32sI")
"""The magic, the version, the name and the note. The CRC-32 of these and the content follows, and then the content."""
_CHECKSUM = struct.Struct("<I")
_FILE_NAME = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.partial")
_LEDGER = "size"
_TRIMMED_SHARE = 0.1
"""A full folder frees this much at once, since it takes a look at every file."""
RETRY_SECONDS = 30.0
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)
_private = partial(os.open, mode=0o600)


class Entry(NamedTuple):
    note: int
    content: NDArray[np.uint8]


class Store(Protocol):
    def __contains__(self, name: bytes) -> bool: ...

    def get(self, name: bytes, size: int) -> Entry | None:
        """Exactly what `put` was given, or None."""

    def renew(self, name: bytes, note: int) -> bool:
        """Count an entry as just used. Returns whether there is one, with this note, that need not be put again."""

    def put(self, name: bytes, note: int, content: NDArray[np.uint8]) -> None:
        """It may keep the array, or nothing at all."""


class MemoryStore:
    def __init__(self, limit: int) -> None:
        self._room = self._limit = limit
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()

    def __contains__(self, name: bytes) -> bool:
        return name in self._entries

    def get(self, name: bytes, size: int) -> Entry | None:
        return self._entries.get(name)

    def renew(self, name: bytes, note: int) -> bool:
        if (entry := self._entries.get(name)) is None:
            return False
        self._entries.move_to_end(name)
        return entry.note == note

    def put(self, name: bytes, note: int, content: NDArray[np.uint8]) -> None:
        if len(content) > self._limit:
            return
        if older := self._entries.pop(name, None):
            self._room += len(older.content)
        while self._room < len(content):
            self._room += len(self._entries.popitem(last=False)[1].content)
        self._entries[name] = Entry(note, content)
        self._room -= len(content)


class FolderStore:
    """A file for each entry, written aside and renamed. Nothing is flushed: what a crash tears fails its checksum.

    Any number of processes may share the folder. Under a lock, each adds a new file's size to a ledger, which is thus
    never too low. Whoever finds it at the limit measures the folder, and evicts. A file's time is that of its last use.

    Deleting the folder is the way to empty it, so each use checks that what stands in its place is still the user's.
    """

    def __init__(self, root: str, limit: int) -> None:
        self._folder = _folder_under(root)
        self._limit = limit
        self._has_measured = self._has_warned = False
        self._resting_until = 0.0
        self._last_damage_ns = 0
        """A load ends at the first damaged file, and more may follow. So older files are written again when used."""

    def __contains__(self, name: bytes) -> bool:
        return os.access(self._folder / name.hex(), os.R_OK) and _is_own(self._folder)

    def get(self, name: bytes, size: int) -> Entry | None:
        path, content = self._folder / name.hex(), np.empty(size, np.uint8)
        try:
            with path.open("rb") as file:
                header, checksum = file.read(_HEADER.size), file.read(_CHECKSUM.size)
                is_whole = file.readinto(content.data) == size and not file.read(1)
        except FileNotFoundError:
            return None
        except OSError:
            is_whole = False
        if is_whole and checksum == _checksum(header, content):
            *label, note = _HEADER.unpack(header)
            if label == [_MAGIC, VERSION, name]:
                return Entry(note, content)
        logger.warning("%s is damaged, so its part of a prompt is computed again.", path)
        self._last_damage_ns = time.time_ns()
        _remove(path)
        return None

    def renew(self, name: bytes, note: int) -> bool:
        try:
            with (self._folder / name.hex()).open("rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_mtime_ns < self._last_damage_ns:
                    return False
                _mark_used(file.fileno())
                return file.read(_HEADER.size) == _HEADER.pack(_MAGIC, VERSION, name, note)
        except OSError:
            return False

    def put(self, name: bytes, note: int, content: NDArray[np.uint8]) -> None:
        size = _HEADER.size + _CHECKSUM.size + len(content)
        if size > self._limit or time.monotonic() < self._resting_until:
            return
        header = _HEADER.pack(_MAGIC, VERSION, name, note)
        aside = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            _make_private(self._folder)
            with open(aside, "xb", opener=_private) as file:
                self._reserve(file.fileno(), size)
                file.writelines((header, _checksum(header, content), content.data))
                file.flush()
                _mark_used(file.fileno())
            with self._locked_ledger():  # Whoever is measuring would find the file under neither name.
                aside.replace(self._folder / name.hex())
        except OSError as error:
            _remove(aside)
            if error.errno != errno.ENOENT or not self._folder.is_dir():  # Or another process has just evicted it.
                self._rest(error)

    @contextlib.contextmanager
    def _locked_ledger(self) -> Iterator[BinaryIO]:
        with open(self._folder / _LEDGER, "a+b", buffering=0, opener=_private) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger

    def _reserve(self, descriptor: int, size: int) -> None:
        """The new file gets its size under the lock, so that whoever measures the folder next counts it."""
        with self._locked_ledger() as ledger:
            stated = os.pread(ledger.fileno(), 32, 0)
            used = int(stated) if stated.isdigit() and self._has_measured else self._trim(self._limit)
            if used + size > self._limit:
                used = self._trim(min(self._limit - size, int(self._limit * (1 - _TRIMMED_SHARE))))
            self._has_measured = True
            ledger.truncate(0)
            ledger.write(b"%d" % (used + size))
            os.ftruncate(descriptor, size)

    def _trim(self, limit: int) -> int:
        """Returns the bytes that are left."""
        files = sorted(self._survey())
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used <= limit:
                break
            _remove(path)
            used -= size
        return used

    def _survey(self) -> Iterator[tuple[int, int, Path]]:
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _FILE_NAME.fullmatch(path.name):
                    status = path.lstat()
                    yield status.st_mtime_ns, status.st_size, path

    def _rest(self, error: OSError) -> None:
        self._resting_until = time.monotonic() + RETRY_SECONDS
        if not self._has_warned:
            logger.warning("Prefixes cannot be kept in %s for now (%s); requests go on.", self._folder, error.strerror)
        self._has_warned = True
        if error.errno in _DISK_IS_FULL:  # Other programs need the space more.
            with contextlib.suppress(OSError):
                self._trim(int(sum(size for _, size, _ in self._survey()) * (1 - _TRIMMED_SHARE)))


def check_folder(root: str) -> None:
    """Refuse a root in which there can be no private folder. A full disk is no reason, as that may pass."""
    try:
        _make_private(_folder_under(root))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in _DISK_IS_FULL:
            cause = getattr(error, "strerror", error)
            raise SettingError(f"--prefix-cache-dir {root} cannot be used ({cause}); name another folder.") from None


def _folder_under(root: str) -> Path:
    """The root may hold other things too."""
    return Path(os.path.expanduser(root)).absolute() / "prefixes"  # noqa: PTH111


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    if not _is_own(folder):
        raise PermissionError(errno.EPERM, f"{folder} is a link or another user's")
    if stat.S_IMODE(folder.stat().st_mode) != 0o700:
        folder.chmod(0o700)


def _is_own(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _mark_used(descriptor: int) -> None:
    """The kernel's own time is too coarse to order the files of one prefix."""
    now = time.time_ns()
    os.utime(descriptor, ns=(now, now))


def _checksum(header: bytes, content: NDArray[np.uint8]) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(content.data, zlib.crc32(header)))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
