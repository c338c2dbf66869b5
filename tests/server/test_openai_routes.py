"""Chat and completions on a real model, through the official client and on the wire."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from octavo.cli.bench import run as bench
from octavo.core.version import __version__

STORY = "Once upon a time"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    assert [choice["finish_reason"] is not None for choice in choices] == [False] * (len(choices) - 1) + [True]
    return "".join(choice["text"] if "text" in choice else choice["delta"]["content"] for choice in choices)


def both_ways(server, prompt, **fields):
    """The first choice, once the stream is seen to agree with it."""
    choice, chunks = server.complete(prompt, **fields)["choices"][0], server.complete(prompt, stream=True, **fields)
    assert joined(chunks) == choice["text"]
    assert [chunks[-1]["choices"][0][key] for key in ("finish_reason", "stop_reason")] == [
        choice["finish_reason"],
        choice["stop_reason"],
    ]
    return choice


@pytest.fixture(scope="module")
def story(server):
    return server.complete(STORY, max_tokens=12, return_token_ids=True)["choices"][0]


def test_the_official_client_chats(server, smollm):
    request = {"model": smollm, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 12, "stop": "."}
    answer = server.client.chat.completions.create(**request)
    assert re.fullmatch("chatcmpl-[0-9a-f]{16}", answer.id)
    assert (answer.object, answer.model, answer.choices[0].finish_reason) == ("chat.completion", smollm, "stop")
    assert "Paris" in answer.choices[0].message.content

    first, *middle, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (first.object, first.choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == answer.choices[0].message.content
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)
    assert {chunk.id for chunk in (*middle, last)} == {first.id}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_official_client_completes_lists_and_fails(server, smollm, story):
    answer = server.client.completions.create(model=smollm, prompt=STORY, temperature=0, max_tokens=None)
    assert answer.choices[0].text.startswith(story["text"])
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(smollm, 8192)]
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="other", prompt=STORY)
    assert (caught.value.param, caught.value.type) == ("model", "NotFoundError")


def test_choices_of_several_prompts(server, oracle):
    prompts, fields = [STORY, "My hobby is"], {"n": 2, "seed": 11, "temperature": 1, "max_tokens": 5}
    token_ids = [oracle.encode(prompt).ids for prompt in prompts]
    answer = server.complete(token_ids, ignore_eos=True, return_token_ids=True, **fields)
    texts = [choice["text"] for choice in answer["choices"]]
    assert [(c["index"], c["prompt_token_ids"]) for c in answer["choices"]] == [
        (i, token_ids[i // 2]) for i in range(4)
    ]
    assert texts == [oracle.decode(choice["token_ids"]) for choice in answer["choices"]]
    assert len(set(texts)) == 4
    num_prompt = sum(map(len, token_ids))
    assert [answer["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        num_prompt,
        20,
        num_prompt + 20,
    ]
    chunks = server.complete(prompts, ignore_eos=True, stream=True, stream_options={"include_usage": True}, **fields)
    assert [joined(chunks, index) for index in range(4)] == texts
    assert chunks[-1]["usage"] == answer["usage"]
    assert not any("usage" in chunk for chunk in chunks[:-1])


def test_usage_of_a_chat_with_two_choices(server):
    fields = {"n": 2, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    answer = server.chat("Count", **fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.chat("Count", stream=True, stream_options=options, **fields)
    num_prompt = len(answer["prompt_token_ids"])
    for usage in (answer["usage"], last["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (num_prompt, 8)
        assert usage["prompt_tokens_details"]["cached_tokens"] < num_prompt
    assert chunks[0]["prompt_token_ids"] == answer["prompt_token_ids"]
    for index in range(2):
        opening, *rest = (chunk for chunk in chunks if chunk["choices"][0]["index"] == index)
        assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
        assert [i for chunk in rest for i in chunk["choices"][0]["token_ids"]] == answer["choices"][index]["token_ids"]
        assert [chunk["usage"]["completion_tokens"] for chunk in (opening, rest[-1])] == [0, 4]


def test_a_stop_string_never_leaks_and_held_text_is_released(server, story):
    text = story["text"]
    stop = text[8:16]
    choice = both_ways(server, STORY, max_tokens=12, stop=[stop])
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text[:8], "stop", stop)
    assert both_ways(server, STORY, max_tokens=12, stop=[text[-7:] + "@@"])["text"] == text
    assert server.complete(STORY, stop=" ", min_tokens=6)["usage"]["completion_tokens"] >= 6


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_token(server, story, oracle, include):
    ids = story["token_ids"]
    choice = both_ways(server, STORY, stop_token_ids=[ids[3]], include_stop_str_in_output=include)
    assert (choice["text"], choice["stop_reason"]) == (oracle.decode(ids[: 3 + include]), ids[3])


def test_a_character_split_over_tokens(server, oracle):
    lead, continuation = (oracle.token_to_id(piece) for piece in ("Ä", "Ł"))
    fields = {"allowed_token_ids": [lead, continuation], "logit_bias": {lead: 100, continuation: 60}, "max_tokens": 2}
    fields["repetition_penalty"] = 10  # Once the lead byte is out, the other wins.
    assert both_ways(server, "Copy:", logprobs=1, **fields)["text"] == "ğ"
    content = server.chat("Copy:", logprobs=True, **fields)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for token in content for byte in token["bytes"]) == "ğ".encode()


def test_chat_logprobs_list_the_sampled_token_first(server, oracle):
    fields = {"max_tokens": 2, "logprobs": True, "top_logprobs": 3, "logit_bias": {oracle.token_to_id("Ġcat"): 100}}
    answer = server.chat("Hi", prompt_logprobs=1, return_token_ids=True, **fields)
    content = answer["choices"][0]["logprobs"]["content"]
    for token in content:
        own, best, second = token["top_logprobs"]
        assert own == {"token": " cat", "logprob": token["logprob"], "bytes": list(b" cat")}
        assert 0 > best["logprob"] >= second["logprob"] > own["logprob"]
    first, *positions = answer["prompt_logprobs"]
    assert first is None
    assert [int(next(iter(position))) for position in positions] == answer["prompt_token_ids"][1:]
    chunks = server.chat("Hi", stream=True, **fields)[1:]
    assert [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["content"]] == content


def test_scoring_a_prompt_agrees_with_generating_it(server, oracle):
    made = server.complete(STORY, max_tokens=3, logprobs=2)["choices"][0]
    text = STORY + made["text"]
    answer = server.complete(text, echo=True, max_tokens=0, logprobs=2)
    scored = answer["choices"][0]["logprobs"]
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (text, 0)
    assert scored["tokens"] == [oracle.decode([token_id]) for token_id in oracle.encode(text).ids]
    assert scored["text_offset"] == [start for start, _ in oracle.encode(text).offsets]
    assert (scored["token_logprobs"][0], scored["top_logprobs"][0]) == (None, None)
    for key in ("token_logprobs", "top_logprobs"):
        assert scored[key][-3:] == made["logprobs"][key]

    chunks = server.complete(STORY, echo=True, max_tokens=3, logprobs=2, n=2, stream=True)
    for index in range(2):
        parts = [chunk["choices"][0]["logprobs"] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert {key: [item for part in parts for item in part[key]] for key in scored} == scored
    assert both_ways(server, oracle.encode(text).ids, echo=True, max_tokens=0)["text"] == text
    assert both_ways(server, "Owls", echo=True, max_tokens=0, logprobs=0, truncate_prompt_tokens=1)["text"] == "ls"


def test_chat_echo_continues_the_last_message(server):
    messages = [*QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "The capital of France is"}]}]
    fields = {"messages": messages, "continue_final_message": True, "echo": True, "max_tokens": 1}
    assert server.chat("", **fields)["choices"][0]["message"]["content"] == "The capital of France is Paris"
    assert joined(server.chat("", stream=True, **fields)) == "The capital of France is Paris"


def test_cached_tokens_and_salts(server):
    prompt = random.Random(1).choices(range(1000, 9000), k=70)
    answers = [server.complete(prompt, max_tokens=2, logprobs=1, cache_salt=salt) for salt in (None, None, "a", "a")]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 64, 0, 64]
    assert all(answer["choices"] == answers[0]["choices"] for answer in answers)


@pytest.mark.parametrize("length", [31, 32, 33, 65])
def test_a_repeated_prompt_answers_alike_and_is_still_scored_whole(server, length):
    prompt = random.Random(length).choices(range(1000, 9000), k=length)
    cold, *repeats = (server.complete(prompt, max_tokens=2, logprobs=1) for _ in range(3))
    assert [answer["choices"] for answer in repeats] == [cold["choices"]] * 2
    assert repeats[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == (length - 1) // 32 * 32
    scored, fresh = (server.complete(prompt, echo=True, max_tokens=0, logprobs=2, cache_salt=s) for s in (None, "new"))
    assert scored["choices"] == fresh["choices"]
    scores = scored["choices"][0]["logprobs"]["token_logprobs"]
    assert [score is None for score in scores] == [True] + [False] * (length - 1)


def test_an_answer_is_the_same_in_a_crowd(server):
    def ask(length):
        return server.complete([*range(500, 500 + length)], max_tokens=6, logprobs=2, temperature=1, seed=3)["choices"]

    alone = ask(9)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, [3, 17, 9, 1, 30, 9]))[2::3] == [alone, alone]


def test_request_ids(server):
    body = {"prompt": STORY, "max_tokens": 3, "request_id": "body"}
    assert server.fetch("/v1/completions", body)[1]["id"] == "cmpl-body"
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: server.fetch("/v1/completions", body, {"X-Request-Id": 'a"b'}), range(2))
        assert [answer["id"] for _, answer in answers] == ['cmpl-a"b'] * 2


def test_the_key_guards_all_but_the_probes(server):
    for credentials in ("", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer \xff"):
        headers = {"Authorization": credentials}
        for path, body in (("/v1/models", None), ("/v1/completions", {"prompt": "x"}), ("/elsewhere", None)):
            assert server.fetch(path, body, headers) == (401, {"error": "Unauthorized"})
    assert server.fetch("/health", None, headers) == (200, "")
    assert server.fetch("/version", None, headers) == (200, {"version": __version__})
    assert server.fetch("/metrics", None, headers)[0] == 200
    assert "sesame" not in server.log


def test_metrics_count_what_was_served(server, smollm):
    expected = {
        "prompt_tokens_total": 2 * 40,
        "prompt_tokens_cached_total": 32,
        "prefix_cache_queries_total": 2 * 40,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 2 * 3,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "inter_token_latency_seconds_count": 2 * 2,
        "request_prompt_tokens_sum": 2 * 40,
        "request_generation_tokens_sum": 2 * 3,
        "request_params_max_tokens_sum": 2 * 3,
    }

    def read():
        values = {name: server.metric(name, model_name=smollm, engine="0") for name in expected}
        return values | {"length": server.metric("request_success_total", finished_reason="length")}

    before = read()
    server.complete([777] * 40, max_tokens=3, ignore_eos=True)
    server.complete([777] * 40, max_tokens=3, ignore_eos=True, stream=True)
    assert {name: value - before[name] for name, value in read().items()} == expected | {"length": 2}
    assert server.metric("cache_config_info", block_size="32") == 1


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_bench_counts_what_the_server_counts(server, capsys, endpoint):
    before = server.metric("generation_tokens_total")
    flags = f"--endpoint {endpoint} --api-key {server.key} --num-prompts 3 --input-len 10 --output-len 4 --json"
    assert bench([server.url, *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["total_output_tokens"] == 12 == server.metric("generation_tokens_total") - before - 1
    assert 0 < result["mean_ttft_ms"] <= result["mean_e2el_ms"]
