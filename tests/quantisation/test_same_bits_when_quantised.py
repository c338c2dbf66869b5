"""In every format, a request's logprobs depend on nothing but the request and its adapter."""

import itertools

import pytest

from octavo import LLM, LoRARequest, SamplingParams
from tests.support.packed_checkpoints import FORMATS, VOCAB
from tests.support.runner_rig import random_tokens
from tests.support.tiny_adapters import random_adapter

SHARED = random_tokens(19, VOCAB)
PROMPTS = [SHARED + random_tokens(22, VOCAB, 1), SHARED[:1], SHARED + random_tokens(5, VOCAB, 2)]
COMMON = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3}
STYLES = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(temperature=0.9, seed=7, n=2, **COMMON),
    SamplingParams(temperature=0, prompt_logprobs=1, **COMMON),
]
QUICK = {"int8", "int4", "awq", "gptq", "gptq_ordered", "w8a8", "fp8_channel"}
AT_LOAD = ("int8", "int4", "fp8")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in (*AT_LOAD, *FORMATS)]
)
def test_alone_and_with_everything_at_once(packed, name, tmp_path, monkeypatch):
    model = packed("awq" if name in AT_LOAD else name).folder
    plain = model.with_name("plain")
    adapters = [None, *(LoRARequest(f"a{n}", n, random_adapter(tmp_path / str(n), plain, n, rank=n)) for n in (1, 8))]
    requests = [(*pair, lora) for pair, lora in itertools.product(zip(PROMPTS, STYLES, strict=True), adapters)]

    def start(threads, **settings):
        monkeypatch.setenv("OCTAVO_NUM_THREADS", str(threads))
        settings |= {"model": plain, "quantization": name} if name in AT_LOAD else {"model": model}
        return LLM(block_size=8, max_model_len=64, skip_tokenizer_init=True, enable_lora=True, **settings)

    def run(llm, requests):
        prompts, params, loras = zip(*requests, strict=True)
        outputs = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        return [(output.prompt_logprobs, output.outputs) for output in outputs]

    alone = start(1, enable_prefix_caching=False, enable_chunked_prefill=False, enforce_eager=True)
    reference = [run(alone, [request])[0] for request in requests]
    assert all(one != other for one, other in itertools.combinations(reference[:3], 2))
    roomy = start(1, max_loras=2, max_num_batched_tokens=512)
    assert run(roomy, requests) == reference
    assert run(roomy, requests) == reference and roomy.llm_engine.stats().prefix_cache_hits > 0
    busy = start(2, max_loras=2, max_num_batched_tokens=29, num_gpu_blocks_override=9)
    assert run(busy, requests) == reference and busy.llm_engine.stats().num_preemptions > 0
