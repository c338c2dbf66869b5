"""The import path that scripts written for vLLM use."""

from octavo.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
