"""One layer of grouped-query attention on any back end, fed in chunks through scattered blocks."""

import itertools
from dataclasses import dataclass

import numpy as np

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.cache_formats import HeadCoding
from octavo.core.cache_layout import CacheGroup, CacheLayout, StatePlace

NO_BLOCK = 2**30  # reading it faults


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    dim: int
    block_size: int
    window: int | None = None
    norms: bool = False
    lengths: tuple[int, ...] = (275, 1, 18)


class Context:
    """One layer's cache for a few sequences, in scattered blocks of the second of two groups."""

    def __init__(self, backend, shape):
        rng = np.random.default_rng(1)
        self.backend, self.shape = backend, shape
        width = (shape.heads + 2 * shape.kv_heads) * shape.dim
        self.qkv = [rng.standard_normal((length, width), np.float32) for length in shape.lengths]
        norms = [backend.load_vector(rng.uniform(0.5, 2, shape.dim).astype(np.float32)) for _ in range(2 * shape.norms)]
        rope = backend.load_rope(rng.uniform(0, 1, shape.dim // 2).astype(np.float32), 1.1)
        self.layer = AttentionLayer(1, shape.heads, shape.kv_heads, shape.dim, 0.2, rope, shape.window, *norms)
        blocks = -(-max(shape.lengths) // shape.block_size)
        self.tables = rng.permutation(blocks * len(shape.lengths)).reshape(-1, blocks).astype(np.int32)
        entry_bytes = HeadCoding(shape.dim).entry_bytes(backend.cache_dtype, 2 * shape.kv_heads * shape.dim)
        state_bytes = entry_bytes * shape.block_size
        groups, places = (
            (CacheGroup(3), CacheGroup(shape.block_size, shape.window)),
            (StatePlace(0, 0), StatePlace(1, 64)),
        )
        self.cache = backend.allocate_cache(CacheLayout(groups, places, 64 - -state_bytes // 64 * 64, self.tables.size))

    def forward(self, qkv, batch):
        return self.backend.attention(qkv, self.layer, self.cache, batch)

    def batch(self, spans):
        """`spans` maps a sequence to its positions. Blocks out of their reach are missing from the table."""
        size, tables = self.shape.block_size, np.full((2, len(spans), self.tables.shape[1]), NO_BLOCK, np.int32)
        for index, (sequence, span) in enumerate(spans.items()):
            reach = slice(max(0, span[0] + 1 - (self.shape.window or 2**30)) // size, span[-1] // size + 1)
            tables[1, index, reach] = self.tables[sequence, reach]
        positions = np.concatenate([np.array(span, np.int32) for span in spans.values()])
        return Batch(
            positions, positions, np.cumsum([0, *map(len, spans.values())], dtype=np.int32), tables, positions[:0]
        )

    def run(self, chunk_sizes):
        """Feeds all sequences side by side, in chunks of these sizes in turn. Returns all their rows."""
        results, start, sizes = [[] for _ in self.qkv], 0, itertools.cycle(chunk_sizes)
        while start < max(self.shape.lengths):
            end = start + next(sizes)
            spans = {s: range(start, min(end, length)) for s, length in enumerate(self.shape.lengths) if start < length}
            qkv, batch = np.concatenate([self.qkv[s][span] for s, span in spans.items()]), self.batch(spans)
            out = self.backend.to_host(self.forward(self.backend.from_host(qkv), self.backend.upload(batch)))
            for sequence, rows in zip(spans, np.split(out, batch.row_starts[1:-1]), strict=True):
                results[sequence].append(rows)
            start = end
        return np.concatenate([part for parts in results for part in parts])
