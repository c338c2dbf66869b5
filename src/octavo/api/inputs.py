"""The forms that a prompt may take."""

from typing import NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]
    """Only requests with the same salt share cached prefixes."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    """The text that the ids stand for. It is only handed back."""
    cache_salt: NotRequired[str | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
