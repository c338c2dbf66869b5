"""The import path that scripts written for vLLM use."""

from octavo.api.outputs import Logprob

__all__ = ["Logprob"]
