"""The gpu back end's latent, sparse and compressed attention, against the portable ops."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo.backends.base import Batch
from octavo.backends.cache_formats import FLOAT16, FLOAT32, FP8, FP8_E5M2, INT8, LatentCoding
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels import indexer, latent_prompts
from octavo.backends.gpu.runtime.batch import BatchShape, send
from octavo.backends.latent import Entries, LatentAttention, Rotation
from octavo.backends.portable.backend import PortableBackend
from octavo.core.cache_layout import LayerState, lay_out_cache
from octavo.models.ops import Ops, Rows
from tests.support.gpu_rig import NARROW, make_gpu, watch_plans
from tests.support.latent_rig import SHAPES, LatentRig, Shape

pytestmark = pytest.mark.full

SHORT = {
    name: replace(shape, lengths=(min(shape.lengths[0], 30), 3), window=shape.window and min(shape.window, 9))
    for name, shape in SHAPES.items()
} | {"sparse": Shape(3, (9, 2), 9, (30, 3), index=(19, 10, 11))}


def both(dtype=torch.float32, cache_dtype=FLOAT32):
    return GpuBackend(make_gpu(dtype), cache_dtype), PortableBackend(exact=True, cache_dtype=cache_dtype)


def spoilt_rig(backend, shape):
    rig = LatentRig(backend, shape)
    if isinstance(backend, GpuBackend):
        rig.cache.pool.fill_(255)  # NaN, as floats of any size
    return rig


def one_sequence(length, rows):
    """The batch of some last rows, in blocks of 16 that run backward."""
    positions, blocks = np.arange(length - rows, length, dtype=np.int32), -(-length // 16)
    tables = np.arange(blocks, dtype=np.int32)[None, None, ::-1]
    return Batch(positions, positions, np.int32([0, rows]), tables, positions[:0])


def cache_with(backend, values, coding=LatentCoding()):  # noqa: B008 (it is frozen)
    length, width = values.shape
    entries, state = Entries(0, width, coding=coding), LayerState(coding.entry_bytes(backend.cache_dtype, width))
    cache = backend.allocate_cache(lay_out_cache([state], 16, -(-length // 16)))
    backend.latent.store([backend.from_host(values)], entries, cache, backend.upload(one_sequence(length, length)))
    return entries, cache


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "tolerance"), [(torch.float32, FLOAT32, 2e-5), (NARROW, FLOAT16, 2e-2)]
)
def test_a_layer_fed_in_chunks(name, dtype, cache_dtype, tolerance):
    def outputs(backend):
        rig, length = spoilt_rig(backend, SHORT[name]), SHORT[name].lengths[0]
        first = rig.step({0: range(5), 1: range(2)})
        rig.step({0: range(5, length - 3)}, read=False)
        return np.vstack([first, rig.step({1: range(2, 3), 0: range(length - 3, length)})])

    got, expected = map(outputs, both(dtype, cache_dtype))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False)


def test_groups_longer_than_a_tile_are_pooled():
    shape = Shape(2, (20,), 20, (45,), window=2, ratio=21, overlap=True)

    def last(backend):
        rig = spoilt_rig(backend, shape)
        rig.step({0: range(44)}, read=False)
        return rig.step({0: range(44, 45)})

    np.testing.assert_allclose(*map(last, both()), rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_long_context_in_one_kv_split_and_in_many(batch_invariant, monkeypatch):
    on_gpu, portable = (
        spoilt_rig(backend, Shape(5, (18, 6), 18, (270,), window=250, sinks=True)) for backend in both()
    )
    gpu, plans = on_gpu.backend.gpu, watch_plans(monkeypatch)
    gpu.batch_invariant = batch_invariant
    for rig in on_gpu, portable:
        rig.step({0: range(269)}, read=False)
    shared, expected = (rig.step({0: range(269, 270)}) for rig in (on_gpu, portable))
    gpu.target = replace(gpu.target, num_units=0)
    alone = on_gpu.step({0: range(269, 270)})
    assert plans == [[3], [1]]
    np.testing.assert_allclose([shared, alone], [expected] * 2, rtol=0, atol=2e-5, equal_nan=False)
    assert np.array_equal(alone, shared) or not batch_invariant


def test_prompts_take_the_expanded_form_beside_decoding(monkeypatch):
    """A new prompt, a decoding row, and a prompt after a cached prefix. The workspace holds two heads."""
    monkeypatch.setattr(latent_prompts, "LEAST_STEP_ROWS", 1)
    monkeypatch.setattr(latent_prompts, "WORKSPACE_VALUES", 18_000)
    heads, latent, rotated, key_dim, value_dim, spans = 3, 24, 8, 18, 14, [range(33), range(5, 6), range(70, 118)]
    tables = np.random.default_rng(0).permutation(24).astype(np.int32).reshape(1, 3, 8)

    def outputs(backend):
        rng, coding = np.random.default_rng(0), LatentCoding(rotated)

        def batch(spans):
            positions = np.concatenate(spans, dtype=np.int32)
            starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
            return backend.upload(Batch(positions, positions, starts, tables, positions[:0]))

        def normal(*shape):
            return rng.standard_normal(shape, np.float32)

        entries = Entries(0, latent + rotated, coding=coding)
        cache = backend.allocate_cache(lay_out_cache([LayerState(coding.entry_bytes(FLOAT32, 32))], 16, 24))
        backend.latent.store(
            [backend.from_host(normal(157, 32))], entries, cache, batch([range(s.stop) for s in spans])
        )
        shapes = (latent, key_dim), (value_dim, latent)
        stacks = [backend.load_stack([backend.load_matrix([normal(*s) / 4]) for _ in range(heads)]) for s in shapes]
        queries = [Rows(backend.from_host(normal(82, heads * dim))) for dim in (key_dim, rotated)]
        ops, layer = Ops(backend), LatentAttention(heads, latent, 0.3, history=entries)
        return backend.to_host(ops.values(ops.attend_absorbed(*queries, *stacks, layer, cache, batch(spans))))

    on_gpu, portable = both()
    launches, launch, plans = [], on_gpu.gpu.launch, watch_plans(monkeypatch)
    on_gpu.gpu.launch = lambda kernel, *args, **options: launches.append(kernel) or launch(kernel, *args, **options)
    np.testing.assert_allclose(outputs(on_gpu), outputs(portable), rtol=0, atol=5e-5, equal_nan=False)
    assert (launches.count(latent_prompts._attend_expanded), plans) == (2, [[1]])


def test_a_bfloat16_model_keeps_its_range():
    rng = np.random.default_rng(0)
    values, queries = (rng.standard_normal(size, np.float32) for size in [(18, 24), (2, 3 * 24)])

    def outputs(backend, factor):
        entries, cache = cache_with(backend, values * factor)
        layer, batch = LatentAttention(3, 16, 0.2, history=entries), backend.upload(one_sequence(18, 2))
        return backend.to_host(backend.latent.attend([backend.from_host(queries / factor)], layer, cache, batch))

    backend, expected = GpuBackend(make_gpu(torch.bfloat16)), outputs(PortableBackend(exact=True), 1)
    for factor in (2.0**20, 2.0**-20):
        np.testing.assert_allclose(outputs(backend, factor) / factor, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("cache_dtype", [FP8, FP8_E5M2, INT8], ids=str)
@pytest.mark.parametrize(
    ("width", "value_dim", "coding"),
    [
        (576, 512, LatentCoding(64)),
        (512, 512, LatentCoding(64, byte_scales=True)),
        (143, 130, LatentCoding(6, byte_scales=True)),
        (150, 21, LatentCoding()),
    ],
)
def test_8_bit_entries_read_back_as_the_portable_ones_do(cache_dtype, width, value_dim, coding):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((18, width)) * np.exp2(np.arange(width) // 64 % 3 - 2.0)).astype(np.float32)
    values[3], values[4, 1] = 0, 30
    queries = rng.standard_normal((2, 3 * width), np.float32)

    def outputs(backend):
        entries, cache = cache_with(backend, values, coding)
        layer, batch = LatentAttention(3, value_dim, 0.1, history=entries), backend.upload(one_sequence(18, 2))
        return backend.to_host(backend.latent.attend([backend.from_host(queries)], layer, cache, batch))

    np.testing.assert_allclose(*map(outputs, both(cache_dtype=cache_dtype)), rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("count", "cache_dtype"), [(1, FLOAT32), (30, FP8), (68, FLOAT32)], ids=str)
def test_selection_among_ties_and_in_chunks_of_rows(count, cache_dtype, monkeypatch):
    """Small integers make every score exact, and many equal. Scans and turns are cut short to reach their ends."""
    monkeypatch.setattr(indexer, "MAX_SCORES", 3 * 128)
    monkeypatch.setattr(indexer, "_SCAN", 32)
    rng = np.random.default_rng(0)
    keys, queries, weights = (rng.integers(-1, 2, size).astype(np.float32) for size in [(70, 5), (4, 15), (4, 3)])
    keys *= 7
    weights[1], weights[2, 0] = -np.abs(weights[1]), np.nan

    def selection(backend):
        entries, cache = cache_with(backend, keys)
        arrays, batch = map(backend.from_host, (queries, weights)), backend.upload(one_sequence(70, 4))
        return backend.to_host(backend.latent.select(*arrays, entries, count, cache, batch))

    assert np.array_equal(*map(selection, both(cache_dtype=cache_dtype)))


@pytest.mark.parametrize("name", ["sparse", "indexed"])
def test_padding_rows_write_nothing_and_stay_finite(name):
    plain, padded = (spoilt_rig(GpuBackend(make_gpu()), SHORT[name]) for _ in range(2))
    backend, from_host = padded.backend, padded.backend.from_host

    def upload(batch):
        shape = replace(BatchShape.of(batch), rows=len(batch.positions) + 2, max_context=1000)
        return shape.view(send(backend.gpu, shape.pack(batch)))

    backend.upload, backend.from_host = upload, lambda rows: from_host(np.pad(rows, [(0, 2), (0, 0)], mode="edge"))
    expected, got = (rig.step({0: range(5)}) for rig in (plain, padded))
    assert np.array_equal(got[:5], expected)
    assert np.isfinite(got).all()
    assert torch.equal(padded.cache.pool, plain.cache.pool)


@pytest.mark.parametrize(("adjacent", "inverse"), [(True, False), (False, False), (True, True)])
def test_rotation_and_slices_of_heads(adjacent, inverse):
    rng = np.random.default_rng(0)
    x, frequencies = rng.standard_normal((3, 5 * 1100), np.float32), rng.random(7, np.float32)

    def turned(backend):
        rotation = Rotation(backend.load_rope(frequencies, 1.2), 1100, 1081, adjacent)
        heads = backend.latent.rotate(
            backend.from_host(x), rotation, backend.upload(one_sequence(150_000, 3)), inverse=inverse
        )
        return backend.to_host(backend.latent.slice_heads(heads, 1100, 1070, 1099))

    np.testing.assert_allclose(*map(turned, both()), rtol=0, atol=1e-5)


def test_layer_norm():
    x = np.random.default_rng(0).standard_normal((5, 37), np.float32) + 3

    def normalised(backend):
        return backend.to_host(backend.layer_norm(backend.from_host(x[2:]), *map(backend.load_vector, x[:2]), 0.1))

    np.testing.assert_allclose(*map(normalised, both()), rtol=0, atol=1e-5)
