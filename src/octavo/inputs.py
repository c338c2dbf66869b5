"""The import path that scripts written for vLLM use."""

from octavo.api.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
