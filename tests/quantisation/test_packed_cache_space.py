"""The packed cache is private, and stays within its size."""

import os
import stat

import numpy as np
import pytest

from octavo.core.errors import SettingError
from octavo.loading.cache_space import VARIABLE
from octavo.loading.packed_cache import PackedCache

FILE_BYTES = 1000
CONTENT = np.arange(FILE_BYTES - 36).astype(np.uint8)


class Models:
    def __init__(self, folder):
        self.folder, self.root, self._uses = folder, folder / "cache", 0

    def start(self, model, num_files=0, variant="int8"):
        """The cache, which holds its folder until it is dropped. Some file systems' clocks are coarse."""
        if not (source := self.folder / f"{model}.gguf").exists():
            source.write_bytes(b"GGUF")
        cache = PackedCache(self.root, [source], variant, {})
        for number in range(num_files):
            cache.put(str(number), None, [CONTENT])
        if cache.folder.stat().st_mtime > 1000:
            self._uses += 1
            os.utime(cache.folder, (self._uses, self._uses))
        return cache

    def kept(self):
        return {path.name.partition(".")[0]: len(list(path.iterdir())) for path in self.root.glob("*-int8-*")}


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(6.5 * FILE_BYTES / 2**30))
    return Models(tmp_path)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_the_folder_that_was_used_longest_ago_goes_first(models):
    for model in "abc":
        models.start(model, 2)
    models.start("a")
    models.start("d", 2)
    assert models.kept() == {"a": 2, "c": 2, "d": 2}
    np.testing.assert_array_equal(models.start("a").get("1", None), CONTENT)


@pytest.mark.parametrize("split", ["tp2.1", "ep4.0", "dp2.1"])
def test_the_folders_of_ranks_count_too(models, split):
    models.start("a", 4, f"int8-{split}")
    models.start("b", 4)
    assert models.kept() == {"b": 4}


def test_a_folder_stays_while_a_start_loads_from_it(models, caplog):
    loading = models.start("a", 3)
    models.start("b", 2)
    models.start("c", 5)
    assert models.kept() == {"a": 3, "c": 3}
    assert caplog.text.count(f"raise {VARIABLE}") == 1
    del loading
    models.start("c", 5)
    assert models.kept() == {"c": 5}


def test_what_a_server_has_mapped_outlives_its_eviction(models):
    mapped = models.start("a", 6).get("0", None)
    models.start("b", 6)
    assert models.kept() == {"b": 6}
    np.testing.assert_array_equal(mapped, CONTENT)


def test_starts_that_write_by_turns_keep_the_limit_between_them(models):
    caches = [models.start(model) for model in "ab"]
    for number in range(6):
        for cache in caches:
            cache.put(str(number), None, [CONTENT])
    assert models.kept() == {"a": 3, "b": 3}


def test_a_lower_limit_holds_from_the_next_start(models, monkeypatch):
    for model in "abc":
        models.start(model, 2)
    monkeypatch.setenv(VARIABLE, str(2.5 * FILE_BYTES / 2**30))
    models.start("b")
    assert models.kept() == {"b": 2}


def test_nothing_else_in_the_root_is_touched(models, tmp_path):
    (notes := models.root / "notes").mkdir(parents=True)
    (notes / "big").write_bytes(bytes(10 * FILE_BYTES))
    (models.root / "link-int4-0123456789ab").symlink_to(notes)
    before = modes([models.root, notes, notes / "big"])
    for model in "ab":
        models.start(model, 6)
    assert (models.kept(), modes([models.root, notes, notes / "big"])) == ({"b": 6}, before)


def test_it_is_private_and_closes_what_was_left_open(models, monkeypatch):
    monkeypatch.delenv("OCTAVO_PACKED_CACHE")
    usual = os.umask(0)
    try:
        models.start("a", 2)
    finally:
        os.umask(usual)
    folders, files = [models.root, *models.root.glob("*")], list(models.root.glob("*/*"))
    assert (modes(folders), modes(files)) == ({0o700}, {0o600})
    for path in folders + files:
        path.chmod(0o755 if path.is_dir() else 0o644)
    models.start("b")
    assert (modes(folders), modes(files)) == ({0o700}, {0o600})
    np.testing.assert_array_equal(models.start("a").get("0", None), CONTENT)


@pytest.mark.parametrize("text", ["lots", "0", "-1", "nan", "inf"])
def test_a_wrong_limit(models, monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(SettingError, match=f"{VARIABLE} is '{text}'"):
        models.start("a")
