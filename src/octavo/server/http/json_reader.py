"""Parsing JSON a piece at a time, since the parser holds the GIL for as long as one call takes.

A long text is cut at commas. Each piece is made a text of its own by opening the containers that it begins in and
closing those that it ends in; a marker in each shows where the pieces join. The text is searched with numpy, which
leaves the GIL free.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

PIECE_BYTES = 1 << 16
BYTES_PER_LEAP = 1 << 10
"""A leap takes a tenth of the time that searching so many bytes with numpy does."""
_POSITION = re.compile(r" at line (\d+) column (\d+)$")
# Random, so that no text holds them.
_HEAD, _TAIL = secrets.token_hex(16), secrets.token_hex(16)
_OPENINGS = {ord("["): b"[", ord("{"): f'{{"{_HEAD}":'.encode()}
_CLOSINGS = {ord("["): f',"{_TAIL}"]'.encode(), ord("{"): f',"{_TAIL}":0}}'.encode()}

Bytes = NDArray[np.uint8]


class InvalidJsonError(ValueError):
    def __init__(self, data: bytes, offset: int, problem: str) -> None:
        if data.startswith((b"NaN", b"Infinity"), offset):
            problem = "JSON has no NaN or Infinity, but there is one"
        super().__init__(f"{problem} at byte {offset}")
        self.field = _open_field(data[:offset])
        """The name of the top-level field that holds the fault, if one does."""


@dataclass(frozen=True)
class ValueCounts:
    num_boxed: int
    """Strings, keys, arrays and objects, which take about 80 bytes each however short their text."""
    num_commas: int


def count_values(data: bytes) -> ValueCounts:
    outline = _outline(data)
    counts = [int(np.count_nonzero(outline == character)) for character in b'"[{,']
    return ValueCounts(sum(counts[:3]), counts[3])


def parse_json(data: bytes) -> Any:
    """Unlike the standard parser, this refuses NaN, lone surrogates and nesting beyond 200 levels."""
    if len(data) <= PIECE_BYTES:
        return _parse_piece(data, 0, len(data), b"", b"")
    outline = _outline(data)
    is_comma = (outline == ord(",")).tobytes()
    root = None
    start = 0
    brackets = b""
    containers: list[Any] = []
    while start < len(data):
        end = is_comma.find(1, start + PIECE_BYTES)
        open_at_end = b"" if end < 0 else _open_brackets(outline[start:end], brackets)
        if not open_at_end:  # There is no comma, or it is outside every container: a fault that the parser must see.
            end = len(data)
        piece = _parse_piece(data, start, end, brackets, open_at_end)
        root = piece if start == 0 else root
        containers = _join(containers, piece, len(open_at_end))
        start = end
        brackets = open_at_end
    return root


def _parse_piece(data: bytes, start: int, end: int, open_at_start: bytes, open_at_end: bytes) -> Any:
    # All but the first begin with a comma, which needs a value before it.
    opening = b"".join(map(_OPENINGS.__getitem__, open_at_start)) + b"0" if start else b""
    text = opening + data[start:end] + b"".join(map(_CLOSINGS.__getitem__, reversed(open_at_end)))
    try:
        # Cached strings would outlive the request, and each holds on to the megabyte of Python's heap around it.
        return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        problem, offset = _locate(text, str(error))
        raise InvalidJsonError(data, min(max(start + offset - len(opening), start), end), problem) from None


def _join(containers: list[Any], piece: Any, depth_at_end: int) -> list[Any]:
    """Add a piece's values to the containers that were open before it, and return those that are open after it."""
    still_open: list[Any] = []
    candidates: Iterable[Any] = [piece]
    for _ in range(depth_at_end):
        # It is the last value, unless its key has come before.
        still_open.append(innermost := next(filter(_has_tail, candidates)))
        innermost.pop(_TAIL if type(innermost) is dict else -1)
        candidates = reversed(innermost.values() if type(innermost) is dict else innermost)
    for level, container in enumerate(containers):
        if level < depth_at_end and still_open[level] is piece:
            still_open[level] = container
        if type(piece) is dict:
            inner = piece.pop(_HEAD)
            container.update(piece)
        else:
            inner = piece.pop(0)
            container.extend(piece)
        piece = inner
    return still_open


def _has_tail(value: Any) -> bool:
    return _TAIL in value if type(value) is dict else type(value) is list and value[-1:] == [_TAIL]


def _open_brackets(outline: Bytes, open_at_start: bytes) -> bytes:
    """The opening brackets that are not closed at the end of a piece, outermost first."""
    steps = _depth_steps(outline)
    places = np.flatnonzero(steps)
    depths = len(open_at_start) + np.cumsum(steps[places], dtype=np.int32)
    if (lowest := int(depths.min(initial=len(open_at_start)))) < 0:
        return b""
    stays_open = (steps[places] > 0) & (depths == np.minimum.accumulate(depths[::-1])[::-1])
    return open_at_start[:lowest] + bytes(outline[places[stays_open]].data)


def _locate(text: bytes, message: str) -> tuple[str, int]:
    """The parser's message without its line and column, and the offset that those stand for."""
    if (position := _POSITION.search(message)) is None:
        return message, 0
    line, column = map(int, position.groups())
    line_start = 0 if line == 1 else int(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))[line - 2]) + 1
    return message[: position.start()], line_start + column - 1


def _open_field(start: bytes) -> str | None:
    """The name of the top-level field whose value is open at the end of the valid start of a text."""
    if not start.lstrip().startswith(b"{"):
        return None
    outline = _outline(start)
    depths = np.cumsum(_depth_steps(outline), dtype=np.int16)
    marks = np.flatnonzero((depths == 1) & ((outline == ord("{")) | (outline == ord(":")) | (outline == ord(","))))
    if depths[-1] < 1 or outline[marks[-1]] != ord(":"):
        return None
    return str(from_json(start[marks[-2] + 1 : marks[-1]]))


def _depth_steps(outline: Bytes) -> NDArray[np.int8]:
    opens, closes = (((outline == pair[0]) | (outline == pair[1])).view(np.int8) for pair in (b"[{", b"]}"))
    steps: NDArray[np.int8] = opens - closes
    return steps


def _outline(data: bytes) -> Bytes:
    """The bytes, with 0 for those of each string but its closing quote."""
    if (outline := _outline_by_strings(data)) is not None:
        return outline
    characters = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    return np.where(np.logical_xor.accumulate(characters == ord('"')), np.uint8(0), characters)


def _outline_by_strings(data: bytes) -> Bytes | None:
    """The same, by leaping from quote to quote, or None if there are too many. A chat with pictures has few."""
    characters, outline = np.frombuffer(data, np.uint8), np.zeros(len(data), np.uint8)
    outside: int | None = 0  # Where the text between strings began, or None within a string.
    previous = -1
    for _ in range(len(data) // BYTES_PER_LEAP):
        if (quote := data.find(b'"', previous + 1)) < 0:
            if outside is not None:
                outline[outside:] = characters[outside:]
            return outline
        before = data[previous + 1 : quote] if data[quote - 1] == ord("\\") else b""
        previous = quote
        if (len(before) - len(before.rstrip(b"\\"))) % 2:
            continue
        if outside is not None:
            outline[outside:quote] = characters[outside:quote]
        outside = quote if outside is None else None
    return None
