"""Reading text that is still arriving.

A parser is a generator that calls these methods with `yield from`, and so pauses wherever the text runs out. No method
decides anything until more text could not change it. That is why it makes no difference how an output is split.
"""

import json
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_INSIDE_STRING = re.compile(r'(?:[^"\\\x00-\x1f]|\\.)*+', re.DOTALL)
_OUTSIDE_STRING = re.compile(r"[\s\w.,:+-]*")


class EndedError(Exception):
    """The output is over, and the parser asked for more."""


class MismatchError(Exception):
    """The text is not what the parser expected."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        self._has_ended = False
        self.is_cut_off = False
        """Whether the output ended against the model's will. The start of a marker at its end is then dropped."""

    def push(self, text: str) -> None:
        if self._mark is None:
            self._text, self._at = self._text[self._at :] + text, 0
        else:
            self._text += text

    def end(self, *, is_cut_off: bool) -> None:
        self._has_ended, self.is_cut_off = True, is_cut_off

    def unread(self) -> str:
        return self._text[self._at :]

    def mark(self) -> None:
        """Keep the text from here on, for `rewind`."""
        self._mark = self._at

    def rewind(self) -> None:
        assert self._mark is not None
        self._at = self._mark

    def unmark(self) -> None:
        self._mark = None

    def peek(self) -> Steps[str]:
        """The next character, or nothing if the model has finished."""
        while self._at == len(self._text) and not self._is_complete():
            yield from self._wait()
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Steps[bool]:
        """Pass over the literal if it comes next, with any white space before each of its words."""
        offset = 0
        for word in literal.split():
            while True:
                start = self._end_of(SPACE, self._at + offset)
                seen = self._text[start : start + len(word)]
                if seen == word:
                    break
                if not word.startswith(seen) or self._is_complete():
                    return False
                yield from self._wait()
            offset = start + len(word) - self._at
        self._at += offset
        return True

    def expect(self, literal: str) -> Steps[None]:
        if not (yield from self.accept(literal)):
            raise MismatchError

    def skip(self, character: str) -> Steps[bool]:
        """Pass over this very character if it comes next."""
        is_next = (yield from self.peek()) == character
        self._at += len(character) * is_next
        return is_next

    def span(self, run: re.Pattern[str]) -> Steps[str]:
        """The longest run of a class of characters."""
        while (end := self._end_of(run, self._at)) == len(self._text) and not self._is_complete():
            yield from self._wait()
        return self._take(end)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Give the sink the text before the first marker as it becomes certain; pass over that marker and return it."""
        while True:
            match = _finder(markers, self._is_complete()).search(self._text, self._at)
            assert match is not None
            if match.start() > self._at:
                sink(self._take(match.start()))
            if match.lastindex:
                return self._take(match.end())
            yield from self._wait()

    def json_value(self, sink: Sink) -> Steps[None]:
        """Give the sink one value. Only strings and nesting are checked; bare control characters get their escapes."""
        yield from self.span(SPACE)
        if (yield from self.peek()) not in ("{", "[", '"'):
            sink((yield from self.span(_SCALAR)))
            return
        depth, in_string = 0, False
        while True:
            sink(self._take(self._end_of(_INSIDE_STRING if in_string else _OUTSIDE_STRING, self._at)))
            character = self._text[self._at : self._at + 1]
            if not character or (in_string and character == "\\"):
                yield from self._wait()
                continue
            if character == '"':
                in_string = not in_string
            elif in_string:
                character = json.dumps(character)[1:-1]
            elif character in "{[]}":
                depth += 1 if character in "{[" else -1
            else:
                raise MismatchError
            self._at += 1
            sink(character)
            if depth == 0 and not in_string:
                return

    def _is_complete(self) -> bool:
        return self._has_ended and not self.is_cut_off

    def _wait(self) -> Steps[None]:
        if self._has_ended:
            raise EndedError
        yield

    def _end_of(self, run: re.Pattern[str], start: int) -> int:
        match = run.match(self._text, start)
        assert match is not None
        return match.end()

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


@lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...], is_complete: bool) -> re.Pattern[str]:
    """Finds a marker, as group 1, or else where the end of the text, or a marker that it cuts short, begins."""
    whole = "|".join(map(re.escape, sorted(markers, key=len))) or "(?!)"
    starts = () if is_complete else {marker[:length] for marker in markers for length in range(1, len(marker))}
    return re.compile(rf"({whole})|(?:{'|'.join(map(re.escape, starts))})?\Z")
