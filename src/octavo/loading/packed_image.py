"""Keeps an unquantised model's matrices in the packed cache, as the CPU's kernels read them, in one file.

A later load maps that file, and so skips the scan for NaN, the levelling of outliers and the packing. Once the first
answer has had its time, the mapped pages are exchanged for the process's own. Those are huge on any file system, which
decodes about 5% faster, and the system does not drop them when memory is short.

The file is the stamp, the number of pieces and the size of each, the pieces, and a checksum of all that. Each piece
begins on a cache line. A matrix is a few pieces, which only the back end interprets.
"""

import logging
import shutil
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Backend, Matrix
from octavo.core import host
from octavo.core.background import in_background
from octavo.core.cache_folder import cache_root
from octavo.core.source_digest import digest_source
from octavo.loading.cache_space import size_limit
from octavo.loading.packed_cache import STAMP_BYTES, PackedCache, digest

logger = logging.getLogger(__name__)

Bytes: TypeAlias = NDArray[np.uint8]

LEAST_BYTES = 64 << 20
"""A smaller checkpoint is packed in a moment."""
SHARE_OF_LIMIT = 0.25
"""A larger one would push out quantised weights, which take far longer to make again."""
_PACKING_FOLDERS = ("backends/cpu", "checkpoint", "loading", "models")
"""Their code decides which bytes of a checkpoint become which bytes of the file."""
_LINE_BYTES = 64
_BLOCK_BYTES = 4 << 10
"""A disk's page. A block's sum would not show that parts of it had changed places."""
_CHECKSUM_BYTES = 4
_MAX_THREADS = 8
_SETTLING_SECONDS = 2.0
_HUGE_PAGE_BYTES = 2 << 20
_MOVE_BYTES = 8 * _HUGE_PAGE_BYTES
_WRITE_BYTES = _HUGE_PAGE_BYTES
"""Whole, aligned writes let the system cache the file in huge pages, and map it so."""


@runtime_checkable
class Exporting(Protocol):
    """A back end whose matrices are plain bytes in this process."""

    def packing(self) -> tuple[str, str] | None:
        """Its kind of packing, and the build that does it. None if mapped weights would be slower."""

    def export_matrices(self, matrices: Sequence[Matrix]) -> list[Bytes]: ...

    def adopt_matrices(self, pieces: Sequence[Bytes]) -> list[Matrix]:
        """They point into the pieces, which are read-only."""


def open_image(backend: Backend, files: Sequence[Path], recipe: object) -> "PackedImage | None":
    """`recipe` is all that decides which values of the files go into which matrices. None means that none is kept."""
    root = cache_root()
    if not (root and files and isinstance(backend, Exporting) and (packing := backend.packing())):
        return None
    is_worth_it = LEAST_BYTES <= sum(file.stat().st_size for file in files) <= SHARE_OF_LIMIT * size_limit()
    return PackedImage(root, files, backend, packing, recipe) if is_worth_it else None


class PackedImage(PackedCache):
    def __init__(
        self, root: Path, files: Sequence[Path], backend: Exporting, packing: tuple[str, str], recipe: object
    ) -> None:
        """Each kind and recipe has a file of its own. A new build or checkpoint replaces all files of its kind."""
        self._kind, build = packing
        super().__init__(root, files, "packed", (digest_source(*_PACKING_FOLDERS), build))
        self._backend = backend
        self._details = digest(recipe).hex()
        self._current = f"{self._kind}.{self._identity.hex()[:12]}."
        self._name = self._current + self._details[:12]

    def read(self) -> list[Matrix] | None:
        """None unless the file is whole and current."""
        try:
            with (self.folder / self._name).open("rb") as file:
                if file.read(STAMP_BYTES) != self._stamp(self._name, self._details):
                    return None
                content = np.frombuffer(host.map_in_huge_pages(file.fileno()), np.uint8)
        except OSError:
            return None
        body, checksum = content[:-_CHECKSUM_BYTES], int.from_bytes(content[-_CHECKSUM_BYTES:].data)
        if len(body) and not len(body) % _BLOCK_BYTES and _checksum_in_parallel(body) == checksum:
            table = body[STAMP_BYTES:].view(np.int64)
            sizes = table[1:][: table[0]].tolist()
            spans = zip(_starts(sizes), sizes, strict=False)
            in_background(partial(_settle, weakref.ref(content)))
            return self._backend.adopt_matrices([body[start : start + size] for start, size in spans])
        logger.info("Packing the weights again, as their copy in %s is damaged.", self.folder)
        return None

    def write(self, matrices: Sequence[Matrix]) -> None:
        pieces = self._backend.export_matrices(matrices)
        sizes = list(map(len, pieces))
        num_bytes = _starts(sizes)[-1] + _BLOCK_BYTES
        if cause := self._make_room(num_bytes):
            self._give_up(cause, "")
            return
        table = np.array([len(pieces), *sizes], np.int64)
        head = np.frombuffer(self._stamp(self._name, self._details) + table.tobytes(), np.uint8)
        padded = chain.from_iterable(
            (piece, np.zeros(-len(piece) % _LINE_BYTES, np.uint8)) for piece in (head, *pieces)
        )
        if self._write(self._name, num_bytes, _with_checksum(_in_huge_pages(padded))):
            logger.info("Kept the packed weights in %s, for a quicker start.", self.folder)

    def _make_room(self, num_bytes: int) -> str | None:
        """Remove outdated files. Returns why the new one is not to be written, if so."""
        try:
            self._prepare_folder()
            for path in self.folder.glob(f"{self._kind}.*"):
                if not path.name.startswith(self._current):
                    path.unlink(missing_ok=True)
            return "the disk is nearly full" if shutil.disk_usage(self.folder).free < 4 * num_bytes else None
        except OSError as error:
            return str(error.strerror)

    def _give_up(self, cause: str | None, remedy: str) -> None:
        logger.info("The packed weights cannot be kept in %s (%s), so each start packs them.", self.folder, cause)


def _settle(find_content: "weakref.ref[Bytes]") -> None:
    """A part at a time, so that the weights are never in memory twice, and a model that is dropped is let go."""
    time.sleep(_SETTLING_SECONDS)
    done = 0
    while (content := find_content()) is not None:
        start = done + -content.ctypes.data % _HUGE_PAGE_BYTES
        size = min(_MOVE_BYTES, (len(content) - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES)
        if size <= 0 or not host.replace_with_own_pages(content.ctypes.data + start, size):
            return
        done += size
        del content


def _starts(sizes: Sequence[int]) -> list[int]:
    """Of each piece, and of their end."""
    return list(accumulate(size + -size % _LINE_BYTES for size in (STAMP_BYTES + 8 + 8 * len(sizes), *sizes)))


def _block_sums(blocks: Bytes) -> bytes:
    """The checksum is a CRC of these. That notices torn, moved and altered blocks, at the speed of memory."""
    return bytes(blocks.reshape(-1, _BLOCK_BYTES).view(np.uint64).sum(axis=1))


def _checksum_in_parallel(blocks: Bytes) -> int:
    parts = np.array_split(blocks.reshape(-1, _BLOCK_BYTES), min(host.usable_cores(), _MAX_THREADS))
    with ThreadPoolExecutor(len(parts)) as pool:
        return zlib.crc32(b"".join(pool.map(_block_sums, parts)))


def _with_checksum(pages: Iterator[Bytes]) -> Iterator[memoryview]:
    checksum = 0
    for page in pages:
        checksum = zlib.crc32(_block_sums(page), checksum)
        yield page.data
    yield memoryview(checksum.to_bytes(_CHECKSUM_BYTES))


def _in_huge_pages(pieces: Iterator[Bytes]) -> Iterator[Bytes]:
    """The same bytes, cut anew and padded to a whole block. Each result lasts until the next."""
    page, filled = np.empty(_WRITE_BYTES, np.uint8), 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), _WRITE_BYTES - filled)
            page[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], (filled + count) % _WRITE_BYTES
            if not filled:
                yield page
    page[filled:] = 0
    yield page[: filled + -filled % _BLOCK_BYTES]
