"""The import path that scripts written for vLLM use."""

from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
