"""Tokens to text, one at a time. Each token stands for fixed bytes, so decoding costs the same for every token."""

import codecs
import json
import re
from collections.abc import Iterator, Set
from typing import Any

import tokenizers

from octavo.core.errors import StartupError

# Under these decoders a token's text depends only on whether it comes first.
_DECODERS = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip", "WordPiece"}
_HIGH_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")
_ANCHOR = "a"


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2 spells a printable byte as itself, and the others, in order, with the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


BYTE_OF_CHARACTER = _byte_level_alphabet()
CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


class TokenBytes(dict[int, bytes]):
    """Each token's bytes when it follows other text, worked out on first use. An unknown id has none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        kinds = set() if self._decoder is None else set(_decoder_kinds(json.loads(self._decoder.__getstate__())))
        if unknown := kinds - _DECODERS:
            raise StartupError(f"The tokenizer's {min(unknown)} decoder cannot stream text; pass another --tokenizer.")
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds

    def __missing__(self, token_id: int) -> bytes:
        token = self.spelling(token_id)
        if token is None:
            return b""
        piece = self._raw_bytes(token)
        if piece is None:
            piece = self._decode([_ANCHOR, token]).removeprefix(_ANCHOR).encode()
        self[token_id] = piece
        return piece

    def at_start(self, token_id: int) -> bytes:
        """The token's bytes when it opens a text, where SentencePiece drops the space that encoding put there."""
        token = self.spelling(token_id)
        if token is None:
            return b""
        return self._raw_bytes(token) or self._decode([token]).encode()

    def spelling(self, token_id: int) -> str | None:
        """The token as the vocabulary writes it."""
        token: str | None = self._tokenizer.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return token

    def _raw_bytes(self, token: str) -> bytes | None:
        """The bytes of a token that may be part of a character, which the library's decoder would replace."""
        if self._byte_level and all(character in BYTE_OF_CHARACTER for character in token):
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        if self._byte_fallback and (match := _HIGH_BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return None

    def _decode(self, tokens: list[str]) -> str:
        return " ".join(tokens) if self._decoder is None else str(self._decoder.decode(tokens))


def _decoder_kinds(decoder: dict[str, Any]) -> Iterator[str]:
    if decoder["type"] == "Sequence":
        for part in decoder["decoders"]:
            yield from _decoder_kinds(part)
    else:
        yield decoder["type"]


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
