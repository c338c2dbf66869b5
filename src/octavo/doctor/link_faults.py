"""What the dynamic loader could not find, as its own messages or as the `[link]` lines of Octavo's report say it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from octavo.doctor import tables
from octavo.doctor.findings import Severity
from octavo.doctor.paste import Hit, Paste

Kind: TypeAlias = Literal["symbol", "library", "version"]

_PACKAGE_IN_PATH = re.compile(r"(?:site|dist)-packages/(\w{1,80})|/(vllm|octavo|sgl_kernel|flashinfer)/", re.ASCII)


@dataclass(frozen=True)
class LinkFault:
    kind: Kind
    name: str
    package: str | None
    """The distribution whose file needs it."""
    library: str | None
    """The library that was searched for a version, or that a symbol's version names."""
    line: str
    observed: bool
    was_survived: bool = False


def read_link_faults(paste: Paste) -> list[LinkFault]:
    faults = []
    for hit in paste.find_all(r"undefined symbol:\s*([\w.$]+)(?:, version ([\w.]+))?"):
        faults.append(_observed("symbol", hit[1], _package(_last_word(hit), is_file=True), hit[2] or None, hit))
    for hit in paste.find_all(r"cannot open shared object file"):
        if library := re.search(r"[\w.+-]+\.so[\d.]*$", _last_word(hit)[-100:], re.ASCII):
            faults.append(_observed("library", library[0], _package(hit.before), None, hit))
    for hit in paste.find_all(
        r"version \W?((?:GLIBC|GLIBCXX|CXXABI)_[\d.]{1,20})\W? not found(?: \(required by (\S+))?"
    ):
        package = _package(hit[2].rstrip(")"), is_file=True) if hit[2] else _package(hit.before)
        faults.append(_observed("version", hit[1], package, _last_word(hit), hit))
    for hit in paste.find_all(r"\[link\] ([\w.-]+) \S+ lacks (symbol|library|version) ([\w.$+-]+)(?: in (\S+))?"):
        kind: Kind = "symbol" if hit[2] == "symbol" else "library" if hit[2] == "library" else "version"
        faults.append(LinkFault(kind, hit[3], hit[1], hit[4] or None, hit.text, observed=False))
    return faults


def severity_of(faults: Iterable[LinkFault]) -> Severity:
    return "warning" if all(fault.was_survived for fault in faults) else "error"


def _observed(kind: Kind, name: str, package: str | None, library: str | None, hit: Hit) -> LinkFault:
    # vLLM only warns when its own kernels fail to load, and then fails in some less telling way.
    was_survived = hit.is_passing_remark and "vllm._C" not in hit.line_start
    package = "vllm" if "vllm._C" in hit.line_start[-100:] and package is None else package
    return LinkFault(kind, name[:1000], package, library, hit.line, observed=True, was_survived=was_survived)


def _last_word(hit: Hit) -> str:
    word = hit.before.rstrip()[-400:].rpartition(" ")[2].rpartition("\n")[2].rstrip(":")
    return "".join(filter(str.isprintable, word))


def _package(text: str, *, is_file: bool = False) -> str | None:
    """The package of the last path in a text. A file outside site-packages is taken to lie in its package's folder."""
    if is_file and (inner := re.search(r"/nvidia/(\w+)/", text, re.ASCII)):
        return f"nvidia-{inner[1]}"
    names = [first or second for first, second in _PACKAGE_IN_PATH.findall(text)]
    if not names and is_file:
        names = re.findall(r"/(?!lib(?:64)?/|x86|aarch)(\w{1,80})/[^/]*$", text, re.ASCII)
    return (tables.distribution_name(names[-1]) or None) if names else None
