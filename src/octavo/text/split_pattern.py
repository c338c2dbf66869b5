"""What a pre-tokenizer's regular expression does between two characters, whatever the text round them.

The pattern is read as its position automaton: the atoms that may begin a match, end one, and follow each other. The
library says which characters an atom matches, as its Unicode tables are not Python's. Only the syntax of published
patterns is known. It has no anchor and no look-behind, so a match never depends on the text before it.
"""

import re
from collections import deque
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

_LOOKAHEAD = r"(?!\S)"
_IN_BRACKETS = r"\\.|[^\\\[\]]"
_CLASS = rf"\[(?:{_IN_BRACKETS}|\[(?:{_IN_BRACKETS})+\])+\]"
_ATOM = rf"{_CLASS}|\\p\{{\w+\}}|\\[sSdDwWrnt]|\\\W|[^\\\[\](){{}}|?*+.^$]"
_ITEM = re.compile(rf"({re.escape(_LOOKAHEAD)}|\((?:\?i?:)?|\||\)\??)|({_ATOM})([?*+]|\{{1,\d+\}})?")
# Without regard to case, one character may match two atoms, as a ligature does. These cannot but in ss and st.
_CASELESS_ATOMS = frozenset("'stremvld")


class UnknownPatternError(ValueError):
    pass


class _Part(NamedTuple):
    """Of a pattern."""

    first: frozenset[int]
    last: frozenset[int]
    may_be_empty: bool


class SplitPattern:
    """Characters with the same `atoms_of` are alike to it."""

    def __init__(self, pattern: str) -> None:
        items = _ITEM.findall(pattern)
        if "".join(map("".join, items)) != pattern or ("(?i" in pattern and re.search("s[st]", pattern)):
            raise UnknownPatternError(pattern)
        self._erasers: list[normalizers.Replace | None] = []
        """For each atom, what deletes its characters. None stands for the look-ahead."""
        self._follows: set[tuple[int, int]] = set()
        self._loops: set[int] = set()
        self._first, self._last, may_be_empty = self._read(deque([*items, (")", "", "")]), is_caseless=False)
        if may_be_empty or any(self._erasers[atom] is None for atom in self._first):
            raise UnknownPatternError(pattern)
        self._before_lookahead = {atom for atom, after in self._follows if self._erasers[after] is None}
        self.atoms_of = lru_cache(4096)(self._atoms_of)

    def parts(self, before: str, after: str) -> bool:
        """Whether a match ends or begins between the characters, and no attempt at one reads across."""
        one, other = self.atoms_of(before), self.atoms_of(after)
        is_independent = one.isdisjoint(self._before_lookahead) and self._follows.isdisjoint(product(one, other))
        return is_independent and bool((one | other) & self._first & self._last)

    def keeps_together(self, character: str) -> bool:
        """Whether a run of such characters is always within one match, in one greedy loop after which it may end.

        The match then begins at the same place wherever the run stops, and ends at the same wherever the run starts.
        """
        atoms = self.atoms_of(character)
        loops = atoms & self._loops & self._first
        return (
            len(loops) == 1
            and atoms & self._last == loops
            and self._follows.intersection(product(atoms, atoms)) == set(product(loops, loops))
            and atoms.isdisjoint(self._before_lookahead)
        )

    def _atoms_of(self, character: str) -> frozenset[int]:
        return frozenset(atom for atom, one in enumerate(self._erasers) if one and not one.normalize_str(character))

    def _read(self, items: deque[tuple[str, str, str]], *, is_caseless: bool) -> _Part:
        """Take the alternatives up to a closing parenthesis, and that too."""
        alternatives = [_Part(frozenset(), frozenset(), True)]
        while not (item := items.popleft())[0].startswith(")"):
            sign, atom, quantifier = item
            if sign == "|":
                alternatives.append(_Part(frozenset(), frozenset(), True))
                continue
            if sign.startswith("(") and sign != _LOOKAHEAD:
                part = self._read(items, is_caseless=is_caseless or "i" in sign)
            else:
                part = self._add_atom(atom, quantifier, is_caseless=is_caseless)
            alternatives[-1] = self._join(alternatives[-1], part)
        firsts, lasts, empties = zip(*alternatives, strict=True)
        return _Part(frozenset().union(*firsts), frozenset().union(*lasts), any(empties) or item[0] == ")?")

    def _add_atom(self, atom: str, quantifier: str, *, is_caseless: bool) -> _Part:
        if is_caseless and atom not in _CASELESS_ATOMS:
            raise UnknownPatternError(atom)
        index = len(self._erasers)
        pattern = f"(?i:{atom})" if is_caseless else atom
        self._erasers.append(normalizers.Replace(tokenizers.Regex(pattern), "") if atom else None)
        if quantifier not in ("", "?"):
            self._follows.add((index, index))
        if quantifier in ("*", "+"):
            self._loops.add(index)
        return _Part(frozenset([index]), frozenset([index]), quantifier in ("?", "*"))

    def _join(self, left: _Part, right: _Part) -> _Part:
        self._follows.update(product(left.last, right.first))
        first = left.first | right.first if left.may_be_empty else left.first
        last = left.last | right.last if right.may_be_empty else right.last
        return _Part(first, last, left.may_be_empty and right.may_be_empty)
