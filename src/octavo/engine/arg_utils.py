"""The import path that scripts written for vLLM use."""

from octavo.core.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
