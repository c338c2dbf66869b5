"""The import path that scripts written for vLLM use."""

from octavo.api.llm import LLM

__all__ = ["LLM"]
