"""These tests run on a card if there is one, and otherwise under Triton's interpreter."""

import pytest

from tests.support.gpu_rig import make_gpu


@pytest.fixture
def gpu():
    """With float32 activations."""
    return make_gpu()
