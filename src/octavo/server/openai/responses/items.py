"""Input items, as the messages that a template expects."""

from collections.abc import Sequence
from typing import Any

from octavo.core.errors import ValidationError
from octavo.server.chat.blocks import Json

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "summary_text": "text"}
_TEXT_KEYS |= {"text": "text", "refusal": "refusal"}


def read_items(given: Any) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise _bad("input", "must be a string or a list of items")
    return items


def to_messages(instructions: str | None, earlier: Sequence[Json], items: Sequence[Json]) -> list[Json]:
    """The reasoning, text and calls of one answer are separate items, and become one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate([*earlier, *items], -len(earlier)):
        where = f"input[{index}]"
        match {"type": "message"} | item:
            case {"type": "message", "role": "user"}:
                messages.append({"role": "user", "content": _text(item.get("content"), f"{where}.content")})
            case {"type": "message", "role": "system" | "developer"}:
                # Many templates know no developer, and read only the first system message.
                _append(_open_message(messages, "system"), "content", _text(item.get("content"), f"{where}.content"))
            case {"type": "message", "role": "assistant"}:
                _append(_open_message(messages, "assistant"), "content", _text(item.get("content"), f"{where}.content"))
            case {"type": "reasoning"}:
                thought = _text(item.get("content") or item.get("summary") or "", f"{where}.content")
                _append(_open_message(messages, "assistant"), "reasoning", thought)
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                _open_message(messages, "assistant").setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id)}:
                result = _text(item.get("output"), f"{where}.output")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": "message" | "function_call" | "function_call_output" as kind}:
                raise _bad(where, f"is a {kind} with a field that is missing or wrong")
            case _:
                known = "message, reasoning, function_call and function_call_output"
                raise _bad(where, f"has the type {str(item['type'])[:40]!r}, but Octavo knows only {known}")
    return messages


def _open_message(messages: list[Json], role: str) -> Json:
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role})
    return messages[-1]


def _append(message: Json, key: str, text: str) -> None:
    joined = message.pop(key, "")
    joined += f"\n\n{text}" if joined and text else text
    message[key] = joined


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise _bad(where, "must be a string or a list of parts")
    texts = []
    for index, part in enumerate(content):
        if (kind := str(part.get("type"))) not in _TEXT_KEYS:
            raise _bad(f"{where}[{index}]", f"has the type {kind[:40]!r}, but this model reads only text")
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise _bad(f"{where}[{index}].{_TEXT_KEYS[kind]}", "must be a string")
        texts.append(text)
    return "\n".join(texts)


def _bad(where: str, problem: str) -> ValidationError:
    return ValidationError(f"{where} {problem}.", "input")
