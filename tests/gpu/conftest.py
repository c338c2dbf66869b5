"""These tests run on a card if there is one, and otherwise under Triton's interpreter."""

import numpy as np
import pytest

from tests.support.gpu_rig import ON_CARD, make_gpu


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """In place of the fixture that builds the CPU's kernels, which these tests do not use."""


@pytest.fixture(autouse=True)
def rows_multiply_alike(monkeypatch):
    """As they do on a card. The interpreter's BLAS rounds a row by its place in the tile, which float64 hides."""
    if ON_CARD:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    usual = InterpreterBuilder.create_dot

    def create_dot(self, a, b, total, *options):
        if a.data.dtype.kind != "f":
            return usual(self, a, b, total, *options)
        return TensorHandle(
            (a.data.astype(np.float64) @ b.data + total.data).astype(total.data.dtype), total.dtype.scalar
        )

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)


@pytest.fixture
def gpu():
    """With float32 activations."""
    return make_gpu()


@pytest.fixture
def unprofiled(monkeypatch):
    """Spares the interpreter the profiling run's steps, which only one test is about."""
    if not ON_CARD:
        monkeypatch.setattr("octavo.runner.runner.rehearsal_plans", lambda layout, limits: ())
