"""One server with the operator's flags on: its routes, guards, limits, metrics, traces and plugins."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from octavo import SamplingParams
from octavo.server.telemetry.traces import Traces
from tests.support.server_process import ServerProcess, eventually, read_events

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "x", "max_tokens": 1}
ENDLESS = {"prompt": "x", "max_tokens": 4000, "ignore_eos": True}
NO_KEY = {"Authorization": ""}
PAGE = "http://page.invalid"

# While the file `hold` exists, no step computes anything, though the engine still takes requests and aborts.
PRELUDE = """
import os, time
from octavo.engine.engine import Engine
step = Engine.step
def held_step(self):
    time.sleep(0.01)
    if not os.path.exists(os.environ["HOLD"]):
        return step(self)
    self.last_step.started_ids = ()
    return []
Engine.step = held_step
"""
EXTRAS = """
from octavo.plugins import DenseModel, Family, read_dense_config

def register(registry):
    registry.register_family(Family("owl", "OwlForCausalLM", read_dense_config, DenseModel))

def fail_midway(registry):
    registry.register_family(Family("owl", "OwlForCausalLM", None, None))
    raise RuntimeError("no owls")

async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = request.headers.get("x-outer", "")
    return response

class Outer:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope | {"headers": [*scope["headers"], (b"x-outer", b"seen")]}, receive, send)
"""
ENTRY_POINTS = """
[octavo.general_plugins]
midway = extras:fail_midway
broken = no_such_module:register
owl = extras:register
unwanted = extras:register
"""


def spans_in(export):
    return [span for resource in export.resource_spans for scope in resource.scope_spans for span in scope.spans]


def attributes_of(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                self.server.spans += spans_in(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.spans = []
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture(scope="module")
def operated(tiny_model, tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("operated")
    (folder / "extras.py").write_text(EXTRAS)
    (folder / "extras-1.dist-info").mkdir()
    (folder / "extras-1.dist-info/METADATA").write_text("Name: extras\nVersion: 1\n")
    (folder / "extras-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    model = shutil.copytree(tiny_model("llama"), folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "owl", "architectures": ["OwlForCausalLM"]}))
    flags = f"""--served-model-name owl --root-path /llm --allowed-origins ["{PAGE}"] --enable-request-id-headers
        --enable-server-load-tracking --middleware extras.stamp --middleware extras.Outer --stream-interval 4
        --max-num-queued-reqs 4 --max-num-queued-tokens 100 --max-num-seqs 2 --enable-prompt-tokens-details
        --no-speculation --otlp-traces-endpoint http://127.0.0.1:{collector.server_port}"""
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_SKIP_MODEL_NAME_VALIDATION": "1", "VLLM_LOG_STATS_INTERVAL": "0.1"}
    env |= {"VLLM_PLUGINS": "owl,broken,midway,absent", "VLLM_MAX_COMPLETION_PROMPTS": "3"}
    env |= {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    env |= {"HOLD": str(folder / "hold"), "no_proxy": "127.0.0.1"}
    prelude = f"import sys; sys.path.append({str(folder)!r})\n{PRELUDE}"
    with ServerProcess(model, *flags.split(), key="sesame", env=env, prelude=prelude) as process:
        process.hold = folder / "hold"
        yield process.ready()
        assert "Traceback" not in process.log


def respond(server, path, body=None, headers=None):
    response = server.send(path, body, headers).getresponse()
    return response, response.read()


def wait_for_load(server, count):
    eventually(lambda: server.fetch("/load") == (200, {"server_load": count}))


def test_plugins(operated, tiny_model):
    from octavo import LLM

    (expected,) = LLM(tiny_model("llama")).generate("x", SamplingParams(temperature=0), use_tqdm=False)
    assert operated.complete("x", return_token_ids=True)["choices"][0]["token_ids"] == expected.outputs[0].token_ids
    assert re.search("Skipping the plugin broken .*no_such_module", operated.log)
    assert re.search("Skipping the plugin midway .*no owls", operated.log)
    assert "VLLM_PLUGINS names 'absent'" in operated.log
    assert "unwanted" not in operated.log


def test_the_key_guards_every_route_but_the_probes(operated):
    described = operated.fetch("/openapi.json")[1]
    assert described["servers"] == [{"url": "/llm"}]
    paths = {*described["paths"], "/nothing", "/healthy", "/static", "/health/../v1/models"}
    for prefix in ("", "/llm"):
        passed = {path for path in paths if operated.fetch(prefix + path, None, NO_KEY)[0] != 401}
        assert passed == {"/health", "/ping", "/version", "/metrics"}
        assert operated.fetch(f"{prefix}/ping", b"", NO_KEY) == (200, "")
        assert operated.fetch(f"{prefix}/v1/models", None, NO_KEY | {"x-api-key": "sesame"})[0] == 200
    for wrong in ({"x-api-key": "sesam"}, {"x-api-key": "é"}, {"Authorization": "Basic sesame"}):
        assert operated.fetch("/v1/models", None, NO_KEY | wrong)[0] == 401


def test_routes_behind_a_gate_are_absent_without_it(flagged):
    for path in ("/reset_prefix_cache", "/v1/load_lora_adapter"):
        assert flagged.fetch(path, {})[0] == 404
        assert path not in flagged.fetch("/openapi.json")[1]["paths"]


def test_cors(operated, flagged):
    def preflight(server, origin):
        connection = server.send("/health")
        connection.getresponse().read()
        connection.request("OPTIONS", COMPLETIONS, None, {"Origin": origin, "Access-Control-Request-Method": "POST"})
        return connection.getresponse().getheader("Access-Control-Allow-Origin")

    assert preflight(operated, PAGE) == PAGE
    assert preflight(operated, "http://other.invalid") is preflight(flagged, PAGE) is None
    refusal, _ = respond(operated, COMPLETIONS, SHORT, NO_KEY | {"Origin": PAGE})
    assert (refusal.status, refusal.getheader("Access-Control-Allow-Origin")) == (401, PAGE)


def test_request_ids_and_middleware(operated, flagged):
    response, body = respond(operated, COMPLETIONS, SHORT | {"model": "any name"})
    assert json.loads(body)["id"] == f"cmpl-{response.getheader('X-Request-Id')}"
    assert response.getheader("X-Stamp") == "seen"
    assert respond(operated, "/nothing", None, {"X-Request-Id": "mine"})[0].getheader("X-Request-Id") == "mine"
    assert respond(flagged, COMPLETIONS, SHORT)[0].getheader("X-Request-Id") is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_seen_through_middleware(operated, stream):
    aborted = operated.metric("request_success_total", finished_reason="abort")
    connection = operated.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 3})
    eventually(lambda: operated.metric("num_requests_waiting_by_reason", reason="capacity") == 1)
    wait_for_load(operated, 1)
    connection.close()
    eventually(lambda: operated.metric("kv_cache_usage_perc") == 0)
    assert operated.metric("request_success_total", finished_reason="abort") == aborted + 3


def test_tokenize_and_detokenize(operated, oracle):
    text, messages = "Owls 🦉 hunt<|im_end|>", [{"role": "user", "content": "x"}]
    encoded = oracle.encode(text)
    expected = {"count": len(encoded.ids), "max_model_len": 4096, "tokens": encoded.ids, "token_strs": encoded.tokens}
    assert operated.fetch("/tokenize", {"prompt": text, "return_token_strs": True}) == (200, expected)
    assert operated.fetch("/detokenize", {"tokens": encoded.ids}) == (200, {"prompt": text})
    prompt = operated.chat("x", max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert operated.fetch("/tokenize", {"messages": messages})[1]["tokens"] == prompt
    for path, body, param in (
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "x" * (2**20 + 1)}, "prompt"),
        ("/tokenize", {"messages": messages, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": messages, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        *(("/detokenize", {"tokens": tokens}, "tokens") for tokens in (None, [-1], [2**64], ["1"])),
    ):
        status, answer = operated.fetch(path, body)
        assert (status, answer["error"]["param"]) == (400, param)


def test_resetting_the_prefix_cache(operated):
    def cached():
        return operated.complete([9] * 40, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    assert operated.fetch("/reset_prefix_cache", b"") == (200, {"success": True})
    assert cached() == 0
    assert operated.fetch("/reset_prefix_cache?reset_external=true", b"") == (200, {"success": True})
    running = operated.send(COMPLETIONS, ENDLESS)
    eventually(lambda: operated.metric("num_requests_running"))
    assert operated.fetch("/reset_prefix_cache", b"") == (200, {"success": False})
    assert operated.fetch("/reset_prefix_cache?reset_running_requests=true", b"") == (200, {"success": True})
    assert cached() == 0
    running.close()


def test_the_stream_interval(operated):
    fields = {"max_tokens": 11, "ignore_eos": True, "return_token_ids": True}
    parts = [chunk["choices"][0]["token_ids"] for chunk in operated.complete("x", stream=True, **fields)]
    assert len(parts) <= 4
    assert [token for part in parts for token in part] == operated.complete("x", **fields)["choices"][0]["token_ids"]


def test_a_full_queue(operated):
    wait_for_load(operated, 0)
    operated.hold.touch()
    try:
        first = operated.send(COMPLETIONS, ENDLESS | {"prompt": [5] * 150, "stream": True})
        wait_for_load(operated, 1)
        status, answer = operated.fetch(COMPLETIONS, SHORT | {"stream": True})
        assert (status, "--max-num-queued-tokens" in answer["error"]["message"]) == (503, True)
    finally:
        operated.hold.unlink()
    stream = first.getresponse()
    assert stream.readline().startswith(b"data: ")
    assert operated.fetch(COMPLETIONS, SHORT | {"n": 3})[0] == 200
    status, answer = operated.fetch(COMPLETIONS, SHORT | {"n": 4})
    assert (status, "--max-num-queued-reqs" in answer["error"]["message"]) == (503, True)
    first.close()
    wait_for_load(operated, 0)
    assert read_events(operated.send(COMPLETIONS, SHORT | {"n": 5, "stream": True}).getresponse())


def test_jobs_that_are_too_large_for_any_queue(operated):
    wait_for_load(operated, 0)
    for body, param in (({"prompt": [5] * 2000, "n": 16000}, "n"), ({"prompt": ["x"] * 4}, "prompt")):
        status, answer = operated.fetch(COMPLETIONS, body)
        assert (status, answer["error"]["param"]) == (400, param)


def test_the_phases_of_a_request_add_up(operated):
    phases = ("queue", "prefill", "decode", "inference")
    names = [*(f"request_{phase}_time_seconds_sum" for phase in phases), "e2e_request_latency_seconds_sum"]
    names += ["inter_token_latency_seconds_sum", "time_per_output_token_seconds_count", "iteration_tokens_total_sum"]
    eventually(lambda: operated.metric("kv_cache_usage_perc") == 0)
    before = [operated.metric(name) for name in names]
    operated.complete([11] * 20, max_tokens=5, ignore_eos=True)
    queue, prefill, decode, inference, whole, between, num_gaps, num_computed = (
        operated.metric(name) - old for name, old in zip(names, before, strict=True)
    )
    assert queue > 0 and prefill >= 0.01 and decode >= 0.04
    assert (prefill + decode, queue + inference) == pytest.approx((inference, whole))
    assert (between >= 0.04, num_gaps, num_computed) == (True, 4, 24)


def test_http_metrics_take_no_label_from_a_client(operated):
    operated.fetch("/llm/v1/models")
    operated.fetch("/made/up")
    families = text_string_to_metric_families(operated.fetch("/metrics")[1])
    (family,) = (family for family in families if family.name == "http_requests")
    seen = {(sample.labels["handler"], sample.labels["status"]) for sample in family.samples}
    assert {("/v1/models", "2xx"), ("none", "4xx")} <= seen
    assert not {"/made/up", "/metrics"} & {handler for handler, _ in seen}


def test_the_stats_line(operated):
    connection = operated.send(COMPLETIONS, ENDLESS | {"n": 4})
    operated.wait_for_log(r"generation throughput: [1-9][\d.]* tokens/s, Running: 2 reqs, Waiting: 2 reqs")
    connection.close()


def test_a_span_continues_the_callers_trace(operated, collector):
    trace, parent = "ab" * 16, "cd" * 8
    wait_for_load(operated, 0)
    body = {"prompt": [7] * 5, "max_tokens": 3, "ignore_eos": True, "request_id": "traced"}
    assert operated.fetch(COMPLETIONS, body, {"traceparent": f"00-{trace}-{parent}-01"})[0] == 200
    assert operated.fetch(COMPLETIONS, SHORT, {"traceparent": "rubbish"})[0] == 200
    (span,) = eventually(lambda: [span for span in collector.spans if span.trace_id.hex() == trace])
    values = attributes_of(span)
    assert (span.name, span.parent_span_id.hex(), values["gen_ai.request.id"]) == ("llm_request", parent, "cmpl-traced")
    assert (values["gen_ai.usage.prompt_tokens"], values["gen_ai.usage.completion_tokens"]) == (5, 3)
    assert values["gen_ai.latency.time_in_queue"] < values["gen_ai.latency.time_to_first_token"]


def test_spans_go_over_grpc_by_default(monkeypatch):
    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_in(request))
            return trace_service_pb2.ExportTraceServiceResponse()

    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    mock = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), mock)
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    traces = Traces(f"http://127.0.0.1:{port}", "owl")
    traces.record("left", SamplingParams(), 1.0, None, failed=False)
    traces.close()
    mock.stop(None).wait()
    (span,) = spans
    assert (attributes_of(span)["gen_ai.response.model"], span.status.message) == ("owl", "The request was aborted.")
