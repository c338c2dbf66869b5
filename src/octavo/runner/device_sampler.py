"""`Sampler` for an accelerator: it queues a step's draws and reports, and reads them only when the result is wanted.

All the rows that sample share one read of the head, whatever some of them ask for. Penalties come from counts on the
device, which take in the token in flight without the host. Drafts are added on top for each row, and never counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from octavo.backends.accelerator import NOT_CARRIED, Accelerator, Penalties, QueuedScores, QueuedTokens, TokenCounts
from octavo.backends.base import Array, Carried, Ints, LogitEdits
from octavo.core.engine_args import LogprobsMode
from octavo.core.plan import Chunk, ChunkResult, StepResult, drawn_result
from octavo.runner.batching import Continued, fill_in
from octavo.runner.logit_edits import ListedTokens, logit_edits, mask_edits
from octavo.runner.sampler import MAX_LOGIT_ROWS, Head, as_reports, row_slices
from octavo.runner.seats import Seat, Seats
from octavo.runner.speculation import accept, after_drafts


@dataclass(slots=True)
class QueuedStep:
    """Its rows are each sampling chunk's own, followed by those of its drafts."""

    chunks: Sequence[Chunk]
    first_rows: list[int] | None = None
    """Of each chunk, and then the number of rows. None if each chunk has just one."""
    tokens: QueuedTokens | None = None
    await_pass: Callable[[], None] | None = None
    """If it draws none. Or the host would queue all of a long prompt at once, ahead of any request that comes."""
    reports: list[tuple[list[int], QueuedScores]] = field(default_factory=list)
    """Rows, with their logprobs."""
    prompt_reports: list[tuple[int, Sequence[int], QueuedScores]] = field(default_factory=list)
    """A chunk's place, and some of the tokens that it scores."""
    awaited_rows: Ints | None = None
    """For each of the next step's chunks, the row that draws its token, or `NOT_CARRIED`. `carry_into` finds them."""

    def carry_into(self, chunks: Sequence[Chunk], row_starts: Ints) -> Carried | None:
        """Where the next step's rows find the tokens that they await."""
        first_rows = self.first_rows or range(len(self.chunks))
        listed = [NOT_CARRIED if chunk.awaited is None else first_rows[chunk.awaited] for chunk in chunks]
        self.awaited_rows = places = np.array(listed, np.int32)
        (awaiting,) = (places != NOT_CARRIED).nonzero()
        if not len(awaiting) or self.tokens is None:
            return None
        return Carried(self.tokens.on_device, row_starts[awaiting + 1] - 1, places[awaiting])

    def read(self) -> StepResult:
        """Waits for the device."""
        if self.await_pass:
            self.await_pass()
        token_ids = [] if self.tokens is None else self.tokens.wait().tolist()
        entries: list[ChunkResult | int] = [*token_ids]
        for rows, scores in self.reports:
            for row, report in zip(rows, as_reports([token_ids[row] for row in rows], scores.wait()), strict=True):
                entries[row] = result = drawn_result(token_ids[row])
                result.logprobs = report
        if self.first_rows is not None:
            spans = zip(self.chunks, self.first_rows, self.first_rows[1:], strict=False)
            entries = [
                entries[start] if stop - start == 1 else accept(chunk.drafts, _as_results(entries[start:stop]))
                for chunk, start, stop in spans
            ]
        for place, prompt_token_ids, scores in self.prompt_reports:
            entries[place] = result = _as_results(entries[place : place + 1])[0]
            result.prompt_logprobs = [*result.prompt_logprobs, *as_reports(prompt_token_ids, scores.wait())]
        return StepResult(entries)


def _as_results(entries: Sequence[ChunkResult | int]) -> list[ChunkResult]:
    """A chunk that draws nothing has a result too."""
    return StepResult(entries).chunks or [ChunkResult()]


@dataclass(slots=True)
class _Rows:
    """What a step's rows need, as the host gathers it."""

    table: Ints
    """`Penalties.rows`, for all the rows."""
    positions: Ints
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
        previous = previous or QueuedStep(())
        awaited_rows = previous.awaited_rows
        if awaited_rows is not None and len(sampling) < len(chunks):
            awaited_rows = awaited_rows[[chunk.samples for chunk in chunks]]
        rows = self._gather(sampling, awaited_rows, read_previous)
        num_rows = len(rows.table)
        step = QueuedStep(chunks)
        if not len(chunks) == len(sampling) == num_rows:
            step.first_rows = list(accumulate([chunk.samples + len(chunk.drafts) for chunk in chunks], initial=0))
        if num_rows:
            carried = None if previous.tokens is None else previous.tokens.on_device
            # A full batch and some drafts still take one read of the head.
            slices = row_slices(num_rows, self._max_sequences + MAX_LOGIT_ROWS)
            parts = [self._draw(step, rows, start, stop, head(start, stop), carried) for start, stop in slices]
            step.tokens = self._device.queue_tokens(parts)
        else:
            step.await_pass = self._device.mark_steps()
        for place in [place for place, chunk in enumerate(chunks) if chunk.scored]:
            self._score_prompt(step, place, head, num_rows)
            num_rows += len(chunks[place].scored)
        return step

    def penalise_guesses(self, logits: Array, histories: Sequence[Continued]) -> None:
        """For a drafter's rows. Each history continues a chunk that sampled in the latest step, and has a seat.

        A bias is thus added after the repetition penalty and not before, which can only change a guess.
        """
        seats, listed = self._seats, []
        uncounted: list[int] = []
        for row, history in enumerate(histories):
            if seats.penalises[index := seats.index_of(history.known)]:
                listed.append((row, index, NOT_CARRIED, len(uncounted), len(uncounted) + len(history.more)))
                uncounted += history.more
        if listed:
            rows = np.array(listed, np.int32)
            penalties = Penalties(rows, seats.strengths[rows[:, 1]], None, np.array(uncounted, np.int32))
            self._token_counts().penalise(logits, penalties)

    def _gather(
        self, chunks: Sequence[Chunk], awaited_rows: Ints | None, read_previous: Callable[[], StepResult]
    ) -> _Rows:
        indices, unusual = self._seats.find(chunks)
        rows = _Rows(np.zeros((len(chunks), 5), np.int32), np.array([chunk.end for chunk in chunks], np.int32))
        rows.table[:, 1] = indices
        rows.table[:, 2] = NOT_CARRIED if awaited_rows is None else awaited_rows
        if any(chunks[place].drafts for place in unusual):
            counts = [1 + len(chunk.drafts) for chunk in chunks]
            rows = _Rows(rows.table.repeat(counts, axis=0), rows.positions.repeat(counts))
        rows.table[:, 0] = np.arange(len(rows.table))

        listed_tokens = ListedTokens()
        counting_seats: list[int] = []
        counted: list[int] = []
        for place, seat in unusual.items():
            chunk = chunks[place]
            if self._seats.penalises[seat.index]:
                new = self._uncounted(seat, chunk)
                counting_seats += [seat.index] * len(new)
                counted += new
            seat.num_counted = chunk.end
            if chunk.awaited is not None and chunk.rule.bad_words:
                (chunk,) = fill_in([chunk], read_previous())
            if chunk.end < seat.plain_from or chunk.mask is not None or chunk.drafts:
                _gather_extras(rows, place + len(rows.drafts), chunk, listed_tokens)
        if counted:
            self._token_counts().add(np.array(counting_seats, np.int32), np.array(counted, np.int32))
        return rows

    def _uncounted(self, seat: Seat, chunk: Chunk) -> Sequence[int]:
        """The output that the host knows and the seat has not counted."""
        num_known, num_prompt = chunk.end - (chunk.awaited is not None), chunk.num_prompt_tokens
        if seat.num_counted <= num_known:
            return chunk.token_ids[seat.num_counted : num_known]
        self._token_counts().reset(seat.index, chunk.token_ids[: num_prompt * (seat.rule.repetition_penalty != 1)])
        return chunk.token_ids[num_prompt:num_known]

    def _draw(self, step: QueuedStep, rows: _Rows, start: int, stop: int, logits: Array, carried: Array) -> Array:
        device, seats = self._device, self._seats
        reported = {row: chunk for row, chunk in rows.reported.items() if start <= row < stop}
        raw = self._raw_copy(logits, reported, start) if reported and not self._reports_processed else None
        if edited := [(row - start, edits) for row, edits in rows.edits.items() if start <= row < stop]:
            device.edit_logits(logits, edited)
        indices = rows.table[start:stop, 1]
        if len(penalised := rows.table[start:stop][seats.penalises[indices]]):
            penalised[:, 0] -= start
            penalties = Penalties(penalised, seats.strengths[penalised[:, 1]], carried, np.array(rows.drafts, np.int32))
            self._token_counts().penalise(logits, penalties)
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


def _gather_extras(rows: _Rows, first_row: int, chunk: Chunk, listed_tokens: ListedTokens) -> None:
    """The edits and the reports of a chunk's row and of its drafts' rows."""
    first_draft = len(rows.drafts)
    rows.drafts += chunk.drafts
    for count, own in enumerate((chunk, *after_drafts(chunk))):
        row = first_row + count
        if count:
            rows.table[row, 3:] = first_draft, first_draft + count
            rows.positions[row] = own.end
        if edits := logit_edits(own, listed_tokens, with_penalties=False):
            rows.edits[row] = edits
        if chunk.rule.num_logprobs is not None:
            rows.reported[row] = own
