"""Anthropic's messages, blocks and tools, as the messages and functions that a template expects."""

import json
import re
from typing import Any

from octavo.core.errors import ValidationError
from octavo.server.chat.omissions import Omissions
from octavo.server.chat.tools import Mode, Toolbox, ToolUse
from octavo.server.http.json_writer import Json
from octavo.server.protocols.anthropic.request import ToolChoice
from octavo.text.messages import bad_message

# Claude Code opens its system prompt with such a line. It changes with each request, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_TRANSLATED = ("text", "thinking", "tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal")

_MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# The tools that Anthropic runs. These are prefixes, as types end in dates.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")
_HIDDEN_THINKING = re.compile(r"octavo((?:[0-9a-f]{2})*+)")


def hide_thinking(text: str) -> str:
    """A signature that holds a thinking block's text, for `display: omitted`. Clients send it back as it is."""
    return "octavo" + text.encode().hex()


class History:
    def __init__(self, toolbox: Toolbox, omissions: Omissions) -> None:
        self._toolbox = toolbox
        self._omissions = omissions
        self.messages: list[Json] = []
        self.effort: str | None = None
        """The last that a system message has set."""

    def read(self, system: Any, given: list[Json]) -> None:
        self._read_system(system, "system")
        num_fixed = len(self.messages)
        last_user = max((index for index, one in enumerate(given) if one.get("role") == "user"), default=-1)
        for index, message in enumerate(given):
            where = f"messages[{index}].content"
            content = message.get("content")
            match message.get("role"):
                case "user":
                    self._read_user(content, where, is_new=index == last_user)
                case "assistant":
                    self._read_assistant(content, where, num_fixed)
                case "system":
                    is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
                    self._read_system(content or "", where, is_cleared=is_cleared)
                    self.effort = (message.get("output_config") or {}).get("effort") or self.effort

    def _read_system(self, content: Any, where: str, *, is_cleared: bool = False) -> None:
        texts: list[str] = []
        for block, place in _blocks(content, where):
            match block:
                case {"type": "text", "text": str()} if is_cleared:
                    pass
                case {"type": "text", "text": str(text)} if text.startswith(_BILLING_HEADER):
                    # A gateway may have joined the next block to it.
                    texts += filter(None, [text.partition("\n")[2].lstrip("\n")])
                case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    if name := add_tool(self._toolbox, tool, self._omissions, is_listed=False):
                        texts.append(self._toolbox.introduce(name))
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    texts.append(self._toolbox.introduce(name))
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    texts.append(self._toolbox.withdraw(name))
                case _:
                    texts.append(self._block_text(block, place, is_new=True))
        if text := "\n".join(texts):
            self.messages.append({"role": "system", "content": text})

    def _read_user(self, content: Any, where: str, *, is_new: bool) -> None:
        """Each tool result becomes a message of its own, before the rest."""
        texts = []
        has_results = False
        for block, place in _blocks(content, where):
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    has_results = True
                    result = self._text(block.get("content") or "", f"{place}.content", is_new=False)
                    result = f"Error: {result}" if block.get("is_error") is True else result
                    self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
                case _:  # Beside a tool's result, a picture is the tool's too.
                    texts.append(self._block_text(block, place, is_new=is_new and not has_results))
        if texts or not has_results:
            self.messages.append({"role": "user", "content": "\n".join(texts)})

    def _read_assistant(self, content: Any, where: str, num_fixed: int) -> None:
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[Json] = []
        is_summary = False
        for block, place in _blocks(content, where):
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    hidden = _HIDDEN_THINKING.fullmatch(str(block.get("signature")))
                    thoughts.append(bytes.fromhex(hidden[1]).decode(errors="replace") if hidden else thought)
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    calls.append(
                        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                    )
                case {"type": "compaction", "content": str(summary)}:  # It stands for all that came before it.
                    self.messages[num_fixed:] = [{"role": "user", "content": summary}]
                    texts = []
                    thoughts = []
                    calls = []
                    is_summary = True
                case {"type": "redacted_thinking" | "compaction" | "fallback"}:
                    pass  # They hold nothing that a model other than Anthropic's can read.
                case {"type": str(kind)} if _is_hosted(kind):
                    self._omissions.built_in("blocks", kind)
                case _:
                    texts.append(self._block_text(block, place, is_new=False))
        if texts or calls or not is_summary:
            reasoning = "".join(thoughts) or None
            self.messages.append(
                {"role": "assistant", "content": "\n".join(texts), "reasoning": reasoning, "tool_calls": calls}
            )

    def _text(self, content: Any, where: str, *, is_new: bool) -> str:
        return "\n".join(self._block_text(block, place, is_new=is_new) for block, place in _blocks(content, where))

    def _block_text(self, block: Json, where: str, *, is_new: bool) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self._toolbox.introduce(name)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _headed(block, text)
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return _headed(block, self._text(content, f"{where}.source.content", is_new=is_new))
            case {"type": "search_result", "content": content}:
                return _headed(block, self._text(content, f"{where}.content", is_new=is_new))
            case {"type": "image"}:
                return self._omissions.picture(
                    _image_url(block.get("source")), "image", where, "messages", is_new=is_new
                )
            case {"type": kind} if kind in _TRANSLATED:
                raise bad_message(where, f"is a {kind} block that lacks a field, or is in the wrong role's message")
        return self._omissions.placeholder(block.get("type"), where, "messages", is_new=is_new)


def _blocks(content: Any, where: str) -> list[tuple[Json, str]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise bad_message(where, "must be a string or a list of blocks")
    return [(block, f"{where}[{index}]") for index, block in enumerate(blocks)]


def _image_url(source: Any) -> str | None:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return None


def _is_hosted(kind: str) -> bool:
    return kind.endswith(("_tool_use", "_tool_result")) or kind == "mcp_tool_listing"


def _headed(block: Json, text: str) -> str:
    head = (block.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(line for line in head if isinstance(line, str) and line), text])


def read_tools(tools: list[Json], omissions: Omissions) -> Toolbox:
    """A deferred tool stays out of the head of the prompt only if the model can search for it."""
    toolbox = Toolbox()
    can_search = any(map(_is_tool_search, tools))
    names = [
        add_tool(toolbox, one, omissions, is_listed=not (can_search and one.get("defer_loading"))) for one in tools
    ]
    if omissions.is_agent and tools and not any(names):
        # Claude Code's WebSearch asks so, once, and would take whatever the model made up for the results.
        raise ValidationError("tools cannot be honoured, as Octavo runs no tools itself.", "tools")
    return toolbox


def add_tool(toolbox: Toolbox, tool: Json, omissions: Omissions, *, is_listed: bool) -> str | None:
    """The tool's name, unless it is left out."""
    if (kind := tool.get("type") or "custom") == "custom":
        function = {"name": tool.get("name"), "description": _description(tool)}
        function |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
        return toolbox.add(function, is_listed=is_listed)
    if kind.startswith(_HOSTED):
        omissions.built_in("tools", kind)
    else:
        omissions.unknown("tools", kind, "One of the tools", "tools")
    return None


def read_tool_use(toolbox: Toolbox, choice: ToolChoice | None) -> ToolUse:
    if choice is None:
        return toolbox.use("auto", None, is_parallel=True)
    if choice.type == "tool" and choice.name is None:
        raise ValidationError("tool_choice.name is required with the type tool.", "tool_choice")
    name = choice.name if choice.type == "tool" else None
    return toolbox.use(_MODES[choice.type], name, is_parallel=not choice.disable_parallel_tool_use)


def _description(tool: Json) -> Any:
    if not (examples := tool.get("input_examples")):
        return tool.get("description")
    return f"{tool.get('description') or ''}\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()


def _is_tool_search(tool: Json) -> bool:
    """The protocol does not mark a client's own search, so it goes by its name, as Claude Code's ToolSearch does."""
    name = str(tool.get("name")).lower()
    return "input_schema" in tool and not tool.get("defer_loading") and "tool" in name and "search" in name
