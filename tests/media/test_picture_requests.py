"""Pictures on every route and offline.

Block keys cover tokens and pixels, so a request that hits all of another's blocks had the same prompt and pictures.
"""

import asyncio
import base64
import itertools
import json
import pickle
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo import LLM, AsyncEngineArgs, AsyncLLM, LoRARequest, SamplingParams
from octavo.core.errors import ValidationError
from octavo.runner.pictures import Pictures
from octavo.server.args import ServerArgs
from octavo.server.in_process import InProcessClient
from octavo.server.service import Service
from tests.support.picture_files import Site, data_url, image_part, noise, saved
from tests.support.server_process import ServerProcess, eventually

CHAT = "/v1/chat/completions"
BLOCK = 8
SETTINGS = {"load_format": "dummy", "block_size": BLOCK, "kv_cache_memory_bytes": 4 << 20}
PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=1)
A, B = noise(50, 41), noise(20, 70)
PLAIN = "<|im_start|>User:<image>Compare <image><end_of_utterance>\nAssistant:"
LOG_DECODES = """from octavo.media.decoders import Decoders
def prepare(self, data, *recipe, usual=Decoders.prepare):
    print("Decoding", tuple(data[19:24:4]), flush=True)  # A small PNG's width and height.
    return usual(self, data, *recipe)
Decoders.prepare = prepare"""
_salts = map(str, itertools.count())


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image)}


def image_block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(image)).decode()},
    }


def comparing(first, second):
    return [user(image_part(first), text("Compare "), image_part(second))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def server(picture_model, folder):
    flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--enable-prompt-tokens-details", "--api-key", "one", "two", "--max-request-cost", "6000"]
    flags += ["--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_IMAGE_FETCH_TIMEOUT": "100"}
    with ServerProcess(picture_model, *flags, key="one", env=env, prelude=LOG_DECODES) as process:
        yield process.ready()
        assert "Traceback" not in process.log


@pytest.fixture(scope="module")
def llm(picture_model):
    return LLM(picture_model, **SETTINGS)


def post(server, path, headers=None, **fields):
    status, body = server.fetch(path, {"temperature": 0, **fields}, headers)
    assert status == 200, body
    return body


def chat(server, messages, headers=None, **fields):
    """The prompt's tokens, and how many of them were cached."""
    body = post(server, CHAT, headers, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    return body["prompt_token_ids"], body["usage"]["prompt_tokens_details"]["cached_tokens"]


def all_blocks(token_ids):
    return (len(token_ids) - 1) // BLOCK * BLOCK


def test_a_chats_tokens_are_those_of_transformers(server, picture_model):
    import transformers

    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(picture_model),
        transformers.AutoTokenizer.from_pretrained(picture_model),
        image_seq_len=4,
        chat_template=json.loads((picture_model / "chat_template.json").read_text())["chat_template"],
    )
    prompt = processor.apply_chat_template(
        [user({"type": "image"}, text("Compare "), {"type": "image"})], add_generation_prompt=True
    )
    expected = processor(text=prompt, images=[A, B])["input_ids"][0]
    assert prompt == PLAIN and chat(server, comparing(A, B))[0] == expected
    assert post(server, "/tokenize", messages=comparing(A, B))["tokens"] == expected
    assert server.fetch("/v1/models")[1]["data"][0]["input_modalities"] == ["text", "image"]


def test_only_the_same_pictures_under_the_same_key_are_a_hit(server, folder):
    salt = next(_salts)
    token_ids, _ = chat(server, comparing(A, B), cache_salt=salt)
    A.save(folder / "a.bmp")
    with Site({"/b": saved(B)}) as site:
        assert chat(server, comparing((folder / "a.bmp").as_uri(), f"{site.url}/b"), cache_salt=salt)[1] == all_blocks(
            token_ids
        )
    other_ids, num_cached = chat(server, comparing(A, noise(20, 70, seed=1)), cache_salt=salt)
    assert other_ids == token_ids and 20 < num_cached < len(token_ids) - 20
    assert chat(server, comparing(A, B), {"Authorization": "Bearer two"}, cache_salt=salt)[1] == 0


def test_each_key_decodes_a_picture_once(server):
    messages = [user(image_part(noise(7, 7)))]
    for key, path in itertools.product(("one", "two"), ("/tokenize", CHAT, CHAT)):
        post(server, path, {"Authorization": f"Bearer {key}"}, messages=messages, max_tokens=1)
    chat(server, [user(image_part(noise(7, 8)))])
    server.wait_for_log(r"Decoding \(7, 8\)")
    assert server.log.count("Decoding (7, 7)") == 2


def with_a_result():
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [text("Seen:"), image_part(B)]}
    return [user(text("See "), image_part(A), text("\nand look")), {"role": "assistant", "tool_calls": [call]}, result]


def test_anthropics_messages_give_the_prompt_of_a_chat(server):
    token_ids, _ = chat(server, with_a_result(), cache_salt=(salt := next(_salts)))
    messages = [
        user(text("See "), image_block(A), text("\nand look")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "c", "content": [text("Seen:"), image_block(B)]}),
    ]
    usage = post(server, "/v1/messages", messages=messages, max_tokens=1, cache_salt=salt)["usage"]
    assert usage["cache_read_input_tokens"] == all_blocks(token_ids) and token_ids.count(49190) == 4 * (5 + 3)
    assert post(server, "/v1/messages/count_tokens", messages=messages)["input_tokens"] == len(token_ids)


def test_responses_give_the_prompt_of_a_chat_and_keep_their_pictures(server):
    token_ids, _ = chat(server, with_a_result(), cache_salt=(salt := next(_salts)))
    items = [
        user(text("See ", "input_text"), input_image(A), text("\nand look", "input_text")),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [text("Seen:", "input_text"), input_image(B)]},
    ]
    fields = {"max_output_tokens": 1, "cache_salt": salt}
    first = post(server, "/v1/responses", input=items, **fields)
    second = post(server, "/v1/responses", input="And?", previous_response_id=first["id"], **fields)
    for response in (first, second):
        assert response["usage"]["input_tokens_details"]["cached_tokens"] >= all_blocks(token_ids)
    assert post(server, "/v1/responses/input_tokens", input=items)["input_tokens"] == len(token_ids)


@pytest.mark.parametrize(
    ("path", "fields", "param", "problem"),
    [
        (
            CHAT,
            {"messages": comparing(A, saved(B)[:-99])},
            "messages",
            "picture in messages[0].content[2] is a damaged",
        ),
        (CHAT, {"messages": [user({"type": "image_url", "image_url": 5})]}, "messages", "must be a URL"),
        (CHAT, {"messages": [user({"type": "input_audio"})]}, "messages", "'input_audio'"),
        (CHAT, {"messages": comparing(A, "file:///")}, "messages", "under --allowed-local-media-path"),
        (CHAT, {"messages": comparing(A, B), "mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs", "--trust-"),
        (CHAT, {"messages": comparing(A, B), "truncate_prompt_tokens": 30}, "truncate_prompt_tokens", "a picture"),
        (CHAT, {"messages": [user(*[image_part(A)] * 13)]}, "messages", "maximum context length"),
        (CHAT, {"messages": [user(*[image_part(A)] * 5)]}, "messages", f"pictures cost {5 * 5 * 32 * 32 * 3 // 12}."),
        ("/v1/responses", {"input": [user({"type": "input_image", "file_id": "f"})]}, "input", "keeps no files"),
        ("/v1/responses", {"input": [user(input_image(b"no"))]}, "input", "input[0].content[0] is not a picture"),
    ],
)
def test_refusals(server, path, fields, param, problem):
    status, body = server.fetch(path, fields)
    assert (status, body["error"]["param"]) == (400, param) and problem in body["error"]["message"]


def test_slow_sites_hold_up_no_other_picture(server):
    released = []
    with Site({"/slow": lambda write: eventually(lambda: released)}) as site:
        waiting = [server.send(CHAT, {"messages": comparing(A, f"{site.url}/slow")}) for _ in range(6)]
        eventually(lambda: len(site.requests) == 6)
        assert chat(server, comparing(B, A))[0]
        released.append(True)
        for connection in waiting:
            with closing(connection):
                assert connection.getresponse().status == 400


def test_an_adapter_that_changes_the_tower_is_refused_before_a_stream_starts(picture_model, tmp_path):
    modules = ("text_model.layers.0.self_attn.q_proj", "vision_model.encoder.layers.0.self_attn.q_proj")
    factors = {"A": np.ones((2, 32), np.float32), "B": np.ones((32, 2), np.float32)}
    tensors = {f"base_model.model.model.{one}.lora_{side}.weight": factors[side] for one in modules for side in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    async def statuses():
        adapter = await engine.prepare_lora(LoRARequest("tuned", 1, str(tmp_path)))
        client = InProcessClient(Service(engine, args, ServerArgs(), [adapter]))
        fields = {"model": "tuned", "stream": True, "max_tokens": 1}
        chats = ([user(text("Hello"))], [user(image_part(A))])
        return [(await client.post(CHAT, json.dumps(fields | {"messages": one}).encode())).status for one in chats]

    engine = AsyncLLM(args := AsyncEngineArgs(str(picture_model), **SETTINGS, enable_lora=True))
    assert asyncio.run(statuses()) == [200, 400]
    engine.shutdown()


def test_the_tower_reads_a_picture_again_after_a_reset(picture_model, monkeypatch):
    async def counts():
        client = InProcessClient(Service(engine, args, ServerArgs(), []))
        chat = json.dumps({"messages": [user(image_part(A))], "max_tokens": 1}).encode()
        seen = []
        for path, body in ((CHAT, chat), (CHAT, chat), ("/reset_encoder_cache", b""), (CHAT, chat)):
            assert (await client.post(path, body)).status == 200
            seen.append(len(tiles))
        return seen

    tiles, read = [], Pictures._read
    monkeypatch.setattr(Pictures, "_read", lambda *arguments: tiles.append(None) or read(*arguments))
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    engine = AsyncLLM(args := AsyncEngineArgs(str(picture_model), **SETTINGS, enable_prefix_caching=False))
    first, *later = asyncio.run(counts())
    engine.shutdown()
    assert first > 0 and later == [first, first, 2 * first]


def result(output):
    return output.prompt_token_ids, output.outputs[0].cumulative_logprob


def generate(llm, prompt, *images, params=PARAMS, **fields):
    prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **fields}
    return result(llm.generate(prompt | {"multi_modal_data": {"image": list(images)}}, params, use_tqdm=False)[0])


def test_every_offline_form_gives_the_same_bits(llm, picture_model):
    expected = generate(llm, PLAIN, A, B)
    assert generate(llm, PLAIN, A, noise(20, 70, seed=1))[1] != expected[1]
    assert generate(llm, llm.get_tokenizer().encode(PLAIN), A, B) == generate(llm, expected[0], A, B) == expected
    messages = [user({"type": "image_pil", "image_pil": A}, text("Compare "), image_part(B))]
    assert result(llm.chat(messages, PARAMS, use_tqdm=False)[0]) == expected
    whole = {"do_image_splitting": False}
    (output,) = llm.chat(messages, PARAMS, use_tqdm=False, mm_processor_kwargs=whole)
    assert result(output) == generate(llm, PLAIN, A, B, mm_processor_kwargs=whole)
    assert output.prompt_token_ids.count(49190) == 8

    async def main():
        prompt = {"prompt": PLAIN, "multi_modal_data": {"image": [A, saved(B)]}}
        prepared = await engine.prepare(prompt, PARAMS)
        for form in (prompt, prepared, pickle.loads(pickle.dumps(prepared))):
            assert [result(output) async for output in engine.generate(form, PARAMS, "id")][-1] == expected

    engine = AsyncLLM(AsyncEngineArgs(str(picture_model), **SETTINGS))
    asyncio.run(main())
    engine.shutdown()


@pytest.mark.full
def test_replicas_in_the_engines_own_process_give_the_same_bits_after_a_sleep(llm, picture_model, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    apart = LLM(picture_model, **SETTINGS, data_parallel_size=2, enable_sleep_mode=True)
    assert generate(apart, PLAIN, saved(A), B) == (expected := generate(llm, PLAIN, A, B))
    apart.sleep()
    apart.wake_up()
    assert generate(apart, PLAIN, A, B) == expected


def test_truncation_cuts_text_and_moves_the_pictures(llm):
    token_ids, _ = expected = generate(llm, PLAIN, A, B)
    cutting = SamplingParams(temperature=0, max_tokens=2, logprobs=1, truncate_prompt_tokens=len(token_ids))
    assert generate(llm, "word " * 300 + PLAIN, A, B, params=cutting) == expected
    with pytest.raises(ValidationError, match="only key is image"):
        llm.generate({"prompt": PLAIN, "multi_modal_data": {"video": A}})


def test_a_batch_reads_pictures_and_leaves_pillow_to_the_decoders(picture_model, tmp_path):
    script = "import sys\nfrom octavo.cli.main import main\nmain()\nprint('PIL' in sys.modules)"
    for name, messages in (("text", [user(text("Hello"))]), ("pictures", comparing(A, B))):
        line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"messages": messages, "max_tokens": 1}}
        (source := tmp_path / name).write_text(json.dumps(line))
        flags = [
            "-i",
            source,
            "-o",
            target := tmp_path / f"{name}.out",
            "--model",
            picture_model,
            "--load-format",
            "dummy",
        ]
        done = subprocess.run(
            [sys.executable, "-c", script, "run-batch", *flags], capture_output=True, text=True, check=True
        )
        usage = json.loads(target.read_text())["response"]["body"]["usage"]
        assert (done.stdout.split()[-1], usage["prompt_tokens"] > 32) == ("False", name == "pictures")
