"""Tokens to text, one at a time."""

import codecs
from collections.abc import Set

from octavo.text.token_bytes import TokenBytes


class Detokenizer:
    """Gives out each character as soon as it is whole, so it never holds more than three bytes.

    Bytes that can be part of no character become U+FFFD.
    """

    def __init__(self, pieces: TokenBytes, *, skipped_ids: Set[int], unspaced_ids: Set[int], at_start: bool) -> None:
        """`skipped_ids` give no text, and no space is put between two of `unspaced_ids`."""
        self._pieces = pieces
        self._skipped_ids = skipped_ids
        self._unspaced_ids = unspaced_ids
        self._at_start = at_start
        self._previous_id: int | None = None
        self._partial = b""

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        piece = self._pieces[token_id]
        if not piece or token_id in self._skipped_ids:
            return ""
        if self._at_start or (token_id in self._unspaced_ids and self._previous_id in self._unspaced_ids):
            piece = self._pieces.at_start(token_id)
            self._at_start = False
        self._previous_id = token_id
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended within a character."""
        text, self._partial = self._partial.decode(errors="replace"), b""
        return text
