"""The large models at their real configs, with no weight allocated."""

import functools
import json
from typing import NamedTuple

import numpy as np
import pytest

from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.memory import blocks_for_context
from octavo.loading import model_spec
from octavo.loading.draft_specs import open_spec
from tests.support.published_models import PUBLISHED

FLOAT16 = np.dtype(np.float16)
TYPE_NAMES = {
    "I64": "int64",
    "F32": "float32",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
}


class Figures(NamedTuple):
    """The first three are published with the checkpoint. The last two follow from its architecture."""

    tensors: int
    stored_bytes: int
    mtp_bytes: int
    context: int
    cache_bytes_per_token: int


FIGURES = {
    "DeepSeek-R1-Distill-Qwen-14B": Figures(579, 29_540_067_328, 0, 131_072, 196_608),
    "Qwen1.5-MoE-A2.7B-Chat": Figures(4_659, 28_631_568_384, 0, 32_768, 196_608),
    "DeepSeek-R1": Figures(91_991, 688_574_839_360, 15_424_227_552, 163_840, 70_272),
    "DeepSeek-V3.2": Figures(92_425, 689_471_107_200, 15_438_725_568, 163_840, 85_888),
    "DeepSeek-V4-Flash": Figures(69_187, 159_609_485_896, 3_593_787_756, 1_048_576, 6_880),
}
each_model = pytest.mark.parametrize("name", PUBLISHED)


class Accepted(Exception):
    """Raised in place of loading the weights."""


@pytest.fixture
def open_model(tmp_path):
    def open_model(name, spec_method=None, **changes):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name][0] | changes))
        return open_spec(EngineArgs(str(tmp_path), spec_method=spec_method, speculation=bool(spec_method)))

    return open_model


@pytest.fixture
def write_shards(tmp_path, monkeypatch):
    """Writes files with true headers and a hole in place of the data, and stops any load once they are checked."""

    def accept(*_):
        raise Accepted

    def write_shards(tensors, per_shard=601):  # An odd count parts some weights from their scales.
        names, weight_map = list(tensors), {}
        for start in range(0, len(names), per_shard):
            shard, header, size = f"model-{start}.safetensors", {}, 0
            for name in names[start : start + per_shard]:
                tensor, weight_map[name] = tensors[name], shard
                header[name] = tensor._asdict() | {"data_offsets": [size, size := size + tensor.num_bytes]}
            text = json.dumps(header).encode()
            with (tmp_path / shard).open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                file.truncate(file.tell() + size)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    monkeypatch.setattr(model_spec, "Loader", accept)
    yield write_shards
    for path in tmp_path.glob("*.safetensors"):  # They take no space, but a copy of the folder would.
        path.unlink()


class UnusedBackend:
    cache_dtype = FLOAT16


def total_bytes(tensors):
    return sum(tensor.num_bytes for tensor in tensors.values())


@each_model
def test_the_lists_add_up_to_the_published_totals(name):
    own, mtp = PUBLISHED[name][1]()
    assert (len(own | mtp), total_bytes(own | mtp), total_bytes(mtp)) == FIGURES[name][:3]


@each_model
def test_the_model_asks_for_exactly_the_published_tensors(name, open_model):
    own, _ = PUBLISHED[name][1]()
    type_name = functools.cache(str)
    asked = {(key, type_name(t.dtype), t.shape) for key, t in open_model(name).inventory(FLOAT16).tensors.items()}
    listed = {(key, TYPE_NAMES[t.dtype], t.shape) for key, t in own.items()}
    assert (sorted(asked - listed)[:5], sorted(listed - asked)[:5]) == ([], [])


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "DeepSeek-V4-Flash"])
def test_speculation_asks_for_the_published_mtp_tensors(name, open_model):
    """All but V3's copies of the embedding and the head."""
    _, mtp = PUBLISHED[name][1]()
    tensors = open_model(name, "mtp").inventory(FLOAT16).tensors
    asked = {(key, t.dtype.name, t.shape) for key, t in tensors.items() if key.startswith(("mtp.", "model.layers.61."))}
    copies = ("embed_tokens.weight", "shared_head.head.weight")
    assert asked == {(key, TYPE_NAMES[t.dtype], t.shape) for key, t in mtp.items() if not key.endswith(copies)}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.full) if n in ("DeepSeek-R1", "DeepSeek-V3.2") else n for n in PUBLISHED],
)
def test_the_published_headers_are_accepted(name, open_model, write_shards):
    own, mtp = PUBLISHED[name][1]()
    write_shards(own | mtp)
    with pytest.raises(Accepted):
        open_model(name).load(UnusedBackend())


@pytest.mark.full
def test_only_the_declared_mtp_layer_is_skipped(open_model, write_shards):
    own, mtp = PUBLISHED["DeepSeek-R1"][1]()
    write_shards(own | mtp)
    with pytest.raises(StartupError, match=rf"no use for .*'model\.layers\.61\..* and {len(mtp) - 1} more"):
        open_model("DeepSeek-R1", num_nextn_predict_layers=0).load(UnusedBackend())


@each_model
def test_weights_stay_packed_and_the_cache_stays_compressed(name, open_model):
    figures, model = FIGURES[name], open_model(name).describe(FLOAT16)
    # FP8 costs the most beyond its stored size: each row gets its own copy of its blocks' scales.
    assert 1 <= model.weight_bytes / (figures.stored_bytes - figures.mtp_bytes) <= 1.04
    assert model.max_context == figures.context
    widest = {"DeepSeek-V4-Flash": 64 * 512 + 8 * 1024, "DeepSeek-R1": 128 * (512 + 128)}
    assert name not in widest or model.activation_bytes == 16 * widest[name]
    history = [state for state in model.states if state.window is None]
    assert sum(state.entry_bytes / state.tokens_per_entry for state in history) == figures.cache_bytes_per_token
    recent_bytes = sum(state.entry_bytes * state.window for state in model.states if state.window)
    assert recent_bytes == pytest.approx(18e6 if name == "DeepSeek-V4-Flash" else 0, rel=0.05)

    layout = lay_out_cache(model.states, block_size=32)
    pool_bytes = blocks_for_context(layout, figures.context, chunk=256) * layout.page_bytes
    # V4's history fills its pages. The rest is its windows, over a chunk.
    slack = 1.02 if name == "DeepSeek-V4-Flash" else 1
    assert 1 <= pool_bytes / (figures.context * figures.cache_bytes_per_token) <= slack
