"""Each of vLLM's flags and variables is honoured, renamed, noted or refused, alike in Python, and as the docs say."""

import dataclasses
import json
import logging
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import octavo
from octavo import AsyncEngineArgs, EngineArgs, SamplingParams
from octavo.api.startup import on_chosen_processors
from octavo.cli.serve import CONFIG_FLAG, parse_args
from octavo.compat.command_line import Settings
from octavo.compat.verdicts import rules, with_vllm_flags
from octavo.core import environment
from octavo.core.errors import SettingError, ValidationError
from octavo.core.flags import flags_of
from octavo.server.args import ServerArgs
from tests.support.differences_page import PAGE, refreshed


def lines(text):
    return [line.strip() for line in re.split(r"[;\n]", text) if line.strip()]


# From vLLM's own documentation, and so independent of the product's table.
HONOURED = lines("""
    -sc.method ngram; --spec-method ngram; --spec-model m; --spec-tokens 2
    --host 0.0.0.0; --port 1; --uds s; --api-key k; --served-model-name a; --max-model-len 1k; --dtype half
    --trust-remote-code; --tokenizer t; --tokenizer-mode hf; --skip-tokenizer-init; --revision r; --hf-token t
    --tokenizer-revision r; --download-dir d; --load-format dummy; --config-format hf; --hf-overrides.a 1; --seed 1
    --generation-config vllm; --override-generation-config.top_k 1; --max-logprobs 1; --logprobs-mode raw_logits
    --gpu-memory-utilization 0.5; --kv-cache-memory-bytes 1G; --num-gpu-blocks-override 9; --block-size 16
    --no-enable-prefix-caching; --no-enable-chunked-prefill; --max-num-seqs 1; --max-num-batched-tokens 1k
    --scheduling-policy priority; --stream-interval 2; --max-num-queued-reqs 1; --max-num-queued-tokens 1k
    --enforce-eager; --enable-lora; --max-loras 2; --max-lora-rank 8; --max-cpu-loras 2; --lora-modules a=b
    --chat-template t; --chat-template-content-format openai; --default-chat-template-kwargs.a 1
    --trust-request-chat-template; --structured-outputs-config.backend guidance; --enable-prompt-tokens-details
    --enable-force-include-usage; --enable-log-requests; --disable-log-stats; --uvicorn-log-level debug
    --disable-uvicorn-access-log; --max-log-len 1; --allowed-origins ["*"]; --allowed-methods ["GET"]
    --allowed-headers []; --allow-credentials; --ssl-keyfile k; --ssl-certfile c; --ssl-ca-certs a; --root-path /r
    --middleware m.f; --enable-request-id-headers; --enable-server-load-tracking; --return-tokens-as-token-ids
    --otlp-traces-endpoint e; --shutdown-timeout 5
    -tp 2; -pp 2; -dp 2; -ep; --distributed-executor-backend ray; --distributed-timeout-seconds 5; --log-level info
    --async-scheduling; --no-async-scheduling; --device cuda; --device cpu
    --limit-mm-per-prompt image=2,video=0; --limit-mm-per-prompt {"image":0}; --mm-processor-kwargs.a 1
    --allowed-local-media-path /m; --allowed-media-domains a b; --mm-processor-cache-gb 0; --trust-request-mm-kwargs
""")
NOTED = lines("""
    --tokenizer-mode mistral; --tokenizer-mode slow; --load-format pt; --load-format runai_streamer
    --load-format tensorizer; --load-format mistral; --config-format mistral; --model-impl transformers
    --master-addr head; -cc.mode=3; -O3; --attention-backend FLASH_ATTN; -ac.a 1; -asc 2
    --mm-encoder-tp-mode data; --enable-reasoning; --swap-space 4
    --max-seq-len-to-capture 8192; --cuda-graph-sizes 1 2; --preemption-mode swap
    --num-scheduler-steps 8; --use-v2-block-manager; --disable-frontend-multiprocessing; --disable-async-output-proc
    --tokenizer-pool-size 2; --max-num-partial-prefills 2; --calculate-kv-scales; --disable-cascade-attn
    --lora-extra-vocab-size 256; --enable-prompt-adapter; --guided-decoding-disable-fallback
""")
REFUSED = lines("""
    --load-format bitsandbytes; --kv-cache-dtype fp8_inc; --diffusion-config.a 1
    --cpu-offload-gb 1
    -dcp 2; -n 2; -r 1
    --device tpu
    --enable-mm-embeds; --kv-transfer-config.a 1; --kv-events-config.a 1
""")
SILENT = "-tp 1 --device auto --cpu-offload-gb 0.0 --disable-log-requests"


@pytest.fixture(autouse=True)
def _no_ambient_variables(monkeypatch, caplog):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    caplog.set_level(logging.INFO, "octavo")


def parse(line):
    return parse_args(["M", *line.split()])


def test_flags_that_are_honoured(caplog):
    defaults = parse("")
    assert [line for line in HONOURED if parse(line) == defaults] == []
    assert parse(SILENT) == defaults
    assert caplog.messages == []


def test_flags_that_are_noted(caplog):
    for line in NOTED:
        caplog.clear()
        assert parse(line) == parse("")
        assert [" has no effect, as " in message for message in caplog.messages] == [True], line


def test_flags_that_are_refused():
    for line in REFUSED:
        with pytest.raises(SettingError, match="cannot be honoured, as Octavo"):
            parse(line)


@pytest.mark.parametrize(
    ("old", "today"),
    [
        ("--rope-theta 1e6 --hf-overrides.a 1", '--hf-overrides {"a":1,"rope_theta":1000000.0}'),
        ('--rope-scaling {"factor":2}', "--hf-overrides.rope_scaling.factor 2"),
        ("--guided-decoding-backend xgrammar", "--structured-outputs-config.backend xgrammar"),
        ("--guided-decoding-disable-any-whitespace", "--structured-outputs-config.disable_any_whitespace true"),
        ("--disable-mm-preprocessor-cache", "--mm-processor-cache-gb 0"),
        ("--task generate", "--runner generate"),
        ("--task embed", "--runner pooling"),
        ("--worker-use-ray", "--distributed-executor-backend ray"),
    ],
)
def test_old_spellings(old, today, caplog):
    assert parse(old) == parse(today)
    assert ["is an old spelling" in message for message in caplog.messages] == [True]


def test_an_old_spelling_that_contradicts_todays():
    with pytest.raises(SettingError, match="disagree"):
        parse("--rope-theta 5 --hf-overrides.rope_theta 6")


def test_keywords_get_the_same_verdicts(caplog):
    overrides = {"a": 1}
    args = AsyncEngineArgs(model="M", rope_theta=5, hf_overrides=overrides, tensor_parallel_size=1, block_size=None)
    assert (args, overrides) == (EngineArgs("M", hf_overrides={"a": 1, "rope_theta": 5}), {"a": 1})
    assert dataclasses.replace(args, seed=1).hf_overrides == args.hf_overrides
    assert EngineArgs("M", load_format="pt", enable_log_requests=True) == EngineArgs("M")
    assert [message.split()[0] for message in caplog.messages] == ["rope_theta", "load_format", "enable_log_requests"]
    with pytest.raises(ValueError, match="kv_cache_dtype fp8_inc cannot be honoured"):
        EngineArgs("M", kv_cache_dtype="fp8_inc")
    with pytest.raises(TypeError, match="did you mean max_num_seqs"):
        EngineArgs("M", max_num_seq=1)


def test_the_table_hides_no_flag_that_octavo_has():
    own = {field.name for field in dataclasses.fields(EngineArgs) + dataclasses.fields(ServerArgs)}
    about_others = [rule for rule in rules() if rule.verdict != "server_only"]
    assert [rule.name for rule in about_others if (rule.key in own) != bool(rule.only)] == []


def test_every_flag_of_vllm_has_a_verdict_and_takes_what_it_takes_there():
    theirs = tomllib.loads((Path(__file__).parents[1] / "compat" / "vllm_flag_names.toml").read_text())
    ours = Settings(with_vllm_flags([CONFIG_FLAG, *flags_of(EngineArgs), *flags_of(ServerArgs)]))
    for kind, names in theirs.items():
        for name in names.split():
            flag = ours.resolve(f"--{name}").flag
            assert (flag.name, "value" if flag.adds else flag.kind) == (f"--{name}", kind)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--enable-lroa", "did you mean --enable-lora"),
        ("--enable-epbl", "did you mean --enable-eplb"),
        ("--enable-foo", "--help lists"),
        ("--disable-telemetry", "--help lists"),
    ],
)
def test_a_hint_is_for_a_slip_of_the_finger(line, advice):
    with pytest.raises(ValidationError, match=advice):
        parse(line)


def test_a_token_may_be_bare(tmp_path):
    (tmp_path / "c.yaml").write_text("hf-token: true")
    lines = ("--hf-token --seed 1", "--hf-token t", f"--config {tmp_path / 'c.yaml'}")
    assert [parse(line)[0].hf_token for line in lines] == [True, "t", True]


@pytest.mark.parametrize(
    "command",
    [
        "serve --port 0",
        "chat",
        "complete",
        "plan",
        "compile --arch sm_90",
        "bench latency",
        "bench throughput",
        "run-batch",
    ],
)
def test_a_bad_setting_exits_with_2(command, tmp_path):
    (tmp_path / "in").write_text('{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {}}')
    files = ["-i", "in", "-o", "out"] if command == "run-batch" else []
    line = [sys.executable, "-m", "octavo", *command.split(), *files, "--model", "./none", "--max-num-seqs", "0"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "--max-num-seqs must be" in done.stderr) == (2, True), done.stderr


def test_lists_in_json_and_lists_that_add_up(tmp_path):
    (tmp_path / "c.yaml").write_text("allowed-origins: [a]\nallowed_methods: '[\"GET\"]'\nallowed-headers: []")
    _, args = parse(f"--config {tmp_path / 'c.yaml'} --middleware a --middleware b --root-path x/")
    assert (args.allowed_origins, args.allowed_methods, args.allowed_headers) == (["a"], ["GET"], [])
    assert (args.middleware, args.root_path) == (["a", "b"], "/x")
    with pytest.raises(ValidationError, match="a JSON list of strings"):
        parse("--allowed-origins *")


def test_the_page_of_differences_is_true():
    page = PAGE.read_text()
    assert page == refreshed(page), "run python -m tests.support.differences_page"
    defaults = vars(EngineArgs("M")) | vars(ServerArgs())
    stated = re.findall(r"^\| `--([a-z-]+)` \| `([^`]+)` \|", page.partition("## Defaults")[2].split("\n## ")[0], re.M)
    assert len(stated) >= 3
    assert [(name, str(defaults[name.replace("-", "_")])) for name, _ in stated] == stated


def test_the_variables_that_are_listed_are_those_that_are_read():
    files = set(Path(octavo.__file__).parent.rglob("*.py")) - {Path(environment.__file__)}
    source = "".join(file.read_text() for file in files if "doctor" not in file.parts)
    assert set(re.findall(r'"(VLLM_\w+)"', source)) == {*environment.NUMBERS, *environment.SWITCHES, *environment.TEXTS}


def test_variables_without_effect_are_named_but_not_shown(monkeypatch, caplog):
    for name in ("VLLM_PORT", "VLLM_API_KEY", "VLLM_APIKEY"):
        monkeypatch.setenv(name, "secret")
    environment.check_environment()
    assert [(record.levelname, record.args[0]) for record in caplog.records] == [
        ("WARNING", "VLLM_APIKEY"),
        ("INFO", "VLLM_PORT"),
    ]
    assert "secret" not in caplog.text
    with pytest.raises(SettingError, match="VLLM_APIKEY"):
        octavo.LLM("/no/model/is/looked/for", fail_on_environ_validation=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [("VLLM_MAX_N_SEQUENCES", "1.5"), ("VLLM_LOG_STATS_INTERVAL", "nan"), ("VLLM_SERVER_DEV_MODE", "maybe")],
)
def test_a_bad_variable_stops_the_start(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(SettingError, match=name):
        octavo.LLM("/no/model/is/looked/for")


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [
        ("VLLM_MAX_N_SEQUENCES", "n", (2, 3)),
        ("VLLM_MAX_STOP_STRINGS", "stop", (["a", "b"], ["a", "b", "c"])),
        ("VLLM_MAX_STOP_TOKEN_IDS", "stop_token_ids", ([1, 2], [1, 2, 3])),
        ("VLLM_MAX_NUM_BAD_WORDS", "bad_words", (["a", "b"], ["a", "b", "c"])),
    ],
)
def test_the_caps_on_a_request(monkeypatch, name, field, values):
    monkeypatch.setenv(name, "2")
    assert getattr(SamplingParams(**{field: values[0]}), field) == values[0]
    with pytest.raises(ValidationError, match="at most 2"):
        SamplingParams(**{field: values[1]})


@pytest.mark.skipif(sys.platform != "linux", reason="binds threads")
def test_binding_to_processors(monkeypatch):
    usual = os.sched_getaffinity(0)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", f"{max(usual)}-{max(usual) + 9}|{min(usual)}")
    with on_chosen_processors():
        assert os.sched_getaffinity(0) == {max(usual)}
    assert os.sched_getaffinity(0) == usual
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", str(max(usual) + 1))
    with pytest.raises(SettingError, match="some of the processors"), on_chosen_processors():
        pass


def test_a_logging_config_written_for_vllm(tmp_path):
    handler = {"class": "logging.FileHandler", "filename": str(tmp_path / "log")}
    config = {"version": 1, "handlers": {"file": handler}, "loggers": {"vllm": {"handlers": ["file"]}}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    env = os.environ | {"VLLM_LOGGING_CONFIG_PATH": str(tmp_path / "config.json")}
    command = [sys.executable, "-m", "octavo", "serve", "M", "--task", "transcription"]
    assert subprocess.run(command, env=env, capture_output=True).returncode != 0
    assert (tmp_path / "log").read_text().startswith("--task is an old spelling of --runner.\n")


def test_the_images_server_listens_on_all_interfaces():
    entry_point = json.loads(re.search("^ENTRYPOINT (.*)", (PAGE.parents[1] / "Dockerfile").read_text(), re.M)[1])
    assert entry_point[:2] == ["octavo", "serve"]
    assert parse_args([*entry_point[2:], "M"])[1].host == "0.0.0.0"
