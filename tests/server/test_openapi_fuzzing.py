"""/openapi.json describes every route, and nothing that schemathesis makes of it gets a 500."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from octavo.core.pooling import PoolingInfo
from octavo.server.app import build_app
from octavo.server.args import ServerArgs
from octavo.server.protocols.openapi import describe
from tests.support.server_process import ServerProcess

GATES = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")


@pytest.mark.parametrize("pooling", [None, PoolingInfo(("embed", "classify"), "CLS", 1, "identity")])
def test_every_route_is_described(monkeypatch, pooling):
    for name in GATES:
        monkeypatch.setenv(name, "1")
    args = ServerArgs(enable_tokenizer_info_endpoint=True)
    service = SimpleNamespace(args=args, traces=None, metrics=None, model_names=["M"], adapters={}, pooling=pooling)
    app = build_app(service)
    paths = describe(app.state.routes, service)["paths"]
    assert {route.path_format for route in app.routes} - {"/", "/static/{name}"} == paths.keys()
    assert all(operation["summary"] for methods in paths.values() for operation in methods.values())


@pytest.mark.full
def test_schemathesis_finds_no_500(tiny_model, tmp_path):
    flags = "--max-model-len 128 --override-generation-config.max_new_tokens 2 --disable-uvicorn-access-log"
    # The route that reads files stays closed, so that no made-up path is ever looked up.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_MAX_N_SEQUENCES": "4", "HF_HUB_OFFLINE": "1"}
    with ServerProcess(tiny_model("llama"), *flags.split(), env=env) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.ready().url}/openapi.json"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"]
        command += ["--max-examples", "25", "--seed", "1", "--suppress-health-check", "all", "--no-shrink"]
        # These would stop generation, or look up a made-up path or address.
        command += ["--exclude-path-regex", "^/(pause|sleep|collective_rpc|init_weight_transfer_engine)$"]
        env = os.environ | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.metric("generation_tokens_total") > 0
        assert "Traceback" not in server.log
