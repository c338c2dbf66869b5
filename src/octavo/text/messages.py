"""Chat messages in OpenAI's form, turned into the plain data that templates expect."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from octavo.core.checks import check_unicode
from octavo.core.errors import ValidationError

ContentShape = Literal["string", "openai", "either"]

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a message that has tool calls. DeepSeek-R1's needs both departures from the usual."""

    null_content: bool
    text_arguments: bool

    def apply(self, chat: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        styled = []
        for message in chat:
            if "tool_calls" not in message:
                styled.append(message)
                continue
            changes: dict[str, Any] = {}
            if self.text_arguments:
                changes["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
            if self.null_content:
                changes["content"] = None
                if message["content"]:  # Such a template prints either text or calls, so each gets a message.
                    styled.append({"role": message["role"], "content": message["content"]})
            styled.append(message | changes)
        return styled


CALL_STYLES = tuple(CallStyle(null, text) for null in (False, True) for text in (False, True))


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def plain(value: Any, param: str) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's objects."""
    if isinstance(value, str):
        return check_unicode(param, str.__str__(value))
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {plain(key, param): plain(item, param) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, param) for item in value]
    if hasattr(value, "model_dump"):  # The openai client's own message objects.
        return plain(value.model_dump(), param)
    raise ValidationError(f"{param} may hold only JSON data, not a {type(value).__name__}.", param)


def normalise_messages(messages: Iterable[Any], shape: ContentShape) -> list[dict[str, Any]]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise bad_message("messages", "must be a list")
    normalised = [
        _message(plain(message, "messages"), f"messages[{index}]", shape) for index, message in enumerate(messages)
    ]
    if not normalised:
        raise bad_message("messages", "must not be empty")
    return normalised


def _message(given: Any, where: str, shape: ContentShape) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise bad_message(where, "must be an object with a role")
    # Templates test whether a key is there, so one that holds nothing must go.
    message = {key: value for key, value in given.items() if value is not None}
    nothing: Any = [] if shape == "openai" else ""
    message["content"] = _content(message.get("content", nothing), f"{where}.content", shape)
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise bad_message(f"{where}.tool_calls", "must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _content(content: Any, where: str, shape: ContentShape) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if shape == "openai" else content
    if not isinstance(content, list):
        raise bad_message(where, "must be a string or a list of parts")
    texts = [_part_text(part, f"{where}[{index}]") for index, part in enumerate(content)]
    return "\n".join(texts) if shape == "string" else [{"type": "text", "text": text} for text in texts]


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise bad_message(where, "must be an object with a type")
    if kind not in _TEXT_KEY_OF_PART:
        raise bad_message(where, f"has the type {kind[:40]!r}, but this model reads only text")
    key = _TEXT_KEY_OF_PART[kind]
    if not isinstance(text := part.get(key), str):
        raise bad_message(f"{where}.{key}", "must be a string")
    return text


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Clients send arguments as JSON text, and templates want an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise bad_message(where, "must be an object with a function")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else {}}}


def bad_message(where: str, problem: str) -> ValidationError:
    return ValidationError(f"{where} {problem}.", "messages")
