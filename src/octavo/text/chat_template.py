"""Chat templates: choosing one, and rendering a conversation with it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from octavo.core.checks import check_flag, check_text
from octavo.core.errors import ValidationError
from octavo.text.messages import Chat, ContentFormat, Message, normalise_messages, plain
from octavo.text.parsing.choice import Parsers, taught_parsers
from octavo.text.parsing.tool_formats import PLAIN_JSON, ToolFormat
from octavo.text.template_fit import TemplateFit

Writer = Callable[[Chat], str]
BYTE_ORDER_MARK = "\ufeff"


def load_chat_template(path_or_source: str | Path) -> str:
    """The source of a template given as a file or inline, checked. Never pass it a value from a remote client."""
    source = str(path_or_source)
    if isinstance(path_or_source, Path) or not any(mark in source for mark in "{\n"):
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError, RuntimeError) as error:
            raise ValidationError(
                f"Cannot read the chat template {source} ({error}); give the path of a file, or Jinja source.",
                "chat_template",
            ) from None
    ChatTemplate({}, source)
    return source


def check_chat(
    messages: Iterable[Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Mapping[str, Any],
    tool_format: ToolFormat,
) -> Chat:
    check_flag("add_generation_prompt", add_generation_prompt)
    if check_flag("continue_final_message", continue_final_message) and add_generation_prompt:
        raise ValidationError(
            "continue_final_message and add_generation_prompt cannot both be true.", "continue_final_message"
        )
    if "messages" in variables:
        raise ValidationError("chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
    checked: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
    for name, value in variables.items():
        checked[name] = plain(value, name if name in ("tools", "documents") else "chat_template_kwargs")
    return Chat(normalise_messages(messages), checked, tool_format)


class ChatRenderer(ABC):
    """Turns a conversation into a prompt."""

    @property
    @abstractmethod
    def parsers(self) -> Parsers:
        """Those that read what the model writes in this format."""

    @property
    def tool_format(self) -> ToolFormat:
        """The format in which it writes tool calls."""
        return self.parsers.tool_format or PLAIN_JSON

    @abstractmethod
    def writer(self, chat: Chat, content_format: ContentFormat, *, continues: bool, fits: bool) -> Writer:
        """What writes this chat, or one that differs only in its texts.

        With `fits`, all of the chat is written or it is refused. Without, a template may drop what it likes.
        """


class ChatTemplate(ChatRenderer):
    def __init__(self, special_tokens: Mapping[str, str], source: str) -> None:
        from octavo.text.template_sandbox import compile_template  # Programs that never chat are spared Jinja.

        self._special_tokens = special_tokens
        # JSON and GGUF keep the mark of the file that a template was copied from.
        self._source = source.lstrip(BYTE_ORDER_MARK)
        self._template = compile_template(self._source)

    @cached_property
    def parsers(self) -> Parsers:
        return taught_parsers(self._source)

    def writer(self, chat: Chat, content_format: ContentFormat, *, continues: bool, fits: bool) -> Writer:
        fitting = self._fit.for_chat(chat, content_format) if fits else self._fit.as_written(content_format)

        def write(chat: Chat) -> str:
            fitted = fitting.apply(chat)
            return self._run(fitted if content_format == "string" else self._fit.with_picture_parts(fitted))

        return partial(_write_unfinished, write) if continues else write

    def ends_with(self, message: Message, text: str) -> bool:
        """Whether the prompt for this one message does."""
        try:
            return self._run(Chat([message], {"add_generation_prompt": True})).endswith(text)
        except ValidationError:
            return False

    @cached_property
    def _fit(self) -> TemplateFit:
        return TemplateFit(self._run, self._source)

    def _run(self, chat: Chat) -> str:
        try:
            return self._template.render({**self._special_tokens, **chat.variables, "messages": chat.messages})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValidationError(f"The chat template failed on these messages: {error}", "messages") from None


def _write_unfinished(write: Writer, chat: Chat) -> str:
    """Write up to the end of the last message's text, which a mark locates."""
    mark = secrets.token_hex(16)
    content = chat.messages[-1]["content"] or ""
    # The space after the mark shows whether the template trims messages.
    if isinstance(content, str):
        content = f"{content}{mark} "
    else:
        content = [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{mark} "}]
    marked = chat.with_messages([*chat.messages[:-1], chat.messages[-1] | {"content": content}])
    before, found, after = write(marked).rpartition(mark)
    if not found:
        raise ValidationError(
            "The chat template leaves out the last message, so it cannot be continued.", "continue_final_message"
        )
    before = before.replace(f"{mark} ", "").replace(mark, "")
    return before if after.startswith(" ") else before.rstrip()


class ChatTemplates:
    """A model's templates, and the last few that requests brought, compiled. `built_in` replaces the default."""

    def __init__(
        self, named: Mapping[str, str], special_tokens: Mapping[str, str], built_in: ChatRenderer | None
    ) -> None:
        self.named = {name: source.lstrip(BYTE_ORDER_MARK) for name, source in named.items()}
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
