"""Weights that several sources hold between them, and a way to tell that a source's files have changed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from octavo.backends.base import HostMatrix, HostTensor
from octavo.checkpoint.formats import Format
from octavo.checkpoint.slices import ALL, Slice
from octavo.checkpoint.tensors import Source


class LayeredTensors:
    def __init__(self, holders: Mapping[str, Source]) -> None:
        """`holders` has the source of each weight."""
        self._holders = holders

    def format(self, name: str) -> Format:
        return self._holders[name].format(name)

    def read(self, name: str, member: int | None = None, part: Slice = ALL) -> HostMatrix:
        return self._holders[name].read(name, member, part)

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return self._holders[name].read_ids(name, bound)


class OpenedSource:
    """A source, with the state that its files were in when it was opened. Trainers overwrite and delete checkpoints."""

    def __init__(self, source: Source, files: Sequence[Path]) -> None:
        self.source = source
        self.files = files
        self._stamps = {path: _stamp(path) for path in files}

    def changed_file(self) -> Path | None:
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
