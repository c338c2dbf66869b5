"""Writing JSON, whole or in pieces, so that a large reply is never all in memory and never holds the GIL for long.

A value may hold iterators, for arrays whose items are made as they are written, and functions of no arguments, for
values that are known only once all before them is written. `write_json` also takes a long string or array in parts.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

PIECE_CHARACTERS = 1 << 18
_SLICE_ITEMS = 1 << 14


@dataclass(frozen=True)
class LongString:
    parts: Iterator[str]


@dataclass(frozen=True)
class LongArray:
    source: Sequence[Any]
    convert: Callable[[Sequence[Any]], list[Any]] = list
    """Makes the items for a slice of the source."""


def _evaluate(value: Any) -> Any:
    return value() if callable(value) else list(value)


# ASCII output keeps U+2028 and its like from reading as line ends in a client's event parser.
_OPTIONS: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False, "check_circular": False}
to_json = json.JSONEncoder(default=_evaluate, **_OPTIONS).encode
_plain_to_json = json.JSONEncoder(**_OPTIONS).encode


def write_json(value: Any) -> Iterator[str]:
    """The text of `to_json`, in fragments."""
    if (text := _write_short(value)) is not None:
        yield text
    elif _is_long(value):
        yield from write_json(LongArray(value))
    elif isinstance(value, LongArray):
        yield "["
        for start in range(0, len(value.source), _SLICE_ITEMS):
            yield f"{',' if start else ''}{to_json(value.convert(value.source[start : start + _SLICE_ITEMS]))[1:-1]}"
        yield "]"
    elif isinstance(value, LongString):
        yield '"'
        yield from (to_json(part)[1:-1] for part in value.parts)
        yield '"'
    elif callable(value):
        yield from write_json(value())
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from write_json(item)
        yield "}"
    else:
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from write_json(item)
        yield "]"


def _write_short(value: Any) -> str | None:
    if _is_long(value) or (type(value) is dict and any(map(_is_long, value.values()))):
        return None
    try:
        return _plain_to_json(value)
    except TypeError:  # It holds something that is made as it is written, which the encoder has left untouched.
        return None


def _is_long(value: Any) -> bool:
    return type(value) is list and len(value) > _SLICE_ITEMS


@dataclass(frozen=True)
class Pieces:
    """A text that is made as it is sent."""

    fragments: Iterator[str]
    size: int
    """Of making it all, for `offload`."""

    def take(self) -> bytes:
        """The next piece. Only the last is shorter than `PIECE_CHARACTERS`."""
        piece = []
        length = 0
        for fragment in self.fragments:
            piece.append(fragment)
            if (length := length + len(fragment)) >= PIECE_CHARACTERS:
                break
        return "".join(piece).encode()
