"""Encoding a long text in pieces, which one after another have the ids of the whole.

The library takes up to 500 bytes for each token of a call. cuts.py says where a piece may end.
"""

import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property

import tokenizers

from octavo.text.cuts import Cuts, Span
from octavo.text.framing import NO_FRAME, Frame

# Longer texts go through the library's batch call, which releases the GIL but wakes a pool of threads.
SHORT_CHARACTERS = 2048
PIECE_CHARACTERS = 1 << 15
# Pieces of more bytes, in which no safe cut was found, are encoded one at a time in the whole process.
_UNCUT_BYTES = 1 << 18
_UNCUT_LOCK = threading.Lock()


class PieceEncoder:
    """Any thread may use it. A `reader` is the backend, or its variant for a chat with seams."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def encode(self, reader: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        if len(text) <= PIECE_CHARACTERS or len(spans := self._spans(text)) < 2:
            yield _encode_at_once(reader, text, add_special_tokens)
            return
        frame = self._frame if add_special_tokens and self._frame else NO_FRAME
        yield list(frame.start)
        yield from (_encode_span(reader, text, span) for span in spans)
        yield list(frame.end)

    def encode_end(self, reader: tokenizers.Tokenizer, end: str, add_special_tokens: bool, is_last: bool) -> list[int]:
        """The ids with which every text ends, or begins, if it does so with `end`. With no safe cut there are none."""
        spans = self._spans(end)[1:] if is_last else self._spans(end)[:-1]
        token_ids = [token_id for span in spans for token_id in _encode_span(reader, end, span)]
        frame = self._frame if add_special_tokens and self._frame else NO_FRAME
        return token_ids + frame.end if is_last else frame.start + token_ids

    def _spans(self, text: str) -> list[Span]:
        return list(self._cuts.pieces(text, PIECE_CHARACTERS)) if self._frame else []

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._backend)

    @cached_property
    def _frame(self) -> Frame | None:
        """None unless a letter shows that the post-processor only puts tokens round the text."""
        with suppress(Exception):  # A vocabulary may lack the letter, and the library raises nothing narrower.
            frame, has_letter = Frame.of(self._backend), self._backend.encode("a", add_special_tokens=False).ids
            if has_letter and frame.size == self._backend.num_special_tokens_to_add(False):
                return frame
        return None


def _encode_span(reader: tokenizers.Tokenizer, text: str, span: Span) -> list[int]:
    token_ids = _encode_at_once(reader, text[span.context : span.end], False)
    del token_ids[: len(_encode_at_once(reader, text[span.context : span.start], False))]
    return token_ids


def _encode_at_once(reader: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    token_ids: list[int]
    if len(text) <= SHORT_CHARACTERS:
        token_ids = reader.encode(text, add_special_tokens=add_special_tokens).ids
    else:
        with _UNCUT_LOCK if len(text.encode()) > _UNCUT_BYTES else nullcontext():
            token_ids = reader.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return token_ids
