"""The `Builder`'s cuts and named tensors, on plain and on packed weights."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo.checkpoint.tensors import Checkpoint
from octavo.core.cache_layout import LayerState
from octavo.core.errors import StartupError
from octavo.models.config_file import Settings
from octavo.models.inventory import Inventory
from octavo.models.loader import Loader
from octavo.models.storage import Conventions, Storage
from tests.support.quantiser import quantise
from tests.support.runner_rig import make_backend

BLOCK = (16, 8)


@pytest.fixture(params=["numpy", "cpu"])
def ops(request):
    backend = make_backend(request.param, exact=True)
    yield backend
    backend.close()


@pytest.fixture
def loader(ops, tmp_path):
    def make(tensors, dtype=None):
        save_file(tensors, tmp_path / "file")
        return Loader(ops, Checkpoint([tmp_path / "file"], str, BLOCK), dtype, lambda count: None)

    return make


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_stack(ops, stacked, weights):
    groups, _, inputs = weights.shape
    x = normal(3, groups, inputs)
    result = ops.to_host(ops.grouped_linear(ops.from_host(x.reshape(3, -1)), stacked.stack))
    np.testing.assert_allclose(result, np.einsum("rgi,goi->rgo", x, weights).reshape(3, -1), atol=1e-4)
    assert len(stacked.matrices) == groups


@pytest.mark.parametrize("kind", [None, "fp8", "fp4"])
@pytest.mark.parametrize("outputs", [32, 24, 7])
def test_grouped_cuts_may_fall_inside_blocks(ops, loader, kind, outputs):
    stored, meant = quantise({"m.weight": normal(3 * outputs, 40)}, lambda module: kind, block=BLOCK)
    check_stack(ops, loader(stored).grouped("m", 3, outputs, 40), meant["m.weight"].reshape(3, outputs, 40))


@pytest.mark.parametrize("kind", [None, "fp8"])
def test_absorbed_keys_are_transposed(ops, loader, kind):
    stored, meant = quantise({"m.weight": normal(3 * 22, 40)}, lambda module: kind, block=BLOCK)
    keys, values = loader(stored).absorbed("m", 3, 10, 12, 40)
    by_head = meant["m.weight"].reshape(3, 22, 40)
    check_stack(ops, keys, by_head[:, :10].transpose(0, 2, 1))
    check_stack(ops, values, by_head[:, 10:])


def test_named_tensors_keep_float32(ops, loader):
    values = normal(4, 6)
    build = loader({"hc": values}, np.dtype(np.float16))
    np.testing.assert_array_equal(build.named_vector("hc", (4, 6)), values.ravel())
    product = ops.linear(ops.from_host(np.eye(6, dtype=np.float32)), build.named_matrix("hc", 4, 6))
    np.testing.assert_array_equal(ops.to_host(product), values.T)


@pytest.mark.parametrize("stray", [-1, 5])
def test_a_table_with_a_stray_id_is_refused(loader, stray):
    with pytest.raises(StartupError, match="'table' holds an id outside 0 to 4"):
        loader({"table": np.int64([[0, 4], [stray, 1]])}).id_table("table", 2, 2, 5)


def test_states():
    inventory = Inventory(Storage(Settings({}), Conventions(), None), np.dtype(np.float16))
    assert [inventory.state(10, None, tokens_per_entry=4), inventory.state(10, 8, float32=True)] == [0, 1]
    assert inventory.states == [LayerState(20, tokens_per_entry=4), LayerState(40, window=8)]
