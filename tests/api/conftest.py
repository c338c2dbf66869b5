import json

import pytest

from octavo import LLM


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model("llama"), max_model_len=256)


@pytest.fixture
def variant(tiny_model, tmp_path):
    """Builds a folder with the tiny llama and the given JSON files."""

    def build(**files):
        folder = tmp_path / "model"
        folder.mkdir()
        for path in tiny_model("llama").iterdir():
            if path.stem not in files:
                (folder / path.name).symlink_to(path)
        for name, content in files.items():
            if content is not None:
                (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return build
