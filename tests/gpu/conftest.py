"""These tests run on a card if there is one, and otherwise under Triton's interpreter."""

import os

import pytest

from tests.support import interpreter
from tests.support.gpu_rig import ON_CARD, make_gpu


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """`make test-gpu` runs shards, such as 3/16, side by side. Whole engines take longest, and are dealt first."""
    shard, count = map(int, os.environ.get("OCTAVO_TEST_SHARD", "1/1").split("/"))
    if count > 1:
        slowest_first = sorted(items, key=lambda item: item.path.stem not in ("test_gpu_steps", "test_gpu_families"))
        items[:] = slowest_first[shard - 1 :: count] or items[:1]


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """In place of the fixture that builds the CPU's kernels, which these tests do not use."""


@pytest.fixture(autouse=True)
def adjusted_interpreter(monkeypatch):
    if not ON_CARD:
        interpreter.adjust(monkeypatch)


@pytest.fixture(autouse=True)
def engine_in_this_process(monkeypatch):
    """Where the tests' patches reach it, and where the card is open already."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@pytest.fixture
def gpu():
    """With float32 activations."""
    return make_gpu()


@pytest.fixture
def unprofiled(monkeypatch):
    """Spares the interpreter the profiling run's steps, which only one test is about."""
    if not ON_CARD:
        monkeypatch.setattr("octavo.runner.runner.profiling_steps", lambda layout, limits: ())
