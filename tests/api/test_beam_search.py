"""Beams equal transformers'."""

import asyncio
import json

import pytest
import torch

from octavo import LLM, AsyncLLM, EngineArgs, LoRARequest, ValidationError
from octavo.sampling_params import BeamSearchParams
from tests.support.families import write_family
from tests.support.new_weights import one_step_only
from tests.support.oracle import from_pretrained
from tests.support.tiny_adapters import random_adapter

PROMPTS = [[5, 9, 4], [(3 * index) % 20 + 3 for index in range(30)], [11]]
EOS = [2, 7]
SETTINGS = {"skip_tokenizer_init": True, "max_model_len": 128, "dtype": "float32"}


def write_model(folder, family="llama"):
    """With so few tokens, beams often end early."""
    model = write_family(folder, family, vocab_size=24, eos_token_id=EOS)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("beams"))


def oracle_beams(oracle, prompt, params, eos):
    output = oracle.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        num_beams=params.beam_width,
        num_return_sequences=params.beam_width,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
        do_sample=False,
        pad_token_id=eos[0],
        output_scores=True,
        return_dict_in_generate=True,
    )
    beams = [row[len(prompt) :] for row in output.sequences.tolist()]
    ends = [next((place + 1 for place, token in enumerate(beam) if token in eos), None) for beam in beams]
    return [prompt + beam[:end] for beam, end in zip(beams, ends, strict=True)], output.sequences_scores.tolist()


def check_against(oracle, llm, prompts, params, eos):
    outputs = llm.beam_search([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, scores = oracle_beams(oracle, prompt, params, eos)
        assert [beam.tokens for beam in output.sequences] == tokens
        ours = [beam.cum_logprob / len(beam.logprobs) ** params.length_penalty for beam in output.sequences]
        assert ours == pytest.approx(scores, rel=1e-3)
    return [beam for output in outputs for beam in output.sequences]


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.full)])
def test_beams_equal_transformers(family, tmp_path):
    model = write_model(tmp_path, family)
    oracle, llm = from_pretrained(model), LLM(model, **SETTINGS)
    beams = []
    for width, penalty in ((2, 1.0), (10, 0.0), (4, 2.0), (3, -1.0)):
        beams += check_against(oracle, llm, PROMPTS, BeamSearchParams(width, 12, length_penalty=penalty), EOS)
    assert {(beam.finish_reason, beam.stop_reason) for beam in beams} == {("length", None), ("stop", None), ("stop", 7)}


@pytest.mark.full
def test_a_real_models_beams_equal_transformers(smollm):
    llm = LLM(smollm, dtype="float32", max_model_len=128)
    prompts = [llm.get_tokenizer().encode("<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n")]
    beams = check_against(from_pretrained(smollm), llm, prompts, BeamSearchParams(4, 16), [2])
    assert beams[0].text.startswith("user\nSay hello.\nassistant\n")


def test_beams_have_the_same_bits_under_any_settings(model, tmp_path):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    params = BeamSearchParams(4, 10, ignore_eos=True)
    loras = [None, LoRARequest("a", 1, random_adapter(tmp_path, model, seed=1)), None]
    llm = LLM(model, enable_lora=True, **SETTINGS)
    expected = llm.beam_search(prompts, params, loras)
    assert {len(beam.logprobs) for output in expected for beam in output.sequences} == {10}
    assert llm.beam_search(prompts[1], params)[0].sequences[0].cum_logprob != expected[1].sequences[0].cum_logprob
    tight = {"enable_prefix_caching": False, "max_num_seqs": 3, "block_size": 4, "logprobs_mode": "processed_logprobs"}
    assert LLM(model, enable_lora=True, **SETTINGS, **tight).beam_search(prompts, params, loras, False, 1) == expected


@pytest.mark.parametrize(("mode", "reason", "length"), [("abort", "abort", 1), ("wait", "length", 9)])
def test_a_pause_between_two_rounds_ends_a_search_or_waits_for_it(model, mode, reason, length):
    engine = AsyncLLM(EngineArgs(str(model), **SETTINGS))
    params = BeamSearchParams(3, 9, ignore_eos=True).as_sampling()

    async def main():
        with one_step_only(engine) as has_stepped:
            search = asyncio.ensure_future(anext(engine.generate([5], params, "search")))
            await asyncio.to_thread(has_stepped.wait)
        await engine.pause_generation(mode=mode)
        return await search

    assert [(beam.finish_reason, len(beam.token_ids)) for beam in asyncio.run(main()).outputs] == [(reason, length)] * 3
    assert engine.stats().num_running == 0


def test_what_a_search_cannot_honour_is_refused(model):
    for name, value in {"beam_width": 0, "max_tokens": 0, "length_penalty": 11, "allowed_token_ids": [1]}.items():
        with pytest.raises(ValidationError, match=name):
            BeamSearchParams(**{"beam_width": 2, "max_tokens": 4, name: value})
    with pytest.raises(ValidationError, match="at most 22"):
        LLM(model, **SETTINGS).beam_search([[5]], BeamSearchParams(23, 4))
    with pytest.raises(ValidationError, match="raw_logits"):
        LLM(model, logprobs_mode="raw_logits", **SETTINGS).beam_search([[5]], BeamSearchParams(2, 4))
