"""Chat messages in OpenAI's form, turned into the plain data that templates expect."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from octavo.core.checks import check_unicode
from octavo.core.errors import ValidationError
from octavo.text.parsing.tool_formats import PLAIN_JSON, ToolFormat
from octavo.text.picture_marks import PictureMarks

ContentFormat = Literal["auto", "string", "openai"]
ContentShape = Literal["string", "openai", "either"]
Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class Chat:
    """Checked copies, in JSON's types, of all that a prompt is made of. Nothing changes them in place."""

    messages: list[Message]
    variables: Mapping[str, Any]
    """`add_generation_prompt`, `tools`, `documents` and the caller's own."""
    tool_format: ToolFormat = PLAIN_JSON
    """The one in which the answer's calls will be read."""
    pictures: PictureMarks | None = None
    """With it, a template gets the marks in the texts as parts, where it prints those."""

    @property
    def num_leading(self) -> int:
        """How many system messages open the chat."""
        others = (index for index, message in enumerate(self.messages) if message["role"] not in SYSTEM_ROLES)
        return next(others, len(self.messages))

    def listed(self, variable: str) -> list[Any]:
        value = self.variables.get(variable)
        return value if isinstance(value, list) else [value] if value else []

    def with_messages(self, messages: Iterable[Message]) -> "Chat":
        return replace(self, messages=list(messages))

    def with_variables(self, **variables: Any) -> "Chat":
        return replace(self, variables={**self.variables, **variables})


def text_of(message: Message, separator: str = "\n") -> str:
    content = message["content"]
    return content if isinstance(content, str) else separator.join(part["text"] for part in content)


def shaped(message: Message, shape: ContentShape) -> Message:
    if shape == "string":
        return message | {"content": text_of(message)}
    if shape == "openai" and isinstance(text := message["content"], str):
        return message | {"content": [{"type": "text", "text": text}] if text or "tool_calls" not in message else []}
    return message


def with_thinking_part(message: Message) -> Message:
    """Mistral's templates look for an answer's reasoning among the parts of its content."""
    if message["role"] != "assistant" or not message.get("reasoning"):
        return message
    parts = shaped(message, "openai")["content"]
    return message | {"content": [{"type": "thinking", "thinking": message["reasoning"]}, *parts]}


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a message that has tool calls. DeepSeek-R1's needs both departures from the usual."""

    null_content: bool
    text_arguments: bool

    def apply(self, chat: Iterable[Message]) -> list[Message]:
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


def normalise_messages(messages: Iterable[Any]) -> list[Message]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise bad_message("messages", "must be a list")
    normalised = [_message(plain(message, "messages"), f"messages[{index}]") for index, message in enumerate(messages)]
    if not normalised:
        raise bad_message("messages", "must not be empty")
    return normalised


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise bad_message(where, "must be an object with a role")
    # Templates test whether a key is there, so one that holds nothing must go.
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _content(message.get("content", ""), f"{where}.content")
    if refusal := message.pop("refusal", None):
        said = _part_text({"type": "refusal", "refusal": refusal}, where)
        message["content"] = "\n".join(filter(None, (text_of(message), said)))
    if (function := message.pop("function_call", None)) and not message.get("tool_calls"):  # OpenAI's older form.
        message["tool_calls"] = [{"type": "function", "function": function}]
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise bad_message(f"{where}.tool_calls", "must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _content(content: Any, where: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad_message(where, "must be a string or a list of parts")
    return [{"type": "text", "text": _part_text(part, f"{where}[{index}]")} for index, part in enumerate(content)]


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise bad_message(where, "must be an object with a type")
    if kind not in _TEXT_KEY_OF_PART:
        raise bad_message(
            where, f"has the type {kind[:40]!r}, but Octavo reads only text and, with some models, pictures"
        )
    key = _TEXT_KEY_OF_PART[kind]
    if not isinstance(text := part.get(key), str):
        raise bad_message(f"{where}.{key}", "must be a string")
    return text


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Clients send arguments as JSON text, and templates want an object.

    Any other text is kept under one key. A refusal would end the conversation, since a client resends its history.
    """
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise bad_message(where, "must be an object with a function")
    arguments = given = function.get("arguments")
    if isinstance(given, str):
        with suppress(ValueError):
            parsed = json.loads(given.strip() or "null")
            if "\\u" in given:  # An escape may stand for half a character, which cannot be encoded.
                json.dumps(parsed, ensure_ascii=False).encode()
            arguments = parsed
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"arguments": given}
    return call | {"function": function | {"arguments": arguments}}


def check_parts(chat: Chat, *, continues: bool) -> None:
    """For a format that has no template to refuse what it cannot write."""
    if not all(map(names_a_function, chat.listed("tools"))):
        raise ValidationError("tools must be a list of functions with names.", "tools")
    if continues and chat.messages[-1]["role"] != "assistant":
        raise ValidationError("Only a message from the assistant can be continued.", "continue_final_message")
    for index, message in enumerate(chat.messages):
        where, role = f"messages[{index}]", message["role"]
        if role not in (roles := (*SYSTEM_ROLES, "user", "assistant", "tool", "function")):
            raise bad_message(f"{where}.role", f"is {role[:40]!r}, but this model knows only {', '.join(roles)}")
        if not isinstance(message.get("reasoning", ""), str):
            raise bad_message(f"{where}.reasoning", "must be a string")
        if not all(role == "assistant" and names_a_function(call) for call in message.get("tool_calls", ())):
            raise bad_message(f"{where}.tool_calls", "must be the assistant's, and name their functions")


def names_a_function(item: Any) -> bool:
    function = item.get("function") if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def bad_message(where: str, problem: str) -> ValidationError:
    return ValidationError(f"{where} {problem}.", "messages")
