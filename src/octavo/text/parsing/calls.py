"""Reading one block of tool calls, in any layout."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from octavo.text.parsing.events import Arguments, CallStart, Piece
from octavo.text.parsing.reader import SPACE, MismatchError, Reader, Steps
from octavo.text.parsing.tool_formats import ArgumentTags, JsonCall, Layout, NamedCall
from octavo.text.parsing.tools import Tool, load_arguments, load_json, quote, typed_value

_NAME = re.compile(r'[^\n<>\[\]{}"]*')
_KEY = re.compile(r'[^\n<>"]*')
_ARGUMENTS_KEYS = ("arguments", "parameters")


class CallReader:
    """Until a call has a name, nothing is emitted and the reader keeps its mark, so a false start can be undone."""

    def __init__(
        self, reader: Reader, tools: Mapping[str, Tool], max_calls: int | None, emit: Callable[[Piece], object]
    ) -> None:
        self._reader, self._tools, self._max_calls, self._emit = reader, tools, max_calls, emit
        self.num_started = 0
        self._arguments: list[list[str]] = []
        """The fragments of each call that was emitted."""

    def are_whole(self) -> bool:
        """Whether there are calls, and each has a JSON object for its arguments."""
        return bool(self._arguments) and all(load_arguments("".join(call)) is not None for call in self._arguments)

    def block(self, layout: Layout) -> Steps[None]:
        """Read from after the opener to the end of the closer."""
        reader = self._reader
        yield from reader.expect(layout.before_calls)
        while True:
            if isinstance(layout.call, JsonCall):
                yield from self._json_call(is_announced=bool(layout.opener))
            else:
                yield from self._named_call(layout.call)
            if layout.closer:
                if (yield from reader.accept(layout.closer)):
                    return
                yield from reader.accept(layout.separator or "")
            elif layout.separator is None or not (yield from reader.accept(layout.separator)):
                return

    def _start(self, name: str) -> None:
        self._reader.unmark()
        self.num_started += 1
        if self._max_calls is None or self.num_started <= self._max_calls:
            self._arguments.append([])
            self._emit(CallStart(name))

    def _add(self, fragment: str) -> None:
        if fragment and self.num_started == len(self._arguments):
            self._arguments[-1].append(fragment)
            self._emit(Arguments(fragment))

    def _json_call(self, *, is_announced: bool) -> Steps[None]:
        """With no marker to announce it, an object is a call only if it names a tool: it may be an answer in JSON."""
        reader = self._reader
        yield from reader.expect("{")
        has_name = has_arguments = False
        early: list[str] = []
        while True:
            key = yield from self._whole_value()
            yield from reader.expect(":")
            if key == "name" and not has_name:
                name = yield from self._whole_value()
                if not (isinstance(name, str) and name and (is_announced or name in self._tools)):
                    raise MismatchError
                has_name = True
                self._start(name)
                self._add("".join(early))
            elif key in _ARGUMENTS_KEYS and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(self._add if has_name else early.append)
            elif is_announced or has_name or key == "type":
                yield from self._whole_value()
            else:
                raise MismatchError
            if not (yield from reader.accept(",")):
                break
        if not has_name:
            raise MismatchError
        yield from reader.expect("}")
        if not has_arguments:
            self._add("{}")

    def _json_arguments(self, sink: Callable[[str], object]) -> Steps[None]:
        yield from self._reader.span(SPACE)
        first = yield from self._reader.peek()
        if first == '"':  # As OpenAI's API spells them.
            sink((yield from self._whole_value()) or "{}")
        elif first in ("{", "["):
            yield from self._reader.json_value(sink)
        else:
            yield from self._reader.accept("null")
            sink("{}")

    def _whole_value(self) -> Steps[Any]:
        fragments: list[str] = []
        yield from self._reader.json_value(fragments.append)
        try:
            return load_json("".join(fragments))
        except ValueError:
            raise MismatchError from None

    def _named_call(self, call: NamedCall) -> Steps[None]:
        reader = self._reader
        yield from reader.expect(call.before_name)
        if not (name := (yield from reader.span(_NAME)).strip()):
            raise MismatchError
        if call.before_id and (yield from reader.accept(call.before_id)):
            yield from reader.span(_NAME)
        yield from reader.expect(call.after_name)
        self._start(name)
        if call.tags is None:
            yield from self._json_arguments(self._add)
            yield from reader.expect(call.after_arguments)
            return
        self._add("{")
        comma = ""
        while (yield from reader.accept(call.tags.before_key)):
            key = yield from reader.span(_KEY)
            self._add(f"{comma}{quote(key)}: ")
            yield from self._tagged_value(call.tags, self._tools[name].types_of(key) if name in self._tools else None)
            comma = ", "
        yield from reader.expect(call.after_arguments)
        self._add("}")

    def _tagged_value(self, tags: ArgumentTags, types: frozenset[str] | None) -> Steps[None]:
        """A value that is sure to be a string streams; any other is held until it can be read whole."""
        reader = self._reader
        if is_marked_json := not (yield from reader.accept(tags.before_string)):
            yield from reader.expect(tags.before_json)
        if tags.padding:
            yield from reader.skip(tags.padding)
        ends = (tags.padding + tags.after_value, tags.after_value)
        tells_apart = tags.before_string != tags.before_json
        if not is_marked_json and (types is None or types == {"string"} or (tells_apart and "string" in types)):
            self._add('"')
            yield from reader.until(ends, lambda text: self._add(quote(text)[1:-1]))
            self._add('"')
        else:
            fragments: list[str] = []
            yield from reader.until(ends, fragments.append)
            self._add(typed_value("".join(fragments), types, is_marked_json=is_marked_json))
