"""Tells that weight files have changed, without reading them whole. Trainers overwrite and delete checkpoints."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from octavo.checkpoint.tensors import Source

SAMPLE_BYTES = 4096
SAMPLES_IN_ALL = 64
LEAST_SAMPLES = 4


def fingerprints(paths: Sequence[Path]) -> list[tuple[int, int, int, str]]:
    """For caches on disk. No copy preserves the time of the last change."""
    return [
        (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, _sample(path, stat.st_size, len(paths)))
        for path, stat in zip(paths, map(Path.stat, paths), strict=True)
    ]


class OpenedSource:
    """A source, with the state that its files were in when it was opened."""

    def __init__(self, source: Source, files: Sequence[Path]) -> None:
        self.source = source
        self.files = files
        self._stamps = {path: self._stamp(path) for path in files}

    def changed_file(self) -> Path | None:
        return next((path for path, stamp in self._stamps.items() if self._stamp(path) != stamp), None)

    def _stamp(self, path: Path) -> tuple[int, int, int, str] | None:
        """Unlike a fingerprint it survives a new link or mode, since a false alarm here refuses to wake a model."""
        try:
            stat = path.stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns, _sample(path, stat.st_size, len(self.files))
        except OSError:
            return None


def _sample(path: Path, size: int, num_files: int) -> str:
    """Samples tell files apart where times are fixed, as in images and archives."""
    num_samples = max(SAMPLES_IN_ALL // num_files, LEAST_SAMPLES)
    samples = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for index in range(1, num_samples + 1):
            file.seek(max(size * index // num_samples - SAMPLE_BYTES, 0))
            samples.update(file.read(SAMPLE_BYTES))
    return samples.hexdigest()
