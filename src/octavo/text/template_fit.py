"""What a chat template drops, found by running it, and the rewrites that make up for that.

A probe is a chat in which each text is replaced by a numbered tag; a tag that the prompt lacks was dropped. Sample
chats are probed once for a template, so that every turn of a conversation is rewritten alike. Each request is probed
too, since a template may drop a message only in some places.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from octavo.core.errors import ValidationError
from octavo.text import chat_rewrites as rw
from octavo.text.chat_rewrites import REWRITES, Rewrite, rewritten
from octavo.text.messages import (
    CALL_STYLES,
    REASONING_EFFORTS,
    CallStyle,
    Chat,
    ContentFormat,
    ContentShape,
    Message,
    shaped,
    text_of,
    with_thinking_part,
)

# Tags are digits, which no filter changes. A template that expects a string prints a list of parts as Python or JSON.
_TAG = re.compile(r"""(text['"]:\s*['"])?(7070\d{7}0707)""")
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "f": "function"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "?", "parameters": _PARAMETERS}}]
_BARE_TOOLS = [{"type": "function", "function": {"name": "f"}}]

# A sample chat has a letter for each message: the first of its role, or e for an empty answer, c for a call, C for a
# call beside text, L for a call with a long id, and P for two calls at once.
_ROLE_SAMPLES = {"system": "su", "developer": "du", "assistant": "uau", "tool": "uct"}
_SAMPLES: tuple[tuple[Rewrite, tuple[str, ...]], ...] = (
    (rw.merge_users, ("uu",)),
    (rw.merge_answers, ("uaau",)),
    (rw.without_empty_answers, ("ueu",)),
    (rw.user_first, ("au",)),
    (rw.leading_system_in_user, ("su",)),
    (rw.one_leading_system, ("ssu",)),
    (rw.results_in_user, ("uct",)),
    (rw.calls_in_text, ("uct", "uc")),
    (rw.results_in_user, ("uct",)),
    (rw.merge_users, ("uctu",)),
    (rw.answer_after_results, ("uctu",)),
    (rw.one_call_a_message, ("uPtt",)),
    (rw.call_text_apart, ("uCtCtau",)),
    (rw.call_text_in_result, ("uCtCtau",)),
    (rw.function_as_tool, ("ucf",)),
    (rw.short_call_ids, ("uLt",)),
)
# What is tried, in order, on a request of which a part is still dropped. The system message may be dropped too.
_REMEDIES: tuple[tuple[Rewrite, ...], ...] = (
    *((rewrite,) for rewrite in reversed(REWRITES)),
    (rw.tools_in_system, rw.leading_system_in_user),
    (rw.documents_in_system, rw.leading_system_in_user),
)
# The messages before and after a system message in mid-chat.
_BETWEEN_TURNS = (("ua", "u"), ("sua", "u"))
_WITHIN_TURNS = (("uau", ""), ("uct", ""), ("u", "u"))


class _Probe:
    def __init__(self, chat: Chat) -> None:
        self.places: dict[str, str] = {}
        """Where each tag stands in the request."""
        self._in_parts: set[str] = set()
        variables = dict(chat.variables)
        for name, tagged in (("tools", self._tool), ("documents", self._document)):
            if listed := chat.listed(name):
                variables[name] = [tagged(one, f"{name}[{index}]") for index, one in enumerate(listed)]
        messages = [self._message(message, f"messages[{index}]") for index, message in enumerate(chat.messages)]
        self.chat = replace(chat, messages=messages, variables=variables)

    def dropped_from(self, prompt: str) -> list[str]:
        printed = {tag for key, tag in _TAG.findall(prompt) if not (key and tag in self._in_parts)}
        return [place for tag, place in self.places.items() if tag not in printed]

    def _tag(self, place: str) -> str:
        tag = f"7070{len(self.places):07}0707"
        self.places[tag] = place
        return tag

    def _message(self, message: Message, where: str) -> Message:
        content, changes = message["content"], dict[str, Any]()
        if isinstance(content, list):
            changes["content"] = [part | {"text": part["text"] and self._tag(where)} for part in content]
            self._in_parts.update(part["text"] for part in changes["content"])
        elif content:
            changes["content"] = self._tag(where)
        if rw.has_speaker(message):
            changes["name"] = self._tag(f"{where}.name")
        if "tool_calls" in message:
            changes["tool_calls"] = [self._call(call, f"{where}.tool_calls") for call in message["tool_calls"]]
        return message | changes

    def _call(self, call: dict[str, Any], where: str) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": {"x": self._tag(where)}}}

    def _tool(self, tool: Any, where: str) -> Any:
        if not isinstance(tool, dict):
            return self._tag(where)
        if "function" in tool:
            return tool | {"function": self._tool(tool["function"], where)}
        name = self._tag(where)
        definitions = {key: {"x": {"const": self._tag(f"{where}.parameters")}} for key in rw.definitions_of(tool)}
        return tool | {"name": name, "parameters": _PARAMETERS | definitions}

    def _document(self, document: Any, where: str) -> Any:
        if not isinstance(document, dict):
            return self._tag(where)
        return {key: self._tag(where) if value and key != "doc_id" else value for key, value in document.items()}


@dataclass(frozen=True)
class Fitting:
    """How a chat is made ready for a template."""

    rewrites: frozenset[Rewrite]
    shapes: Mapping[str, ContentShape]
    """By role. That of `user` holds for the roles that are not listed."""
    call_style: CallStyle
    efforts: Mapping[str, str] = field(default_factory=dict)
    """What stands in for each `reasoning_effort` that the template refuses."""
    has_thinking_parts: bool = False

    def apply(self, chat: Chat) -> Chat:
        chat = rewritten(chat, self.rewrites)
        if effort := self.efforts.get(str(chat.variables.get("reasoning_effort"))):
            chat = chat.with_variables(reasoning_effort=effort)
        messages = [shaped(one, self.shapes.get(one["role"], self.shapes["user"])) for one in chat.messages]
        if self.has_thinking_parts:
            messages = list(map(with_thinking_part, messages))
        return chat.with_messages(self.call_style.apply(messages))

    def adding(self, *rewrites: Rewrite) -> "Fitting":
        return replace(self, rewrites=self.rewrites.union(rewrites))


class TemplateFit:
    def __init__(self, run: Callable[[Chat], str], source: str) -> None:
        """`run` renders a chat as it stands, or raises `ValidationError`."""
        self._run = run
        self._picture_roles: dict[str, frozenset[str]] = {}
        self._fitting = Fitting(frozenset(), {"user": "either"}, CALL_STYLES[0])
        # Some templates run only with tools, and some only without.
        self._tools_by_default = not self._runs("u", tools=False) and self._runs("u", tools=True)
        self._tools_with_calls = self._runs("u", tools=True)
        self._fitting = replace(self._fitting, shapes={"user": self._shape("u") or "string"})
        self._ignores_messages = self._runs("u", tools=self._tools_by_default) and self._num_dropped("u") > 0
        self._fitting = replace(self._fitting, call_style=self._call_style())
        shapes = {role: shape for role, sample in _ROLE_SAMPLES.items() if (shape := self._shape(sample, role))}
        self._fitting = replace(self._fitting, shapes={**self._fitting.shapes, **shapes})

        for rewrite, chats in _SAMPLES:
            if any(self._is_mended(chat, rewrite) for chat in chats):
                self._fitting = self._fitting.adding(rewrite)
        if not self._keeps_in_place("s", _BETWEEN_TURNS):
            self._fitting = self._fitting.adding(rw.late_system_in_turn)
        elif not self._keeps_in_place("s", _WITHIN_TURNS) or not self._cues_answer_after_system():
            self._fitting = self._fitting.adding(rw.system_within_turn)
        # Many templates print any role, so only one that names `developer` shows that the model was trained on it.
        if not re.search(r"""['"]developer['"]""", source) or not self._takes_developer():
            self._fitting = self._fitting.adding(rw.developer_as_system)
        self._fitting = self._fitting.adding(rw.names_in_call_ids)
        if self._is_mended("u", rw.tools_in_system_field, tools=True):
            self._fitting = self._fitting.adding(rw.tools_in_system_field)
        elif not self._tools_with_calls or self._is_mended("u", rw.tools_in_system, tools=True):
            self._fitting = self._fitting.adding(rw.tools_in_system)
        if self._tools_by_default:
            self._fitting = self._fitting.adding(rw.tools_as_list)
        if not self._takes(self._fitting, tools=_BARE_TOOLS):
            self._fitting = self._fitting.adding(rw.optional_tool_fields)
        self._fitting = replace(self._fitting, efforts=self._nearest_efforts())
        with_parts = replace(self._fitting, has_thinking_parts=True)
        if "thinking" in source and not self._prints_reasoning(self._fitting) and self._prints_reasoning(with_parts):
            self._fitting = with_parts

    def as_written(self, content_format: ContentFormat) -> Fitting:
        """The fitting that gives the template its data in the forms that it reads, and rewrites nothing."""
        shapes = self._fitting.shapes
        if content_format == "string" or (content_format == "openai" and shapes["user"] == "string"):
            shapes = {"user": content_format}
        elif content_format == "openai":
            shapes = {role: "string" if shape == "string" else "openai" for role, shape in shapes.items()}
        return Fitting(frozenset(), shapes, self._fitting.call_style)

    def for_chat(self, chat: Chat, content_format: ContentFormat) -> Fitting:
        """The fitting under which all of this chat is printed. Raises `ValidationError` if there is none."""
        fitting = self.as_written(content_format)
        if self._ignores_messages:
            return fitting
        fitting, probe = replace(self._fitting, shapes=fitting.shapes), _Probe(chat)
        # A template that turns schemas into code fails on the keywords that it does not expect.
        if (
            (tools := chat.listed("tools"))
            and not self._takes(fitting, tools=tools)
            and self._takes(fitting, tools=_TOOLS)
        ):
            fitting = fitting.adding(rw.tools_in_system)
        # If the template refuses the probe, rendering the chat itself raises the template's own error.
        dropped = self._dropped(probe, fitting) or []
        for rewrites in _REMEDIES:
            if dropped and rewrites[0] not in fitting.rewrites and rewrites[0](probe.chat) != probe.chat:
                still = self._dropped(probe, fitting.adding(*rewrites))
                if still is not None and set(still) < set(dropped):
                    fitting, dropped = fitting.adding(*rewrites), still
        if dropped:
            message = f"The chat template leaves out {dropped[0]}, so the model would not see it."
            raise ValidationError(message, dropped[0].partition("[")[0])
        return fitting

    def with_picture_parts(self, chat: Chat) -> Chat:
        """A fitted chat with its pictures as parts, in the roles for which the template prints such parts."""
        if (pictures := chat.pictures) is None:
            return chat
        if (roles := self._picture_roles.get(pictures.token)) is None:
            samples = {"user": "u", **_ROLE_SAMPLES}.items()
            roles = frozenset(role for role, sample in samples if self._prints_pictures(sample, role, pictures.token))
            self._picture_roles[pictures.token] = roles
        return chat.with_messages(
            one | {"content": pictures.as_parts(one["content"])} if one["role"] in roles else one
            for one in chat.messages
        )

    def _prints_pictures(self, letters: str, role: str, token: str) -> bool:
        """Whether it writes the placeholder for each picture of this role, and all of the text round them."""
        texts = [{"type": "text", "text": text} for text in ("70700707", "70710717")]
        parts = [{"type": "image"}, texts[0], {"type": "image"}, texts[1]]
        chat = self._fitting.apply(self._sample(letters))
        messages = [one | {"content": parts} if one["role"] == role else one for one in chat.messages]
        try:
            prompt = self._run(chat.with_messages(messages))
        except ValidationError:
            return False
        return prompt.count(token) == 2 and all(part["text"] in prompt for part in texts)

    def _render(self, probe: _Probe, fitting: Fitting) -> str | None:
        try:
            return self._run(fitting.apply(probe.chat))
        except ValidationError:
            return None

    def _dropped(self, probe: _Probe, fitting: Fitting) -> list[str] | None:
        return None if (prompt := self._render(probe, fitting)) is None else probe.dropped_from(prompt)

    def _sample(self, letters: str, *, tools: bool | None = None) -> Chat:
        if tools is None:
            tools = self._tools_with_calls if set(letters) & set("cCLP") else self._tools_by_default
        messages: list[Message] = []
        ids: list[str] = []
        for index, letter in enumerate(letters):
            message: Message = {"role": _ROLES.get(letter, "assistant"), "content": "" if letter in "ecLP" else "?"}
            if letter in "cCLP":
                prefix = "call_with_long_id_" if letter == "L" else "call"  # Mistral's ids have 9 characters.
                ids = [f"{prefix}{index:03}{index:02}" for index in range(1 + (letter == "P"))]
                function = {"name": "f", "arguments": {}}
                message["tool_calls"] = [{"id": one, "type": "function", "function": function} for one in ids]
            elif letter in "tf":
                message |= {"tool_call_id": ids.pop(0), "name": "f"}
            messages.append(message)
        starts_turn = messages[-1]["role"] != "assistant"
        return Chat(
            messages, {"add_generation_prompt": starts_turn, "tools": _TOOLS if tools else None, "documents": None}
        )

    def _runs(self, letters: str, *, tools: bool) -> bool:
        return self._render(_Probe(self._sample(letters, tools=tools)), self._fitting) is not None

    def _takes(self, fitting: Fitting, **variables: Any) -> bool:
        """Whether the template runs on one user's message with these variables."""
        try:
            self._run(fitting.apply(self._sample("u").with_variables(**variables)))
        except ValidationError:
            return False
        return True

    def _prints_reasoning(self, fitting: Fitting) -> bool:
        """That of a call, as text and not as a part in Python or JSON."""
        question, call, result = (chat := self._sample("uct")).messages
        call = call | dict.fromkeys(("reasoning", "reasoning_content"), "70700707")
        try:
            prompt = self._run(fitting.apply(chat.with_messages([question, call, result])))
        except ValidationError:
            return False
        return bool(re.search(r"""(?<!['"])70700707""", prompt))

    def _nearest_efforts(self) -> dict[str, str]:
        taken = [one for one in REASONING_EFFORTS if self._takes(self._fitting, reasoning_effort=one)]
        return {one: near for one in REASONING_EFFORTS if one not in taken and (near := rw.nearest_effort(one, taken))}

    def _num_dropped(self, letters: str, fitting: Fitting | None = None, *, tools: bool | None = None) -> int:
        """A refusal counts for more than any loss. Tools count only if they are asked for."""
        probe = _Probe(self._sample(letters, tools=tools))
        if (dropped := self._dropped(probe, fitting or self._fitting)) is None:
            return len(probe.places) + 1
        return sum(bool(tools) or place.startswith("messages") for place in dropped)

    def _is_mended(self, letters: str, rewrite: Rewrite, *, tools: bool | None = None) -> bool:
        before = 0 if rewrite in self._fitting.rewrites else self._num_dropped(letters, tools=tools)
        return before > 0 and self._num_dropped(letters, self._fitting.adding(rewrite), tools=tools) < before

    def _shape(self, letters: str, role: str = "user") -> ContentShape | None:
        """The forms of content in which the template prints a message of this role."""
        chat = self._sample(letters)
        index = next(index for index, message in enumerate(chat.messages) if message["role"] == role)
        fitting = replace(self._fitting, shapes={**self._fitting.shapes, role: "either"})

        def prints(content: Any) -> bool:
            messages = [one | {"content": content} if at == index else one for at, one in enumerate(chat.messages)]
            dropped = self._dropped(_Probe(chat.with_messages(messages)), fitting)
            return dropped is not None and f"messages[{index}]" not in dropped

        part = {"type": "text", "text": "?"}
        if prints("?"):
            return "either" if prints([part] * 3) else "string"
        return "openai" if prints([part]) else None

    def _call_style(self) -> CallStyle:
        """The first form in which the template prints a call, or else the usual one."""
        for letters in ("uc", "uct"):
            probe = _Probe(self._sample(letters))
            for style in CALL_STYLES:
                prompt = self._render(probe, replace(self._fitting, call_style=style))
                # A template that expects JSON text may print an object as Python.
                if (
                    prompt
                    and "messages[1].tool_calls" not in probe.dropped_from(prompt)
                    and "{'x': '7070" not in prompt
                ):
                    return style
        return CALL_STYLES[0]

    def _keeps_in_place(self, letter: str, places: tuple[tuple[str, str], ...]) -> bool:
        """Whether a message of this role is printed in mid-chat, and leaves the turns before it as they were."""
        for before, after in places:
            without, probe = _Probe(self._sample(before + after)), _Probe(self._sample(before + letter + after))
            if (expected := self._render(without, self._fitting)) is None:
                continue
            last = text_of(without.chat.messages[len(before) - 1])
            prompt = self._render(probe, self._fitting)
            if prompt is None or text_of(probe.chat.messages[len(before)]) not in prompt.partition(last)[2]:
                return False
            if prompt.partition(last)[0] != expected.partition(last)[0]:
                return False
        return True

    def _cues_answer_after_system(self) -> bool:
        """Whether the prompt asks for an answer when a system message is the last."""
        late, plain = _Probe(self._sample("uaus")), _Probe(self._sample("uau"))
        closed = _Probe(late.chat.with_variables(add_generation_prompt=False))
        prompts = [self._render(probe, self._fitting) or "" for probe in (late, closed, plain)]
        endings = [_TAG.split(prompt)[-1] for prompt in prompts]
        return endings[0] != endings[1] or endings[0] == endings[2]

    def _takes_developer(self) -> bool:
        """Whether the template prints a developer's message wherever it prints a system message."""
        places = _BETWEEN_TURNS + _WITHIN_TURNS
        if not self._keeps_in_place("d", places) and self._keeps_in_place("s", places):
            return False
        return all(self._num_dropped(one) <= self._num_dropped(one.replace("d", "s")) for one in ("du", "sdu", "dsu"))
