"""What a request gives back. Each output is a snapshot that later steps leave alone."""

from dataclasses import dataclass
from typing import TypeAlias

from octavo.core.lora_request import LoRARequest
from octavo.core.sequence import FinishReason


@dataclass(slots=True)
class Logprob:
    logprob: float
    """May be -inf under the processed modes."""
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None = None


PositionLogprobs: TypeAlias = dict[int, Logprob]
"""By token id: the position's own token first, then the likeliest others in falling order."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's n samples. In DELTA outputs `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or token id that ended the sample; None for the main EOS token."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Times as `time.time()` gives them. Those of tokens are taken when their step ends, however slow the reader."""

    arrival_time: float
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    num_generation_tokens: int = 0
    """So far, over all samples."""
    scheduled_time: float | None = None
    """The start of its first step."""


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """The text as it was given, before any truncation; None for a prompt of token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    """If asked for, one for each prompt token, the first None. Of DELTA outputs only the first has them."""
    outputs: list[CompletionOutput]
    """By rising index. A DELTA output holds only the samples that gained a token or ended."""
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None
