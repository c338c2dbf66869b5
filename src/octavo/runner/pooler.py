"""Runs a pooling model's steps: the hidden rows are pooled, go through the head, and are cut and activated.

The first or last row is a mean of one. Means and the head are computed on the device, so a text costs one row of
traffic. What is left is done on the host a row at a time, which keeps its bits whatever the batch.

An output that is not finite is NaN throughout its row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from octavo.backends.base import Array, Backend, Batch, Floats, RowRun
from octavo.core.adapter import Adapter
from octavo.core.plan import Chunk, ChunkResult, StepPlan, StepResult
from octavo.core.pooling import PoolingInfo, PoolingOrder, PoolingRule, PoolingType
from octavo.runner.adapter_heads import AdapterHeads
from octavo.runner.adapter_slots import AdapterSlots
from octavo.runner.batching import build_batch

Head: TypeAlias = Callable[[Array, Array | None], Array]
"""Takes rows, and their adapter slots."""
_Part: TypeAlias = tuple[Chunk, PoolingOrder, range, ChunkResult]
"""A chunk that has rows to pool, and their places among the batch's outputs."""


class Pooler:
    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Batch], Array],
        head: Head | None,
        adapters: AdapterSlots | None,
        adapter_heads: AdapterHeads,
    ) -> None:
        self._backend = backend
        self._forward = forward
        self._head = head
        self._adapters = adapters
        self._adapter_heads = adapter_heads

    def __call__(self, chunks: Sequence[Chunk]) -> StepResult:
        results = []
        per_token: list[_Part] = []
        per_text: list[_Part] = []
        num_outputs = 0
        for chunk in chunks:
            results.append(result := ChunkResult())
            if (order := chunk.pooling) and order.positions:
                rows = range(num_outputs, num_outputs := num_outputs + len(order.positions))
                (per_token if order.rule.pooling_type == "ALL" else per_text).append((chunk, order, rows, result))
        batch = build_batch(chunks)
        if self._adapters:
            batch = self._adapters.prepare(chunks, batch)
        hidden = self._forward(batch)
        if per_text:
            self._pool_texts(hidden, per_text, batch)
        if per_token:
            self._pool_tokens(hidden, per_token, batch)
        return StepResult(results)

    def _pool_texts(self, hidden: Array, parts: Sequence[_Part], batch: Batch) -> None:
        runs = []
        unfinished = []
        for part in parts:
            chunk, order, rows, _ = part
            rule = order.rule
            pooled = rule.positions(chunk.num_prompt_tokens)
            if order.positions.stop < pooled.stop:  # Later chunks go on with the sum.
                runs.append(RowRun(rows.start, rows.stop))
                continue
            is_plain = not self._head and rule.dimensions is None and rule.activation in ("identity", "normalise")
            runs.append(RowRun(rows.start, rows.stop, len(pooled), is_plain and rule.activation == "normalise"))
            if not is_plain:
                unfinished.append(part)
        means = self._backend.mean_rows(hidden, runs, _sums_so_far(parts))
        for index, (*_, result) in enumerate(parts):
            result.pooled = means[index]
        if unfinished:
            outputs = np.array([result.pooled for *_, result in unfinished])
            if self._head:
                places = [rows.start for _, _, rows, _ in unfinished]
                adapters = [chunk.adapter for chunk, *_ in unfinished]
                outputs = self._apply_head(self._backend.from_host(outputs), batch, places, adapters)
            for (_, order, _, result), row in zip(unfinished, outputs, strict=True):
                result.pooled = _finish(row, order.rule)

    def _pool_tokens(self, hidden: Array, parts: Sequence[_Part], batch: Batch) -> None:
        first, stop = parts[0][2].start, parts[-1][2].stop
        x = self._backend.slice_rows(hidden, first, stop)
        adapters: list[Adapter | None] = [None] * (stop - first)
        for chunk, _, rows, _ in parts:
            adapters[rows.start - first : rows.stop - first] = [chunk.adapter] * len(rows)
        outputs = self._apply_head(x, batch, range(first, stop), adapters) if self._head else self._backend.to_host(x)
        for _, order, rows, result in parts:
            result.pooled = np.array([_finish(outputs[row - first], order.rule) for row in rows])

    def _apply_head(self, x: Array, batch: Batch, places: Sequence[int], adapters: Sequence[Adapter | None]) -> Floats:
        """Each row of `x` has a place among the batch's outputs, and an adapter that may bring a head of its own."""
        assert self._head is not None
        outputs = self._backend.to_host(self._head(x, self._slots(batch, places)))
        if heads := {adapter.digest: adapter.head for adapter in adapters if adapter and adapter.head}:
            outputs, inputs = outputs.copy(), self._backend.to_host(x).copy()
            for digest, tensors in heads.items():
                rows = [row for row, adapter in enumerate(adapters) if adapter and adapter.digest == digest]
                slots = self._slots(batch, [places[row] for row in rows])
                outputs[rows] = self._adapter_heads(inputs[rows], slots, tensors)
        return outputs

    def _slots(self, batch: Batch, outputs: Sequence[int]) -> Array | None:
        if (slots := batch.adapter_slots) is None:
            return None
        return self._backend.from_host(slots[batch.output_rows[list(outputs)], None].astype(np.float32))


def _sums_so_far(parts: Sequence[_Part]) -> Floats | None:
    sums = None
    for index, (_, order, _, _) in enumerate(parts):
        if order.sum_so_far is not None:
            sums = np.zeros((len(parts), len(order.sum_so_far)), np.float32) if sums is None else sums
            sums[index] = order.sum_so_far
    return sums


def _finish(row: Floats, rule: PoolingRule) -> Floats:
    values = row[: rule.dimensions].astype(np.float64)
    if not math.isfinite(length := math.sqrt(np.add.reduce(values * values))):
        values[:] = np.nan
    elif rule.activation == "normalise":
        values /= max(length, 1e-12)
    elif rule.activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    elif rule.activation == "softmax":
        values = np.exp(values - values.max())
        values /= values.sum()
    return values.astype(np.float32)


def pooling_profile(plans: Iterator[StepPlan], model: PoolingInfo) -> Iterator[StepPlan]:
    """A generator's profiling steps, with the costliest ways to pool in place of sampling."""
    per_token = any(task.startswith("token_") for task in model.tasks)
    kinds: tuple[PoolingType, ...] = ("MEAN", "ALL") if per_token else ("MEAN",)
    for plan in plans:
        for kind in kinds:
            chunks = []
            for chunk in plan.chunks:
                start, end = (0, chunk.end - chunk.start) if model.is_encoder else (chunk.start, chunk.end)
                order = PoolingOrder(PoolingRule(kind), range(start, end))
                chunks.append(replace(chunk, start=start, end=end, num_prompt_tokens=end, samples=False, pooling=order))
            yield StepPlan(chunks)
