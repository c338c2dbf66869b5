"""vLLM's flag syntax, through the flags of `octavo serve`."""

import dataclasses
import logging
import subprocess
import sys

import pytest

from octavo.cli.serve import parse_args, run
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.core.version import __version__
from octavo.server.args import ServerArgs


@pytest.fixture(autouse=True)
def _no_ambient_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def changed(*words):
    """The settings that differ from the defaults."""
    engine, server = parse_args(words)
    defaults = vars(EngineArgs("M")) | vars(ServerArgs())
    return {key: value for key, value in (vars(engine) | vars(server)).items() if value != defaults[key]}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M", {}),
        ("M --max_num_seqs 3", {"max_num_seqs": 3}),
        ("--max-num_seqs=3 M", {"max_num_seqs": 3}),
        ("M --revision=a_b=c.d", {"revision": "a_b=c.d"}),
        ("M --gpu-mem 0.5", {"gpu_memory_utilization": 0.5}),
        ("M --device-memory-utilization .25", {"gpu_memory_utilization": 0.25}),
        ("M --tokenizer T", {"tokenizer": "T"}),
        ("--enforce-eager M", {"enforce_eager": True}),
        ("M --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("M --disable_prefix_caching", {"enable_prefix_caching": False}),
        ("M --disable-log-requests --enable-uvicorn-access-log", {}),
        ("M --disable-log-stats", {"disable_log_stats": True}),
        ("M --max-model-len 32k", {"max_model_len": 32000}),
        ("M --max-model-len 32K", {"max_model_len": 32768}),
        ("M --max-model-len 8.2k", {"max_model_len": 8200}),
        ("M --kv-cache-memory-bytes 4.1g", {"kv_cache_memory_bytes": 4_100_000_000}),
        ("M --kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2**31}),
        ("M --max-model-len auto", {}),
        ("M --max-logprobs -1", {"max_logprobs": -1}),
        ("M --served-model-name a b --port 0", {"served_model_name": ["a", "b"], "port": 0}),
        ("--api-key a b -- M", {"api_key": ["a", "b"]}),
        ('M --hf-overrides {"a":[1]}', {"hf_overrides": {"a": [1]}}),
        (
            "M --hf_overrides.rope_scaling.factor 2.0 --hf-overrides.rope_scaling.type=yarn --hf-overrides.n 8K",
            {"hf_overrides": {"rope_scaling": {"factor": 2.0, "type": "yarn"}, "n": 8192}},
        ),
        ("M --hf-overrides.l+ x,y --hf-overrides.l+ 3", {"hf_overrides": {"l": ["x", "y", 3]}}),
        ('M --hf-overrides.b false --hf-overrides {"a":1}', {"hf_overrides": {"b": False}}),
        ("M -tp 1 -pp=1 --data-parallel 1 -O0 --no-enable-elastic-ep --disable-custom-all-reduce -sc {}", {}),
    ],
)
def test_a_command_line(line, expected):
    assert changed(*line.split()) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a model"),
        ("M N", "one model"),
        ("M --model N", "one model"),
        ("M --enforce-eager true", "one model"),
        ("--served-model-name a M", "Name a model"),
        ("M --max-modle-len 5", "did you mean --max-model-len"),
        ("M --zzz", "no flag --zzz"),
        ("M --max-num 5", "ambiguous.*--max-num-seqs"),
        ("M --port", "--port needs one value"),
        ("M --port --host h", "--port needs one value"),
        ("M --port x", "--port must be a whole number, not 'x'"),
        ("M --port 70000", "--port must be from 0 to 65535"),
        ("M --api-key=", "--api-key is empty"),
        ("M --enforce-eager=true", "takes no value"),
        ("M --dtype int4", "--dtype must be one of auto, half"),
        ("M --max-model-len 1.5K", "--max-model-len must be a size"),
        ("M --gpu-memory-utilization nan", "must be a number"),
        ("M --hf-overrides [1]", "must be a JSON object"),
        ("M --hf-overrides.a 1 --hf-overrides.a.b 2", "conflicts"),
        ("M --port.a 1", "no dotted keys"),
        ("M -dcp 2", "--decode-context-parallel-size cannot be honoured, as .*set it to 1"),
        ("M --decode-context 2", "--decode-context-parallel-size cannot be honoured"),
        ("M --cpu-offload-gb 4", "where it computes"),
    ],
)
def test_a_wrong_command_line(line, message):
    with pytest.raises((ValidationError, SettingError), match=message):
        parse_args(line.split())


@pytest.mark.parametrize(
    ("line", "expected", "warning"),
    [
        ("M --seed 1 --seed=2", {"seed": 2}, "--seed is given more than once"),
        ("M --no-enforce-eager --enforce_eager", {"enforce_eager": True}, "--enforce-eager is given more than once"),
        ("--model N", {"model": "N"}, "--model"),
    ],
)
def test_warnings(line, expected, warning, caplog):
    with caplog.at_level(logging.WARNING):
        assert changed(*line.split()) == expected
    assert len(caplog.messages) == 1
    assert warning in caplog.messages[0]


def test_the_flag_beats_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "ambient")
    assert parse_args(["M"])[1].api_key == ["ambient"]
    assert parse_args(["M", "--api-key", "given"])[1].api_key == ["given"]


CONFIG = """\
model: from-file
port: 9
max_model_len: 2K

enable_prefix_caching: false
enforce-eager: true
served-model-name: [a, 3.10]
api-key: 0123
revision:
tensor-parallel-size: 1
hf-overrides:
  rope_scaling: {factor: 2.0}
override-generation-config.top_k: 5"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file(tmp_path, encoding):
    path = tmp_path / "serve.yaml"
    path.write_text(CONFIG, encoding=encoding, newline="\r\n")
    expected = {
        "port": 9,
        "max_model_len": 2048,
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "served_model_name": ["a", "3.10"],
        "api_key": ["0123"],
        "hf_overrides": {"rope_scaling": {"factor": 2.0}},
        "override_generation_config": {"top_k": 5},
    }
    assert changed(f"--config={path}") == expected | {"model": "from-file"}
    assert changed("--port", "7", "M", "--config", str(path)) == expected | {"port": 7}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", "{}", r"takes a \.yaml"),
        ("c.yaml", None, "Cannot read"),
        ("c.yaml", "port: 1\nhost: [", "not valid YAML.*line 2"),
        ("c.yaml", "port:\N{NO-BREAK SPACE}1\nhost: h", "line 1 has a no-break space"),
        ("c.yaml", "- port", "must map flags"),
        ("c.yaml", "prot: 1", "In .*c.yaml: .*did you mean --port"),
        ("c.yaml", "port: [1, 2]", "needs one value"),
        ("c.yaml", "enforce-eager: 3", "true or false"),
        ("c.yaml", "config: other.yaml", "cannot name another"),
        ("c.yaml", "decode_context_parallel_size: 2", "cannot be honoured"),
    ],
)
def test_a_wrong_config_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises((ValidationError, SettingError), match=message):
        parse_args(["M", "--config", str(tmp_path / name)])


def test_help_lists_every_setting(capsys):
    assert run(["--help"]) == 0
    text = capsys.readouterr().out
    for field in dataclasses.fields(EngineArgs) + dataclasses.fields(ServerArgs):
        assert f"  --{field.name.replace('_', '-')}" in text


@pytest.mark.parametrize(
    ("line", "output"), [("--version", __version__), ("--help", "bench"), ("serve --help", "--max-model-len")]
)
def test_help_and_version_import_nothing_heavy(line, output):
    command = [sys.executable, "-X", "importtime", "-m", "octavo", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert output in done.stdout
    assert "octavo.cli.main" in imported
    assert not imported & {"numpy", "fastapi", "pydantic", "uvicorn", "tokenizers", "huggingface_hub", "yaml", "rich"}
