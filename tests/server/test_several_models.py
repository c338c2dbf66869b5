"""Several models on one port, over a real socket."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import LLM, LoRARequest
from octavo.cli import serve
from octavo.cli.main import main
from tests.support.generation import answer, greedy
from tests.support.server_process import ServerProcess, eventually, read_events
from tests.support.tiny_adapters import random_adapter

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = [5, 6, 7, 8]
CHAT = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": PROMPT, "ignore_eos": True, "stream": True}
# Steps wait while the file is there, and fail while it says so.
GATE = """
import os, time
from octavo.engine.engine import Engine
step = Engine.step
def gated(engine):
    while os.path.exists(path := os.environ["GATE"]):
        assert not os.path.isdir(path), "a fault in a step"
        time.sleep(0.01)
    return step(engine)
Engine.step = gated
"""


def solo(llm, prompt=PROMPT, count=6, **options):
    found = answer(llm, prompt, greedy(count, logprobs=0, ignore_eos=True), **options)
    return [position[token].logprob for position, token in zip(found.logprobs, found.token_ids, strict=True)]


def served(server, name, prompt=PROMPT, count=6):
    reply = server.complete(prompt, model=name, max_tokens=count, logprobs=0, ignore_eos=True)
    assert reply["model"] == name
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def embedded(server, text, **fields):
    return server.fetch("/v1/embeddings", {"input": text, **fields})[1]["data"][0]["embedding"]


def cards(server):
    return {card["id"]: card for card in server.fetch("/v1/models")[1]["data"]}


def samples(server, name):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    return {s.labels["model_name"]: s.value for family in families for s in family.samples if s.name == name}


def await_waiting(server, name, count):
    eventually(lambda: samples(server, "octavo:model_requests_waiting")[name] == count)


def write_config(folder, models, **shared):
    (path := folder / "set.yaml").write_text(json.dumps({"models": models, **shared}))
    return f"--config={path}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("set")
    for seed, name in enumerate(["blue", "red"]):
        random_adapter(folder / name, tiny_model("qwen2"), seed)
    shutil.copytree(tiny_model("llama"), folder / "broken")
    (folder / "broken" / "model.safetensors").write_bytes(b"\xff" * 99)
    return folder


@pytest.fixture(scope="module")
def expected(folder, tiny_model):
    qwen = LLM(tiny_model("qwen2"), enable_lora=True)
    adapted = {name: solo(qwen, lora_request=LoRARequest(name, 1, folder / name)) for name in ("blue", "red")}
    found = {"llama": solo(LLM(tiny_model("llama"))), "qwen": solo(qwen), **adapted}
    assert len(set(map(tuple, found.values()))) == 4
    return found


@pytest.fixture(scope="module")
def server(folder, tiny_model):
    """It has room for one model."""
    models = [
        {"model": MINILM, "served-model-name": "mini", "max-model-len": 64},
        {"model": str(tiny_model("llama")), "served-model-name": ["llama", "alias"], "chat-template": "{{'L'}}"},
        {"model": str(tiny_model("qwen2")), "served-model-name": "qwen", "enable-lora": True, "max-model-len": 100}
        | {"lora-modules": [f"blue={folder / 'blue'}"], "chat-template": "{{'Q Q Q'}}"},
        {"model": str(folder / "broken"), "served-model-name": "broken"},
    ]
    switches = ("SERVER_DEV_MODE", "ALLOW_RUNTIME_LORA_UPDATING", "ENABLE_RESPONSES_API_STORE")
    env = {f"VLLM_{name}": "1" for name in switches} | {"GATE": str(folder / "gate")}
    flags = ["--max-loaded-models", "1", "--max-model-len", "128", "--enable-tokenizer-info-endpoint"]
    with ServerProcess(write_config(folder, models), *flags, key="sesame", env=env, prelude=GATE) as process:
        process.first_cards = cards(process.ready())
        yield process


@pytest.fixture
def gate(folder):
    yield folder / "gate"
    (folder / "gate").unlink(missing_ok=True)


def test_the_list_describes_each_model_before_any_is_loaded(server):
    shown = {name: (card["state"], card["max_model_len"]) for name, card in server.first_cards.items()}
    contexts = {"mini": 64, "llama": 128, "alias": 128, "qwen": 100, "blue": 100}
    assert shown == {name: ("unloaded", size) for name, size in contexts.items()} | {"broken": ("failed", None)}
    assert server.first_cards["blue"]["parent"] == "qwen" and server.first_cards["qwen"]["tasks"] == ["generate"]
    assert "embed" in server.first_cards["mini"]["tasks"] and "safetensors" in server.first_cards["broken"]["error"]


def test_each_gives_its_solo_bits_under_mixed_load_with_few_swaps(server, expected):
    vector = LLM(MINILM).embed("one port", use_tqdm=False)[0].outputs.embedding
    before = sum(samples(server, "octavo:model_loads_total").values())

    def client(name):
        ask = (lambda: embedded(server, "one port")) if name == "mini" else (lambda: served(server, name))
        return [ask() for _ in range(8)]

    names = ["llama", "qwen", "blue", "mini"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, names)) == [8 * [(expected | {"mini": vector})[name]] for name in names]
    assert sum(samples(server, "octavo:model_loads_total").values()) - before < 16
    assert sum(samples(server, "octavo:model_loaded").values()) == 1


@pytest.mark.parametrize(("name", "count", "context"), [("llama", 1, 128), ("qwen", 3, 100)])
def test_every_protocol_goes_to_the_named_model(server, name, count, context):
    def post(path, **fields):
        status, reply = server.fetch(path, {"model": name, **fields})
        assert status == 200 and reply.get("model", name) == name, reply
        return reply

    assert post("/v1/chat/completions", messages=CHAT, max_tokens=1)["usage"]["prompt_tokens"] == count
    assert post("/v1/responses", input="Hello", max_output_tokens=1)["usage"]["input_tokens"] == count
    assert post("/v1/responses/input_tokens", input="Hello")["input_tokens"] == count
    assert post("/v1/messages", messages=CHAT, max_tokens=1)["usage"]["input_tokens"] == count
    assert post("/v1/messages/count_tokens", messages=CHAT)["input_tokens"] == count
    tokens = post("/tokenize", messages=CHAT)
    assert (tokens["count"], tokens["max_model_len"]) == (count, context)
    text = post("/detokenize", tokens=tokens["tokens"])["prompt"]
    assert f"'{text}'" in server.fetch(f"/tokenizer_info?model={name}")[1]["chat_template"]


def test_what_needs_no_model_loads_none(server):
    stored = server.fetch("/v1/responses", {"model": "qwen", "input": "Hello", "max_output_tokens": 1})[1]
    assert server.complete(PROMPT, max_tokens=1)["model"] == "llama"  # The first that generates.
    before = samples(server, "octavo:model_loads_total")
    assert server.fetch(f"/v1/responses/{stored['id']}") == (200, stored)
    for path in ("/", "/health", "/health?model=qwen", "/load", "/version", "/openapi.json"):
        assert server.fetch(path)[0] == 200
    assert server.fetch("/reset_prefix_cache", {}) == (200, {"success": True})
    for path, name, status, words in [
        ("/v1/completions", "HuggingFaceTB/SmolLM2-135M-Instruct", 404, "this server has mini, llama, alias, qwen"),
        ("/v1/completions", "mini", 400, "mini does not support generating text"),
        ("/v1/embeddings", "qwen", 400, "qwen does not support embeddings"),
        ("/classify", "mini", 400, "mini does not support classification"),
    ]:
        found, reply = server.fetch(path, {"model": name, "prompt": "a", "input": "a"})
        assert found == status and words in reply["error"]["message"]
    assert samples(server, "octavo:model_loads_total") == before
    assert server.fetch("/v1/models", headers={"Authorization": ""})[0] == 401


def test_a_swap_waits_for_a_stream_and_a_client_that_leaves_causes_none(server, expected, gate):
    served(server, "llama")
    gate.touch()
    stream = server.send("/v1/completions", LONG | {"model": "llama", "max_tokens": 100}).getresponse()
    leaver = server.send("/v1/embeddings", {"model": "mini", "input": "a"})
    await_waiting(server, "mini", 1)
    before = samples(server, "octavo:model_loads_total")
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(served, server, "qwen")
        await_waiting(server, "qwen", 1)
        leaver.close()
        await_waiting(server, "mini", 0)
        assert cards(server)["llama"]["state"] == "loaded" and server.fetch("/health")[0] == 200
        gate.unlink()
        assert read_events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert waiter.result() == expected["qwen"]
    assert samples(server, "octavo:model_loads_total") == before | {"qwen": before["qwen"] + 1}


def test_a_background_response_holds_its_model_and_another_model_continues_it(server, gate):
    served(server, "llama")
    gate.touch()
    fields = {"model": "llama", "input": "Hello", "background": True, "max_output_tokens": 3}
    first = server.fetch("/v1/responses", fields)[1]["id"]
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(served, server, "qwen")
        await_waiting(server, "qwen", 1)
        with pytest.raises(TimeoutError):
            waiter.result(1.2)
        gate.unlink()
    assert server.fetch(f"/v1/responses/{first}")[1]["usage"]["output_tokens"] == 3
    fields = {"model": "qwen", "input": "Go on", "previous_response_id": first, "max_output_tokens": 1}
    assert server.fetch("/v1/responses", fields)[1]["model"] == "qwen"


def test_adapters_counters_and_randomness_go_on_through_a_swap(server, expected, folder, tmp_path):
    def load(name):
        return server.fetch("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path / "red")})[0]

    def first_sample():
        served(server, "llama")
        return server.complete(PROMPT, model="qwen", temperature=2, max_tokens=9, ignore_eos=True)["choices"][0]["text"]

    shutil.copytree(folder / "red", tmp_path / "red")
    assert [load("alias"), load("blue"), load("red")] == [400, 400, 200]
    shutil.rmtree(tmp_path / "red")
    before = samples(server, "vllm:generation_tokens_total")["qwen"]
    assert first_sample() != first_sample()
    assert served(server, "red") == expected["red"]
    assert samples(server, "vllm:generation_tokens_total")["qwen"] == before + 9 + 9 + 6
    assert server.fetch("/v1/unload_lora_adapter", {"lora_name": "red"})[0] == 200 and "red" not in cards(server)


def test_a_paused_model_is_not_unloaded(server, expected):
    assert server.fetch("/pause", {})[0] == 400 and server.fetch("/pause?model=qwen", {})[0] == 200
    status, reply = server.fetch("/v1/completions", {"model": "llama", "prompt": PROMPT})
    assert status == 503 and "beside qwen" in reply["error"]["message"]
    assert server.fetch("/is_paused?model=qwen")[1] == {"is_paused": True}
    assert server.fetch("/resume?model=qwen", {})[0] == 200 and served(server, "llama") == expected["llama"]


def test_a_model_that_fails_fails_its_own_requests_until_it_is_mended(server, expected, folder, tiny_model):
    def refusal():
        status, reply = server.fetch("/v1/completions", {"model": "broken", "prompt": PROMPT})
        assert status == 500 and cards(server)["broken"]["error"] in reply["error"]["message"]
        assert [server.fetch(path)[0] for path in ("/health", "/health?model=broken")] == [200, 503]
        return reply["error"]["message"]

    weights, sound = folder / "broken" / "model.safetensors", (tiny_model("llama") / "model.safetensors").read_bytes()
    served(server, "qwen")
    assert "is not a safetensors file" in refusal() and cards(server)["qwen"]["state"] == "loaded"
    weights.write_bytes(sound[:-8] + b"\xff" * 8)
    assert "NaN" in refusal()
    weights.write_bytes(sound)
    assert served(server, "broken") == expected["llama"] and cards(server)["broken"]["error"] is None
    assert "Traceback" not in server.log


def test_an_engine_that_dies_is_loaded_again_and_a_signal_drains_those_that_wait(tiny_model, expected, gate):
    llama, qwen = (str(tiny_model(name)) for name in ("llama", "qwen2"))
    flags = ["--max-loaded-models", "1", "--idle-unload-seconds", "0.1", "--shutdown-timeout", "100"]
    with ServerProcess(llama, *flags, env={"GATE": str(gate)}, prelude=GATE, others=[qwen]) as server:
        gate.mkdir()
        status, reply = server.ready().fetch("/v1/completions", {"prompt": PROMPT})
        gate.rmdir()
        assert status == 500 and "a fault in a step" in reply["error"]["message"]
        assert served(server, llama) == expected["llama"]
        eventually(lambda: cards(server)[llama]["state"] == "unloaded")

        gate.touch()
        stream = server.send("/v1/completions", LONG | {"max_tokens": 5}).getresponse()
        with ThreadPoolExecutor(1) as pool:
            waiter = pool.submit(served, server, qwen)
            await_waiting(server, qwen, 1)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.fetch("/health")[0] == 503)
            assert server.fetch("/v1/completions", {"prompt": PROMPT})[0] == 503
            gate.unlink()
            assert read_events(stream)[-1]["choices"][0]["finish_reason"] == "length"
            assert waiter.result() == expected["qwen"]
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("models", "line", "words"),
    [
        (None, "serve A B --served-model-name x", "is for one model"),
        (None, "serve A --enable-lora true", "a switch takes no value"),
        (None, "serve A B --max-loaded-models 0", "1 or more"),
        (None, "serve A B --idle-unload-seconds -1", "0 or more"),
        (None, "serve A B --memory-budget 8", "such as 8G"),
        (None, "serve A B --distributed-executor-backend ray", "Ray"),
        (None, "serve A B --port 0 --max-num-seqs 0", "max-num-seqs"),
        (None, "run-batch A B", "Name one model"),
        (None, "chat A --idle-unload-seconds 5", "is for `octavo serve`"),
        (["A", "B"], "chat", "takes one model"),
        (["A", "B"], "serve C", "name none outside"),
        (["A", "A"], "serve", "have the name 'A'"),
        (["A", {"model": "B", "enable-lora": True, "lora-modules": ["A=p"]}], "serve", "have the name 'A'"),
        (["A", {"model": "B", "api-key": "k"}], "serve", "--api-key is for the whole server"),
        (["A", {"model": "B", "max-num-seqs": "x"}], "serve", "entry 2 of models: --max-num-seqs must be"),
        (["A", {"dtype": "half"}], "serve", "entry 2 of models names no model"),
        ("A", "serve", "must be a list"),
    ],
)
def test_a_wrong_list_is_refused_before_anything_is_opened(models, line, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *given: None)
    monkeypatch.setattr(serve, "_prepare_process", lambda args: None)
    assert main([*line.split(), *([write_config(tmp_path, models)] if models else [])]) == 2
    assert words in capsys.readouterr().err


def test_plan_sizes_the_set_as_the_server_does(tiny_model, capsys):
    names = [str(tiny_model(name)) for name in ("llama", "qwen2")]

    def plan(budget):
        status = main(["plan", *names, "--memory-budget", budget, "--json"])
        return status, json.loads(capsys.readouterr().out)

    assert plan("100M")[0] == 1
    assert plan("400M")[1]["num_always_fitting"] == 1
    status, report = plan("600M")
    assert (status, report["num_always_fitting"]) == (0, 2)
    assert 598 << 20 <= sum(model["part_bytes"] for model in report["models"]) <= 600 << 20
    assert main(["plan", *names, "--gpu", "H100"]) == 0 and "All can be loaded at once" in capsys.readouterr().out
    with ServerProcess(names[0], "--memory-budget", "600M", others=names[1:]) as server:
        for name in names:
            served(server.ready(), name)
        families = text_string_to_metric_families(server.fetch("/metrics")[1])
        (configs,) = (family.samples for family in families if family.name == "vllm:cache_config_info")
    sizes = {one.labels["model_name"]: int(one.labels["kv_cache_memory_bytes"]) for one in configs}
    assert sizes == {model["model"]: model["cache_bytes"] for model in report["models"]}


@pytest.mark.full
@pytest.mark.parametrize("room", ["3", "1"])
def test_real_models_give_their_solo_bits(smollm, room):
    names, prompts = [smollm, smollm.replace("135M", "360M")], [list(range(9, 9 + size)) for size in (5, 40, 90)]
    wanted = {}
    for name in names:
        llm = LLM(name)
        wanted |= {(name, index): solo(llm, prompt, 12) for index, prompt in enumerate(prompts)}
    llm = LLM(MINILM)
    for index, prompt in enumerate(prompts):
        wanted[MINILM, index] = llm.embed(str(prompt), use_tqdm=False)[0].outputs.embedding

    with ServerProcess(smollm, "--max-loaded-models", room, others=[names[1], MINILM]) as server:

        def ask(key):
            name, prompt = key[0], prompts[key[1]]
            return embedded(server, str(prompt), model=name) if name == MINILM else served(server, name, prompt, 12)

        server.ready()
        with ThreadPoolExecutor(len(wanted)) as pool:
            assert list(pool.map(ask, 2 * [*wanted])) == 2 * [*wanted.values()]
