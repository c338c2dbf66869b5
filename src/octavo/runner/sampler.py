"""From a step's final hidden rows to its tokens and logprobs."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from octavo.backends.base import Array, Backend, Draw, Scores
from octavo.core.engine_args import LogprobsMode
from octavo.core.plan import Chunk, ChunkResult, TokenLogprobs, drawn_result
from octavo.runner.logit_edits import ListedTokens, logit_edits, mask_edits

MAX_LOGIT_ROWS = 64
"""Logits are made for this many rows at a time: a whole prompt's would take gigabytes with a large vocabulary."""

Head: TypeAlias = Callable[[int, int], Array]
"""Makes the logits of a run of a step's outputs, which are in the order that `build_batch` gives them."""


class Sampler:
    def __init__(self, backend: Backend, mode: LogprobsMode) -> None:
        self._backend = backend
        self._reports_processed = mode.startswith("processed")
        self._reports_logprobs = mode.endswith("logprobs")

    def __call__(self, chunks: Sequence[Chunk], head: Head) -> list[ChunkResult]:
        sampling = [chunk for chunk in chunks if chunk.samples]
        sampled: list[ChunkResult] = []
        for start, stop in row_slices(len(sampling)):
            sampled += self._sample(sampling[start:stop], head(start, stop))
        if len(sampling) == len(chunks):
            results = sampled
        else:
            remaining = iter(sampled)
            results = [next(remaining) if chunk.samples else ChunkResult() for chunk in chunks]
        row = len(sampling)
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.scored:
                result.prompt_logprobs = self._score_prompt(chunk, head, row)
                row += len(chunk.scored)
        return results

    def _sample(self, chunks: Sequence[Chunk], logits: Array) -> list[ChunkResult]:
        draws = []
        listed_tokens = ListedTokens()
        rows_by_count: dict[int, list[int]] = {}  # So that one request for many logprobs slows no other.
        for row, chunk in enumerate(chunks):
            draws.append(draw_for(row, chunk, listed_tokens))
            if chunk.rule.num_logprobs is not None:
                rows_by_count.setdefault(chunk.rule.num_logprobs, []).append(row)

        keep_processed = bool(rows_by_count) and self._reports_processed
        reported = self._raw_copy(chunks, logits) if rows_by_count and not keep_processed else logits
        token_ids = self._backend.sample(logits, draws, keep_processed=keep_processed).tolist()
        results = [drawn_result(token_id) for token_id in token_ids]
        for count, rows in rows_by_count.items():
            own_ids = [max(token_ids[row], 0) for row in rows]
            reports = self._report(reported, rows, own_ids, count, self._reports_logprobs)
            for row, report in zip(rows, reports, strict=True):
                results[row].logprobs = report
        return results

    def _raw_copy(self, chunks: Sequence[Chunk], logits: Array) -> Array:
        """As in vLLM, raw values come after a grammar's mask. A greedy draw that keeps its edits applies that."""
        copy = self._backend.copy(logits)
        masked = [
            Draw(row, 0, 0, 1, 0, 0, 0, mask_edits(chunk.mask))
            for row, chunk in enumerate(chunks)
            if chunk.mask is not None and chunk.rule.num_logprobs is not None
        ]
        if masked:
            self._backend.sample(copy, masked, keep_processed=True)
        return copy

    def _score_prompt(self, chunk: Chunk, head: Head, first_row: int) -> list[TokenLogprobs]:
        token_ids = chunk.token_ids[chunk.scored.start : chunk.scored.stop]
        count = chunk.rule.num_prompt_logprobs or 0
        reports: list[TokenLogprobs] = []
        for start, stop in row_slices(len(token_ids)):
            logits = head(first_row + start, first_row + stop)
            reports += self._report(logits, range(stop - start), token_ids[start:stop], count, normalise=True)
        return reports

    def _report(
        self, logits: Array, rows: Sequence[int], token_ids: Sequence[int], count: int, normalise: bool
    ) -> list[TokenLogprobs]:
        scores = self._backend.score(
            logits, np.array(rows, np.int32), np.array(token_ids, np.int32), count, normalise=normalise
        )
        return as_reports(token_ids, scores)


def as_reports(token_ids: Sequence[int], scores: Scores) -> list[TokenLogprobs]:
    columns = (scores.values, scores.token_ranks, scores.top_token_ids, scores.top_values)
    return list(map(TokenLogprobs, token_ids, *(column.tolist() for column in columns)))


def draw_for(row: int, chunk: Chunk, listed_tokens: ListedTokens | None = None) -> Draw:
    rule = chunk.rule
    edits = logit_edits(chunk, listed_tokens)
    return Draw(row, rule.temperature, rule.top_k, rule.top_p, rule.min_p, rule.seed, chunk.end, edits)


def row_slices(num_rows: int, most: int = MAX_LOGIT_ROWS) -> Iterator[tuple[int, int]]:
    for start in range(0, num_rows, most):
        yield start, min(start + most, num_rows)
