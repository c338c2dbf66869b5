"""A long prompt is answered from the prefix cache, with default settings and the same bits."""

import pytest

from octavo import LLM, SamplingParams
from tests.support.runner_rig import random_tokens

PROMPT = random_tokens(700, 49152)
PARAMS = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, logprobs=3)
"""The answer crosses position 768, where V4 finishes a group that began before the end of the prompt."""


def generate(llm, prompt):
    return llm.generate([prompt], PARAMS, use_tqdm=False)[0]


@pytest.mark.parametrize("name", [pytest.param("deepseek_v3", marks=pytest.mark.full), "deepseek_v32", "deepseek_v4"])
def test_a_repeated_or_branching_prompt_resumes_exactly(tiny_model, name):
    llm = LLM(tiny_model(name), skip_tokenizer_init=True)
    cold, warm = generate(llm, PROMPT), generate(llm, PROMPT)
    assert cold.num_cached_tokens == 0
    assert warm.num_cached_tokens >= 512
    assert warm.outputs == cold.outputs

    branch = PROMPT[:400] + PROMPT[:50]
    resumed = generate(llm, branch)
    assert resumed.num_cached_tokens >= 384
    assert resumed.outputs == generate(LLM(tiny_model(name), skip_tokenizer_init=True), branch).outputs
