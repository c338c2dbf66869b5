"""What a request holds and the model has no use for: hosted tools, files, and the items of newer clients.

A client sends its whole history with every turn, so refusing an old item would make every later turn fail too.
"""

from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers

from octavo.core.errors import ValidationError
from octavo.server.service import Service
from octavo.server.telemetry.logs import IgnoredLog
from octavo.text.picture_marks import PictureMarks

MAX_KIND_LENGTH = 64


@dataclass(frozen=True)
class Omissions:
    """One request's rules for what to leave out, and what to refuse."""

    log: IgnoredLog
    is_agent: bool
    """Whether the client is Codex or Claude Code, which keep in their history even a message that was refused."""
    pictures: PictureMarks

    @classmethod
    def of(cls, service: Service, headers: Headers) -> "Omissions":
        is_agent = "originator" in headers or headers.get("user-agent", "").startswith("claude-cli/")
        return cls(service.ignored, is_agent, service.llm.pictures.new_marks())

    def built_in(self, noun: str, kind: str) -> None:
        """Leave out a tool that a provider defines or runs, or the record of a call to one."""
        self.log.note_omission(f"{noun} of type {_shown(kind)}", "Octavo has no built-in tools")

    def unknown(self, noun: str, kind: str, where: str, param: str) -> None:
        if not self.is_agent:
            raise ValidationError(f"{where} has the type {_shown(kind)}, which Octavo cannot honour.", param)
        self.log.note_omission(f"{noun} of type {_shown(kind)}", "Octavo does not know them")

    def picture(self, url: Any, kind: str, where: str, param: str, *, is_new: bool) -> str:
        """The text for a picture: its mark, unless the model takes none. `url` is None if a provider keeps it."""
        is_refusable = is_new and not self.is_agent
        if url is None and not self.pictures.why_not:
            if is_refusable:
                raise ValidationError(f"{where} has no URL and no data, and Octavo keeps no files.", param)
            self.log.note_omission("pictures that only a file_id names", "Octavo keeps no files")
            return "[image omitted: its file is not here]"
        if self.pictures.why_not and not is_refusable:
            return self.placeholder(kind, where, param, is_new=is_new)
        return self.pictures.add(url, where, kind, param)

    def placeholder(self, kind: Any, where: str, param: str, *, is_new: bool) -> str:
        """The text for content that is not text. What a user has just sent is refused, as they can still change it."""
        reason = "this model reads only text" + ("" if self.pictures.why_not else " and pictures")
        if not isinstance(kind, str) or (is_new and not self.is_agent):
            raise ValidationError(f"{where} has the type {_shown(kind)}, but {reason}.", param)
        self.log.note_omission(f"content of type {_shown(kind)}", reason)
        noun = kind[:MAX_KIND_LENGTH].removeprefix("input_").replace("_", " ")
        return f"[{noun} omitted: {reason}]"


def _shown(kind: Any) -> str:
    return repr(kind[:MAX_KIND_LENGTH] if isinstance(kind, str) else None)
