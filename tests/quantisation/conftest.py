import functools

import pytest

from tests.support.packed_checkpoints import write_packed


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """Maps a name in FORMATS to its checkpoint."""
    return functools.cache(lambda name: write_packed(tmp_path_factory.mktemp(name), name))
