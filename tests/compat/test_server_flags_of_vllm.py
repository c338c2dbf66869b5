"""vLLM's flags for logs, roles, streams and the tokenizer's route, and the routes that Octavo lacks."""

import asyncio
import json
import re

import pytest

from octavo.server.http.sending import KeepStreamsAlive
from tests.support.server_process import ServerProcess

TEMPLATE = "{{ (tools or []) | map(attribute='function.name') | join }}|{{ messages[0].content }}"
# Each request waits before it runs, as it would in a queue.
PRELUDE = """
import asyncio
from octavo.server.service import Service
run = Service.run
async def late(self, job):
    await asyncio.sleep(0.3 * (job.params.seed == 7))
    async for item in run(self, job):
        yield item
Service.run = late
"""


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = """--max-model-len 256 --served-model-name m --response-role bot --exclude-tools-when-tool-choice-none
        --enable-tokenizer-info-endpoint --enable-log-outputs --sse-keep-alive-interval 0.05 --tool-call-parser hermes
        --disable-access-log-for-endpoints /health,/metrics"""
    with ServerProcess(tiny_model("llama"), *flags.split(), "--chat-template", TEMPLATE, prelude=PRELUDE) as process:
        yield process.ready()
        assert "Traceback" not in process.log


def test_the_role_of_an_answer(server):
    assert server.chat("x", max_tokens=1)["choices"][0]["message"]["role"] == "bot"
    assert (
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "x"}], max_tokens=1, stream=True
        )
        .__next__()
        .choices[0]
        .delta.role
        == "bot"
    )


@pytest.mark.parametrize(("choice", "prompt"), [("none", "|x"), ("auto", "ping|x")])
def test_tools_that_cannot_be_called_stay_out_of_the_prompt(server, choice, prompt):
    tools = [{"type": "function", "function": {"name": "ping"}}]
    ids = server.chat("x", tools=tools, tool_choice=choice, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.fetch("/detokenize", {"tokens": ids})[1]["prompt"] == prompt


def test_the_tokenizers_settings(server, tiny_model):
    stored = json.loads((tiny_model("llama") / "tokenizer_config.json").read_text())
    _, info = server.fetch("/tokenizer_info")
    assert (info["eos_token"], info["tokenizer_class"]) == (stored["eos_token"], stored["tokenizer_class"])
    assert info["chat_template"] == TEMPLATE


def test_a_stream_that_waits_gets_comments_and_its_whole_text_is_logged(server):
    body = {"prompt": "Owls", "seed": 7, "max_tokens": 6, "ignore_eos": True}
    text = server.fetch("/v1/completions", body)[1]["choices"][0]["text"]
    _, stream = server.fetch("/v1/completions", body | {"stream": True}, {"X-Request-Id": "streamed"})
    assert stream.startswith(": keep-alive\n\n") and stream.endswith("data: [DONE]\n\n")
    server.wait_for_log(re.escape(f"'cmpl-streamed', choice 0: {text!r}, finish_reason length"))


def test_no_comment_falls_inside_an_event():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]})
        for piece in (b"data: {", b"}\n\n", b"data: [DONE]\n\n"):
            await send({"type": "http.response.body", "body": piece, "more_body": b"DONE" not in piece})
            await asyncio.sleep(0.05)

    async def collect(message):
        sent.append(message.get("body", b""))

    sent = []
    asyncio.run(KeepStreamsAlive(app, 0.005)({}, None, collect))
    assert re.fullmatch(rb"data: {}\n\n(: keep-alive\n\n)+data: \[DONE\]\n\n", b"".join(sent))


def test_paths_that_stay_out_of_the_access_log(server):
    for path in ("/health?a=1", "/metrics", "/version"):
        assert server.fetch(path)[0] == 200
    server.wait_for_log("GET /version")
    assert "GET /health" not in server.log and "GET /metrics" not in server.log


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/v1/embeddings", 400, "The model m does not support embeddings"),
        ("/v2/rerank", 400, "reranking"),
        ("/score", 400, "scoring"),
        ("/v1/audio/transcriptions", 400, "transcriptions"),
        ("/sleep", 404, "VLLM_SERVER_DEV_MODE=1"),
        ("/reset_prefix_cache", 404, "VLLM_SERVER_DEV_MODE=1"),
        ("/chat/completions", 404, "under /v1"),
    ],
)
def test_a_missing_route_says_why(server, path, status, words):
    answer = server.fetch(path, {"input": "x"})
    assert answer[0] == status and words in answer[1]["error"]["message"]
