"""The import path that scripts written for vLLM use."""

from octavo.core.errors import EngineDeadError

__all__ = ["EngineDeadError"]
