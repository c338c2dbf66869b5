"""`Sampler` for an accelerator: it queues a step's draws and reports, and reads them only when the result is wanted.

All the rows that sample share one read of the head, whatever some of them ask for. Penalties come from counts on the
device, which take in the token in flight without the host. Drafts are added on top for each row, and never counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from octavo.backends.accelerator import NOT_CARRIED, Accelerator, Penalties, QueuedScores, QueuedTokens, TokenCounts
from octavo.backends.base import Array, Batch, Carried, Ints, LogitEdits
from octavo.core.engine_args import LogprobsMode
from octavo.core.plan import Chunk, ChunkResult, StepResult, as_result, drawn_result
from octavo.runner.batching import Continued, fill_in
from octavo.runner.logit_edits import ListedTokens, logit_edits, mask_edits
from octavo.runner.sampler import MAX_LOGIT_ROWS, Head, as_reports, row_slices
from octavo.runner.seats import Seat, Seats
from octavo.runner.speculation import accept, after_drafts

_NONE: Ints = np.empty(0, np.int32)


@dataclass(slots=True)
class QueuedStep:
    """Its rows are the repeated ones, and then each sampling chunk's own, followed by those of its drafts."""

    chunks: Sequence[Chunk]
    num_repeated: int = 0
    first_rows: Ints | None = None
    """Of each place, and then the number of rows. None if each has just one."""
    seats: Ints = field(default_factory=lambda: _NONE)
    """Of each row."""
    tokens: QueuedTokens | None = None
    await_pass: Callable[[], None] | None = None
    """If it draws none. Or the host would queue all of a long prompt at once, ahead of any request that comes."""
    reports: list[tuple[list[int], QueuedScores]] = field(default_factory=list)
    """Rows, with their logprobs."""
    prompt_reports: list[tuple[int, Sequence[int], QueuedScores]] = field(default_factory=list)
    """A chunk's index, and some of the tokens that it scores."""
    awaited_rows: Ints | None = None
    """For each of the next step's places, the row that draws its token, or `NOT_CARRIED`. `carry_into` finds them."""

    def carry_into(self, chunks: Sequence[Chunk], batch: Batch) -> Carried | None:
        """Where the next step's rows find the tokens that they await."""
        listed = [NOT_CARRIED if chunk.awaited is None else chunk.awaited for chunk in chunks]
        rows, places = batch.row_starts[:-1], batch.repeated.places if batch.repeated else _NONE
        if listed:
            places = np.concatenate([places, np.array(listed, np.int32)])
        if self.first_rows is not None:
            places = np.where(places == NOT_CARRIED, places, self.first_rows[places])
        self.awaited_rows = places
        if NOT_CARRIED in listed:
            (awaiting,) = (places != NOT_CARRIED).nonzero()
            rows, places = rows[awaiting], places[awaiting]
        return Carried(self.tokens.on_device, rows, places) if len(rows) and self.tokens else None

    def drawn(self, batch: Batch) -> Carried | None:
        """For a step without drafts: the row of its own batch that each token was drawn from."""
        if self.tokens is None:
            return None
        places = np.arange(len(self.seats), dtype=np.int32)
        return Carried(self.tokens.on_device, batch.output_rows[: len(places)], places)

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
            first_rows = self.first_rows[self.num_repeated :].tolist()
            entries[self.num_repeated :] = [
                entries[start] if stop - start == 1 else accept(chunk.drafts, _as_results(entries[start:stop]))
                for chunk, start, stop in zip(self.chunks, first_rows, first_rows[1:], strict=False)
            ]
        for index, prompt_token_ids, scores in self.prompt_reports:
            entries[self.num_repeated + index] = result = as_result(entries[self.num_repeated + index])
            result.prompt_logprobs = [*result.prompt_logprobs, *as_reports(prompt_token_ids, scores.wait())]
        return StepResult(entries)


def _as_results(entries: Sequence[ChunkResult | int]) -> list[ChunkResult]:
    """A chunk that draws nothing has a result too."""
    return StepResult(entries).chunks or [ChunkResult()]


@dataclass(slots=True)
class _Rows:
    """What a step's rows need, as the host gathers it."""

    table: Ints
    """`Penalties.rows`, for all the rows. The first column is filled in with each read of the head."""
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
        self,
        chunks: Sequence[Chunk],
        batch: Batch,
        head: Head,
        previous: QueuedStep | None,
        read_previous: Callable[[], StepResult],
    ) -> QueuedStep:
        """It reads the previous step only for a bad word, which the host matches against the token in flight."""
        previous = previous or QueuedStep(())
        step = QueuedStep(chunks, len(batch.row_starts) - 1 - len(chunks))
        counts = [chunk.samples + len(chunk.drafts) for chunk in chunks]
        if counts.count(1) < len(counts):
            step.first_rows = np.cumsum([0, *[1] * step.num_repeated, *counts], dtype=np.int32)
        num_rows = step.num_repeated + sum(counts)
        rows = self._gather(step, batch.positions.take(batch.output_rows[:num_rows]) + 1, previous, read_previous)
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
            if seats.penalises[index := seats.index_of(history)]:
                first = len(uncounted)
                uncounted += history[seats.num_counted[index] :]
                listed.append((row, index, NOT_CARRIED, first, len(uncounted)))
        if listed:
            rows = np.array(listed, np.int32)
            penalties = Penalties(rows, seats.strengths[rows[:, 1]], None, np.array(uncounted, np.int32))
            self._token_counts().penalise(logits, penalties)

    def _gather(
        self, step: QueuedStep, positions: Ints, previous: QueuedStep, read_previous: Callable[[], StepResult]
    ) -> _Rows:
        seats, first, awaited = self._seats, step.num_repeated, previous.awaited_rows
        chunks = [chunk for chunk in step.chunks if chunk.samples]
        indices, own_seats = seats.find(_NONE if awaited is None else previous.seats.take(awaited[:first]), chunks)
        all_counted = seats.num_counted.take(indices[first:]).tolist()
        rows = _Rows(np.zeros((len(positions), 5), np.int32), positions)
        if step.first_rows is None:
            step.seats = indices
            seats.num_counted.put(indices, positions)
            rows.table[:, 2] = NOT_CARRIED if awaited is None else awaited
        else:
            counts = np.diff(step.first_rows)
            step.seats = indices.repeat(counts[counts > 0])
            seats.num_counted[indices] = positions[step.first_rows[:-1][counts > 0]]
            rows.table[:, 2] = NOT_CARRIED if awaited is None else awaited.repeat(counts)
        rows.table[:, 1] = step.seats

        listed_tokens = ListedTokens()
        counting_seats: list[int] = []
        counted: list[int] = []
        for place, (chunk, seat, num_counted) in enumerate(zip(chunks, own_seats, all_counted, strict=True), first):
            if num_counted != chunk.end - (chunk.awaited is not None) and seats.penalises[seat.index]:
                new = self._uncounted(seat, num_counted, chunk)
                counting_seats += [seat.index] * len(new)
                counted += new
            if chunk.end < seat.plain_from or chunk.mask is not None or chunk.drafts:
                if chunk.awaited is not None and chunk.rule.bad_words:
                    chunk = fill_in(chunk, read_previous())
                _gather_extras(rows, place + len(rows.drafts), chunk, listed_tokens)
        if counted:
            self._token_counts().add(np.array(counting_seats, np.int32), np.array(counted, np.int32))
        return rows

    def _uncounted(self, seat: Seat, num_counted: int, chunk: Chunk) -> Sequence[int]:
        """The output that the host knows and the seat has not counted."""
        num_known, num_prompt = chunk.end - (chunk.awaited is not None), chunk.num_prompt_tokens
        if num_counted <= num_known:
            return chunk.token_ids[num_counted:num_known]
        self._token_counts().reset(seat.index, chunk.token_ids[: num_prompt * (seat.rule.repetition_penalty != 1)])
        return chunk.token_ids[num_prompt:num_known]

    def _draw(self, step: QueuedStep, rows: _Rows, start: int, stop: int, logits: Array, carried: Array) -> Array:
        device, seats = self._device, self._seats
        reported = {row: chunk for row, chunk in rows.reported.items() if start <= row < stop}
        raw = self._raw_copy(logits, reported, start) if reported and not self._reports_processed else None
        if edited := [(row - start, edits) for row, edits in rows.edits.items() if start <= row < stop]:
            device.edit_logits(logits, edited)
        # `take` and `compress` cost a fraction of what indexing with an array does.
        indices, table = step.seats[start:stop], rows.table[start:stop]
        numbers = seats.numbers.take(indices, 0)
        numbers[:, 0] = table[:, 0] = np.arange(stop - start, dtype=np.int32)
        numbers[:, 3] = rows.positions[start:stop]
        if len(penalised := table.compress(seats.penalises.take(indices), 0)):
            strengths, drafts = seats.strengths.take(penalised[:, 1], 0), np.array(rows.drafts, np.int32)
            self._token_counts().penalise(logits, Penalties(penalised, strengths, carried, drafts))
        keep_processed = bool(reported) and raw is None
        token_ids = device.draw(logits, numbers, seats.filters.take(indices, 0), keep_processed=keep_processed)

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
        if edits := logit_edits(own, listed_tokens, with_penalties=False):
            rows.edits[row] = edits
        if chunk.rule.num_logprobs is not None:
            rows.reported[row] = own
