"""A Lark grammar for tool calls, made from the data that the parser reads them by."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from octavo.core.errors import ValidationError
from octavo.text.parsing.tool_formats import ArgumentTags, JsonCall, Layout, ToolFormat
from octavo.text.parsing.tools import Tool

_MAX_CHARACTERS = 256 << 10
_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r'/[^\n<>"]+/'
_TEXT_BUT_NO_OBJECT = r"/\s*([^\s{](?s:.*))?/"
_FORK = re.compile(r"([\n<])")
_DEFINITIONS = ("$defs", "definitions")


def call_grammar(
    tool_format: ToolFormat, tools: Sequence[Tool], tokens: Mapping[str, int], *, is_required: bool, is_single: bool
) -> str:
    """Calls alone if they are required. Otherwise free text, which a marker turns into calls.

    `tokens` has the ids of the added tokens in the format's markup.
    """
    writer = _Writer(tokens)
    text = _ANY_TEXT if all(layout.opener for layout in tool_format.layouts) else _TEXT_BUT_NO_OBJECT
    options = [] if is_required else [text]
    for layout in tool_format.layouts:
        if is_required and layout.is_slip:
            continue
        block = writer.block(layout, tools, is_single=is_single)
        opener = writer.literal(layout.opener)
        repeats = layout.separator is None and not is_single
        more = f"({writer.literal(tool_format.between_blocks)} {opener} {block})*" if repeats else ""
        head = opener if is_required or not layout.opener else writer.text_through(text, layout.opener)
        options.append(f"{head} {block} {more}")
    gap = r"/\n{1,2}/?" if is_required else ""  # Models leave one after their reasoning.
    return "\n".join([f"start: {gap} ({' | '.join(options)})", *writer.rules])


def json_or_calls(schema: Mapping[str, Any] | str, calls: str) -> str:
    """A grammar for an answer in JSON, or else what the grammar `calls` allows."""
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return f"start: answer | calls\nanswer: %json {text}\ncalls{calls.removeprefix('start')}"


class _Writer:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    @property
    def rules(self) -> Iterable[str]:
        return (f"{name}{options}: {body}" for (options, body), name in self._names.items())

    def literal(self, text: str) -> str:
        """Strings match no special token, so a marker may be either its token or its spelling."""
        # The lexer never backs up, so no string may run on into what could also begin another.
        runs = self._token.split(text)
        parts = [part for run in runs for part in ([run] if run in self._tokens else _FORK.split(run)) if part]
        return " ".join(
            f"(<[{self._tokens[part]}]> | {_quoted(part)})" if part in self._tokens else _quoted(part) for part in parts
        )

    def text_through(self, text: str, marker: str) -> str:
        """What the terminal expression `text` matches, up to and including the first marker."""
        spelled = self._rule(f"{text} {_quoted(marker)}", "[lazy]")
        before, *rest = self._token.split(marker, maxsplit=1)
        if not rest:
            return spelled
        lead = self._rule(f"{text} {_quoted(before) if before else ''}", is_terminal=True)
        return f"({spelled} | {lead} <[{self._tokens[rest[0]]}]> {self.literal(rest[1])})"

    def block(self, layout: Layout, tools: Sequence[Tool], *, is_single: bool) -> str:
        """All that follows the opener."""
        call = self._rule(" | ".join(self._call(layout, tool) for tool in tools))
        more = "" if is_single or layout.separator is None else f"({self.literal(layout.separator)} {call})*"
        return self._rule(f"{self.literal(layout.before_calls)} {call} {more} {self.literal(layout.closer)}")

    def _rule(self, body: str, options: str = "", *, is_terminal: bool = False) -> str:
        self._size += len(body) * ((options, body) not in self._names)
        if self._size > _MAX_CHARACTERS:
            raise ValidationError(f"tools make a grammar of over {_MAX_CHARACTERS} characters; send fewer.", "tools")
        return self._names.setdefault((options, body), f"{'T' if is_terminal else 'r'}{len(self._names)}")

    def _json(self, schema: Any) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _call(self, layout: Layout, tool: Tool) -> str:
        call = layout.call
        schema = {"type": "object", **tool.parameters}
        if "properties" in schema and "allOf" not in schema:
            schema.setdefault("additionalProperties", False)  # A function can take no argument that it does not list.
        if isinstance(call, JsonCall):
            head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{call.arguments_key}": '
            return f'{_quoted(head)} {self._json(schema)} "}}"'
        arguments = self._json(schema) if call.tags is None else self._tagged(call.tags, tool)
        head = self.literal(call.before_name + tool.name + call.after_name)
        return f"{head} {arguments} {self.literal(call.after_arguments)}"

    def _tagged(self, tags: ArgumentTags, tool: Tool) -> str:
        schemas = list(tool.alternatives(tool.parameters))
        gap = '"\\n"?'  # DeepSeek leaves an empty line in a call without arguments.
        if not any("properties" in schema for schema in schemas):
            return f'({self.literal(tags.before_key)} {_ANY_KEY} {self._value(tags, tool, "", {})} "\\n")* {gap}'
        lists = (keys for schema in schemas if isinstance(keys := schema.get("required"), list))
        required = {key for keys in lists for key in keys if isinstance(key, str)}
        arguments = " ".join(
            f'({self.literal(tags.before_key + key)} {self._value(tags, tool, key, schema)} "\\n")'
            + ("" if key in required else "?")
            for key, schema in tool.properties.items()
        )
        return f"{arguments} {gap}"

    def _value(self, tags: ArgumentTags, tool: Tool, key: str, schema: Any) -> str:
        types, options = tool.types_of(key), []
        if types is None or "string" in types:
            text = _string_terminal(list(tool.alternatives(schema)))
            if text != _ANY_TEXT and tags.padding:
                text += f" {_quoted(tags.padding)}"
            options.append(
                f"{self.literal(tags.before_string + tags.padding)} {self.text_through(text, tags.after_value)}"
            )
        if types is None or types - {"string"}:
            shared = {name: tool.parameters[name] for name in _DEFINITIONS if name in tool.parameters}
            value = self._json(shared | schema if isinstance(schema, dict) else {})
            ending = self.literal(tags.padding + tags.after_value)
            options.append(f"{self.literal(tags.before_json + tags.padding)} {value} {ending}")
        return f"({' | '.join(options)})"


def _string_terminal(schemas: Sequence[Mapping[str, Any]]) -> str:
    """The bare strings that any of the schemas allows."""
    options = []
    for schema in schemas:
        listed, named = [schema["const"]] if "const" in schema else schema.get("enum"), schema.get("type")
        if isinstance(listed, list):
            options += [_quoted(value) for value in listed if isinstance(value, str)]
        elif named == "string" or (isinstance(named, list) and "string" in named):
            options.append(_bounded_string(schema))
    return _ANY_TEXT if not options or _ANY_TEXT in options else f"({' | '.join(options)})"


def _bounded_string(schema: Mapping[str, Any]) -> str:
    low, high = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    conditions = [f"/(?s:.{{{low or 0},{high}}})/"] if low or high != "" else []
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern may match anywhere, and a grammar's must match all.
        before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if pattern.endswith("$") else "(?s:.*)"
        inner = re.sub(r"\\.|[/\n]", _escaped, pattern.removeprefix("^").removesuffix("$"), flags=re.DOTALL)
        conditions.append(f"/{before}(?:{inner}){after}/")
    return f"({' & '.join(conditions)})" if conditions else _ANY_TEXT


def _escaped(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
