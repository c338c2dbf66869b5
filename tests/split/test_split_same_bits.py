"""At any one layout, a request's tokens and logprobs depend on nothing but the request."""

import functools

import pytest

from octavo import LoRARequest
from tests.api import test_same_bits_matrix as matrix
from tests.api.test_same_bits_matrix import CHUNKED, PLAIN, Trial, smallest_pool
from tests.support.generation import ask, greedy
from tests.support.thread_ranks import split_llm
from tests.support.tiny_adapters import random_adapter

slow = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(
    scope="module",
    params=[
        "qwen2_windows tp4 pp2",
        "qwen2_moe tp2 pp2 ep",
        slow("granitemoe tp4"),
        slow("deepseek_v32 tp2 pp2"),
        slow("deepseek_v4 tp4 ep"),
    ],
)
def trial(request, tiny_model):
    name, layout = request.param.split(maxsplit=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "LLM", functools.partial(split_llm, layout=layout))
        if name == "deepseek_v4":  # It compresses, and so shares prefixes, 128 tokens at a time.
            yield functools.partial(Trial, tiny_model(name), [250, 270, 128, 1], num_shared=131, max_model_len=296)
        else:
            yield functools.partial(Trial, tiny_model(name), [61, 33, 32, 1])


@pytest.fixture(scope="module")
def reference(trial):
    return trial(enforce_eager=True, **PLAIN).alone()


def test_captured_in_a_crowd_and_from_the_prefix_cache(trial, reference, monkeypatch):
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "2")
    cached = trial(block_size=16)
    assert cached.crowded() == reference
    hits_when_cold = cached.stats.prefix_cache_hits
    assert cached.crowded() == reference
    assert cached.stats.prefix_cache_hits > hits_when_cold


def test_in_chunks_and_after_preemption(trial, reference):
    squeezed = smallest_pool(trial, **CHUNKED)
    assert squeezed.crowded() == reference
    assert squeezed.stats.num_preemptions > 0


def test_adapters_in_one_batch(tiny_model, tmp_path):
    model, prompt, params = tiny_model("qwen2_moe"), list(range(40, 60)), greedy(4, logprobs=2)
    adapters = [LoRARequest(str(n), n, str(random_adapter(tmp_path / str(n), model, seed=n))) for n in (1, 2)]
    llm = split_llm(model, layout="tp2 pp2", enable_lora=True, max_loras=2, max_model_len=64, **PLAIN)
    alone = [ask(llm, prompt, params, lora_request=adapter).outputs for adapter in (None, *adapters)]
    together = llm.generate([prompt] * 3, params, lora_request=[None, *adapters], use_tqdm=False)
    assert [output.outputs for output in together] == alone
    assert alone[0] != alone[1] != alone[2]
