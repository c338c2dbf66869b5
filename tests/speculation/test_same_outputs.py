"""Speculation beside each other feature: the same tokens, text and logprobs, with drafts both accepted and rejected.

Random models agree on nothing, so most requests here may draw only a few tokens. Raw logprobs still cover them all.
"""

import pytest

from octavo import LLM, SamplingParams
from octavo.core.structured_outputs import Reasoning
from octavo.lora.request import LoRARequest
from octavo.sampling_params import StructuredOutputsParams
from tests.support.runner_rig import random_tokens
from tests.support.thread_ranks import split_llm
from tests.support.tiny_adapters import random_adapter

pytestmark = pytest.mark.usefixtures("_free_drafts")
PROMPTS = [random_tokens(length, 211) for length in (21, 34, 9, 30, 16, 1)]
FEW = {"allowed_token_ids": [10, 11, 12], "max_tokens": 30, "logprobs": 2, "seed": 3}
PARAMS = [
    SamplingParams(temperature=0, frequency_penalty=0.4, **FEW),
    SamplingParams(temperature=2.0, top_p=0.9, n=2, prompt_logprobs=1, **FEW),
    SamplingParams(temperature=1.0, repetition_penalty=1.5, presence_penalty=0.3, **FEW),
    SamplingParams(temperature=2.0, stop_token_ids=[12], min_tokens=13, **FEW),
    SamplingParams(temperature=2.0, logit_bias={11: 2.0}, **FEW),
    SamplingParams(temperature=0, **FEW | {"max_tokens": 2}),
]
BASE = {"skip_tokenizer_init": True, "block_size": 4, "max_model_len": 64, "max_num_batched_tokens": 24}
PLAIN = BASE | {"speculation": False}


def answers(llm, prompts=PROMPTS, params=PARAMS, **options):
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


def assert_drafts_went_both_ways(llm):
    stats = llm.llm_engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.fixture
def config(request, narrow_model):
    draft = {"model": str(narrow_model("mistral"))} if request.param == "draft_model" else {}
    return {"method": request.param, "num_speculative_tokens": 3, **draft}


CASES = [("llama", "ngram"), ("qwen3_moe", "draft_model"), ("deepseek_v32", "mtp"), ("deepseek_v4", "mtp")]


@pytest.mark.parametrize(("name", "config"), CASES, indirect=["config"])
def test_with_adapters(narrow_model, tmp_path, name, config):
    model, settings = narrow_model(name), BASE | {"enable_lora": True, "logprobs_mode": "processed_logprobs"}
    adapter = LoRARequest("a", 1, str(random_adapter(tmp_path, model, 0)))
    loras = [adapter, None] * 3
    llm = LLM(model, speculative_config=config, **settings)
    assert answers(llm, lora_request=loras) == answers(LLM(model, speculation=False, **settings), lora_request=loras)
    assert_drafts_went_both_ways(llm)


@pytest.mark.parametrize(("name", "config"), CASES, indirect=["config"])
def test_on_tensor_ranks_and_stages(narrow_model, name, config):
    llm = split_llm(narrow_model(name), layout="tp2 pp2", speculative_config=config, **BASE)
    assert answers(llm) == answers(split_llm(narrow_model(name), layout="tp2 pp2", **PLAIN))
    assert_drafts_went_both_ways(llm)


@pytest.mark.full
@pytest.mark.parametrize(("name", "config"), CASES[2:3], indirect=["config"])
def test_with_steps_in_flight_between_processes(narrow_model, name, config):
    llm = LLM(narrow_model(name), pipeline_parallel_size=2, speculative_config=config, **BASE)
    assert answers(llm) == answers(LLM(narrow_model(name), **PLAIN))
    assert_drafts_went_both_ways(llm)


@pytest.mark.parametrize(
    "settings", [{"backend": "portable"}, {"quantization": "int8", "kv_cache_dtype": "int8", "enforce_eager": True}]
)
@pytest.mark.parametrize(("name", "config"), CASES[1:3], indirect=["config"])
def test_on_other_kernels(narrow_model, name, config, settings):
    llm = LLM(narrow_model(name), speculative_config=config, **BASE, **settings)
    requests = PROMPTS[2:4], PARAMS[2:4]
    assert answers(llm, *requests) == answers(LLM(narrow_model(name), **PLAIN, **settings), *requests)
    assert_drafts_went_both_ways(llm)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_with_grammars_and_text(tiny_model, method):
    model, common = tiny_model("llama"), {"temperature": 2.0, "seed": 1, "max_tokens": 40, "logprobs": 2}
    plain = LLM(model, max_model_len=64, speculation=False)
    few = {"allowed_token_ids": [plain.get_tokenizer().encode(text)[0] for text in ("a", "b", ",")], **common}
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="([ab]{3},){7}"), **few),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="(ab,)+"), min_tokens=20, **common),
        SamplingParams(stop=["bab"], min_tokens=15, **few),
        SamplingParams(bad_words=["a,"], **few),
        SamplingParams(reasoning=Reasoning("<", "b,b,", is_open=True), thinking_token_budget=9, **few),
    ]
    prompts = ["ab,ab,aab,bba,"] * len(params)
    draft = str(tiny_model("qwen3")) if method == "draft_model" else None
    llm = LLM(model, max_model_len=64, spec_method=method, spec_model=draft)
    for prompt, one in zip(prompts, params, strict=True):
        before = llm.llm_engine.stats().accepted_tokens
        assert answers(llm, [prompt], one) == answers(plain, [prompt], one)
        assert llm.llm_engine.stats().accepted_tokens > before or (draft and one.allowed_token_ids is None)
    assert_drafts_went_both_ways(llm)


@pytest.mark.parametrize("name", ["llama", "qwen2_windows"])
def test_a_model_accepts_all_its_own_drafts_at_any_temperature(narrow_model, name):
    """So the draft shares the noise and the penalties, and its cache survives chunks, hits and preemption."""
    model, blocks = narrow_model(name), {"llama": 24, "qwen2_windows": 60}[name]
    llm = LLM(model, spec_model=str(model), spec_tokens=3, num_gpu_blocks_override=blocks, **BASE)
    common = {"max_tokens": 30, "ignore_eos": True, "seed": 5, "frequency_penalty": 0.5}
    params = [SamplingParams(temperature=temperature, top_k=50, **common) for temperature in (0, 0.7, 2.0) * 2]
    assert answers(llm, params=params) == answers(LLM(model, **PLAIN), params=params)
    stats = llm.llm_engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 60
    assert stats.num_preemptions > 0 and stats.prefix_cache_hits > 0
