"""What a shared object needs and defines, read without loading it."""

import struct
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

_WEAK_VERSION = 0x2
_LOCAL, _WEAK = 0, 2


@dataclass(frozen=True)
class SharedObject:
    path: Path
    machine: str
    soname: str
    needed: tuple[str, ...]
    rpath: tuple[Path, ...]
    """Searched before LD_LIBRARY_PATH, also for what its libraries need."""
    runpath: tuple[Path, ...]
    """Searched after LD_LIBRARY_PATH, and only for what it needs itself."""
    defined: frozenset[bytes]
    undefined: tuple[bytes, ...]
    """Less the weak ones, which may stay so."""
    versions: frozenset[str]
    needed_versions: tuple[tuple[str, str], ...]
    """A library's name, and a version such as GLIBC_2.32."""


def read_shared_object(path: Path) -> SharedObject | None:
    """None for what is no 64-bit ELF file with sections, or is damaged."""
    try:
        with path.open("rb") as file:
            elf = ELFFile(file)
            return _read(path, elf) if elf.elfclass == 64 else None
    except Exception:  # On a damaged file, the parser raises errors of every kind.
        return None


def _read(path: Path, elf: ELFFile) -> SharedObject:
    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    dynamic = elf.get_section_by_name(".dynamic")
    assert isinstance(dynamic, DynamicSection)
    for tag in dynamic.iter_tags():
        if (key := str(tag.entry.d_tag).removeprefix("DT_").lower()) in tags:
            tags[key].append(getattr(tag, key))

    def folders(key: str) -> tuple[Path, ...]:
        entries = (entry for text in tags[key] for entry in text.split(":") if entry)
        return tuple(
            Path(entry.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(path.parent))) for entry in entries
        )

    versions, needed_versions = set(), []
    if isinstance(section := elf.get_section_by_name(".gnu.version_d"), GNUVerDefSection):
        versions = {next(iter(names)).name for _, names in section.iter_versions()}
    if isinstance(section := elf.get_section_by_name(".gnu.version_r"), GNUVerNeedSection):
        for library, names in section.iter_versions():
            needed_versions += [
                (str(library.name), str(name.name)) for name in names if not name["vna_flags"] & _WEAK_VERSION
            ]
    defined, undefined = _symbols(elf)
    return SharedObject(
        path=path,
        machine=elf["e_machine"],
        soname=next(iter(tags["soname"]), path.name),
        needed=tuple(tags["needed"]),
        rpath=() if tags["runpath"] else folders("rpath"),
        runpath=folders("runpath"),
        defined=frozenset(defined),
        undefined=tuple(undefined),
        versions=frozenset(map(str, versions)),
        needed_versions=tuple(needed_versions),
    )


def _symbols(elf: ELFFile) -> tuple[list[bytes], list[bytes]]:
    """Unpacked here, as pyelftools takes seconds over the 75,000 of torch's largest library."""
    table, strings = elf.get_section_by_name(".dynsym"), elf.get_section_by_name(".dynstr")
    assert table is not None and strings is not None
    names = strings.data()
    defined: list[bytes] = []
    undefined: list[bytes] = []
    for offset, info, section in struct.iter_unpack("<IBxH16x" if elf.little_endian else ">IBxH16x", table.data()):
        binding = info >> 4
        if binding != _LOCAL and (section or binding != _WEAK):
            (defined if section else undefined).append(names[offset : names.index(b"\0", offset)])
    return defined, undefined
