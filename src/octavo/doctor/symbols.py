"""What a linker symbol says about itself: whose it is, and which C++ string it was compiled with.

A full demangler would not do: pasted names are cut short or damaged, and some take exponential time to expand.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from octavo.doctor import tables

StringAbi: TypeAlias = Literal["old", "new"]

# The Itanium C++ ABI. Markdown may have eaten the underscore. T and G open vtables, type info, guards and thunks.
_OPENING = re.compile(r"_{0,2}Z(?:T[hv][\dn_]+_|T[A-Z]|G[VR])?[PKZL]*(N[rVKRO]*)?(?=\d|S[a-z])", re.ASCII)
_TOKEN = re.compile(r"(\d{1,4})|S[\dA-Z]*_|T\d*_|A\d+_|L[a-z]n?\d+E|L(?=[NS\d])|[CD][0-5]|S[a-z]|.", re.ASCII)
_ENUM_VALUE = re.compile(r"n?\d+E", re.ASCII)


@dataclass(frozen=True)
class Symbol:
    scope: tuple[str, ...]
    """The namespaces and classes, then the name. Those of the arguments are no part of it."""
    is_cpp: bool
    string_abi: StringAbi | None

    @property
    def name(self) -> str:
        return "::".join(self.scope)

    @property
    def provider(self) -> str | None:
        """The library that should define it, if its namespace or prefix is a known one."""
        return tables.symbol_provider(self.scope[0], is_cpp=self.is_cpp)

    @property
    def needs_gpu_torch(self) -> bool:
        return any(part in ("cuda", "hip") or part.startswith("aoti_torch_cuda") for part in self.scope[:2])


def read_symbol(text: str) -> Symbol:
    opening = _OPENING.match(text)
    if not opening:
        return Symbol((text,), is_cpp=False, string_abi=None)
    tokens = list(_tokens(text, opening.end()))
    scope: list[str] = []
    for token, is_name in tokens:
        if is_name:
            scope.append(token)
        elif not scope:
            scope.append("std")
            continue
        elif re.fullmatch(r"[CD]\d", token):
            scope.append("~" * (token[0] == "D") + scope[-1])
        if not is_name or not opening[1]:
            break
    is_new = ("__cxx11", True) in tokens or ("cxx11", True) in tokens
    is_old = ("Ss", False) in tokens or ("Sb", False) in tokens
    return Symbol(tuple(scope), is_cpp=True, string_abi="new" if is_new else "old" if is_old else None)


def _tokens(text: str, position: int) -> Iterator[tuple[str, bool]]:
    """Each code and name, with whether it is a name: the Ss in `5NoSsh` says nothing of strings."""
    in_literal = False
    while match := _TOKEN.match(text, position):
        position = match.end()
        if match[1]:
            yield text[position : position + int(match[1])], True
            position += int(match[1])
        else:
            yield match[0], False
        if match[0] == "L":  # An enum's type follows, and then its value, which is no name's length.
            in_literal = True
        elif in_literal and match[0] != "N" and (value := _ENUM_VALUE.match(text, position)):
            position, in_literal = value.end(), False
