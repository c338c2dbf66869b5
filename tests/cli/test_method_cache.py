"""A second start compiles no dataclass's methods, and no state of their file stops a start or runs another's code."""

import dataclasses
import marshal
import os
import struct
import zlib

import pytest

from octavo.cli import method_cache
from octavo.cli.method_cache import cached_dataclass_methods
from tests.support.server_process import ServerProcess


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(root, monkeypatch):
    """Defines and uses a dataclass as a start would, and gives the number of compilations."""
    sources = []
    spy = lambda source, *rest, **options: sources.append(source) or compile(source, *rest, **options)  # noqa: E731
    monkeypatch.setattr(method_cache, "compile", spy, raising=False)

    def start(name="y", default=2):
        sources.clear()
        with cached_dataclass_methods():
            point = dataclasses.make_dataclass("Point", [("x", int), (name, int, default)], frozen=True)
        assert repr(point(1)) == f"Point(x=1, {name}={default})"
        assert {point(1), point(1, default)} == {point(1)} != {point(1, -1)}
        with pytest.raises(dataclasses.FrozenInstanceError):
            point(1).x = 0
        assert "exec" not in vars(dataclasses)
        return len(sources)

    return start


def test_only_new_text_is_compiled(start, root):
    assert start() and not start() and not start(default=3)
    assert start(name="z") and not start(name="z") and not start()
    (file,) = root.iterdir()
    assert (root.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_damaged_or_overgrown_file_is_begun_again(start, root, monkeypatch):
    monkeypatch.setattr(method_cache, "MAX_BYTES", 100_000)
    count = start()
    (file,) = root.iterdir()
    sound = file.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 3, 5, 40, len(sound) - 1)]
    for damaged in (*flipped, sound[:-1], sound[:5], sound + bytes(64), sound * (100_000 // len(sound) + 1)):
        file.write_bytes(damaged)
        assert (start(), start()) == (count, 0)


@pytest.mark.parametrize("fault", ["none", "writable", "another's", "symbolic link", "hard link"])
def test_a_file_that_another_could_have_written_is_not_run_or_changed(fault, start, root, tmp_path, monkeypatch):
    count = start()
    (file,) = root.iterdir()
    source, _ = marshal.loads(file.read_bytes()[8:])
    record = marshal.dumps((source, compile("1 / 0", "", "exec")))
    file.write_bytes(planted := struct.pack("<II", len(record), zlib.crc32(record)) + record)
    if fault == "none":
        with pytest.raises(ZeroDivisionError):
            start()
        return
    if fault == "writable":
        file.chmod(0o620)
    elif fault == "another's":
        user = os.geteuid()
        file = file.rename(file.with_name(file.name.replace(f"-{user}-", f"-{user + 1}-")))
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    else:
        (file.symlink_to if fault == "symbolic link" else file.hardlink_to)(file.rename(tmp_path / "elsewhere"))
    assert start() == count and file.read_bytes() == planted


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_in_the_files_place_costs_only_time(make, start, root):
    count = start()
    (file,) = root.iterdir()
    file.unlink()
    make(file)
    assert start() == count


@pytest.mark.parametrize("place", ["off", "file/cache"])
def test_without_a_folder_nothing_is_written(place, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", place)
    (tmp_path / "file").touch()
    assert start() == start()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_servers_second_start_adds_nothing_and_answers_alike(tiny_model, root):
    results = []
    for _ in range(2):
        with ServerProcess(tiny_model("llama")) as server:
            answer = server.ready().chat("Hello", max_tokens=4, temperature=0)
        (file,) = root.iterdir()
        results.append((answer["choices"], file.stat().st_size))
    assert results[0] == results[1] and 100_000 < results[0][1] < method_cache.MAX_BYTES / 2
