"""What the doctor says of Octavo serving a paste's model and command line."""

import json
import shlex

import pytest

from octavo.cli.main import main
from octavo.cli.serve import parse_args
from octavo.core.errors import OctavoError
from octavo.doctor import tables
from octavo.models.registry import all_encoders, all_families
from octavo.models.wrappers import WRAPPERS

ERROR = "\nvllm/a.py\nOSError: [Errno 98] Address already in use\n"


@pytest.fixture
def note(tmp_path, capsys):
    def read(text):
        (tmp_path / "log").write_text(text + ERROR)
        assert main(["doctor", str(tmp_path / "log"), "--json"]) == 1
        first, *others = json.loads(capsys.readouterr().out)["findings"]
        assert first["id"] == "port-in-use"
        return "".join(finding["summary"] for finding in others)

    return read


def test_the_listed_architectures_are_the_registrys():
    served = {entry.architecture for entry in (*all_families(), *all_encoders(), *WRAPPERS)}
    assert set(tables.load("octavo")["architectures"]) == served, "Correct doctor/data/octavo.toml."


@pytest.mark.parametrize(
    ("flags", "is_taken"),
    [
        ("a/b -tp 2 --gpu_memory_utilization=0.9 --enforce-eager --swap-space 4", True),
        ("""--model a/b --hf-overrides '{"a": 1}'""", True),
        ("a/b --owl", False),
        ("a/b --max-model-len many", False),
        ("a/b --enforce-eager true", False),
        ("""a/b --kv-transfer-config '{"kv_connector": "NixlConnector"}'""", False),
    ],
)
def test_it_agrees_with_serve(note, flags, is_taken):
    summary = note("$ vllm serve " + flags.replace(" --", " \\\n  --") + " 2>&1 | tee log")
    assert ("takes every flag" in summary, "would refuse" in summary) == (is_taken, not is_taken)
    if is_taken:
        parse_args(shlex.split(flags))
    else:
        with pytest.raises(OctavoError):
            parse_args(shlex.split(flags))


def test_it_names_a_listed_architecture(note):
    assert "has this model's architecture, Qwen3ForCausalLM" in note("Resolved architecture: Qwen3ForCausalLM")


@pytest.mark.parametrize(
    "text",
    [
        "Resolved architecture: OwlForCausalLM",
        "vllm serve fails when I add --owl",
        "vllm serve a/b -tp $GPUS",
        "vllm serve a/b --config flags.yaml",
        "vllm serve a/b --port 1 ...",
        "vllm serve a/b --hf-overrides '{",
    ],
)
def test_it_is_silent_without_proof(note, text):
    assert note(text) == ""
