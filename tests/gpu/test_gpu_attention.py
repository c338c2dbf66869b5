"""Paged attention and the row kernels, against the portable ops."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.cache_formats import BFLOAT16, FLOAT16, FLOAT32, FP8, FP8_E5M2, INT8, LARGEST
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.portable.backend import PortableBackend
from octavo.core.cache_layout import LayerState, lay_out_cache
from tests.support.attention_rig import Context, Shape
from tests.support.gpu_rig import NARROW, ON_CARD, make_gpu, watch_plans

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # About rows that are masked.
on_a_card = pytest.mark.skipif(not ON_CARD, reason="Only a card is fast enough.")


def on_gpu(shape, cache_dtype=FLOAT32, dtype=torch.float32, *, batch_invariant=False):
    context = Context(GpuBackend(make_gpu(dtype, batch_invariant=batch_invariant), cache_dtype), shape)
    context.cache.pool.fill_(255)  # NaN in every format that has one.
    return context


def on_host(shape, cache_dtype=FLOAT32):
    return Context(PortableBackend(exact=True, cache_dtype=cache_dtype), shape)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 1, 64, 32, lengths=(275, 1, 18)),
        Shape(2, 2, 10, 7, norms=True, lengths=(20, 9)),
        Shape(67, 1, 22, 1, window=5, lengths=(7,)),
        Shape(1, 1, 80, 100, window=20, lengths=(60,)),
        Shape(2, 1, 16, 16, window=150, lengths=(260,)),
    ],
    ids=str,
)
def test_it_matches_the_portable_op_with_the_same_bits_in_any_chunks(shape):
    expected, chunks = on_host(shape).run([1000]), [5, 1, 249, 1, 1, 17]
    whole = on_gpu(shape, batch_invariant=True).run([1000])
    np.testing.assert_allclose(whole, expected, rtol=0, atol=5e-5)
    np.testing.assert_array_equal(on_gpu(shape, batch_invariant=True).run(chunks), whole)
    np.testing.assert_allclose(on_gpu(shape).run(chunks), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("cache_dtype", "dim", "tolerance"),
    [(FLOAT16, 32, 1e-3), (FP8, 32, 1e-4), (FP8_E5M2, 32, 1e-4), (INT8, 24, 1e-4), (INT8, 10, 1e-4)],
    ids=str,
)
def test_narrow_caches(cache_dtype, dim, tolerance):
    shape = Shape(4, 2, dim, 8, norms=True, lengths=(21, 3))
    expected = on_host(shape, cache_dtype).run([1000])
    # A key that differs in its last bit may round to the next code, which moves a few outputs by more.
    assert np.quantile(np.abs(on_gpu(shape, cache_dtype).run([13]) - expected), 0.9) < tolerance
    np.testing.assert_allclose(on_gpu(shape, cache_dtype, NARROW).run([13]), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("cache_dtype", [FLOAT16, FP8, FP8_E5M2], ids=str)
def test_floats_round_to_nearest_even_and_saturate(cache_dtype):
    """With a window of one token, the output is that token's value as the cache holds it."""
    context = on_gpu(Shape(1, 1, 128, 4, window=1, lengths=(8,)), cache_dtype)
    codes = np.arange(128, dtype=np.uint8).view(FP8_E5M2 if cache_dtype == FP8_E5M2 else ml_dtypes.float8_e4m3fn)
    levels = np.nan_to_num(codes.astype(np.float32), nan=1e9, posinf=1e6)
    ties = (levels + np.roll(levels, 1)) / 2
    values = np.stack([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = context.qkv[0][:, -128:] = np.concatenate([values, -values])
    expected = values.clip(-LARGEST[cache_dtype], LARGEST[cache_dtype]).astype(cache_dtype).astype(np.float32)
    np.testing.assert_array_equal(context.run([8]), expected)


def at_llama_shape(gpu, spans):
    """32 and 8 heads of 128. Returns a function that runs the step, its qkv, and each sequence's blocks."""
    ops, counts = GpuBackend(gpu), [-(-span.stop // 32) for span in spans]
    cache = ops.allocate_cache(lay_out_cache([LayerState(2 * 8 * 128 * 2)], 32, sum(counts)))
    blocks = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    tables = np.array([[np.pad(own, (0, max(counts) - len(own))) for own in blocks]], np.int32)
    positions, starts = np.concatenate(spans, dtype=np.int32), np.cumsum([0, *map(len, spans)], dtype=np.int32)
    batch = ops.upload(Batch(positions, positions, starts, tables, positions[:0]))
    qkv = torch.randn(len(positions), 48 * 128, generator=torch.Generator().manual_seed(0)).to(gpu.device, gpu.dtype)
    layer = AttentionLayer(0, 32, 8, 128, 0.25, None)
    pages = cache.pool[: sum(counts) * cache.layout.page_bytes].view(gpu.dtype).view(-1, 8, 2, 32, 128)
    return lambda: ops.attention(qkv, layer, cache, batch), qkv, pages, blocks


@pytest.mark.parametrize("batch_invariant", [False, pytest.param(True, marks=on_a_card)])
def test_a_production_shape_with_long_and_skewed_lengths(batch_invariant, monkeypatch):
    """One long context decodes among short ones, beside a prompt's chunk. The oracle is plain attention in float64."""
    gpu, plans = make_gpu(torch.bfloat16, batch_invariant=batch_invariant), watch_plans(monkeypatch)
    spans = [range(2499, 2500), range(40, 41), range(300, 318)]
    if ON_CARD:
        spans = [range(99_999, 100_000), *(range(end, end + 1) for end in range(0, 6200, 100)), range(5000, 5700)]
    else:
        gpu.target = replace(gpu.target, num_units=8)
    step, qkv, pages, blocks = at_llama_shape(gpu, spans)
    pages.normal_(generator=torch.Generator(gpu.device).manual_seed(1))
    outputs = step().view(-1, 8, 4, 128).split(list(map(len, spans)))
    assert plans[0][0] >= 3 and plans[0][1] == 1
    for span, own, out, rows in zip(spans, blocks, outputs, qkv.split(list(map(len, spans))), strict=True):
        keys, values = pages[own].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, : span.stop].double()
        assert torch.equal(keys[:, span.start :].transpose(0, 1).flatten(1), rows[:, 4096:5120].double())
        scores = torch.einsum("tghd,gkd->tghk", rows[:, :4096].view(-1, 8, 4, 128).double(), keys) * 0.25
        is_later = torch.arange(span.stop) > torch.tensor(span)[:, None]
        weights = scores.masked_fill(is_later[:, None, None].to(gpu.device), -torch.inf).softmax(-1)
        expected = torch.einsum("tghk,gkd->tghd", weights, values)
        assert (out - expected).abs().max() <= 2**-7 * expected.abs().max()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_one_long_context_in_a_full_batch_is_spread_over_the_card(batch_invariant, monkeypatch):
    """Only the plan is made, for an H100's 132 multiprocessors. Its pool is memory that is never touched."""
    gpu, plans = make_gpu(NARROW, batch_invariant=batch_invariant), watch_plans(monkeypatch)
    gpu.target, launch = replace(gpu.target, num_units=132), gpu.launch
    gpu.launch = lambda kernel, *args, **options: "plan" in kernel.__name__ and launch(kernel, *args, **options)
    at_llama_shape(gpu, [range(2000, 2001)] * 63 + [range(99_999, 100_000)])[0]()
    assert plans[0][:63] == [1] * 63 and 8 * plans[0][63] >= 132


def test_a_bfloat16_model_keeps_its_range():
    """Huge queries over tiny keys, then the reverse, and huge values. A float16 cache would clip them."""
    shape = Shape(2, 1, 16, 16, lengths=(6, 5))

    def run(context):
        for qkv, factor in zip(context.qkv, (2.0**20, 2.0**-20), strict=True):
            qkv *= np.repeat(np.float32([factor, factor, 1 / factor, 2.0**20]), 16)
        return context.run([4]) / 2.0**20

    default, expected = on_gpu(shape, None, torch.bfloat16), run(on_host(shape))
    assert default.backend.cache_dtype == BFLOAT16
    np.testing.assert_allclose(run(default), expected, rtol=0, atol=0.04)
    assert np.abs(run(on_gpu(shape, FLOAT16, torch.bfloat16)) - expected).max() > 1


def test_a_sink_takes_its_share_of_the_weight():
    """With keys of zero, a token that sees n positions gives them n / (n + e^sink) of the weight."""
    shape, sinks = Shape(2, 1, 16, 16, lengths=(260,)), np.array([1.5, 6.0], np.float32)
    context = on_gpu(shape)
    ops, context.qkv[0][:, 32:48] = context.backend, 0
    context.layer = replace(context.layer, sinks=ops.load_vector(sinks))
    totals = np.arange(1, 261)[:, None, None] + np.exp(sinks)[:, None]
    expected = (context.qkv[0][:, 48:].cumsum(0)[:, None, :] / totals).reshape(260, 32)
    np.testing.assert_allclose(context.run([258, 1]), expected, rtol=0, atol=1e-5)


def test_decoding_past_the_segments_that_grow():
    """Keys of zero make the output the mean of the values, which the cache is given directly."""
    length, context = 5200, on_gpu(Shape(1, 1, 16, 2600, lengths=(5200,)), batch_invariant=True)
    values = context.qkv[0][:, 32:]
    pages = context.cache.pool.view(2, -1)[:, 64:].view(torch.float32)
    for index, block in enumerate(context.tables[0]):
        own = np.concatenate([np.zeros((2600, 16), np.float32), values[2600 * index :][:2600]])
        pages[block] = context.backend.gpu.tensor(own).flatten()
    ops, context.qkv[0][-1, 16:32] = context.backend, 0
    out = context.forward(ops.from_host(context.qkv[0][-1:]), ops.upload(context.batch({0: range(length - 1, length)})))
    np.testing.assert_allclose(ops.to_host(out)[0], values.mean(0), rtol=0, atol=1e-6)


def test_a_block_more_than_2_to_the_31_values_into_the_pool():
    """Under the interpreter the pool is memory that is never touched."""
    shape = Shape(2, 1, 16, 16, lengths=(20,))
    near, far = (Context(GpuBackend(make_gpu(), FP8), shape) for _ in range(2))
    first = 2**31 // far.cache.layout.page_bytes + 1
    far.cache.pool = far.backend.gpu.empty((first + 2) * far.cache.layout.page_bytes, dtype=torch.uint8)
    far.tables = far.tables + first
    np.testing.assert_array_equal(far.run([20]), near.run([20]))


@pytest.mark.parametrize(("columns", "width"), [(72, 24), (1000, 1000), (10000, 5000)])
def test_rms_norm(columns, width):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((5, columns), np.float32), rng.standard_normal(width, np.float32)
    got, expected = (
        ops.to_host(ops.rms_norm(ops.from_host(x), ops.load_vector(weight), 0.1))
        for ops in (GpuBackend(make_gpu()), PortableBackend(exact=True))
    )
    np.testing.assert_allclose(got, expected, rtol=1e-5 if ON_CARD else 2e-6)
