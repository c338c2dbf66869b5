"""Chat templates: choosing one, and rendering a conversation with it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, get_args

from octavo.core.checks import check_flag, check_text, check_unicode, wrong
from octavo.core.errors import ValidationError
from octavo.text.messages import CALL_STYLES, CallStyle, ContentShape, normalise_messages, plain

ContentFormat = Literal["auto", "string", "openai"]


def load_chat_template(path_or_source: str | Path) -> str:
    """The source of a template given as a file or inline, checked. Never pass it a value from a remote client."""
    source = str(path_or_source)
    if isinstance(path_or_source, Path) or not any(mark in source for mark in "{\n"):
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8")
        except (OSError, ValueError, RuntimeError) as error:
            raise ValidationError(
                f"Cannot read the chat template {source} ({error}); give the path of a file, or Jinja source.",
                "chat_template",
            ) from None
    ChatTemplate({}, source)
    return source


class ChatRenderer(ABC):
    """Turns a conversation into a prompt. A subclass sees only checked copies, in JSON's types."""

    def render(
        self,
        messages: Iterable[Any],
        content_format: ContentFormat,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if content_format not in get_args(ContentFormat):
            raise wrong("chat_template_content_format", "auto, string or openai", content_format)
        check_flag("add_generation_prompt", add_generation_prompt)
        if check_flag("continue_final_message", continue_final_message) and add_generation_prompt:
            raise ValidationError(
                "continue_final_message and add_generation_prompt cannot both be true.", "continue_final_message"
            )
        if "messages" in variables:
            raise ValidationError("chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        try:
            chat = normalise_messages(messages, self._shape(content_format))
            context: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
            for name, value in variables.items():
                context[name] = plain(value, name if name in ("tools", "documents") else "chat_template_kwargs")
            return check_unicode("messages", self._write(chat, context, continue_final_message))
        except RecursionError:
            raise ValidationError("The messages or the template's arguments nest too deeply.", "messages") from None

    @abstractmethod
    def _shape(self, content_format: ContentFormat) -> ContentShape:
        """The form in which `_write` wants each message's content."""

    @abstractmethod
    def _write(self, chat: list[dict[str, Any]], context: Mapping[str, Any], continue_final_message: bool) -> str:
        """`context` holds `add_generation_prompt`, `tools` and the caller's variables."""


class ChatTemplate(ChatRenderer):
    def __init__(self, special_tokens: Mapping[str, str], source: str) -> None:
        from octavo.text.template_sandbox import compile_template  # Programs that never chat are spared Jinja.

        self._special_tokens = special_tokens
        self._template = compile_template(source)

    def _shape(self, content_format: ContentFormat) -> ContentShape:
        return self._content_shape if content_format == "auto" else content_format

    def _write(self, chat: list[dict[str, Any]], context: Mapping[str, Any], continue_final_message: bool) -> str:
        if any("tool_calls" in message for message in chat):
            chat = self._call_style.apply(chat)
        return self._run_unfinished(chat, context) if continue_final_message else self._run(chat, context)

    def _run(self, chat: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._special_tokens, **context, "messages": chat})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValidationError(f"The chat template failed on these messages: {error}", "messages") from None

    def _run_unfinished(self, chat: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        """Render up to the end of the last message's text, which a mark locates."""
        mark = secrets.token_hex(16)
        last = chat[-1]
        # The space after the mark shows whether the template trims messages.
        if isinstance(last["content"], str):
            last["content"] += f"{mark} "
        elif last["content"]:
            last["content"][-1]["text"] += f"{mark} "
        before, found, after = self._run(chat, context).rpartition(mark)
        if not found:
            raise ValidationError(
                "The chat template leaves out the last message, so it cannot be continued.", "continue_final_message"
            )
        before = before.replace(f"{mark} ", "").replace(mark, "")
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _content_shape(self) -> ContentShape:
        """Which forms of content the template understands, found by trying them."""
        if not self._prints_bare("probe7", [{"type": "text", "text": "probe7"}]):
            return "string"
        return "either" if self._prints_bare("probe7", "probe7") else "openai"

    @cached_property
    def _call_style(self) -> CallStyle:
        """The first form in which the template prints a tool call, or else the usual one."""
        return next(filter(self._prints_calls, CALL_STYLES), CALL_STYLES[0])

    def _prints_calls(self, style: CallStyle) -> bool:
        call = {"id": "probe1234", "type": "function", "function": {"name": "f", "arguments": {"probe7": 1}}}
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
        context = {"add_generation_prompt": False, "tools": None, "documents": None}
        try:
            rendered = self._run(style.apply(normalise_messages(chat, self._content_shape)), context)
        except ValidationError:
            return False
        # A template that expects JSON text may print an object as Python.
        return "probe7" in rendered and "{'probe7'" not in rendered

    def _prints_bare(self, text: str, content: Any) -> bool:
        context = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            rendered = self._run([{"role": "user", "content": content}], context)
        except ValidationError:
            return False
        # A template that expects a string prints a list as Python or JSON, with the text in quotes.
        return text in rendered and f"'{text}'" not in rendered and f': "{text}"' not in rendered


class ChatTemplates:
    """A model's templates, and the last few that requests brought, compiled. `built_in` replaces the default."""

    def __init__(
        self, named: Mapping[str, str], special_tokens: Mapping[str, str], built_in: ChatRenderer | None
    ) -> None:
        self.named = named
        self._built_in = built_in
        self._compile = lru_cache(maxsize=16)(partial(ChatTemplate, special_tokens))

    def choose(self, name_or_source: str | None, *, has_tools: bool) -> ChatRenderer:
        if name_or_source is not None:
            check_text("chat_template", name_or_source)
            return self._compile(self.named.get(name_or_source, name_or_source))
        if self._built_in is not None:
            return self._built_in
        name = "tool_use" if has_tools and "tool_use" in self.named else "default"
        if name not in self.named:
            raise ValidationError(
                "This model has no default chat template; give one with --chat-template, or send a plain prompt.",
                "chat_template",
            )
        return self._compile(self.named[name])
