"""Speculation on the device: a small model guesses at the end of a step, and the next step verifies the guess.

The drafter's cache states live in the served model's blocks, so it must see every token that the model does, whether
or not anything is guessed. It draws with each sequence's own rule, seed and position: under the same noise, two like
distributions mostly give the same token, at any temperature.

Guessing reads each token on the host. After a step that neither checks nor orders drafts, an accelerator's drafter only
keeps up, which is queued behind the step and waits for nothing.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from octavo.backends.accelerator import Accelerator
from octavo.backends.base import Array, Backend, Batch, Cache, Carried
from octavo.core.plan import Chunk, ChunkResult, DraftOrder, Guess, StateRoute
from octavo.core.speculation import CONFIDENCE_STEPS
from octavo.models.base import MtpModel
from octavo.models.eagle3 import Eagle3
from octavo.models.ops import Ops, Rows
from octavo.runner.batching import Continued, build_batch
from octavo.runner.sampler import Head, Sampler
from octavo.runner.stage import Stage

Forward: TypeAlias = Callable[[Batch], Array]
Penalise: TypeAlias = Callable[[Array, Sequence[Continued]], None]
"""`DeviceSampler.penalise_guesses`"""

_NO_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


@dataclass(slots=True)
class _Draft:
    """One sequence's guess, as it grows."""

    feed: Chunk
    """What the drafter is fed next. Its `end` is the position to guess."""
    token_ids: Continued
    order: DraftOrder
    guess: Guess
    chance: float = 1.0

    def add(self, drawn: ChunkResult) -> bool:
        """Returns whether to guess on."""
        if drawn.token_id is None:  # The drafter's logits hold NaN, which need not stop the model.
            return False
        assert drawn.logprobs is not None
        grade = bisect_left(CONFIDENCE_STEPS, math.exp(drawn.logprobs.logprob))
        self.guess.token_ids.append(drawn.token_id)
        self.guess.grades.append(grade)
        self.token_ids.more.append(drawn.token_id)
        self.feed.state_route = _route_after(self.feed)
        self.feed.start = self.feed.end
        self.feed.end = self.feed.end + 1
        self.chance *= self.order.chances[grade]
        return len(self.guess.grades) < self.order.count and self.chance >= self.order.min_chance


def _route_after(feed: Chunk) -> StateRoute | None:
    """A guess changes no recurrent state: it is one more pending row of the slot that the model's chunk saved to."""
    if (route := feed.state_route) is None:
        return None
    if not route.saves:
        return route._replace(num_pending=route.num_pending + feed.num_rows)
    position, slot = route.saves[-1]
    return StateRoute(slot, feed.end - position, ())


class Drafter(ABC):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sampler = Sampler(backend, "processed_logprobs")
        self._build_batch = partial(build_batch, lists_tables=isinstance(backend, Accelerator))

    def watch(self, forward: Forward) -> Forward:
        """The served model's forward pass, made to leave behind whatever the drafter needs of it."""
        return forward

    def __call__(self, chunks: Sequence[Chunk], results: Sequence[ChunkResult], penalise: Penalise | None) -> None:
        """Follow the step that has just run, and put a guess in each result whose chunk ordered one.

        Without `penalise`, the sampler works the penalties out from each whole history.
        """
        feeds = []
        drafts = []
        for chunk, result in zip(chunks, results, strict=True):
            token_ids = _known_tokens(chunk, result)
            span = self._unseen(chunk, len(result.followers))
            feed = Chunk(token_ids, chunk.num_prompt_tokens, *span, chunk.block_tables, chunk.rule, samples=False)
            feed.state_route = chunk.state_route
            feeds.append(feed)
            if chunk.draft_order is not None:
                feed.samples = True
                feed.rule = replace(chunk.rule, num_logprobs=0, **(_NO_PENALTIES if penalise else {}))
                result.guess = Guess([], [])
                drafts.append(_Draft(feed, token_ids, chunk.draft_order, result.guess))
        hidden = self._follow(feeds)
        while drafts:
            drawn = self._sampler([draft.feed for draft in drafts], partial(self._head, hidden, drafts, penalise))
            going_on = [row for row, draft in enumerate(drafts) if draft.add(drawn[row])]
            if drafts := [drafts[row] for row in going_on]:
                hidden = self._continue([draft.feed for draft in drafts], hidden, going_on)

    def _head(self, hidden: Array, drafts: Sequence[_Draft], penalise: Penalise | None, start: int, stop: int) -> Array:
        logits = self._logits(self._backend.slice_rows(hidden, start, stop))
        if penalise:
            penalise(logits, [draft.token_ids for draft in drafts[start:stop]])
        return logits

    @abstractmethod
    def keep_up(self, chunks: Sequence[Chunk], batch: Batch, drawn: Carried | None) -> None:
        """Follow a step that has no drafts or orders, and may still be running. `drawn` are its tokens, by row."""

    @abstractmethod
    def _unseen(self, chunk: Chunk, num_accepted: int) -> tuple[int, int]:
        """The start and end of the tokens to feed the drafter, now that the chunk has run."""

    @abstractmethod
    def _follow(self, feeds: Sequence[Chunk]) -> Array:
        """Take one feed for each of the step's chunks. Returns a hidden row for each that samples."""

    @abstractmethod
    def _continue(self, feeds: Sequence[Chunk], hidden: Array, rows: Sequence[int]) -> Array:
        """Take the tokens that were drawn from these rows of the last pass."""

    @abstractmethod
    def _logits(self, hidden: Array) -> Array: ...


def _known_tokens(chunk: Chunk, result: ChunkResult) -> Continued:
    """The sequence, as far as one token past the rows that count. If it has ended there, any token will do."""
    if not chunk.samples:
        return Continued(chunk.token_ids, min(chunk.end + 1, len(chunk.token_ids)), [0])
    return Continued(chunk.token_ids, chunk.end, [drawn.token_id or 0 for drawn in (result, *result.followers)])


def _bare(batch: Batch, **more: Any) -> Batch:
    """The same rows as a drafter sees them: with no adapter, picture or output."""
    rows = batch.token_ids, batch.positions, batch.row_starts, batch.block_tables, batch.output_rows[:0]
    return Batch(*rows, listed_tables=batch.listed_tables, **more)


class DraftModel(Drafter):
    """Drafts with a second, smaller model of the same vocabulary."""

    def __init__(self, backend: Backend, model: Stage, forward: Forward) -> None:
        super().__init__(backend)
        self._model = model
        self._forward = forward

    def keep_up(self, chunks: Sequence[Chunk], batch: Batch, drawn: Carried | None) -> None:
        self._forward(_bare(batch, carried=batch.carried, slot_access=batch.slot_access))

    def _unseen(self, chunk: Chunk, num_accepted: int) -> tuple[int, int]:
        end = chunk.end + num_accepted
        if chunk.draft_order is None:
            return chunk.start, end
        if chunk.state_route is not None:  # Its states go where the model's do, and are saved after one of these rows.
            return chunk.start, end + 1
        return min(chunk.start + chunk.draft_order.num_fed, end), end + 1

    def _follow(self, feeds: Sequence[Chunk]) -> Array:
        return self._forward(self._build_batch(feeds))

    def _continue(self, feeds: Sequence[Chunk], hidden: Array, rows: Sequence[int]) -> Array:
        return self._forward(self._build_batch(feeds))

    def _logits(self, hidden: Array) -> Array:
        return self._model.logits(hidden)


class MtpDrafter(Drafter):
    """Drafts with a multi-token prediction layer, which has no recurrent state.

    Its row at position p takes the model's final hidden row at p and token p + 1, and predicts token p + 2.
    For further guesses it is given its own hidden row in place of the model's.

    Its few ops are called one by one, since a captured pass takes nothing but a batch.
    """

    def __init__(self, backend: Backend, model: MtpModel | Eagle3, ops: Ops, cache: Cache) -> None:
        super().__init__(backend)
        self._model = model
        self._ops = ops
        self._cache = cache
        self._step: tuple[Batch, Array] | None = None
        """The served model's last batch, and the drafter's input for each of its tokens."""

    def watch(self, forward: Forward) -> Forward:
        def forward_keeping_rows(batch: Batch) -> Array:
            hidden = forward(replace(batch, output_rows=np.arange(len(batch.token_ids), dtype=np.int32)))
            hidden, inputs = self._split(hidden)
            self._step = batch, inputs
            return self._backend.select_outputs(hidden, self._backend.upload(batch))

        return forward_keeping_rows

    def keep_up(self, chunks: Sequence[Chunk], batch: Batch, drawn: Carried | None) -> None:
        next_ids = np.roll(batch.token_ids, -1)
        following = [chunk.token_ids[chunk.end] if chunk.end < len(chunk.token_ids) else 0 for chunk in chunks]
        next_ids[batch.row_starts[1:] - 1] = following
        _, hidden = self._take_step()
        self._predict(replace(_bare(batch, carried=drawn), token_ids=next_ids), hidden, range(len(next_ids)))

    def _take_step(self) -> tuple[Batch, Array]:
        assert self._step is not None
        step, self._step = self._step, None
        return step

    def _split(self, rows: Array) -> tuple[Array, Array]:
        """The result of the model's pass, as its final hidden rows and the drafter's inputs."""
        return rows, rows

    def _unseen(self, chunk: Chunk, num_accepted: int) -> tuple[int, int]:
        return chunk.start + 1, chunk.end + num_accepted + 1

    def _follow(self, feeds: Sequence[Chunk]) -> Array:
        batch, hidden = self._take_step()
        firsts = zip(batch.row_starts.tolist(), feeds, strict=False)
        return self._continue(feeds, hidden, [first + row for first, feed in firsts for row in range(feed.num_rows)])

    def _continue(self, feeds: Sequence[Chunk], hidden: Array, rows: Sequence[int]) -> Array:
        batch = self._build_batch([replace(feed, state_route=None) if feed.state_route else feed for feed in feeds])
        return self._predict(replace(batch, positions=batch.positions - 1), hidden, rows)

    def _predict(self, batch: Batch, hidden: Array, rows: Sequence[int]) -> Array:
        backend = self._backend
        previous = backend.select_outputs(hidden, backend.upload(replace(batch, output_rows=np.array(rows, np.int32))))
        return self._ops.values(self._model.predict(self._ops, self._cache, backend.upload(batch), Rows(previous)))

    def _logits(self, hidden: Array) -> Array:
        return self._ops.values(self._model.predicted_logits(self._ops, Rows(hidden)))


class EagleDrafter(MtpDrafter):
    """Drafts as an MTP layer does, but from the features that the model's pass has kept."""

    _model: Eagle3

    def _split(self, rows: Array) -> tuple[Array, Array]:
        ops, config = self._ops, self._model.config
        width = config.feature_width
        features = ops.slice_columns(Rows(rows), width, width * (1 + config.num_features))
        return self._backend.slice_columns(rows, 0, width), ops.values(self._model.combine(ops, features))

    def _logits(self, hidden: Array) -> Array:
        """In the model's vocabulary, so that a token meets the same noise, penalties and bans in both."""
        logits, model = super()._logits(hidden), self._model
        if model.target_ids is None:
            return logits
        return self._backend.spread_logits(logits, model.target_ids, model.config.vocab_size)


def sample_and_verify(sampler: Sampler, chunks: Sequence[Chunk], head: Head) -> list[ChunkResult]:
    """Checks drafts by drawing each of their tokens just as a step of its own would have."""
    if not any(chunk.drafts for chunk in chunks):
        return sampler(chunks, head)
    drawn = iter(sampler([draw for chunk in chunks for draw in (chunk, *after_drafts(chunk))], head))
    return [accept(chunk.drafts, list(islice(drawn, 1 + len(chunk.drafts)))) for chunk in chunks]


def after_drafts(chunk: Chunk) -> list[Chunk]:
    """The chunks that would come next, were the drafts right: penalties and bans see them as output."""
    if not chunk.drafts:
        return []
    token_ids = Continued(chunk.token_ids, chunk.end, [*chunk.drafts])
    masks = chunk.draft_masks or [None] * len(chunk.drafts)
    return [
        Chunk(token_ids, chunk.num_prompt_tokens, start, start + 1, chunk.block_tables, chunk.rule, True, mask=mask)
        for start, mask in enumerate(masks, chunk.end)
    ]


def accept(drafts: Sequence[int], drawn: list[ChunkResult]) -> ChunkResult:
    count = 0
    while count < len(drafts) and drawn[count].token_id == drafts[count]:
        count += 1
    drawn[0].followers = drawn[1 : 1 + count]
    return drawn[0]
