"""Octavo serves large language models, behind vLLM's commands and APIs.

The names below are imported on first use, so `import octavo` loads nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from octavo.core.errors import EngineDeadError, OctavoError, StartupError, UnsupportedError, ValidationError
from octavo.core.version import __version__

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "EngineDeadError",
    "LLMEngine",
    "LoRARequest",
    "OctavoError",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedError",
    "ValidationError",
    "__version__",
]

_HOMES = {
    "LLM": "octavo.api.llm",
    "AsyncEngineArgs": "octavo.core.engine_args",
    "AsyncLLM": "octavo.api.async_llm",
    "AsyncLLMEngine": "octavo.api.async_llm",
    "CompletionOutput": "octavo.api.outputs",
    "EngineArgs": "octavo.core.engine_args",
    "LLMEngine": "octavo.api.llm_engine",
    "LoRARequest": "octavo.core.lora_request",
    "PoolingParams": "octavo.core.refusals",
    "RequestOutput": "octavo.api.outputs",
    "SamplingParams": "octavo.core.sampling_params",
    "TextPrompt": "octavo.api.inputs",
    "TokensPrompt": "octavo.api.inputs",
}

if TYPE_CHECKING:
    from octavo.api.async_llm import AsyncLLM, AsyncLLMEngine
    from octavo.api.inputs import TextPrompt, TokensPrompt
    from octavo.api.llm import LLM
    from octavo.api.llm_engine import LLMEngine
    from octavo.api.outputs import CompletionOutput, RequestOutput
    from octavo.core.engine_args import AsyncEngineArgs, EngineArgs
    from octavo.core.lora_request import LoRARequest
    from octavo.core.refusals import PoolingParams
    from octavo.core.sampling_params import SamplingParams
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'octavo' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
