"""The outputs of `LLM.beam_search`."""

from collections.abc import Callable
from dataclasses import dataclass

from octavo.api.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from octavo.core.lora_request import LoRARequest
from octavo.core.sequence import FinishReason


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]
    """The prompt's and the beam's, as in `text`."""
    logprobs: list[PositionLogprobs]
    """For the beam's own tokens."""
    cum_logprob: float
    text: str | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    lora_request: LoRARequest | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""


def as_search_output(output: RequestOutput, decode: Callable[[list[int]], str] | None) -> BeamSearchOutput:
    return BeamSearchOutput([_sequence(output, beam, decode) for beam in output.outputs])


def _sequence(
    output: RequestOutput, beam: CompletionOutput, decode: Callable[[list[int]], str] | None
) -> BeamSearchSequence:
    tokens = output.prompt_token_ids + beam.token_ids
    return BeamSearchSequence(
        tokens,
        list(beam.logprobs or ()),
        beam.cumulative_logprob or 0.0,
        decode(tokens) if decode else None,
        beam.finish_reason,
        beam.stop_reason,
        output.lora_request,
    )
