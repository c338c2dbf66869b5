import shutil

import pytest

from octavo.backends.cpu import build
from octavo.backends.cpu.library import load_library
from octavo.core.errors import StartupError


def test_the_environment_chooses_kernels_and_threads(monkeypatch):
    monkeypatch.setenv("OCTAVO_CPU_KERNELS", "baseline")
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "3")
    library = load_library()
    assert (library.variant.name, library.threads) == ("baseline", 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [("OCTAVO_CPU_KERNELS", "sse9"), ("OCTAVO_NUM_THREADS", "0"), ("OCTAVO_NUM_THREADS", "two")],
)
def test_a_bad_choice_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=f"{name} is '{value}'"):
        load_library()


def test_a_changed_source_is_never_served_by_an_old_build(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "kernels"))
    before = build.library_name(build.BASELINE)
    with (build.SOURCES / "vector.h").open("a") as header:
        header.write("\n")
    assert build.library_name(build.BASELINE) != before


def test_a_checkout_without_a_compiler_is_told_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "LIBRARIES", tmp_path)
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))
    with pytest.raises(StartupError, match=r"missing-cc.*C compiler.*--backend portable"):
        load_library()
