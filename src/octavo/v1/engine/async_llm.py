"""The import path that scripts written for vLLM use."""

from octavo.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
