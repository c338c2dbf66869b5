"""Pictures in a chat's text.

Until the template runs, a picture is a mark in its message's text, so every rewrite that moves text moves pictures with
it. A mark holds a secret that is drawn for each chat, so no client's text can spell one. In the end a template gets
the marks as parts of the type `image`, in the roles where it prints those. Any other mark becomes the text that the
family's templates write for a picture, so a tool's result may hold one under any template.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from octavo.core.errors import ValidationError

_SOURCE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),
}
"""The keys that may hold the picture, by the type of a part: OpenAI's two, vLLM's and transformers'."""


class Attachment(NamedTuple):
    source: Any
    """Unchecked: a URL, or from a script any picture."""
    where: str


class PictureMarks:
    """The pictures of one chat."""

    def __init__(self, token: str, mention: str, why_not: str | None = None) -> None:
        """`mention` is what stands for a picture in a prompt, and `token` the placeholder within that.

        With `why_not`, the model takes no pictures.
        """
        self.token, self._mention, self.why_not = token, mention, why_not
        self._secret = f"picture{secrets.token_hex(16)}"
        self._mark = rf"{self._secret}n(\d+)n"
        # Parts are joined by line feeds, which would not be there had they stayed parts.
        self._mark_on_its_line = rf"\n?{self._secret}n\d+n\n?"
        self.attachments: list[Attachment] = []

    def add(self, source: Any, where: str, kind: str, param: str) -> str:
        """The mark for a picture."""
        if self.why_not:
            raise refusal(f"{where} has the type {kind!r}", self.why_not, param)
        self.attachments.append(Attachment(source, where))
        return f"{self._secret}n{len(self.attachments) - 1}n"

    def take_from(self, messages: Any) -> Any:
        """Unchecked messages in OpenAI's form, with a part of text for each picture."""
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            return messages
        return [self._take_from_message(message, f"messages[{index}]") for index, message in enumerate(messages)]

    def in_order_of(self, prompt: str) -> list[Attachment]:
        """The pictures as a prompt that still has their marks holds them, since a rewrite may move messages."""
        order = [int(number) for number in re.findall(self._mark, prompt)]
        if missing := set(range(len(self.attachments))).difference(order):
            where = self.attachments[min(missing)].where
            raise ValidationError(f"The chat template leaves out {where}, so the model would not see it.", "messages")
        return [self.attachments[index] for index in order]

    def as_parts(self, content: str | list[dict[str, Any]] | None) -> Any:
        """A message's content with a part for each mark. Content that has none stays as it is."""
        given = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        parts = []
        for part in given:
            if self._secret not in part.get("text", ""):
                parts.append(part)
                continue
            for index, text in enumerate(re.split(self._mark_on_its_line, part["text"])):
                parts += [{"type": "image"}] * (index > 0) + [part | {"text": text}] * bool(text)
        return content if parts == given else parts

    def as_text(self, text: str) -> str:
        return re.sub(self._mark, lambda _: self._mention, text)

    def _take_from_message(self, message: Any, where: str) -> Any:
        if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple)):
            return message
        taken = []
        for index, part in enumerate(parts):
            if kind := _picture_type(part):
                source = next((part[key] for key in _SOURCE_KEYS[kind] if part.get(key) is not None), None)
                source = source.get("url") if isinstance(source, Mapping) else source
                part = {"type": "text", "text": self.add(source, f"{where}.content[{index}]", kind, "messages")}
            taken.append(part)
        return {**message, "content": taken}


def refusal(finding: str, why_not: str | None, param: str) -> ValidationError:
    return ValidationError(f"{finding}, but this model takes no pictures, as {why_not}.", param)


def _picture_type(part: Any) -> str | None:
    """None for a part that is no picture. As in vLLM, one may leave its type out."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in ("image_url", "image_pil") if key in part), None)
    return kind if isinstance(kind, str) and kind in _SOURCE_KEYS else None
