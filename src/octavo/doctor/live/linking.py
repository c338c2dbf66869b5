"""Plays the dynamic loader: which libraries, versions and symbols would a file not get, if it were imported?"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from octavo.doctor import tables
from octavo.doctor.link_faults import Kind
from octavo.doctor.live.elf import SharedObject, read_shared_object
from octavo.doctor.symbols import read_symbol

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


@dataclass(frozen=True)
class Lack:
    kind: Kind
    name: str
    library: Path | None = None
    """The file that was found, and lacks the version."""


class Loader:
    """One process's loader. A library that is already loaded satisfies any later need for its name."""

    def __init__(self, executable: Path, library_path: str, ldconfig_listing: str) -> None:
        self.read = cache(read_shared_object)
        self._library_path = [Path(folder) for folder in library_path.split(":") if folder]
        self._system: dict[str, list[Path]] = {}
        for name, path in re.findall(r"^\s+(\S+) .*=> (.+)$", ldconfig_listing, re.MULTILINE):
            self._system.setdefault(name, []).append(Path(path))
        self._loaded: dict[str, SharedObject] = {}
        self._global: list[SharedObject] = []
        self._program = self.read(executable)
        if self._program:
            self.load(self._program, is_global=True)

    def load(self, root: SharedObject, spares: Sequence[Path] = (), *, is_global: bool = False) -> None:
        found, _ = self._closure(root, spares)
        self._loaded = found | self._loaded
        self._global += list(found.values()) * is_global

    def lacks(self, root: SharedObject, spares: Sequence[Path] = ()) -> Iterator[Lack]:
        """`spares` are libraries that the file's package may load beforehand, in ways that no ELF file shows."""
        found, missing = self._closure(root, spares)
        yield from (Lack("library", name) for name in missing)
        for name, version in root.needed_versions:
            if name in found and found[name].versions and version not in found[name].versions:
                yield Lack("version", version, found[name].path)
        scope = [*found.values(), *self._global]
        for raw in root.undefined:
            if any(raw in library.defined for library in scope):
                continue
            name = raw.decode(errors="replace")
            provider = read_symbol(name).provider
            # A missing library may be the one to define it, and an unreadable program may define Python's.
            is_sure = (provider == "torch" or not missing) and (provider != "python" or self._program is not None)
            if is_sure and (provider == "torch" or not any(raw in spare.defined for spare in self._read_all(spares))):
                yield Lack("symbol", name)

    def _closure(self, root: SharedObject, spares: Sequence[Path]) -> tuple[dict[str, SharedObject], list[str]]:
        found, missing = {root.soname: root}, []
        waiting = deque([(root, self._program.rpath if self._program else ())])
        while waiting:
            parent, inherited = waiting.popleft()
            rpath = parent.rpath + inherited
            for name in parent.needed:
                if name in found or name in missing:
                    continue
                folders = [*(() if parent.runpath else rpath), *self._library_path, *parent.runpath]
                if library := self._loaded.get(name) or self._search(name, folders, spares, root.machine):
                    found[name] = library
                    waiting.append((library, rpath))
                else:
                    missing.append(name)
        return found, missing

    def _search(self, name: str, folders: Sequence[Path], spares: Sequence[Path], machine: str) -> SharedObject | None:
        candidates = [folder / name for folder in folders] + self._system.get(name, [])
        candidates += [Path(folder) / name for folder in _DEFAULT_FOLDERS]
        candidates += [spare for spare in spares if spare.name == name]
        return next((library for library in self._read_all(candidates) if library.machine == machine), None)

    def _read_all(self, paths: Iterable[Path]) -> Iterator[SharedObject]:
        return filter(None, (self.read(path.parent.resolve() / path.name) for path in paths))


def check_packages(
    loader: Loader, files: Mapping[str, Sequence[Path]], dependants: Sequence[str]
) -> dict[tuple[str, Path], list[Lack]]:
    """What each file of the dependants lacks once torch is imported. Files that do not use torch are left out."""
    everything = [path for paths in files.values() for path in paths]
    for name, is_global in (("libtorch_global_deps.so", True), ("libtorch_python.so", False)):
        for path in files.get("torch", ()):
            if path.name == name and (library := loader.read(path)):
                loader.load(library, everything, is_global=is_global)  # Failing its run path, torch searches too.

    # Of NVIDIA's wheels, only what torch has loaded is within reach.
    libraries = {
        package: [path for path in paths if path.name.startswith("lib")]
        for package, paths in files.items()
        if not package.startswith("nvidia-")
    }
    results = {}
    for package in dependants:
        spares = [*libraries.get(package, ()), *(path for paths in libraries.values() for path in paths)]
        for path in files[package]:
            if (file := loader.read(path)) and _uses_torch(file):
                lacks = list(loader.lacks(file, spares))
                is_spare_plug_in = any(tables.library_kind(lack.name) == "optional" for lack in lacks)
                results[package, path] = [] if is_spare_plug_in else lacks
    return results


def _uses_torch(file: SharedObject) -> bool:
    return any(tables.library_kind(name) in ("torch", "torch_gpu") for name in file.needed) or any(
        read_symbol(name.decode(errors="replace")).provider == "torch" for name in file.undefined
    )
