"""Cuts a tower's work into pieces of bounded arithmetic, with a pause after each.

Every op gives a row the same bits whatever other rows come with it, so the cuts change no result. Arithmetic is counted
for the whole model, so all tensor ranks cut at the same places.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo.backends.base import DeviceBatch, EncoderAttention
from octavo.models.ops import Ops, Rows
from octavo.models.towers.base import Pausing


class Run(NamedTuple):
    """Consecutive rows, out of `total`."""

    start: int
    stop: int
    total: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total

    def of(self, ops: Ops, x: Rows) -> Rows:
        return x if self.is_whole else ops.slice_rows(x, self.start, self.stop)


class Sight(NamedTuple):
    """What attention looks at."""

    batch: DeviceBatch
    num_rows: int
    num_keys: int
    """That a query sees, at most."""


@dataclass(frozen=True)
class Pieces:
    ops: Ops
    max_flops: float

    def by_rows(self, total: int, row_flops: float, work: Callable[[Run], Rows]) -> Pausing:
        """The results of `work` on runs of even length, one below the other."""
        count = math.ceil(total / max(self.max_flops // row_flops, 1))
        result = None
        for index in range(count):
            run = Run(total * index // count, total * (index + 1) // count, total)
            if run.is_whole:
                result = work(run)
            elif result is None:
                result = self.ops.pad_rows(work(run), total)
            else:
                result = self.ops.put_rows(result, run.start, work(run))
            yield (run.stop - run.start) * row_flops
        assert result is not None
        return result

    def attend(self, qkv: Rows, layer: EncoderAttention, sight: Sight, pair_flops: int) -> Pausing:
        """Takes a few heads at a time, or else some of one head's queries. `pair_flops` are for every rank's heads."""
        ops, heads, dim = self.ops, layer.num_heads, layer.head_dim
        query_flops = sight.num_keys * pair_flops / heads

        def attend_heads(some: Rows, count: int) -> Pausing:
            def work(run: Run) -> Rows:
                queries = None if run.is_whole else range(run.start, run.stop)
                part = replace(layer, num_heads=count, num_kv_heads=count, queries=queries)
                return ops.encoder_attention(some, part, sight.batch)

            return self.by_rows(sight.num_rows, count * query_flops, work)

        if (at_once := max(int(self.max_flops // (sight.num_rows * query_flops)), 1)) >= heads:
            return (yield from attend_heads(qkv, heads))
        results = []
        for first in range(0, heads, at_once):
            count = min(at_once, heads - first)
            starts = [(part * heads + first) * dim for part in range(3)]
            some = ops.join_columns([ops.slice_columns(qkv, start, start + count * dim) for start in starts])
            results.append((yield from attend_heads(some, count)))
        return ops.join_columns(results)
