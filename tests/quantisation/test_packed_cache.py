"""The cache of quantised weights spares the work, and never changes a result."""

import errno
import hashlib
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from octavo.checkpoint.formats import IntegerFormat, Packing, Weight
from octavo.checkpoint.slices import Slice
from octavo.core.cache_folder import cache_root
from octavo.loading import packed_cache
from octavo.loading.bit_widths import SCALES
from octavo.loading.packed_cache import PackedCache
from octavo.loading.quantisation import QuantisedTensors, quantise
from tests.support.packed_checkpoints import VOCAB
from tests.support.runner_rig import Rig, random_tokens
from tests.support.tiny_models import write_tiny_model

NUM_MATRICES = 9
UP = "model.layers.0.mlp.up_proj.weight"


class Starts:
    def __init__(self, root):
        self.model = write_tiny_model(root / "model", "llama", vocab_size=VOCAB, num_hidden_layers=1)
        self.cache = root / "cache"
        self.rounded = []

    def __call__(self, name="int4", **options):
        self.rounded.clear()
        with Rig(self.model, "cpu", quantization=name, **options) as rig:
            return rig.logprobs(random_tokens(6, VOCAB)).tolist()

    def entry(self, name=UP):
        (path,) = self.cache.glob(f"*/{name}")
        return path


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    starts = Starts(tmp_path)

    def recording(name, *args):
        starts.rounded.append(name)
        return quantise(name, *args)

    monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(starts.cache))
    monkeypatch.setattr("octavo.loading.quantisation.quantise", recording)
    caplog.set_level(logging.INFO, "octavo")
    return starts


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_second_start_rounds_nothing_in_any_format(start, caplog):
    first = {name: start(name) for name in ("int8", "int4", "fp8")}
    assert str(start.cache) in caplog.text
    for name, expected in first.items():
        assert (start(name), start.rounded) == (expected, [])


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "only_the_stamp": lambda data: data[:32],
    "cut": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "zeroed": lambda data: data[:32] + bytes(len(data) - 32),
    "zeroed_and_cut": lambda data: data[:32] + bytes(4),
    "stamp": lambda data: flipped(data, 3),
    "checksum": lambda data: flipped(data, 33),
    "scale": lambda data: flipped(data, 40),
    "code": lambda data: flipped(data, -1),
}


def test_a_damaged_file_is_rebuilt(start, caplog):
    expected, whole = start(), start.entry().read_bytes()
    other = start.entry(UP.replace("up", "gate")).read_bytes()
    swaps = {"swapped": lambda data: other, "spliced": lambda data: data[:32] + other[32:]}
    for name, damage in (DAMAGE | swaps).items():
        caplog.clear()
        start.entry().write_bytes(damage(whole))
        assert (start(), start.rounded, start.entry().read_bytes()) == (expected, [UP], whole), name
        assert "damaged or outdated" in caplog.text


def test_new_weights_of_the_same_size_and_date_replace_the_old(start, tmp_path):
    before, file = start(), start.model / "model.safetensors"
    stat = file.stat()
    other = write_tiny_model(tmp_path / "other", "llama_linear", vocab_size=VOCAB, num_hidden_layers=1)
    shutil.copyfile(other / file.name, file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    while file.stat().st_ctime_ns == stat.st_ctime_ns:  # Some file systems count in seconds.
        file.chmod(stat.st_mode)
    assert file.stat().st_size == stat.st_size
    assert start() != before and len(start.rounded) == NUM_MATRICES
    assert len(list(start.cache.glob("*/*"))) == NUM_MATRICES


def test_new_weights_are_noticed_where_all_times_are_fixed(start, tmp_path, monkeypatch):
    file, stat = start.model / "model.safetensors", Path.stat
    fixed = file.stat()
    monkeypatch.setattr(Path, "stat", lambda path, **options: fixed if path == file else stat(path, **options))
    before = start()
    other = write_tiny_model(tmp_path / "other", "llama_linear", vocab_size=VOCAB, num_hidden_layers=1)
    shutil.copyfile(other / file.name, file)
    assert start() != before and len(start.rounded) == NUM_MATRICES


def test_gguf_files_of_one_folder_do_not_evict_each_other(tmp_path):
    files = [tmp_path / name for name in ("a.gguf", "b.gguf", "sha256-1", "sha256-2")]
    for number, file in enumerate(files):
        file.write_bytes(b"GGUF")
        PackedCache(tmp_path / "cache", [file], "int8", {}).put(UP, None, [np.array([number], np.uint8)])
    kept = [PackedCache(tmp_path / "cache", [file], "int8", {}).get(UP, None) for file in files]
    np.testing.assert_array_equal(kept, [[0], [1], [2], [3]])


def test_what_is_stored_changes_only_with_the_version(tmp_path):
    """If the digest changes, files that users have would be misread or outdated: raise VERSION with it."""
    values = (np.arange(5 * 320) ** 3 % 2003 - 1001).reshape(5, 320).astype(np.float32) / 4096
    kinds = {
        "int8": IntegerFormat(8, 128, 256, SCALES, rotation=64),
        "int4": IntegerFormat(4, 8, 64, SCALES, rotation=64),
        "fp8": Packing("fp8", (1, 320)),
    }
    cache = PackedCache(tmp_path, [Path(__file__)], "all", {})
    targets = {name: Weight(values.shape, kind) for name, kind in kinds.items()}
    tensors = QuantisedTensors(SimpleNamespace(read=lambda name, member: values), targets, {}, cache, lambda: None)
    digest = hashlib.sha256()
    for name in kinds:
        tensors.read(name)
        digest.update((cache.folder / name).read_bytes()[36:])
    assert (packed_cache.VERSION, digest.hexdigest()[:16]) == (1, "a1d11cf25806791d")
    # A stamp covers the spelling of its format.
    assert ascii(kinds["int4"]) == (
        "IntegerFormat(bits=4, zero=8, run=64, scales=RunFormat(dtype=dtype(bfloat16), has_steps=False, "
        "base_inputs=None), offsets=None, rotation=64, input_order=None)"
    )


def test_a_file_of_the_first_release_is_found_and_read(tmp_path, monkeypatch):
    """These bytes are what Octavo 0.1.0 wrote, stamp included."""
    source, stat = tmp_path / "model.safetensors", Path.stat
    source.write_bytes(bytes(range(251)) * 100)
    fixed = SimpleNamespace(st_size=25100, st_mtime_ns=1, st_ctime_ns=2)
    monkeypatch.setattr(Path, "stat", lambda path, **options: fixed if path == source else stat(path, **options))
    place = hashlib.sha256(ascii(str(tmp_path)).encode()).hexdigest()[:12]
    (folder := tmp_path / "cache" / f"{tmp_path.name}-int8-tp2.1-{place}").mkdir(parents=True)
    stamp = "1e7f3133dc95421af623021cf4c3bd4835326ad2df572a77cced605cb1893cab"
    (folder / "w").write_bytes(bytes.fromhex(f"{stamp} 5b4a7968 003e d0706080408080800080808080808080"))
    targets = {"w": Weight((1, 16), IntegerFormat(8, 128, 256, SCALES, rotation=16))}
    cache = PackedCache(tmp_path / "cache", [source], "int8-tp2.1", {})
    tensor = QuantisedTensors(None, targets, {"w": Slice((range(1, 2),))}, cache, None).read("w")
    np.testing.assert_array_equal(tensor.dequantise(), [range(-5, 11)])


def test_a_weight_that_was_kept_at_another_width_is_rounded_again(start, monkeypatch):
    fresh = start()
    shutil.rmtree(start.entry().parent)
    with monkeypatch.context() as earlier:
        earlier.setattr("octavo.loading.bit_widths._is_narrow", lambda hidden: False)
        start()
    np.testing.assert_array_equal(start(), fresh)
    assert UP in start.rounded and len(start.rounded) < NUM_MATRICES


def test_another_version_is_rebuilt(start, monkeypatch):
    start()
    monkeypatch.setattr(packed_cache, "VERSION", packed_cache.VERSION + 1)
    start()
    assert len(start.rounded) == NUM_MATRICES


def test_a_folder_that_cannot_be_made_is_one_warning(start, caplog):
    start.cache.write_text("in the way")
    uncached = start()
    (warning,) = warnings(caplog)
    assert str(start.cache) in warning and "OCTAVO_PACKED_CACHE" in warning
    start.cache.unlink()
    assert start() == uncached


def test_a_full_disk_is_one_warning_and_gets_its_space_back(start, caplog, monkeypatch):
    replace = Path.replace

    def replace_until_full(path, target):
        if len(start.rounded) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_until_full)
    start()
    (warning,) = warnings(caplog)
    assert os.strerror(errno.ENOSPC) in warning and not list(start.cache.glob("*/*"))


def test_starts_at_the_same_time(start):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(start, ["int4"] * 4))
    assert results == [start()] * 4 and not start.rounded
    assert len(list(start.cache.glob("*/*"))) == NUM_MATRICES


def test_what_a_killed_start_left_is_removed_once_it_is_old(start):
    start()
    old, recent = (start.entry().with_name(f"{name}.partial") for name in ("old", "recent"))
    recent.touch()
    start.entry().rename(old)
    os.utime(old, (0, 0))
    start()
    assert recent.exists() and not old.exists()


def test_where_it_lives(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("OCTAVO_PACKED_CACHE")
    assert cache_root() == tmp_path / ".cache/octavo/packed"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_root() == tmp_path / "xdg/octavo/packed"
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", "~/chosen")
    assert cache_root() == tmp_path / "chosen"
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", "off")
    assert cache_root() is None
