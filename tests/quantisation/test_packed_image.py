"""The packed cache's copy of unquantised weights gives the checkpoint's bits, or is not used."""

import errno
import logging
import os
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo import LLM, LoRARequest
from octavo.backends.cpu.backend import CpuBackend
from octavo.core import host, source_digest
from octavo.loading import packed_image
from octavo.loading.loader import Loader
from tests.support.families import write_family
from tests.support.generation import answer, greedy
from tests.support.tiny_adapters import random_adapter
from tests.support.tiny_poolers import data, texts, write_modules, write_pooler


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_image, "LEAST_BYTES", 0)
    monkeypatch.setattr(packed_image, "_WRITE_BYTES", 64 << 10)
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    return write_family(tmp_path / "model", "qwen2")


@pytest.fixture
def start(monkeypatch):
    """Gives a model's logprobs and the size of its weights, and whether it packed any matrix."""
    packed, pack = [], Loader._matrix
    monkeypatch.setattr(Loader, "_matrix", lambda *given: packed.append(1) or pack(*given))

    def run(folder, lora=None, **flags):
        packed.clear()
        llm = LLM(folder, skip_tokenizer_init=True, enable_lora=bool(lora), **{"dtype": "bfloat16"} | flags)
        found = answer(llm, [5, 6, 7], greedy(4, logprobs=0, ignore_eos=True), lora_request=lora)
        logprobs = [position[token].logprob for position, token in zip(found.logprobs, found.token_ids, strict=True)]
        return (logprobs, llm.llm_engine.info.loaded_weight_bytes), bool(packed)

    return run


def files(root):
    return sorted(root.glob("*/*"))


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "deepseek_v4"])
def test_a_second_start_packs_nothing_and_changes_no_bit(family, tmp_path, start):
    folder = write_family(tmp_path, family)
    result, packs = start(folder)
    assert packs and start(folder) == (result, False)


def test_each_type_has_its_own_file_and_adapters_go_on_top(model, root, start, tmp_path):
    lora = LoRARequest("one", 1, random_adapter(tmp_path / "one", model, 0))
    first = {dtype: start(model, lora, dtype=dtype) for dtype in ("bfloat16", "float16", "float32", "auto")}
    assert all(packs for _, packs in first.values()) and len(files(root)) == 4
    assert all(start(model, lora, dtype=dtype) == (result, False) for dtype, (result, _) in first.items())
    assert start(model)[0] != first["bfloat16"][0]


def test_a_changed_checkpoint_or_build_replaces_the_file(model, root, start, monkeypatch):
    old, _ = start(model)
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"][0] += 1
    save_file(weights, model / "model.safetensors")
    new, packs = start(model)
    assert packs and new != old and start(model) == (new, False)
    monkeypatch.setattr(packed_image, "digest_source", lambda *folders: b"later")
    assert start(model) == (new, True)
    packing = CpuBackend.packing
    monkeypatch.setattr(CpuBackend, "packing", lambda backend: (packing(backend)[0], "another build"))
    assert start(model) == (new, True) and len(files(root)) == 1


def test_an_embedders_new_last_layer_is_noticed(tmp_path):
    """sentence-transformers keeps it in a file of its own, beside a network that need not change."""
    write_pooler(folder := tmp_path / "model", "bert")
    write_modules(folder, {"pooling_mode": "mean"}, [(48, 20, "torch.nn.modules.activation.Tanh")])

    def embed():
        return data(LLM(folder).embed(texts(5)))[0]

    before, file = embed(), folder / "2_Dense/model.safetensors"
    save_file({name: values[::-1].copy() for name, values in load_file(file).items()}, file)
    np.testing.assert_allclose(embed(), before[::-1], atol=1e-6)


def test_an_edit_to_the_code_that_packs_changes_its_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(source_digest, "_PACKAGE", tmp_path)
    files = [tmp_path / name for name in ("backends/cpu/weights.py", "checkpoint/gguf/tensors.py", "server/app.py")]
    digests = []
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("edited")
        digests.append(source_digest.digest_source.__wrapped__(*packed_image._PACKING_FOLDERS))
    assert digests[0] != digests[1] == digests[2]


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the file stays mapped.")
def test_settled_weights_keep_their_bytes_and_no_longer_follow_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_image, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(packed_image, "_MOVE_BYTES", 4 << 20)
    values = np.random.default_rng(0).integers(1, 256, (13 << 20) + 5, np.uint8)
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.write(values)
        content = np.frombuffer(host.map_in_huge_pages(file.fileno()), np.uint8)
        packed_image._settle(weakref.ref(content))
        assert np.array_equal(content, values)
        os.pwrite(file.fileno(), bytes(len(values)), 0)
    assert np.array_equal(content[2 << 20 : 10 << 20], values[2 << 20 : 10 << 20]) and content[-1] == 0


def test_a_damaged_file_is_replaced(model, root, start):
    result, _ = start(model)
    (file,) = files(root)
    sound, block = file.read_bytes(), 64 << 10
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 33, 50, block + 9, len(sound) - 1)]
    torn = sound[:block] + bytes(4096) + sound[block + 4096 :]
    first, second = (sound[block + at :][:4096] for at in (0, 4096))
    swapped = sound[:block] + second + first + sound[block + 8192 :]
    for damaged in (*flipped, torn, swapped, sound[:block] + sound[2 * block :], sound[:-1], sound[:32], b""):
        file.write_bytes(damaged)
        assert start(model) == (result, True) and file.read_bytes() == sound


@pytest.mark.parametrize("fault", ["off", "small", "limit", "nearly full", "full", "no folder", "shut", "quantised"])
def test_no_copy_is_kept_where_it_cannot_or_should_not_be(fault, model, root, start, monkeypatch, caplog):
    def refuse(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        root.touch()
    usage = shutil.disk_usage(model)
    {
        "off": lambda: monkeypatch.setenv("OCTAVO_PACKED_CACHE", "off"),
        # Root may enter any folder, but a name that is too long fails the same calls as another user's home.
        "shut": lambda: monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(root.parent / ("x" * 300) / "cache")),
        "small": lambda: monkeypatch.setattr(packed_image, "LEAST_BYTES", 1 << 30),
        "limit": lambda: monkeypatch.setenv("OCTAVO_PACKED_CACHE_GIB", "0.0001"),
        "nearly full": lambda: monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000)),
        "full": lambda: monkeypatch.setattr(Path, "replace", refuse),
    }.get(fault, list)()
    assert start(model, quantization="int8" if fault == "quantised" else None)[1]
    assert not list(root.glob("*-packed-*/*")) and all(record.levelno < logging.WARNING for record in caplog.records)
