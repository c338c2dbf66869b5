"""The import path that scripts written for vLLM use."""

from octavo.core.refusals import BeamSearchParams
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
