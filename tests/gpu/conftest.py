"""These tests run on a card if there is one, and otherwise under Triton's interpreter."""

import pytest

from tests.support import interpreter
from tests.support.gpu_rig import ON_CARD, make_gpu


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
