"""The import path that scripts written for vLLM use."""

from octavo.core.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["RequestOutputKind", "SamplingParams"]
