"""`Sampler` for an accelerator: it queues a step's draws and reports, and reads them only when the result is wanted.

All the rows that sample share one read of the head, whatever some of them ask for. Penalties come from counts on the
device, which take in each token once the host knows it. The token in flight and the drafts are added on top for each
row, so nothing ever has to be undone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from octavo.backends.accelerator import NOT_CARRIED, Accelerator, Penalties, QueuedScores, QueuedTokens, TokenCounts
from octavo.backends.base import Array, Carried, Ints, LogitEdits
from octavo.core.engine_args import LogprobsMode
from octavo.core.plan import Chunk, ChunkResult, StepResult, TokenLogprobs
from octavo.runner.batching import fill_in
from octavo.runner.logit_edits import ListedTokens, logit_edits, mask_edits
from octavo.runner.sampler import MAX_LOGIT_ROWS, Head, as_reports, row_slices
from octavo.runner.seats import Seat, Seats
from octavo.runner.speculation import accept, after_drafts


@dataclass(slots=True)
class QueuedStep:
    """Its rows are each sampling chunk's own, followed by those of its drafts."""

    chunks: Sequence[Chunk]
    first_rows: Sequence[int]
    """Of each chunk, and then the number of rows."""
    tokens: QueuedTokens | None = None
    reports: list[tuple[list[int], QueuedScores]] = field(default_factory=list)
    """Rows, with their logprobs."""
    prompt_reports: list[tuple[int, Sequence[int], QueuedScores]] = field(default_factory=list)
    """A chunk's place, and some of the tokens that it scores."""

    def carry_into(self, chunks: Sequence[Chunk], row_starts: Ints) -> Carried | None:
        """Where the next step's rows find the tokens that they await."""
        awaiting = [place for place, chunk in enumerate(chunks) if chunk.awaited is not None]
        if not awaiting or self.tokens is None:
            return None
        first_rows = self.first_rows
        places = [first_rows[chunk.awaited] for chunk in chunks if chunk.awaited is not None]
        return Carried(self.tokens.on_device, row_starts[1:][awaiting] - 1, places)

    def read(self) -> StepResult:
        """Waits for the device."""
        token_ids = [] if self.tokens is None else self.tokens.wait().tolist()
        results = list(map(ChunkResult, token_ids))
        if token_ids and min(token_ids) < 0:
            results = [ChunkResult() if token_id < 0 else one for token_id, one in zip(token_ids, results, strict=True)]
        for rows, scores in self.reports:
            for row, report in zip(rows, as_reports([token_ids[row] for row in rows], scores.wait()), strict=True):
                results[row].logprobs = report
        if not isinstance(self.first_rows, range):
            spans = zip(self.chunks, self.first_rows, self.first_rows[1:], strict=False)
            results = [
                results[start] if stop - start == 1 else accept(chunk.drafts, results[start:stop] or [ChunkResult()])
                for chunk, start, stop in spans
            ]
        scored: dict[int, list[TokenLogprobs]] = {}
        for place, prompt_token_ids, scores in self.prompt_reports:
            results[place].prompt_logprobs = scored.setdefault(place, [])
            scored[place] += as_reports(prompt_token_ids, scores.wait())
        return StepResult(results)


@dataclass(slots=True)
class _Rows:
    """What a step's rows need, as the host gathers it."""

    seats: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    penalised: list[int] = field(default_factory=list)
    """`Penalties.rows`, flattened."""
    drafts: list[int] = field(default_factory=list)
    edits: dict[int, LogitEdits] = field(default_factory=dict)
    reported: dict[int, Chunk] = field(default_factory=dict)
    """The rows that want logprobs."""


class DeviceSampler:
    def __init__(self, device: Accelerator, mode: LogprobsMode, *, max_sequences: int, vocab_size: int) -> None:
        self._device = device
        self._reports_processed = mode.startswith("processed")
        self._reports_logprobs = mode.endswith("logprobs")
        self._max_sequences = max_sequences
        self._vocab_size = vocab_size
        self._seats = Seats(max_sequences, vocab_size)
        self._counts: TokenCounts | None = None
        """Made on first use, which is in the profiling run."""

    def queue(
        self, chunks: Sequence[Chunk], head: Head, previous: QueuedStep | None, read_previous: Callable[[], StepResult]
    ) -> QueuedStep:
        """It reads the previous step only for a bad word, which the host matches against the token in flight."""
        sampling = [chunk for chunk in chunks if chunk.samples]
        rows = self._gather(sampling, () if previous is None else previous.first_rows, read_previous)
        num_rows = len(rows.seats)
        step = QueuedStep(chunks, range(num_rows + 1))
        if not len(chunks) == len(sampling) == num_rows:
            step.first_rows = list(accumulate([chunk.samples + len(chunk.drafts) for chunk in chunks], initial=0))
        if num_rows:
            carried = None if previous is None or previous.tokens is None else previous.tokens.on_device
            # A full batch and some drafts still take one read of the head.
            slices = row_slices(num_rows, self._max_sequences + MAX_LOGIT_ROWS)
            parts = [self._draw(step, rows, start, stop, head(start, stop), carried) for start, stop in slices]
            step.tokens = self._device.queue_tokens(parts)
        for place, chunk in enumerate(chunks):
            if chunk.scored:
                self._score_prompt(step, place, head, num_rows)
                num_rows += len(chunk.scored)
        return step

    def _gather(
        self, chunks: Sequence[Chunk], awaited_rows: Sequence[int], read_previous: Callable[[], StepResult]
    ) -> _Rows:
        rows, listed_tokens = _Rows(), ListedTokens()
        seats, positions, penalised = rows.seats, rows.positions, rows.penalised
        counting_seats: list[int] = []
        counted: list[int] = []
        for chunk, seat in zip(chunks, self._seats.find(chunks), strict=True):
            row, index, end, awaited = len(seats), seat.index, chunk.end, chunk.awaited
            seats.append(index)
            positions.append(end)
            if seat.penalises:
                num_known = end if awaited is None else end - 1
                if num_known == seat.num_counted + 1:
                    counting_seats.append(index)
                    counted.append(chunk.token_ids[num_known - 1])
                else:
                    new = self._uncounted(seat, chunk, num_known)
                    counting_seats += [index] * len(new)
                    counted += new
                seat.num_counted = num_known
                penalised += (row, index, NOT_CARRIED if awaited is None else awaited_rows[awaited], 0, 0)
            if end < seat.edited_until or chunk.mask is not None or chunk.drafts or seat.rule.num_logprobs is not None:
                if awaited is not None and seat.rule.bad_words:
                    (chunk,) = fill_in([chunk], read_previous())
                self._gather_extras(rows, chunk, seat, listed_tokens)
        if counted:
            self._token_counts().add(np.array(counting_seats, np.int32), np.array(counted, np.int32))
        return rows

    def _uncounted(self, seat: Seat, chunk: Chunk, num_known: int) -> Sequence[int]:
        if seat.num_counted <= num_known:
            return chunk.token_ids[seat.num_counted : num_known]
        num_prompt = chunk.num_prompt_tokens
        self._token_counts().reset(seat.index, chunk.token_ids[: num_prompt * (seat.rule.repetition_penalty != 1)])
        return chunk.token_ids[num_prompt:num_known]

    def _gather_extras(self, rows: _Rows, chunk: Chunk, seat: Seat, listed_tokens: ListedTokens) -> None:
        """The edits and the report of the row just added, and a further row for each of its drafts."""
        first_draft = len(rows.drafts)
        rows.drafts += chunk.drafts
        for count, own in enumerate((chunk, *after_drafts(chunk))):
            if count:
                if seat.penalises:
                    rows.penalised += (len(rows.seats), seat.index, NOT_CARRIED, first_draft, first_draft + count)
                rows.seats.append(seat.index)
                rows.positions.append(own.end)
            if edits := logit_edits(own, listed_tokens, with_penalties=False):
                rows.edits[len(rows.seats) - 1] = edits
            if seat.rule.num_logprobs is not None:
                rows.reported[len(rows.seats) - 1] = own

    def _draw(self, step: QueuedStep, rows: _Rows, start: int, stop: int, logits: Array, carried: Array) -> Array:
        device, seats = self._device, self._seats
        reported = {row: chunk for row, chunk in rows.reported.items() if start <= row < stop}
        raw = self._raw_copy(logits, reported, start) if reported and not self._reports_processed else None
        if edited := [(row - start, edits) for row, edits in rows.edits.items() if start <= row < stop]:
            device.edit_logits(logits, edited)
        if rows.penalised:
            own = np.array(rows.penalised, np.int32).reshape(-1, 5)
            own = own[slice(*own[:, 0].searchsorted([start, stop]))]
            own[:, 0] -= start
            if len(own):
                penalties = Penalties(own, seats.strengths[own[:, 1]], carried, np.array(rows.drafts, np.int32))
                self._token_counts().penalise(logits, penalties)
        indices = np.array(rows.seats[start:stop])
        numbers = seats.numbers[indices]
        numbers[:, 0] = np.arange(stop - start)
        numbers[:, 3] = rows.positions[start:stop]
        token_ids = device.draw(logits, numbers, seats.filters[indices], keep_processed=bool(reported) and raw is None)

        by_count: dict[int, list[tuple[int, int]]] = {}  # So that one request for many logprobs slows no other.
        for copied_row, (row, chunk) in enumerate(reported.items()):
            by_count.setdefault(chunk.rule.num_logprobs or 0, []).append((row, copied_row))
        for count, pairs in by_count.items():
            step_rows, copied_rows = np.array(pairs, np.int32).T
            source = (logits, step_rows - start) if raw is None else (raw, copied_rows)
            own_ids = device.take_rows(token_ids, step_rows - start)
            scores = device.queue_score(*source, own_ids, count, normalise=self._reports_logprobs)
            step.reports.append((step_rows.tolist(), scores))
        return token_ids

    def _raw_copy(self, logits: Array, reported: dict[int, Chunk], start: int) -> Array:
        """Of the reported rows alone. As in vLLM, raw values come after a grammar's mask."""
        copy = self._device.take_rows(logits, np.array(list(reported), np.int32) - start)
        if masked := [(row, mask_edits(one.mask)) for row, one in enumerate(reported.values()) if one.mask is not None]:
            self._device.edit_logits(copy, masked)
        return copy

    def _score_prompt(self, step: QueuedStep, place: int, head: Head, first_row: int) -> None:
        device, chunk = self._device, step.chunks[place]
        token_ids = chunk.token_ids[chunk.scored.start : chunk.scored.stop]
        count = chunk.rule.num_prompt_logprobs or 0
        for start, stop in row_slices(len(token_ids), max(self._max_sequences, MAX_LOGIT_ROWS)):
            logits, rows = head(first_row + start, first_row + stop), np.arange(stop - start, dtype=np.int32)
            own_ids = device.upload_tokens(np.array(token_ids[start:stop], np.int32))
            scores = device.queue_score(logits, rows, own_ids, count, normalise=True)
            step.prompt_reports.append((place, token_ids[start:stop], scores))

    def _token_counts(self) -> TokenCounts:
        if self._counts is None:
            self._counts = self._device.new_token_counts(self._max_sequences, self._vocab_size)
        return self._counts
