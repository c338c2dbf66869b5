"""The promises of the portable back end that the tiny models are too small or too tame to test."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.portable.backend import PortableBackend
from octavo.core.cache_layout import CacheGroup, CacheLayout, StatePlace

LIBRARIES = ["numpy", "torch"]


@pytest.fixture(params=LIBRARIES)
def ops(request):
    return PortableBackend(exact=False, library=request.param)


def one_state(page_bytes, num_blocks, offset_bytes=0):
    return CacheLayout((CacheGroup(3),), (StatePlace(0, offset_bytes),), page_bytes, num_blocks)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_wide_products_do_not_depend_on_the_batch_or_on_threads(ops, dtype):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((9, 577), np.float32)
    gate, up = (generator.standard_normal((2, 2503, 577), np.float32) / 24).astype(dtype)
    matrix, weight = ops.load_gated_matrix(gate, up), ops.load_vector(np.ones(2503, np.float32))

    def run(rows):
        return ops.to_host(ops.rms_norm(ops.gated_linear(ops.from_host(rows), matrix), weight, 0.0))

    together, threads = run(x), torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        np.testing.assert_array_equal(np.concatenate([run(x[:1]), run(x[1:4]), run(x[4:])]), together)
    finally:
        torch.set_num_threads(threads)
    gates, ups = (x @ half.astype(np.float64).T for half in (gate, up))
    expected = gates / (1 + np.exp(-gates)) * ups
    np.testing.assert_allclose(together, expected / np.sqrt((expected**2).mean(1, keepdims=True)), atol=1e-4)


def test_the_cache_saturates_and_only_written_slots_matter(ops):
    cache = ops.allocate_cache(one_state(128, 4, offset_bytes=64))
    halves = cache.pool.view(np.float16)
    halves[:] = np.nan
    layer = AttentionLayer(0, 1, 1, 2, 1.0, ops.load_rope(np.zeros(1, np.float32), 1.0))
    qkv = np.array([[0, 0, 1, 1, value, 4.0] for value in (1e9, -1e9, 6, 6)], np.float32)
    rows = np.arange(4, dtype=np.int32)
    batch = Batch(rows, rows, np.array([0, 4], np.int32), np.array([[[3, 1, -7]]], np.int32), rows)
    result = ops.to_host(ops.attention(ops.from_host(qkv), layer, cache, ops.upload(batch)))
    assert result.tolist() == [[65504, 4], [0, 4], [2, 4], [3, 4]]
    written = np.flatnonzero(~np.isnan(halves)) * 2
    assert written.tolist() == [*range(128 + 64, 128 + 64 + 8, 2), *range(384 + 64, 384 + 64 + 24, 2)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_cache_is_reserved_but_not_touched(ops):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident_bytes()
    cache = ops.allocate_cache(one_state(2**20, 1024))
    assert cache.pool.shape == (2**30,)
    assert resident_bytes() - before < 2**24


def test_running_on_numpy_imports_no_torch(tiny_model):
    script = (
        "import sys; from tests.support.runner_rig import Rig;"
        f"Rig({str(tiny_model('llama'))!r}).score([1, 2, 3], count=1);"
        "print(sorted({'torch', 'transformers', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True) == "[]\n"
