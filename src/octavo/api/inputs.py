"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

from octavo.core.errors import ValidationError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]
    """Only requests with the same salt share cached prefixes."""
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    """Under `image`, a picture or a list of them. The prompt has the model's placeholder for each."""
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    """The text that the ids stand for. It is only handed back."""
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


def as_batch(prompts: Any) -> list[Any]:
    """A list of integers is one prompt; any other list, array or iterator holds several."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and hasattr(batch[0], "__index__") and getattr(batch[0], "ndim", 0) == 0 else batch


def one_each(param: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValidationError(f"{param} has {len(value)} entries for {count} prompts.", param)
    return value
