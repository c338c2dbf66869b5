"""Where a text may be cut without changing a token, so that a long one can be tokenised in pieces.

A cut is safe if, in any text that has the same characters round it, the tokens are those of the text before it,
followed by tokens that depend only on the text after it. A piece is tokenised behind those characters, whose tokens
are then dropped, since the start of a text is treated specially.

The characters are followed through the tokenizer's stages: added tokens, normalizers, pre-tokenizers and the model.
Each stage passes on those that it is sure of, until one shows the cut to be safe. An unknown stage allows no cut.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models, normalizers, pre_tokenizers

from octavo.text.detokenizer import CHARACTER_OF_BYTE
from octavo.text.gguf_splitters import SPLITTERS
from octavo.text.split_pattern import SplitPattern, UnknownPatternError
from octavo.text.tokenizer_steps import list_steps

Sides: TypeAlias = tuple[str, str]
"""The characters just before a cut, and just after it."""
Stage: TypeAlias = Callable[[str, str], Sides | bool]
"""Gives the sides as the next stage sees them, or else whether the cut is safe."""

_REACH = 6
_NUM_TRIES = 256
_NUM_FAR_TRIES = 4
_FILLER = re.compile("[\ufdd0-\ufdef]")
"""Noncharacters, which hide the control tokens in a client's text and are then deleted."""
_COMPOSING_LETTER = re.compile("[\u1160-\u11ff\U00016d67]")
_BY_CHARACTER = (
    *(normalizers.NFC, normalizers.NFD, normalizers.NFKC, normalizers.NFKD),
    *(normalizers.BertNormalizer, normalizers.Lowercase, normalizers.StripAccents),
)
_BY_NEIGHBOURS = (
    *(pre_tokenizers.BertPreTokenizer, pre_tokenizers.Digits, pre_tokenizers.Punctuation),
    *(pre_tokenizers.Whitespace, pre_tokenizers.WhitespaceSplit),
)


class Span(NamedTuple):
    """Of a piece, which is tokenised behind the text from `context` on."""

    context: int
    start: int
    end: int


class Cuts:
    """Any thread may use it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder().values()
        self._stages: list[Stage] = [_AddedTokens([token.content for token in added])]
        if (normalizer := backend.normalizer) is not None:
            self._stages += map(_normalizer_stage, list_steps(normalizer))
            if late := [normalizer.normalize_str(token.content) for token in added if token.normalized]:
                self._stages.append(_AddedTokens(late))
            if getattr(backend.model, "ignore_merges", False):
                # A chat's reader ends a word in a control token that normalising spells, and the rest may be a token.
                self._stages.append(_AddedTokens([token.content for token in added]))
        for step in list_steps(backend.pre_tokenizer):
            self._stages += _pre_tokenizer_stages(step)
        self._merges = _Merges(backend)

    def pieces(self, text: str, length: int) -> Iterator[Span]:
        """Most are about `length` long."""
        context = start = 0
        for place in range(length, len(text) - length // 2, length):
            if cut := self._find(text, range(place, place + min(_NUM_TRIES, length // 2))):
                yield Span(context, start, cut[1])
                context, start = cut
        yield Span(context, start, len(text))

    def is_safe(self, before: str, after: str) -> bool:
        sides = _FILLER.split(before)[-1], _FILLER.split(after)[0]
        for stage in self._stages:
            if not all(sides):
                return False
            if isinstance(result := stage(*sides), bool):
                return result
            sides = result
        return all(sides) and self._merges.stop_between(*sides)

    def _find(self, text: str, places: range) -> tuple[int, int] | None:
        """The first safe cut, after the start of the context that makes it so."""
        tried = set()
        for reach, some in ((_REACH, places), (_REACH + self._merges.reach, places[:_NUM_FAR_TRIES])):
            for place in some:
                context = max(place - reach, 0)
                sides = text[context:place], text[place : place + _REACH]
                if sides not in tried and self.is_safe(*sides):
                    return context, place
                tried.add(sides)
        return None


class _AddedTokens:
    """Passes on what can be neither in an added token nor in the white space that one swallows.

    The exception is a space just after the cut. If it is swallowed, the token parts the text there anyway.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self._firsts, self._lasts = {token[:1] for token in tokens}, {token[-1:] for token in tokens}
        self._pairs = {pair for token in tokens for pair in pairwise(token)}

    def __call__(self, before: str, after: str) -> Sides | bool:
        if (before[-1], after[0]) in self._pairs:
            return False
        before = _end(before, lambda character: character not in self._lasts)
        return _one_space_at_most(before, _start(after, lambda character: character not in self._firsts))


class _Merges:
    """Within a word, BPE may be cut between two symbols that are neighbours in no token."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._model = model = backend.model
        is_bpe = isinstance(model, models.BPE)
        self._is_plain = is_bpe and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)

    @cached_property
    def reach(self) -> int:
        """Some models take a word whole if it is a token, so more of it than this must come before the cut."""
        return max(map(len, self._tokens())) if self._is_plain and self._model.ignore_merges else 0

    def stop_between(self, before: str, after: str) -> bool:
        if not self._is_plain or len(before) <= self.reach:
            return False
        if not (self._has(before[-1]) and self._has(after[0])):
            return self._has_lone_bytes
        pair = np.uint64(ord(before[-1]) << 32 | ord(after[0]))
        return bool(self._pairs.searchsorted(pair, "left") == self._pairs.searchsorted(pair, "right"))

    @cached_property
    def _pairs(self) -> NDArray[np.uint64]:
        codes = np.frombuffer("\uffff".join(self._tokens()).encode("utf-32-le"), "<u4").astype(np.uint64)
        return np.unique(codes[:-1] << np.uint64(32) | codes[1:])

    @cached_property
    def _has_lone_bytes(self) -> bool:
        """Whether each character that is no token becomes tokens for its bytes, which merge with nothing."""
        return (
            self._model.byte_fallback
            and all(self._has(f"<0x{byte:02X}>") or (byte < 128 and self._has(chr(byte))) for byte in range(256))
            and all(len(token) == len("<0x00>") for token in self._tokens() if "<0x" in token)
        )

    def _has(self, token: str) -> bool:
        return self._model.token_to_id(token) is not None

    def _tokens(self) -> Collection[str]:
        tokens: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        return tokens


def _normalizer_stage(step: Any) -> Stage:
    if isinstance(step, _BY_CHARACTER):
        return partial(_normalise, step)
    if isinstance(step, normalizers.Precompiled):
        return partial(_map_graphemes, step)
    if isinstance(step, normalizers.Prepend):
        return lambda *sides: sides
    pattern = json.loads(step.__getstate__()).get("pattern", {})
    if isinstance(step, normalizers.Strip) or pattern == {"Regex": " {2,}"}:
        return _trim_spaces
    if len(pattern.get("String", "")) == 1:
        return lambda before, after: (step.normalize_str(before), step.normalize_str(after))
    return _unknown


def _normalise(step: normalizers.Normalizer, before: str, after: str) -> Sides:
    """Unicode's forms work on a starter and the marks after it. The last starter's marks are out of sight."""
    return step.normalize_str(_end(before, _is_starter)), step.normalize_str(_start(after, _is_starter)[:-1])


def _is_starter(character: str) -> bool:
    first = unicodedata.normalize("NFKD", character)[0]
    return not (unicodedata.category(first).startswith(("M", "Cn")) or _COMPOSING_LETTER.match(first))


def _map_graphemes(step: normalizers.Normalizer, before: str, after: str) -> Sides:
    """SentencePiece's table. No two of these characters make one grapheme, but the outermost may be part of one."""

    def is_plain(character: str) -> bool:
        is_letter = unicodedata.category(character) in ("Ll", "Lu") or "\u4e00" <= character <= "\u9fff"
        return is_letter or " " <= character <= "~"

    return step.normalize_str(_end(before, is_plain)[1:]), step.normalize_str(_start(after, is_plain)[:-1])


def _trim_spaces(before: str, after: str) -> Sides:
    """One space between other characters stays."""
    before, after = _one_space_at_most(before, after)
    return before, after.rstrip()


def _one_space_at_most(before: str, after: str) -> Sides:
    """Without white space, except for the first character after the cut."""
    return _end(before, str.strip), after[:1] + _start(after[1:], str.strip)


def _pre_tokenizer_stages(step: Any) -> list[Stage]:
    if isinstance(step, _BY_NEIGHBOURS):
        return [partial(_split_by_neighbours, step)]
    if isinstance(step, pre_tokenizers.Metaspace):
        return [partial(_mark_spaces, step.replacement, step.split)]
    if isinstance(step, pre_tokenizers.ByteLevel):
        words = [partial(_split, SplitPattern(*SPLITTERS["gpt-2"].patterns), True)] if step.use_regex else []
        return [*words, lambda before, after: (_as_bytes(before), _as_bytes(after))]
    if not isinstance(step, pre_tokenizers.Split):
        return [_unknown]
    fields = json.loads(step.__getstate__())
    try:
        pattern = SplitPattern(fields["pattern"].get("Regex") or re.escape(fields["pattern"].get("String", "")))
    except UnknownPatternError:
        return [_unknown]
    return [partial(_split, pattern, fields["behavior"] in ("Isolated", "Removed"))]


def _split(pattern: SplitPattern, isolates: bool, before: str, after: str) -> Sides | bool:
    if isolates and pattern.parts(before[-1], after[0]):
        return True
    atoms = pattern.atoms_of(before[-1])
    if atoms and not (isolates and pattern.keeps_together(before[-1])):
        return False

    def is_alike(character: str) -> bool:
        return pattern.atoms_of(character) == atoms

    return _end(before, is_alike), _start(after, is_alike)


def _split_by_neighbours(step: pre_tokenizers.PreTokenizer, before: str, after: str) -> Sides | bool:
    """For steps that part two characters or not by those two alone."""
    for _, (start, end) in step.pre_tokenize_str(before + after):
        if start < len(before) < end:
            return before[start:], after[: end - len(before)]
    return True


def _mark_spaces(mark: str, splits: bool, before: str, after: str) -> Sides | bool:
    before, after = before.replace(" ", mark), after.replace(" ", mark)
    if not splits:
        return before, after
    return after.startswith(mark) or (before.rpartition(mark)[2], after.partition(mark)[0])


def _as_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(CHARACTER_OF_BYTE)


def _unknown(before: str, after: str) -> bool:
    return False


def _start(text: str, is_kept: Callable[[str], object]) -> str:
    return "".join(takewhile(is_kept, text))


def _end(text: str, is_kept: Callable[[str], object]) -> str:
    return _start(text[::-1], is_kept)[::-1]
