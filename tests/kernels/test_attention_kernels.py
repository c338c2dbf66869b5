import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from octavo.backends.base import AttentionLayer, Batch, StepLimits
from octavo.backends.portable.backend import PortableBackend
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


SHAPES = [
    Shape(6, 2, 64, 32),
    Shape(2, 2, 10, 7, norms=True),
    Shape(13, 1, 22, 1, window=5, lengths=(40, 3)),
    Shape(3, 1, 80, 100, window=270, lengths=(530,)),
    Shape(1, 1, 2, 16, window=1, lengths=(260,)),
]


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
        state_bytes = 2 * shape.kv_heads * shape.dim * shape.block_size * backend.cache_dtype.itemsize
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


@functools.cache
def portable_result(shape, exact):
    return Context(PortableBackend(exact=exact), shape).run([1000])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_portable_op_with_the_same_bits_in_any_chunks(make_backend, shape, exact):
    whole = Context(make_backend(exact, threads=1), shape).run([1000])
    # A key that differs in its last float32 bit may round to the next float16.
    np.testing.assert_allclose(whole, portable_result(shape, exact), rtol=0, atol=2e-5 if exact else 1e-3)
    for chunk_sizes in ([1], [2, 17, 5, 64]):
        np.testing.assert_array_equal(Context(make_backend(exact), shape).run(chunk_sizes), whole)


@pytest.mark.parametrize("exact", [True, False])
def test_a_nan_reaches_only_the_queries_that_see_it(make_backend, exact):
    shape = Shape(2, 1, 16, 16, window=6, lengths=(40,))
    clean, context = Context(make_backend(exact), shape).run([40]), Context(make_backend(exact), shape)
    context.qkv[0][20, 2 * shape.dim :] = np.nan
    spoiled, sees = context.run([40]), np.isin(np.arange(40), range(20, 26))
    assert np.isnan(spoiled[sees]).all()
    np.testing.assert_array_equal(spoiled[~sees], clean[~sees])


def test_the_float16_cache_rounds_to_nearest_even_and_saturates(make_backend):
    """With a window of one token, the output is that token's value as the cache holds it."""
    context = Context(make_backend(False), Shape(1, 1, 34, 4, window=1, lengths=(30,)))
    values = context.qkv[0][:, -34:]
    values *= 10.0 ** np.linspace(-9, 6, 30)[:, None]
    values[0, :6] = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, np.inf, -65520]
    expected = values.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(context.run([30]), expected)


def test_a_recorded_step_replays_like_eager_ops(make_backend):
    backend = make_backend(False)
    context = Context(backend, replace(SHAPES[0], lengths=(40, 40)))
    table = backend.load_matrix([context.qkv[0]])

    def forward(batch):
        return backend.select_outputs(context.forward(backend.embed(table, batch), batch), batch)

    recorded = backend.capture(forward, StepLimits(50, 2, 40))
    for spans, outputs in [({0: range(30)}, [29, 3]), ({0: range(30, 31), 1: range(40)}, [0, 40]), ({1: range(2)}, [])]:
        batch = replace(context.batch(spans), output_rows=np.array(outputs, np.int32))
        replayed = backend.to_host(recorded(batch))
        assert replayed.shape == (len(outputs), 6 * 64) and np.isfinite(replayed).all()
        np.testing.assert_array_equal(replayed, backend.to_host(forward(backend.upload(batch))))
