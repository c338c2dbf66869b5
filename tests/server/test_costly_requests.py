"""What a request makes the server do, hold and send is bounded by its cost. These count work, and read no clock."""

import asyncio
import gc
import hashlib
import json
import random
import sys
import threading
import tracemalloc
import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
import tokenizers

from octavo import AsyncLLM, EngineArgs, SamplingParams
from octavo.api.constraints import Constraints
from octavo.api.offload import offload
from octavo.api.outputs import Logprob
from octavo.core.plan import TokenLogprobs
from octavo.core.sampling_params import RequestOutputKind
from octavo.engine.engine import Engine
from octavo.server.admission import Cost, Queue
from octavo.server.app import build_app
from octavo.server.args import ServerArgs
from octavo.server.errors import ApiError
from octavo.server.http import body as body_module
from octavo.server.http import json_writer, sending
from octavo.server.in_process import InProcessClient
from octavo.server.protocols.openai import reply
from octavo.server.service import Service
from octavo.text.tokenizer import Tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
CONTEXT, LIMIT = 8192, 20_000
HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def serve(tiny_model):
    """Makes a service with the given settings, and a function that posts to it. All share one engine."""
    args = EngineArgs(str(tiny_model("qwen3")), hf_overrides={"max_position_embeddings": CONTEXT}, max_num_seqs=16)
    llm = AsyncLLM(args)

    def build(**settings):
        service = Service(llm, args, ServerArgs(tool_call_parser="hermes", **settings), [])
        client = InProcessClient(service)

        def post(path, fields, on_piece=None):
            data = fields if isinstance(fields, bytes) else json.dumps({"temperature": 0, **fields}).encode()
            return client.post(path, data, on_piece)

        return service, post

    yield build
    llm.shutdown()


def spy(monkeypatch, owner, name):
    """The arguments of each call of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *args, **how: calls.append(args) or method(self, *args, **how))
    return calls


def random_completion(rng):
    """A body, and its cost by the table in the docs."""
    prompts = [rng.choices(range(3, 49152), k=rng.choice([1, 9, 60])) for _ in range(rng.choice([1, 1, 3, 40]))]
    n, max_tokens = rng.choice([1, 2, 7, 300]), rng.choice([1, 4, 4, 3000])
    fields = {"prompt": prompts, "n": n, "max_tokens": max_tokens, "logprobs": rng.choice([None, 0, 20])}
    fields |= {name: rng.random() < 0.5 for name in ("echo", "stream", "return_token_ids")}
    fields["prompt_logprobs"] = None if fields["stream"] else rng.choice([None, 1, 20])
    if max_tokens == 3000:  # It is charged for these, and ends at once.
        fields["logit_bias"] = {2: 100}
    scored = fields["prompt_logprobs"]
    scored = fields["logprobs"] if scored is None and fields["echo"] else scored
    per_token, per_prompt_token = (0 if count is None else 4 * (count + 1) for count in (fields["logprobs"], scored))
    return fields, sum(n * (256 + (4 + per_prompt_token) * len(one) + (1 + per_token) * max_tokens) for one in prompts)


@pytest.mark.parametrize("count", [80, pytest.param(300, marks=pytest.mark.full)])
def test_the_cost_decides_admission_and_bounds_the_reply(serve, monkeypatch, count):
    service, post = serve(max_request_cost=LIMIT)
    added, rng, statuses = spy(monkeypatch, Engine, "add"), random.Random(count), Counter()

    async def run():
        for _ in range(count):
            fields, cost = random_completion(rng)
            added.clear()
            answer = await post(COMPLETIONS, fields)
            statuses[answer.status] += 1
            if cost > LIMIT:
                message = json.loads(answer.body)["error"]["message"]
                assert (answer.status, added) == (400, [])
                assert f"costs {cost} and may cost {LIMIT} (--max-request-cost)" in message
            else:
                assert (answer.status, len(added)) == (200, fields["n"] * len(fields["prompt"]))
                assert len({sequence.job_id for (sequence,) in added}) == 1
                assert len(answer.body) < 40 * cost

    asyncio.run(run())
    assert min(statuses[200], statuses[400]) > count // 5 and service.queue.num_jobs == 0


def test_a_request_without_max_tokens_gets_what_the_limit_allows(serve, monkeypatch):
    _, post = serve(max_request_cost=11_000)
    added, fields = spy(monkeypatch, Engine, "add"), {"messages": HELLO, "n": 2, "logit_bias": {2: 100}}
    answer = asyncio.run(post(CHAT, fields))
    affordable = 11_000 // 2 - 256 - 4 * json.loads(answer.body)["usage"]["prompt_tokens"]
    assert [sequence.max_tokens for (sequence,) in added] == [affordable] * 2
    for more in ({"max_tokens": affordable + 1}, {"n": 3}):
        assert asyncio.run(post(CHAT, fields | more)).status == 400
    assert asyncio.run(post(CHAT, fields | {"max_tokens": affordable})).status == 200


def test_parameters_are_checked_once_for_all_prompts(serve, monkeypatch):
    _, post = serve()
    encoded, compiled = spy(monkeypatch, Tokenizer, "encode"), spy(monkeypatch, Constraints, "guide_maker")
    checked = spy(monkeypatch, SamplingParams, "__post_init__")
    fields = {"prompt": ["a"] * 30, "max_tokens": 1, "bad_words": [f"w{index}" for index in range(10)]}
    assert asyncio.run(post(COMPLETIONS, fields | {"structured_outputs": {"regex": "a+"}})).status == 200
    assert (len(encoded), len(compiled), len(checked)) == (30 + 2 * 10, 1, 2)


def turns(count):
    return [{"role": ("user", "assistant")[index % 2], "content": "a"} for index in range(count | 1)]


def functions(count):
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(count)}}
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


SHORT = {"max_tokens": 1, "truncate_prompt_tokens": 4}
GROWING = {
    "keys": lambda size: (COMPLETIONS, {"prompt": "a", **dict.fromkeys(map(str, range(size)), 0)} | SHORT),
    "NaN": lambda size: (COMPLETIONS, {**dict.fromkeys(map(str, range(size)), 0), "z": float("nan")}),
    "ids": lambda size: (COMPLETIONS, {"prompt": [1000] * size * 9, "max_tokens": 1}),
    "messages": lambda size: (CHAT, {"messages": turns(size)} | SHORT),
    "tools": lambda size: (CHAT, {"messages": HELLO, "tools": functions(size)} | SHORT),
    "scores": lambda size: (
        COMPLETIONS,
        {"prompt": [5] * 9, "n": size // 200, "echo": True, "logprobs": 20} | SHORT | {"truncate_prompt_tokens": 9},
    ),
    "items": lambda size: ("/v1/responses", {"input": turns(size), "max_output_tokens": 1} | SHORT),
    "blocks": lambda size: ("/v1/messages", {"messages": turns(size)} | SHORT),
    "count": lambda size: ("/v1/messages/count_tokens", {"messages": turns(size)}),
    "tokenize": lambda size: ("/tokenize", {"messages": turns(size), "return_token_strs": True}),
    "detokenize": lambda size: ("/detokenize", {"tokens": [1000] * size * 2}),
}


@pytest.mark.parametrize("name", GROWING)
def test_the_loop_does_not_work_through_a_large_body_or_reply(serve, name):
    _, post = serve()

    async def count_calls(size):
        path, fields = GROWING[name](size)
        data, events = json.dumps(fields).encode(), Counter()
        sys.setprofile(lambda frame, event, _: events.update([event]))  # For this thread alone.
        try:
            assert (await post(path, data)).status in (200, 400)
        finally:
            sys.setprofile(None)
        return events["call"] + events["c_call"]

    _, small, large = (asyncio.run(count_calls(size)) for size in (1300, 1300, 3900))
    assert large - small < 2600


def test_large_work_waits_only_for_its_like():
    async def run():
        gate = threading.Event()
        large = [asyncio.create_task(offload(1 << 24, gate.wait)) for _ in range(64)]
        await asyncio.sleep(0)
        try:
            return [await offload(size, sys.getswitchinterval) for size in (1 << 12, 1 << 20)]
        finally:
            gate.set()
            await asyncio.gather(*large)

    usual = sys.getswitchinterval()
    assert max(asyncio.run(run())) < usual == sys.getswitchinterval()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_reply_in_pieces_is_the_reply_at_once(serve, monkeypatch, path, stream):
    _, post = serve()
    fields = {"messages": HELLO, "logprobs": True, "top_logprobs": 5} if path == CHAT else {"logprobs": 5, "echo": True}
    fields |= {"prompt": "red fox " * 9, "max_tokens": 1 if stream else 30, "n": 1 if stream else 3, "stream": stream}
    fields |= {"return_token_ids": True, "request_id": "r", "prompt_logprobs": None if stream else 2}
    monkeypatch.setattr(reply.time, "time", lambda: 1.0)
    monkeypatch.setattr(reply, "INLINE_SIZE", 1 << 30)
    expected, pieces = asyncio.run(post(path, fields)).body, []
    monkeypatch.setattr(reply, "INLINE_SIZE", 0)
    for module in (json_writer, sending):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 100)
    asyncio.run(post(path, fields, pieces.append))
    assert b"".join(pieces) == expected
    assert len(pieces) > len(expected) // 700 and max(map(len, pieces)) < 1000


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize"])
def test_a_long_list_or_text_of_tokens_is_made_as_it_is_sent(serve, tiny_model, path):
    _, post = serve()
    library = tokenizers.Tokenizer.from_file(str(tiny_model("qwen3") / "tokenizer.json"))
    if path == "/tokenize":
        fields = {"prompt": "\U000e0041" * 100_000, "return_token_strs": True}
        whole = library.encode(fields["prompt"])
        expected = {"count": len(whole), "max_model_len": CONTEXT, "tokens": whole.ids, "token_strs": whole.tokens}
    else:
        fields = {"tokens": library.encode(f'{"#" * 800}🦩"\n').ids * 10_000}
        expected = {"prompt": library.decode(fields["tokens"])}
    expected, digest = json.dumps(expected, separators=(",", ":")).encode(), hashlib.sha256()
    asyncio.run(post("/tokenize", {"prompt": "\U000e0041" * 50_000}))  # What is worked out once is not counted.
    tracemalloc.start()
    try:
        asyncio.run(post(path, fields, digest.update))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert digest.digest() == hashlib.sha256(expected).digest()
    assert peak_bytes < 12 << 20


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_logprobs_that_nobody_has_read_are_held_in_arrays(serve, kind):
    llm = serve()[0].llm

    async def generate(flat):
        fields = {"temperature": 0, "max_tokens": 200, "ignore_eos": True, "logprobs": 3, "prompt_logprobs": 1}
        outputs = llm.generate([5, 6, 7], SamplingParams(**fields, output_kind=kind, flat_logprobs=flat), "r")
        gc.collect()
        boxed_before, generated = count_boxed(), llm.stats().generated_tokens
        first = asyncio.ensure_future(anext(outputs))
        while llm.stats().generated_tokens < generated + 150:
            await asyncio.sleep(0.001)
        await llm.pause_generation(mode="keep", clear_cache=False)
        boxed = count_boxed() - boxed_before
        await llm.resume_generation()
        read = [await first, *[output async for output in outputs]]
        return boxed, list(read[0].prompt_logprobs), [one for output in read for one in output.outputs[0].logprobs]

    def count_boxed():
        return sum(type(one) in (Logprob, TokenLogprobs) for one in gc.get_objects())

    (boxed, prompt, positions), (boxed_lists, prompt_lists, lists) = (asyncio.run(generate(on)) for on in (True, False))
    assert boxed < 50 < 300 < boxed_lists
    assert (prompt, positions) == ([{}, *prompt_lists[1:]], lists) and len(lists) == 200


def job(num_sequences, length=1, kept=0):
    return Cost(0, num_sequences, num_sequences * length, length, kept)


def test_no_job_nor_any_number_of_its_like_shuts_out_a_small_one():
    rng = random.Random(3)
    for _ in range(200):
        max_sequences = rng.choice([16, 1000, 32768])
        queue = Queue(max_sequences, 100 * max_sequences, 1, lambda: 0)
        large = job(rng.randint(8, 2 * max_sequences), rng.randint(1, 400))
        with ExitStack() as stack:
            with pytest.raises(ApiError, match="queue is full"):
                while True:
                    stack.enter_context(queue.holding(large))
            assert queue.num_jobs > 0
            with queue.holding(job(1)):
                pass
        assert queue.empty.is_set()


def test_jobs_wait_for_room_for_their_output_and_small_ones_pass_them():
    async def run():
        queue, large = Queue(100, 100, 1000, lambda: 0), job(2, kept=5000)
        await queue.reserve_output(large)
        second = asyncio.create_task(queue.reserve_output(large))
        await asyncio.sleep(0)
        await queue.reserve_output(job(2, kept=400))
        queue.free_output(job(2, kept=400))
        await asyncio.sleep(0)
        assert not second.done()
        queue.free_output(large)
        await second

    asyncio.run(run())


def test_open_bodies_share_a_budget_that_small_ones_never_need(serve, monkeypatch):
    monkeypatch.setattr(body_module, "MIN_BUDGET_BYTES", 1 << 20)
    service, post = serve(max_num_queued_tokens=1000)
    small = {"prompt": "a", "max_tokens": 1}
    large = small | {"user": "u" * 200_000}

    async def run():
        await service.llm.pause_generation(mode="keep")
        tasks = []
        for fields in (large, large, small):
            num_jobs = service.queue.num_jobs
            tasks.append(asyncio.create_task(post(COMPLETIONS, fields)))
            while service.queue.num_jobs == num_jobs and not tasks[-1].done():
                await asyncio.sleep(0.001)
        await service.llm.resume_generation()
        return [answer.status for answer in (*await asyncio.gather(*tasks), await post(COMPLETIONS, large))]

    assert asyncio.run(run()) == [200, 503, 200, 200]


@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize"])
def test_a_large_body_that_waits_for_a_thread_is_dropped_when_its_client_leaves(serve, monkeypatch, path):
    service, _ = serve()
    service.metrics = None  # The fixture's app has registered them.
    data = json.dumps({"prompt": "a" * (1 << 21)}).encode()
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    messages, sent, counted = [{"type": "http.request", "body": data}], [], []
    monkeypatch.setattr(body_module, "count_values", counted.append)

    async def receive():
        return messages.pop() if messages else {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    async def run():
        gate = threading.Event()
        ahead = asyncio.create_task(offload(1 << 24, gate.wait))
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(build_app(service)(scope, receive, send), 60)
        finally:
            gate.set()
        await ahead
        await offload(1 << 24, int)

    asyncio.run(run())
    assert sent[0]["status"] == 499 and not counted


def test_cancelled_work_does_not_keep_its_arguments_while_it_is_queued():
    async def run():
        gate, argument = threading.Event(), set()
        is_kept = weakref.ref(argument)
        ahead, behind = (asyncio.create_task(offload(1 << 24, *call)) for call in ([gate.wait], [len, argument]))
        await asyncio.sleep(0)
        behind.cancel()
        await asyncio.wait([behind])
        del argument, behind
        await asyncio.sleep(0)
        try:
            return is_kept()
        finally:
            gate.set()
            await ahead

    assert asyncio.run(run()) is None


def test_a_body_of_too_many_values_is_refused_unparsed(serve, monkeypatch):
    _, post = serve()
    monkeypatch.setattr(body_module, "parse_json", None)
    answer = asyncio.run(post(COMPLETIONS, b'{"x":[%s0]}' % (b"[]," * body_module.MAX_BOXED_VALUES)))
    assert (answer.status, b"may hold 1048576 keys" in answer.body) == (400, True)


def test_the_default_limits_are_above_what_people_send(serve):
    service, _ = serve()

    async def cost(num_prompts, length, **fields):
        (prompt,) = await service.llm.check_prompts([[5]], SamplingParams(**fields))
        stretched = replace(prompt, token_ids=[5] * length, max_tokens=fields["max_tokens"])
        return Cost.of([stretched] * num_prompts).total

    for batch in (
        cost(1, 1 << 20, max_tokens=1 << 17, logprobs=20),
        cost(1024, 4096, max_tokens=1, logprobs=1, prompt_logprobs=1),
        cost(1024, 512, max_tokens=4096, n=8),
        cost(1, 100, max_tokens=1024, n=16384),
    ):
        assert asyncio.run(batch) < service.args.max_request_cost


BODIES = {
    COMPLETIONS: {"prompt": ["a", [5, 6]], "logprobs": 2, "echo": True, "logit_bias": {"5": 1}, "bad_words": ["b"]},
    CHAT: {"messages": turns(3), "tools": functions(2), "logprobs": True, "top_logprobs": 2, "stop": ["b"], "n": 2},
    "/v1/responses": {"input": turns(3), "max_output_tokens": 2, "metadata": {"a": "b"}, "instructions": "a"},
    "/v1/messages": {"messages": turns(3), "system": [{"type": "text", "text": "a"}], "stop_sequences": ["b"]},
    "/v1/messages/count_tokens": {"messages": turns(3), "tools": [{"name": "f", "input_schema": {}}]},
    "/tokenize": {"messages": turns(3), "return_token_strs": True},
    "/detokenize": {"tokens": [5, 6]},
}


def mutate(rng, value):
    """Swell or replace one value somewhere inside."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = mutate(rng, value[key])
        return changed
    times = rng.choice([2, 200, 20_000])
    if rng.random() < 0.6 and isinstance(value, str | list | int):
        return value * times
    many_keys = dict.fromkeys(map(str, range(times)), 1)
    return rng.choice([None, -1, 10**30, float("nan"), "\ud800", "🦩" * times, [[]] * times, many_keys, [value]])


@pytest.mark.full
@pytest.mark.parametrize("path", BODIES)
def test_fuzzed_bodies_get_an_answer_or_a_short_refusal(serve, path):
    service, post = serve(max_request_cost=4000)
    rng, statuses = random.Random(path), Counter()
    good = {"prompt": "Once", "max_tokens": 3, "logprobs": 1}

    async def run():
        expected = json.loads((await post(COMPLETIONS, good)).body)["choices"]
        for _ in range(120):
            fields = mutate(rng, {"max_tokens": 2, "temperature": 0, "stream": rng.random() < 0.3, **BODIES[path]})
            data = json.dumps(fields).encode()
            data = data[: rng.randrange(len(data))] if rng.random() < 0.05 else data
            answer, beside = await asyncio.gather(post(path, data), post(COMPLETIONS, good))
            statuses[answer.status] += 1
            assert answer.status == 200 or (answer.status in (400, 413) and len(answer.body) < 4000), answer.body[:200]
            assert json.loads(beside.body)["choices"] == expected

    asyncio.run(run())
    assert min(statuses[200], statuses[400]) > 10 and service.queue.num_jobs == 0
