"""The promise that a request's tokens and logprobs depend on nothing but the request.

The reference answers each request alone and cold. Every other setting must give exactly the same floats, and must show
that the feature it is about really came into play.
"""

import functools
import random

import pytest

from octavo import LLM, SamplingParams
from octavo.core.memory import blocks_for_context, lay_out_cache
from octavo.engine.speculation.guessers import Guesser
from octavo.runner.runner import Runner
from tests.support.families import cases
from tests.support.speculation import make_drafts_free

FAMILIES = [*cases(), "qwen2_windows"]
BLOCK = 8
CONTEXT = 96
PLAIN = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "speculation": False}
CHUNKED = {"max_num_batched_tokens": 13}


def make_requests(lengths, num_shared):
    """Prompts that begin alike and end on, before and after the edges of blocks, each greedy or seeded."""
    rng = random.Random(0)
    shared = [rng.randrange(20, 49000) for _ in range(num_shared)]
    # Outputs span several blocks, so that sequences which were admitted together can outgrow a small pool.
    common = {"max_tokens": 2 * BLOCK + 4, "ignore_eos": True, "logprobs": 3}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.4}
    styles = [
        SamplingParams(temperature=0, **common),
        SamplingParams(temperature=0.9, seed=7, top_k=200, top_p=0.95, min_p=0.01, n=2, **penalties, **common),
        SamplingParams(temperature=0, prompt_logprobs=1, **penalties, **common),
    ]
    prompts = [(shared + [rng.randrange(20, 49000) for _ in range(length)])[:length] for length in lengths]
    return prompts, [styles[index % len(styles)] for index in range(len(prompts))]


class Trial:
    def __init__(self, model, lengths, num_shared=2 * BLOCK + 3, **settings):
        settings = {"block_size": BLOCK, "max_model_len": CONTEXT, "skip_tokenizer_init": True} | settings
        self.llm = LLM(model, **settings)
        self.prompts, self.params = make_requests(lengths, num_shared)

    def alone(self):
        return [bits for pair in zip(self.prompts, self.params, strict=True) for bits in self._run(*pair)]

    def crowded(self):
        return self._run(self.prompts, self.params)

    @property
    def stats(self):
        return self.llm.llm_engine.stats()

    def _run(self, prompts, params):
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return [(output.prompt_logprobs, output.outputs) for output in outputs]


@pytest.fixture(scope="module", params=FAMILIES)
def trial(request, tiny_model):
    if request.param == "deepseek_v4":  # It compresses, and so shares prefixes, 128 tokens at a time.
        lengths = [250, 270, 120, 128, 1, 2, 257]
        return functools.partial(Trial, tiny_model(request.param), lengths, num_shared=131, max_model_len=296)
    return functools.partial(Trial, tiny_model(request.param), [61, 33, 23, 32, 1, 2, 47])


@pytest.fixture(scope="module")
def reference(trial):
    return trial(**PLAIN).alone()


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the chunks of every step."""
    steps, execute = [], Runner.execute

    def recording_execute(runner, plan):
        steps.append([chunk.end - chunk.start for chunk in plan.chunks])
        return execute(runner, plan)

    monkeypatch.setattr(Runner, "execute", recording_execute)
    return steps


def test_in_a_crowd(trial, reference, steps):
    assert trial(max_num_batched_tokens=512, **PLAIN).crowded() == reference
    assert max(map(len, steps)) >= len(reference)


def test_from_the_prefix_cache(trial, reference):
    cached = trial()
    assert cached.crowded() == reference
    hits_when_cold = cached.stats.prefix_cache_hits
    assert cached.crowded() == reference
    assert cached.stats.prefix_cache_hits > 2 * hits_when_cold > 0


def test_a_long_prompt_is_mostly_cached_the_second_time(trial):
    llm = trial(max_model_len=768, block_size=16).llm
    prompt, params = random.Random(1).choices(range(20, 49000), k=700), SamplingParams(temperature=0, logprobs=3)
    [cold], [warm] = (llm.generate([prompt], params, use_tqdm=False) for _ in range(2))
    assert cold.num_cached_tokens == 0 and warm.num_cached_tokens >= 512
    assert warm.outputs == cold.outputs


@pytest.mark.parametrize("budget", [1, 5, 16, 37])
def test_in_chunks(trial, reference, steps, budget):
    assert trial(max_num_batched_tokens=budget, enable_prefix_caching=False).crowded() == reference
    assert max(map(sum, steps)) == budget


@pytest.mark.parametrize("chunking", [CHUNKED, {"enable_chunked_prefill": False}], ids=["chunked", "whole"])
@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
def test_after_preemption(trial, reference, caching, chunking, request):
    if chunking is not CHUNKED and "deepseek_v4" in request.node.name:
        pytest.skip("A pool that takes one of its prompts whole has room for the whole crowd to decode.")
    squeezed = smallest_pool(trial, enable_prefix_caching=caching, **chunking)
    assert squeezed.crowded() == reference
    assert squeezed.stats.num_preemptions > 0


def test_with_speculation(trial, reference, monkeypatch):
    """The model is its own draft, and every fifth token is spoilt on the way."""
    offer = Guesser.offer

    def spoiling_offer(guesser, chunk, count):
        token_ids, chances = offer(guesser, chunk, count)
        return [token_id ^ (position % 5 == 0) for position, token_id in enumerate(token_ids, chunk.end)], chances

    monkeypatch.setattr(Guesser, "offer", spoiling_offer)
    make_drafts_free(monkeypatch)
    speculating = trial(spec_model=str(trial.args[0]), spec_tokens=3, max_num_batched_tokens=37)
    assert speculating.crowded() == reference
    assert speculating.stats.draft_tokens > speculating.stats.accepted_tokens > 50


def test_with_another_block_size(trial, reference):
    assert trial(block_size=32).crowded() == reference


def test_eager(trial, reference):
    assert trial(enforce_eager=True, **CHUNKED).crowded() == reference


@pytest.mark.parametrize("threads", [1, 2])
def test_on_any_number_of_threads(trial, reference, threads, monkeypatch):
    monkeypatch.setenv("OCTAVO_NUM_THREADS", str(threads))
    threaded = trial()
    assert f"{threads} thread" in threaded.llm.llm_engine.info.device.kernels
    assert threaded.crowded() == reference


def test_a_real_model_with_everything_at_once(smollm, monkeypatch):
    trial = functools.partial(Trial, smollm, [61, 33, 23, 32, 1])
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "1")
    reference = trial(enforce_eager=True, **PLAIN).alone()
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "2")
    busy = smallest_pool(trial, **CHUNKED)
    assert busy.crowded() == reference
    assert busy.stats.num_preemptions > 0
    assert busy.stats.prefix_cache_hits > 0


def smallest_pool(trial, **settings):
    """Room for just one sequence of the full context."""
    info = trial(**settings).llm.llm_engine.info
    layout = lay_out_cache(info.model.states, BLOCK)
    blocks = blocks_for_context(layout, info.max_model_len, info.max_num_batched_tokens)
    return trial(num_gpu_blocks_override=blocks, **settings)
