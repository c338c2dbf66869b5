import functools
from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.base import StepLimits
from octavo.backends.cache_formats import FLOAT16
from octavo.backends.portable.backend import PortableBackend
from tests.support.attention_rig import Context, Shape

SHAPES = [
    Shape(6, 2, 64, 32),
    Shape(2, 2, 10, 7, norms=True),
    Shape(13, 1, 22, 1, window=5, lengths=(40, 3)),
    Shape(3, 1, 80, 100, window=270, lengths=(530,)),
    Shape(1, 1, 2, 16, window=1, lengths=(260,)),
]


@functools.cache
def portable_result(shape):
    return Context(PortableBackend(exact=True), shape).run([1000])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_portable_op_with_the_same_bits_in_any_chunks(make_backend, shape, exact):
    whole = Context(make_backend(exact, threads=1), shape).run([1000])
    np.testing.assert_allclose(whole, portable_result(shape), rtol=0, atol=2e-5 if exact else 1e-3)
    for chunk_sizes in ([1], [2, 17, 5, 64]):
        np.testing.assert_array_equal(Context(make_backend(exact), shape).run(chunk_sizes), whole)


def step_after_common_prefixes(backend, shape, shares_blocks):
    """Neighbours have three, two, one or no whole segments in common, and the step gives each up to three tokens."""
    lengths, common = (800, 795, 785, 800, 540, 300, 790, 300, 270, 262), (0, 780, 780, 780, 530, 280, 0, 200, 260, 256)
    context = Context(backend, replace(shape, lengths=lengths))
    for sequence, tokens in enumerate(common):
        context.qkv[sequence][:tokens] = context.qkv[sequence - 1][:tokens]
        blocks = tokens // shape.block_size * shares_blocks
        context.tables[sequence, :blocks] = context.tables[sequence - 1, :blocks]
    last = {sequence: range(length - 1 - sequence % 3, length) for sequence, length in enumerate(lengths)}
    for spans in ({sequence: range(span.start) for sequence, span in last.items()}, last):
        qkv = backend.from_host(np.concatenate([context.qkv[sequence][span] for sequence, span in spans.items()]))
        rows = backend.to_host(context.forward(qkv, backend.upload(context.batch(spans))))
    return rows


@functools.cache
def portable_step(shape):
    return step_after_common_prefixes(PortableBackend(exact=True), shape, shares_blocks=False)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", [Shape(6, 2, 16, 16), Shape(1, 1, 10, 7), Shape(2, 1, 8, 100, window=790)])
def test_sequences_that_share_blocks_get_what_they_would_alone(make_backend, shape, exact):
    alone = step_after_common_prefixes(make_backend(exact), shape, shares_blocks=False)
    np.testing.assert_allclose(alone, portable_step(shape), rtol=0, atol=2e-4 if exact else 1e-3)
    for threads in (1, 3):
        shared = step_after_common_prefixes(make_backend(exact, threads=threads), shape, shares_blocks=True)
        np.testing.assert_array_equal(shared, alone)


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
    context = Context(make_backend(cache_dtype=FLOAT16), Shape(1, 1, 34, 4, window=1, lengths=(30,)))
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
