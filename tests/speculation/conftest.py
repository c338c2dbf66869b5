import functools

import pytest

from tests.support.speculation import make_drafts_free
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, write_tiny_deepseek
from tests.support.tiny_models import write_tiny_model


@pytest.fixture
def _free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


@pytest.fixture(scope="session")
def narrow_model(tmp_path_factory):
    """Tiny models of 211 tokens, with no tokenizer."""

    @functools.cache
    def build(name):
        write = write_tiny_deepseek if name in DEEPSEEK_CONFIGS else write_tiny_model
        return write(tmp_path_factory.mktemp(name), name, vocab_size=211)

    return build
