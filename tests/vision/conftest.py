import functools
from contextlib import ExitStack, closing

import pytest

from tests.support.tiny_vision import start, write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Maps a name in `MODELS` to its folder."""
    return functools.cache(lambda name: write_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def engine_of(vision_model):
    """Starts an engine on a name or a folder, and closes it after the test."""
    with ExitStack() as stack:
        yield lambda model, **settings: stack.enter_context(
            closing(start(vision_model(model) if isinstance(model, str) else model, **settings))
        )
