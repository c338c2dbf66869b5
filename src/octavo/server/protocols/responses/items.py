"""Input items, as the messages that a template expects."""

from collections.abc import Sequence
from typing import Any, get_args

from octavo.core.errors import ValidationError
from octavo.server.chat.omissions import Omissions
from octavo.server.http.json_writer import Json, to_json
from octavo.server.protocols.responses.request import TextPart
from octavo.server.protocols.responses.tools import INPUT_KEY, SEARCH_NAME, ResponseTools

_TEXT_KEYS = dict.fromkeys(get_args(TextPart.model_fields["type"].annotation), "text") | {"refusal": "refusal"}
# The built-in tools that clients run, with the key of a call's arguments. What they did matters to the model.
_CLIENT_CALLS = {"local_shell_call": "action", "shell_call": "action", "apply_patch_call": "operation"}
_CLIENT_OUTPUTS = {f"{kind}_output" for kind in _CLIENT_CALLS}
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "computer_call"),
    *("mcp_", "clock_call", "video_", "program", "reasoning_deadline"),
)
_TRANSLATED = {
    *("message", "agent_message", "function_call", "function_call_output", "custom_tool_call"),
    *("custom_tool_call_output", "current_time_reminder", *_CLIENT_CALLS, *_CLIENT_OUTPUTS),
}


class History:
    """The reasoning, text and calls of one answer are separate items, and become one message."""

    def __init__(self, instructions: str | None, tools: ResponseTools, omissions: Omissions) -> None:
        self._tools = tools
        self._omissions = omissions
        self.messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        self.settings: Json = {}
        """The `reasoning` and `text` that items have put in place of the request's."""

    def read(self, earlier: Sequence[Json], items: Sequence[Json]) -> None:
        for index, given in enumerate([*earlier, *items], -len(earlier)):
            item = given | {"type": given.get("type") or "message"}
            where = f"input[{index}]"
            is_last = index == len(items) - 1
            if not (self._read_message(item, where, is_last) or self._read_tool_item(item, where)):
                self._read_other(item, where, is_last)

    @property
    def _has_begun(self) -> bool:
        return bool(self.messages) and (len(self.messages) > 1 or self.messages[0]["role"] != "system")

    def _read_message(self, item: Json, where: str, is_last: bool) -> bool:
        content = item.get("content")
        place = f"{where}.content"
        match item:
            case {"type": "message", "role": "user"}:
                self._add("user", self._text(content, place, is_new=is_last))
            case {"type": "message", "role": "system" | "developer" as role}:
                self._instruct(role, self._text(content, place, is_new=is_last))
            case {"type": "message", "role": "assistant"}:
                _append(self._open("assistant"), "content", self._text(content, place))
            case {"type": "reasoning"}:  # One from OpenAI may hold only encrypted_content.
                if thought := self._text(content or item.get("summary") or "", place):
                    _append(self._open("assistant"), "reasoning", thought)
            case {"type": "agent_message", "author": str(author)}:
                self._add("user", f"Message from {author}:\n{self._text(content, place)}")
            case {"type": "current_time_reminder", "current_time": str(time)}:
                self._instruct("developer", f"The time is {time}.")
            case _:
                return False
        return True

    def _read_tool_item(self, item: Json, where: str) -> bool:
        call_id = item.get("call_id") or item.get("id")
        match item | {"call_id": call_id}:
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(arguments)}:
                self._call(call_id, self._flat_name(item), arguments)
            case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
                self._call(call_id, self._flat_name(item), {INPUT_KEY: text})
            case {"type": "function_call_output" | "custom_tool_call_output"} if isinstance(item.get("call_id"), str):
                self._result(call_id, self._text(item.get("output"), f"{where}.output"))
            case {"type": "function_call_output", "name": str()}:  # A client may report on a tool that nobody called.
                output = self._text(item.get("output"), f"{where}.output")
                self._add("user", f"Output of the tool {self._flat_name(item)}:\n{output}")
            case {"type": "tool_search_call", "execution": "client", "call_id": str()}:
                self._call(call_id, SEARCH_NAME, item.get("arguments"))
            case {"type": "tool_search_output", "execution": "client", "call_id": str()}:
                self._result(call_id, self._tools.introduce(item["tools"]) or "No tool was found.")
            case {"type": "tool_search_call"}:
                self._omissions.built_in("items", "tool_search_call")
            case {"type": "additional_tools" | "tool_search_output"} if not self._has_begun:
                self._tools.declare(item["tools"])
            case {"type": "additional_tools" | "tool_search_output"}:
                if text := self._tools.introduce(item["tools"]):
                    self._add("developer", text)
            case {"type": kind, "call_id": str()} if kind in _CLIENT_CALLS:
                self._call(call_id, kind.removesuffix("_call"), item.get(_CLIENT_CALLS[kind]))
            case {"type": kind, "call_id": str()} if kind in _CLIENT_OUTPUTS:
                output = item.get("output") or item.get("status") or ""
                self._result(call_id, output if isinstance(output, str) else to_json(output))
            case _:
                return False
        return True

    def _read_other(self, item: Json, where: str, is_last: bool) -> None:
        match kind := item["type"]:
            case "configuration_update":
                self.settings |= {key: item[key] for key in ("reasoning", "text") if item.get(key)}
            case "compaction" | "compaction_summary" | "context_compaction":
                if item.get("encrypted_content"):
                    self._add("user", self._omissions.placeholder("encrypted_summary", where, "input", is_new=False))
            case "compaction_trigger":
                if is_last:
                    raise _bad(where, "is a compaction_trigger, but Octavo does not compact a conversation")
            case "item_reference":
                raise _bad(where, "is an item_reference, but Octavo keeps no single items; send the item itself")
            case _ if kind in _TRANSLATED:
                raise _bad(where, f"is a {kind} with a field that is missing or wrong")
            case _ if kind.startswith(_HOSTED):
                self._omissions.built_in("items", kind)
            case _:
                self._omissions.unknown("items", kind, where, "input")

    def _instruct(self, role: str, text: str) -> None:
        """Those that open a conversation become one system message. Later ones stay in place, for the cache."""
        if self._has_begun:
            self._add(role, text)
        else:
            _append(self._open("system"), "content", text)

    def _call(self, call_id: Any, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").setdefault("tool_calls", []).append(call)

    def _result(self, call_id: Any, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _add(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def _open(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role})
        return self.messages[-1]

    def _flat_name(self, item: Json) -> str:
        return self._tools.flat_name(item["name"], item.get("namespace"))

    def _text(self, content: Any, where: str, *, is_new: bool = False) -> str:
        if isinstance(content, str):
            return content
        return "\n".join(self._part_text(part, f"{where}[{index}]", is_new) for index, part in enumerate(content))

    def _part_text(self, part: Json, where: str, is_new: bool) -> str:
        if (kind := part["type"]) in _TEXT_KEYS:
            return str(part[_TEXT_KEYS[kind]])
        if kind == "input_image":
            return self._omissions.picture(part.get("image_url"), kind, where, "input", is_new=is_new)
        return self._omissions.placeholder(kind, where, "input", is_new=is_new)


def _append(message: Json, key: str, text: str) -> None:
    joined = message.pop(key, "")
    joined += f"\n\n{text}" if joined and text else text
    message[key] = joined


def _bad(where: str, problem: str) -> ValidationError:
    return ValidationError(f"{where} {problem}.", "input")
