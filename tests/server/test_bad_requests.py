"""A bad request gets a 400 that names its field, before any stream starts, and disturbs nobody."""

import json
import math

import pytest

from octavo.server.http.body import MAX_BODY_BYTES
from tests.support.server_process import read_events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "x"}, CHAT: {"messages": [{"role": "user", "content": "x"}]}}
VOCABULARY = 49152
DEEP = json.loads("[" * 300 + "]" * 300)
TOOLS = [{"type": "function", "function": {"name": "ping"}}]

SHARED = {
    "temperature": [-1, 2.5, "hot", math.nan, math.inf, 10**400],
    "top_p": [0, 1.5],
    "top_k": [-2, 1.5],
    "n": [0, 10**8, True],
    "seed": [2**64],
    "max_tokens": [0, -1, 8193, "8"],
    "min_tokens": [-1],
    "stop": ["", [1], "\ud800", DEEP],
    "logit_bias": [{"9999999": 5}, {"-1": 5}, {str(VOCABULARY): 5}, {"a": 1}, {"1": "x"}, [1]],
    "stop_token_ids": [[9999999], [-1], [VOCABULARY]],
    "allowed_token_ids": [[], [-1], [VOCABULARY]],
    "prompt_logprobs": [21, -2],
    "truncate_prompt_tokens": [0, 8193],
    "cache_salt": ["", "s" * 129, 5],
    "request_id": ["r" * 257],
    "stream_options": [{"include_usage": "yes"}, []],
    "model": [5],
    "echo": ["yes"],
    "response_format": [{"type": "yaml"}, {"type": "json_schema"}],
    "structured_outputs": [{"choice": []}, {"regexp": "a"}],
    "guided_json": ["{", 1],
    "guided_regex": ["("],
    "tool_choice": ["sometimes", "required"],
    "use_beam_search": ["yes"],
    "suffix": ["x"],
    "prompt_embeds": ["AAAA"],
}
OWN = {
    COMPLETIONS: {
        "prompt": [None, "", [""], [], [[]], ["x", ""], 5, {}, [1, "x"], [1.5], [-1], [VOCABULARY], [[1], [10**30]]],
        "logprobs": [21, "2"],
    },
    CHAT: {
        "messages": [
            *(None, [], "x", [5], [{"content": "x"}], [{"role": "user", "content": 5}]),
            [{"role": "user", "content": "\udc00"}],
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        ],
        "logprobs": [2],
        "top_logprobs": [2],
        "max_completion_tokens": [0, 8193],
        "chat_template": ["{{ 1 }}"],
        "reasoning_effort": ["great"],
        "tools": [[5], [{}]],
    },
}
COMBINED = [
    (COMPLETIONS, {"prompt": ["x"] * 1025}, "prompt"),
    (COMPLETIONS, {"prompt": ["x"] * 1000, "n": 1000}, "n"),
    (COMPLETIONS, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    (COMPLETIONS, {"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    (COMPLETIONS, {"stream_options": {"include_usage": True}}, "stream_options"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"tools": TOOLS}, "tool_choice"),
    (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
]


def refusal(server, path, fields):
    status, body = server.fetch(path, GOOD[path] | fields)
    assert status == 400, (fields, body)
    assert body["error"]["code"] == 400
    assert body["error"]["param"] in body["error"]["message"]
    return body["error"]["param"]


@pytest.mark.parametrize("path", GOOD)
def test_bad_fields_beside_a_stream(server, path):
    good = {"prompt": "Once upon a time", "max_tokens": 12, "temperature": 0}
    neighbour = server.send(COMPLETIONS, good | {"stream": True})
    for name, values in (*SHARED.items(), *OWN[path].items()):
        for value in values:
            for stream in (False, True):
                assert refusal(server, path, {name: value, "stream": stream}) == name
    text = "".join(chunk["choices"][0]["text"] for chunk in read_events(neighbour.getresponse()))
    assert text == server.complete(**good)["choices"][0]["text"]
    assert server.fetch("/health")[0] == 200


@pytest.mark.parametrize(("path", "fields", "param"), COMBINED)
def test_fields_that_are_bad_together(server, path, fields, param):
    assert refusal(server, path, fields) == param


def test_neutral_values_pass(flagged):
    neutral = {"response_format": {"type": "text"}, "structured_outputs": {"json": None}, "guided_json": None}
    neutral |= {"tools": [], "tool_choice": "none", "use_beam_search": False, "suffix": "", "user": "u", "n": 1.0}
    assert flagged.chat("x", **neutral)["choices"] == flagged.chat("x")["choices"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'{"n": 1%s}' % (b"0" * 9000),
        b'{"\\ud800": 1}',
    ],
    ids=range(8),
)
def test_a_body_that_is_not_a_json_object(server, body):
    status, answer = server.fetch(COMPLETIONS, body)
    assert (status, answer["error"]["type"]) == (400, "Bad Request")


def test_wrong_routes_types_and_sizes(server):
    assert server.fetch(COMPLETIONS, GOOD[COMPLETIONS], {"Content-Type": "text/plain"})[0] == 400
    assert server.fetch("/v1/nothing")[1]["error"]["code"] == 404
    assert server.fetch(COMPLETIONS)[1]["error"]["code"] == 405
    assert server.fetch(COMPLETIONS, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1))
    assert server.fetch(COMPLETIONS, chunked, {"Transfer-Encoding": "chunked"})[0] == 413
    server.send(COMPLETIONS, b"{", {"Content-Length": "100"}).close()
    assert server.fetch("/health")[0] == 200


@pytest.mark.parametrize("path", GOOD)
def test_no_value_of_any_field_gives_a_500(flagged, path):
    names = {*SHARED, *OWN[COMPLETIONS], *OWN[CHAT], "bad_words", "priority", "documents", "chat_template_kwargs"}
    names |= {"min_p", "repetition_penalty", "presence_penalty", "truncation_side", "ignore_eos", "stream"}
    values = [True, -1, 2**31, 2**63, 10**30, 1e308, 1e-320, "\0", [2**63], [[""]], [{"role": ""}], {"1": 1e308}]
    for name in sorted(names):
        for value in values:
            fields = GOOD[path] | {"max_tokens": 1, "temperature": 1, name: value}
            assert flagged.fetch(path, fields)[0] in (200, 400, 404), fields
