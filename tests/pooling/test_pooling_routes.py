"""The pooling routes, over a socket and in `run-batch`, against the Python API on the same models."""

import asyncio
import base64
import json
import shutil
from contextlib import closing, contextmanager

import ml_dtypes
import numpy as np
import pytest

from octavo import LLM, PoolingParams
from octavo.cli.local_model import LocalModel
from octavo.cli.main import main
from octavo.core.lora_request import LoRARequest
from octavo.server.in_process import InProcessClient
from tests.support.server_process import ServerProcess
from tests.support.tiny_poolers import CLS, CONTEXT, SEP, data, texts, write_json, write_modules

TEXTS, LONG = texts(5, 40, 9), texts(CONTEXT + 20)[0]
TEMPLATE = "{% for message in messages %}{{ message.content }} yes {% endfor %}"


@pytest.fixture(scope="module")
def folder(pooler, tmp_path_factory):
    """An embedder with prompts and an adapter."""
    import copy

    import peft

    source, model = pooler("bert")
    folder = shutil.copytree(source, tmp_path_factory.mktemp("embedder") / "model")
    write_modules(folder, {"pooling_mode": "mean"})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "q "}})
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | {"is_matryoshka": True})
    config = peft.LoraConfig(r=4, target_modules=["value"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(folder.parent / "adapter")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, enable_lora=True)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--served-model-name", "m", "--enable-lora", "--lora-modules", f"tuned={folder.parent / 'adapter'}"]
    flags += ["--enable-log-requests", "--max-request-cost", "400000", "--chat-template", TEMPLATE]
    with ServerProcess(folder, *flags, key="sesame") as process:
        yield process.ready()
        assert "Traceback" not in process.log


def post(server, path, **fields):
    status, body = server.fetch(path, fields)
    assert status == 200, body
    return body


def embeddings(server, **fields):
    return [item["embedding"] for item in post(server, "/v1/embeddings", **fields)["data"]]


def lists(outputs):
    return [values.tolist() for values in data(outputs)]


@contextmanager
def in_process(folder):
    with closing(LocalModel({"model": str(folder)}).load()) as service:
        client = InProcessClient(service)

        def fetch(path, **fields):
            return json.loads(asyncio.run(client.post(path, json.dumps(fields).encode())).body)

        yield service, client, fetch


def test_the_openai_client_gets_the_python_apis_bits(server, llm, folder):
    expected, create = llm.embed(TEXTS, use_tqdm=False), server.client.embeddings.create
    ids = [output.prompt_token_ids for output in expected]
    for given, options in ((TEXTS, {}), (TEXTS, {"encoding_format": "float"}), (ids, {})):
        reply = create(model="m", input=given, **options)
        assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(lists(expected)))
        assert (reply.model, reply.usage.total_tokens) == ("m", sum(map(len, ids)))
    assert embeddings(server, input=TEXTS[0]) == embeddings(server, input=ids[0]) == lists(expected[:1])
    assert embeddings(server, input=TEXTS, dimensions=48) == lists(expected)
    short = llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=8), use_tqdm=False)
    assert embeddings(server, input=TEXTS, dimensions=8) == lists(short)
    tuned = llm.embed(TEXTS, lora_request=LoRARequest("tuned", 1, str(folder.parent / "adapter")), use_tqdm=False)
    assert embeddings(server, input=TEXTS, model="tuned") == lists(tuned) != lists(expected)


def test_chats_prompts_and_truncation(server):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    rendered = embeddings(server, input=[f"{text} yes" for text in TEXTS], add_special_tokens=False)
    assert embeddings(server, messages=chats) == embeddings(server, input=chats) == rendered
    assert embeddings(server, messages=chats[0]) == embeddings(server, input=chats[0]) == rendered[:1]
    assert embeddings(server, input="a", input_type="search_query") == embeddings(server, input="q a")
    assert embeddings(server, input="a", input_type="search_document") == embeddings(server, input="a")
    assert embeddings(server, input="a b c", truncate_prompt_tokens=4) == embeddings(server, input="a b")
    cut = post(server, "/v2/embed", texts=["a b c"], truncate="START", max_tokens=4)["embeddings"]["float"]
    assert cut == embeddings(server, input="b c")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("fp8_e4m3", ml_dtypes.float8_e4m3fn)],
)
def test_binary_encodings(server, name, dtype):
    expected = np.array(embeddings(server, input=TEXTS), np.float32).astype(dtype)
    words, fields = expected.view(f"u{expected.itemsize}"), {"input": TEXTS, "embed_dtype": name, "endianness": "big"}
    rows = [row.astype(f">u{expected.itemsize}").tobytes() for row in words]
    assert list(map(base64.b64decode, embeddings(server, **fields, encoding_format="base64"))) == rows
    with closing(server.send("/v1/embeddings", fields | {"encoding_format": "bytes"})) as connection:
        response = connection.getresponse()
        body, items = response.read(), json.loads(response.getheader("metadata"))["data"]
    assert [(body[item["start"] : item["end"]], item["shape"]) for item in items] == [(row, [48]) for row in rows]


def test_coheres_types(server):
    floats = embeddings(server, input=TEXTS)
    reply = post(server, "/v2/embed", texts=TEXTS, embedding_types=["float", "ubinary", "binary", "base64"])
    signs = [[int("".join(str(int(x >= 0)) for x in row[at : at + 8]), 2) for at in range(0, 48, 8)] for row in floats]
    assert reply["texts"] == TEXTS and reply["embeddings"] == {
        "float": floats,
        "ubinary": signs,
        "binary": [[byte - 128 for byte in row] for row in signs],
        "base64": [base64.b64encode(np.array(row, "<f4").tobytes()).decode() for row in floats],
    }
    inputs = [{"content": [{"type": "text", "text": text}]} for text in TEXTS]
    assert post(server, "/v2/embed", inputs=inputs)["embeddings"] == {"float": floats}


def test_a_long_reply_comes_whole_and_is_counted(server, llm):
    many, before = texts(*[100] * 12), server.metric("request_success_total", finished_reason="stop")
    reply = post(server, "/pooling", input=many, task="token_embed", request_id="mine")
    assert [item["data"] for item in reply["data"]] == lists(
        llm.encode(many, pooling_task="token_embed", use_tqdm=False)
    )
    assert server.metric("request_success_total", finished_reason="stop") == before + 12
    server.wait_for_log("Received request 'pooling-mine': prompt ")


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", LONG]},
            "input",
            "set truncate_prompt_tokens. This is about the input at index 1",
        ),
        ("/v2/embed", {"texts": [LONG]}, "texts", "set max_tokens."),
        ("/v2/embed", {"texts": ["a", "a b c"], "truncate": "NONE", "max_tokens": 4}, "texts", "index 1 has 5 tokens"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "input_type names"),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, "documents", "maximum context length"),
        ("/v1/embeddings", {"input": [[9, 10]]}, "input", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [CLS, 99999, SEP]}, "input", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": []}, "input", "not empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "a string"),
        ("/v1/embeddings", {"input": ["a"] * 1025}, "input", "1024"),
        ("/v1/embeddings", {}, "input", "required"),
        ("/v1/embeddings", {"input": "a", "messages": []}, "messages", "both"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize", "use_activation"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions", "at most 48"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "priority", "--scheduling-policy"),
        ("/v2/embed", {"texts": ["a"], "input_type": "owl"}, "input_type", "one of query"),
        (
            "/v2/embed",
            {"texts": ["a"], "output_dimension": 9, "embedding_types": ["binary"]},
            "embedding_types",
            "of 8",
        ),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "text_1", "one query"),
        ("/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents", "must be text"),
        ("/pooling", {"input": texts(*[100] * 90), "task": "token_embed"}, "input", "--max-request-cost"),
        ("/classify", {"input": "a"}, None, "does not support classification; it answers on /v1/embeddings, /v2/embed"),
        ("/v1/chat/completions", {}, None, "does not support generating text"),
        ("/v1/messages", {}, None, "does not support generating text"),
    ],
)
def test_refusals_name_their_cause(server, path, fields, param, words):
    status, body = server.fetch(path, fields)
    assert (status, body["error"].get("param")) == (400, param) and words in body["error"]["message"]


def test_the_key_the_page_and_the_schema(server):
    assert server.fetch("/v1/embeddings", {"input": "a"}, {"Authorization": "Bearer other"})[0] == 401
    assert server.fetch("/v1/embeddings", {"input": "a", "model": "other"})[0] == 404
    assert "does not chat" in server.fetch("/")[1]
    paths = server.fetch("/openapi.json")[1]["paths"]
    assert "/v2/rerank" in paths and "/v1/completions" not in paths


def test_a_cross_encoder_scores_ranks_and_labels(pooler):
    folder = pooler("bert", "ForSequenceClassification", num_labels=1)[0]
    llm = LLM(folder)
    scores = [output.outputs.score for output in llm.score("a b", TEXTS, use_tqdm=False)]
    order = np.argsort(scores)[::-1].tolist()
    with in_process(folder) as (_, _, fetch):
        assert [item["score"] for item in fetch("/v1/score", queries="a b", documents=TEXTS)["data"]] == scores
        assert fetch("/v2/rerank", query="a b", documents=[{"text": text} for text in TEXTS], top_n=2)["results"] == [
            {"index": index, "document": {"text": TEXTS[index]}, "relevance_score": scores[index]}
            for index in order[:2]
        ]
        assert "document" not in fetch("/rerank", query="a", documents="b", return_documents=False)["results"][0]
        (probs,) = lists(llm.classify("a", use_tqdm=False))
        assert fetch("/classify", input="a")["data"] == [
            {"index": 0, "label": "LABEL_0", "num_classes": 1, "probs": probs}
        ]


def test_a_client_that_leaves_frees_its_place(folder):
    async def run(service, client):
        await service.llm.pause_generation(mode="keep")
        count_open = service.llm._replicas._threads[0].count_open_sequences
        request = asyncio.create_task(client.post("/v1/embeddings", json.dumps({"input": TEXTS}).encode()))
        while not count_open():
            await asyncio.sleep(0.001)
        request.cancel()
        while count_open() or service.queue.num_jobs:
            await asyncio.sleep(0.001)

    with in_process(folder) as (service, client, _):
        asyncio.run(asyncio.wait_for(run(service, client), 60))
        assert service.metrics.replicas[0].ended["abort"]._value.get() == len(TEXTS)


def test_run_batch(folder, llm, tmp_path):
    bodies = [("/v1/embeddings", {"input": TEXTS}), ("/score", {"text_1": "a", "text_2": "a"})]
    bodies += [("/v1/embeddings", {"input": "a", "encoding_format": "bytes"})]
    lines = (json.dumps({"custom_id": index, "url": url, "body": body}) for index, (url, body) in enumerate(bodies))
    (tmp_path / "in").write_text("\n".join(lines))
    assert main(["run-batch", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--model", str(folder)]) == 0
    vectors, score, binary = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [item["embedding"] for item in vectors["response"]["body"]["data"]] == lists(
        llm.embed(TEXTS, use_tqdm=False)
    )
    assert score["response"]["body"]["data"][0]["score"] == pytest.approx(1) and "base64" in binary["error"]["message"]
