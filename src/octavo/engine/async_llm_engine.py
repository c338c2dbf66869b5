"""The import path that scripts written for vLLM use."""

from octavo.api.async_llm import AsyncLLMEngine
from octavo.core.engine_args import AsyncEngineArgs

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine"]
