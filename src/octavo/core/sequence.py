"""What goes into the engine and what comes out. A request for n samples is n sequences."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from octavo.core.adapter import Adapter
from octavo.core.pictures import TileSpan
from octavo.core.plan import SamplingRule, TokenLogprobs
from octavo.core.pooling import Pooled, PoolingRule

FinishReason = Literal["stop", "length", "abort", "error"]
NAN_IN_LOGITS = (
    "The model's logits hold NaN, as values overflowed or a weight is not finite; "
    "try --dtype float32, and without any adapter."
)
"""The `stop_reason` of that error."""


class StopMatcher(Protocol):
    """How the engine, which knows no text, meets stop strings. It is called on the engine's thread."""

    def push(self, token_id: int) -> str | None:
        """Take the next output token, whatever it is, and return the stop string that it completes, if any."""


class PendingMasks(Protocol):
    """Masks that are being worked out away from the engine's thread."""

    def wait_briefly(self) -> bool:
        """Wait only if they are expected within a few milliseconds, and say whether they have come."""

    def is_done(self) -> bool: ...

    def when_done(self, callback: Callable[[], object]) -> None:
        """The callback may come on any thread."""


class Guide(Protocol):
    """How the engine meets grammars. One follows one sequence's output, on the engine's thread."""

    @property
    def mask(self) -> bytes | None:
        """The tokens that may come next, packed as in `Chunk.mask`."""

    def look_ahead(self, token_ids: Sequence[int]) -> PendingMasks | None:
        """Begin on the masks after the tokens that `advance` is to take next. None means that it needs none."""

    def advance(self, token_id: int) -> bool:
        """Take the next output token, and say whether it completes the output. A dead end is a `ValidationError`."""

    def fork(self) -> "Guide":
        """A copy that can look ahead once, and advance through those drafts, without moving this one."""


@dataclass(frozen=True)
class SequenceRequest:
    """One sample to generate. The caller has checked it against `EngineInfo`."""

    sequence_id: int
    prompt_token_ids: Sequence[int]
    rule: SamplingRule
    max_tokens: int
    """At most what the context leaves. 0 only scores the prompt."""
    eos_token_id: int | None = None
    """The one of the rule's stop ids that is not reported as a `stop_reason`."""
    make_stop_matcher: Callable[[], StopMatcher | None] | None = None
    make_guide: Callable[[], Guide] | None = None
    priority: int = 0
    cache_salt: str | None = None
    family_id: int | None = None
    """Equal for the samples of one request, which share their prompt's blocks even without prefix caching."""
    job_id: Hashable | None = None
    """Equal for all the samples and prompts of one client's request, which share seats with other jobs as one."""
    adapter: Adapter | None = None
    pooling: PoolingRule | None = None
    """For a pooling model, with `max_tokens` 0."""
    tile_spans: Sequence[TileSpan] = ()
    """The prompt's pictures, in order. Their positions hold the model's `image_token_id`."""


@dataclass(slots=True)
class SequenceUpdate:
    """What a step did for one sequence. There is none for a step that gave neither a token nor an end."""

    sequence_id: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    """In the first update only, if asked for: one for each prompt position from 1 on."""
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache when the sequence was first admitted."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop token or string, or what the error was."""
    pooled: Sequence[Pooled] = ()
    """A pooling sequence's output, in pieces if it has a row a token and took several steps."""


def from_bare_tokens(numbers: Sequence[int]) -> list[SequenceUpdate]:
    """Each three numbers are a sequence's id, its one new token and its `num_cached_tokens`."""
    triples = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
    return [SequenceUpdate(sequence_id, [token_id], (), None, cached) for sequence_id, token_id, cached in triples]
