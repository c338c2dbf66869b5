"""--kv-cache-dtype on whole models: against transformers with rounded keys and values, and for the same bits."""

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, SamplingParams
from octavo.core.plan import SamplingRule
from tests.support.runner_rig import Rig, random_tokens
from tests.support.tiny_deepseek import write_tiny_deepseek
from tests.support.tiny_models import write_tiny_model

VOCAB = 211
PROMPT = random_tokens(140, VOCAB)
HADAMARD = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(16)] for row in range(16)]) / 4


def as_int8(heads):
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales).round() * scales


ROUNDINGS = {
    "fp8": lambda key, value: (x.to(torch.float8_e4m3fn).float() for x in (key, value)),
    "fp8_e5m2": lambda key, value: (x.to(torch.float8_e5m2).float() for x in (key, value)),
    "int8": lambda key, value: (as_int8(key @ HADAMARD) @ HADAMARD, as_int8(value)),
}


def typical_gap(actual, expected):
    """At the median position, since a value on the edge between two codes may go either way."""
    return np.median(np.abs(actual - expected).max(1))


@pytest.mark.parametrize("kv_cache_dtype", ROUNDINGS)
def test_logprobs_match_transformers_with_a_cache_that_rounds(tmp_path, kv_cache_dtype):
    class RoundingCache(transformers.DynamicCache):
        def update(self, key, value, *others, **options):
            return super().update(*ROUNDINGS[kv_cache_dtype](key, value), *others, **options)

    folder, prompt = write_tiny_model(tmp_path, "qwen3", vocab_size=VOCAB, head_dim=16), PROMPT[:30]
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        rounded, unrounded = (
            reference(torch.tensor([prompt]), past_key_values=cache).logits[0, :-1].log_softmax(-1).numpy()
            for cache in (RoundingCache(), None)
        )
    for backend in ("cpu", "numpy", "torch"):
        with Rig(folder, backend, dtype="float32", kv_cache_dtype=kv_cache_dtype) as rig:
            assert rig.info.cache_dtype == kv_cache_dtype
            assert typical_gap(rig.logprobs(prompt), rounded) < typical_gap(unrounded, rounded) / 10


@pytest.mark.parametrize("family", ["qwen2_windows", "granitemoe", "deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_each_kind_of_cache_is_smaller_matches_the_portable_ops_and_keeps_its_bits_under_load(tmp_path, family):
    folder = (write_tiny_deepseek if "deepseek" in family else write_tiny_model)(tmp_path, family, vocab_size=VOCAB)
    with Rig(folder, "cpu", dtype="float32") as rig:
        exact, exact_bytes = rig.logprobs(PROMPT[:25]), sum(state.entry_bytes for state in rig.info.states)
    for kv_cache_dtype in ("fp8", "int8"):
        with Rig(folder, "cpu", dtype="float32", kv_cache_dtype=kv_cache_dtype) as rig:
            alone = rig.logprobs(PROMPT)
            crowded = rig.logprobs(PROMPT, chunk_size=11, neighbours=lambda: [rig.chunk(PROMPT[:5], SamplingRule())])
            assert sum(state.entry_bytes for state in rig.info.states) < exact_bytes
        np.testing.assert_array_equal(crowded, alone)
        with Rig(folder, "numpy", dtype="float32", kv_cache_dtype=kv_cache_dtype) as rig:
            portable = rig.logprobs(PROMPT[:25])
        assert typical_gap(alone[:24], portable) < typical_gap(exact, portable) / 3


@pytest.mark.parametrize(("kv_cache_dtype", "name"), [("fp8_e4m3", "fp8"), ("int8_per_token_head", "int8")])
def test_the_engine_gives_the_same_outputs_from_cached_prefixes_and_after_preemption(tmp_path, kv_cache_dtype, name):
    folder = write_tiny_model(tmp_path, "llama", vocab_size=VOCAB)
    settings = {"skip_tokenizer_init": True, "block_size": 8, "max_model_len": 64, "num_gpu_blocks_override": 9}
    llm = LLM(str(folder), kv_cache_dtype=kv_cache_dtype, **settings)
    prompts = [PROMPT[:length] for length in (19, 22, 30)]
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=2)
    alone = [llm.generate([prompt], params, use_tqdm=False)[0].outputs for prompt in prompts]
    assert [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)] == alone
    stats = llm.llm_engine.stats()
    assert stats.num_preemptions and stats.prefix_cache_hits and llm.llm_engine.info.model.cache_dtype == name
