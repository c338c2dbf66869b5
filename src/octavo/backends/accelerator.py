"""What a back end adds to the contract when its device works beside the host, in memory of its own.

Only the calls that say so wait. `Draw`, `LogitEdits` and `Scores` in base.py state the mathematics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Array, Batch, Floats, Ints, LogitEdits, Scores
from octavo.core.cache_layout import CacheLayout

NOT_CARRIED = -1


class QueuedTokens(Protocol):
    """Tokens that the device may not have drawn yet."""

    @property
    def on_device(self) -> Array:
        """For a later batch's `carried`."""

    def wait(self) -> Ints: ...


class QueuedScores(Protocol):
    def wait(self) -> Scores: ...


@dataclass(frozen=True, slots=True)
class Penalties:
    """A row's output is what its seat has counted, and then a carried token or some drafts."""

    rows: Ints
    """[n, 5]: a row of logits, its seat, its place in `carried` or `NOT_CARRIED`, and its range of `drafts`."""
    strengths: Floats
    """[n, 3]: the repetition, frequency and presence penalties."""
    carried: Array | None
    drafts: Ints


class TokenCounts(Protocol):
    """For each seat, which tokens one sequence's prompt has, and how often its output has each."""

    def reset(self, seat: int, prompt_token_ids: Sequence[int]) -> None:
        """Give the seat to a sequence with no output. A seat holds anything until then."""

    def add(self, seats: Ints, token_ids: Ints) -> None:
        """Count an output token for each pair. Pairs may repeat."""

    def penalise(self, logits: Array, penalties: Penalties) -> None:
        """The `repetition` and `penalty` of `LogitEdits`, in place. A carried token stays counted; drafts do not."""


@runtime_checkable
class Graphs(Protocol):
    """What an accelerator's `capture` returns, for ranks whose batches differ but who must all replay or not."""

    def can_replay(self, batch: Batch) -> bool:
        """If so, it can also when padded to the rows of any other such batch."""

    def replay_padding(self, num_rows: int) -> None:
        """Replay the graph for so many rows with none of its own. That overwrites the last result too."""


@runtime_checkable
class Accelerator(Protocol):
    takes_values: bool
    """False while it only lists its kernels, for which the weights' shapes and formats are enough."""

    def begin_profile(self) -> None:
        """The next cache is only for measuring, so steps are not captured until `resize_cache`."""

    def working_bytes(self) -> int:
        """All that the back end takes of the device beyond weights and cache, with room for the steps to capture."""

    def release_cache(self) -> None:
        """Give the driver back the cache and the captured steps. The weights stay."""

    def resize_cache(self, layout: CacheLayout, max_context: int) -> None:
        """Give the cache its final size, and capture the steps for it. Its contents are lost."""

    def mark_steps(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far, and no later work. Any thread may call either."""

    # Sampling, in the order of use

    def edit_logits(self, logits: Array, edited: Sequence[tuple[int, LogitEdits]]) -> None:
        """Each of these rows gets its edits, in place."""

    def new_token_counts(self, num_seats: int, vocab_size: int) -> TokenCounts: ...

    def draw(self, logits: Array, numbers: NDArray[np.uint64], filters: Floats, *, keep_processed: bool) -> Array:
        """`Backend.sample` after the edits, to tokens on the device.

        numbers [draws, 4] has the row, top_k, seed and position; filters [draws, 3] the temperature, top_p and min_p.
        """

    def queue_tokens(self, parts: Sequence[Array]) -> QueuedTokens:
        """Join what `draw` gave, and start it on its way to the host."""

    def take_rows(self, x: Array, rows: Ints) -> Array:
        """A copy of these rows of logits, or of these tokens."""

    def upload_tokens(self, token_ids: Ints) -> Array: ...

    def queue_score(self, logits: Array, rows: Ints, token_ids: Array, count: int, *, normalise: bool) -> QueuedScores:
        """`Backend.score`, for tokens on the device. The -1 of a failed draw is read as token 0."""
