"""The one parser: an output's text, in any pieces, becomes reasoning, text and tool calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from octavo.core.structured_outputs import Reasoning
from octavo.text.parsing.calls import CallReader
from octavo.text.parsing.events import Piece, Text, Thought
from octavo.text.parsing.reader import SPACE, EndedError, MismatchError, Reader, Steps
from octavo.text.parsing.reasoning import NEWLINES, read_reasoning
from octavo.text.parsing.tool_formats import Layout, ToolFormat
from octavo.text.parsing.tools import Tool


@dataclass(frozen=True)
class Syntax:
    """What to look for in the outputs of one request."""

    reasoning: Reasoning | None = None
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    max_calls: int | None = None
    hidden: tuple[str, ...] = ()
    """The special tokens that are kept in the text for the parser's sake. Out of place, they are dropped."""

    def markup(self) -> Iterator[str]:
        if self.reasoning:
            yield from (self.reasoning.start, self.reasoning.end)
        if self.tool_format:
            yield from self.tool_format.markup()


class OutputParser:
    """Parses one sample. However the text is split, the pieces join to the same result.

    A marker that no call follows is text. White space next to a call is dropped, unless there is text on both sides.
    """

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._calls = CallReader(self._reader, syntax.tools, syntax.max_calls, self._pieces.append)
        self._layouts = syntax.tool_format.layouts if syntax.tool_format else ()
        self._openers = tuple(dict.fromkeys(layout.opener for layout in self._layouts if layout.opener))
        self._space = ""
        """White space that is held, as a call may follow it."""
        self._follows_call = False
        self._steps = self._parse()

    @property
    def has_whole_calls(self) -> bool:
        return self._calls.are_whole()

    def push(self, text: str) -> list[Piece]:
        self._reader.push(text)
        next(self._steps, None)
        pieces = self._pieces[:]
        self._pieces.clear()
        return pieces

    def finish(self, text: str, *, is_cut_off: bool) -> list[Piece]:
        """Take the last text. If the output was cut off, markup that had not yet become a call is dropped."""
        pieces = self.push(text)
        self._reader.end(is_cut_off=is_cut_off)
        return pieces + self.push("")

    def _parse(self) -> Steps[None]:
        with suppress(EndedError):
            reasoning, hidden = self._syntax.reasoning, self._syntax.hidden
            if reasoning and (yield from read_reasoning(self._reader, reasoning, hidden, self._add_thought)):
                yield from self._reader.span(NEWLINES)
            yield from self._answer()
        if self._space and not self._follows_call and not self._reader.unread():
            self._pieces.append(Text(self._space))

    def _answer(self) -> Steps[None]:
        markers = (*self._openers, *self._syntax.hidden)
        opener: str | None = ""
        while True:
            if opener is None:
                opener = yield from self._reader.until(markers, self._add_text)
            layouts = [layout for layout in self._layouts if layout.opener == opener]
            opener = yield from self._calls_after(opener, layouts)

    def _calls_after(self, opener: str, layouts: Sequence[Layout]) -> Steps[str | None]:
        """Read a block in the first layout that fits. Returns the next opener, if a broken block was skipped to it."""
        reader, num_before = self._reader, self._calls.num_started
        for layout in layouts:
            reader.mark()
            try:
                yield from self._calls.block(layout)
            except (MismatchError, EndedError) as error:
                if self._calls.num_started > num_before:
                    self._follows_call = True
                    return (yield from reader.until(self._openers, _drop))
                if reader.is_cut_off and isinstance(error, EndedError):
                    self._space = ""
                    raise
                reader.rewind()
            else:
                self._follows_call = True
                yield from reader.span(SPACE)
                return None
        reader.unmark()
        if opener not in self._syntax.hidden:
            self._add_text(opener)
        return None

    def _add_thought(self, text: str) -> None:
        self._pieces.append(Thought(text))

    def _add_text(self, text: str) -> None:
        if solid := text.rstrip() if self._layouts else text:
            self._pieces.append(Text(self._space + solid))
            self._space, self._follows_call = text[len(solid) :], False
        else:
            self._space += text


def _drop(text: str) -> None:
    """The rest of a broken call is markup, which no client should show."""
