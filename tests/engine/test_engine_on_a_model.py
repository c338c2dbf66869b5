"""The engine over the real runner: scheduling must not change a bit of any output."""

import random
from collections import defaultdict
from contextlib import closing
from functools import partial

import pytest

from octavo.core.engine_args import EngineArgs
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.engine.startup import start_engine


def generate(folder, **settings):
    rng = random.Random(0)
    prefix = rng.choices(range(200), k=30)
    outputs = defaultdict(list)
    with closing(start_engine(EngineArgs(str(folder), max_model_len=64, **settings))) as engine:
        for number in range(4):
            scores = 1 if number == 3 else None
            rule = SamplingRule(temperature=1.0, seed=number, num_logprobs=2, num_prompt_logprobs=scores)
            engine.add(SequenceRequest(number, prefix + rng.choices(range(200), k=number), rule, max_tokens=24))
        while engine.has_work:
            for update in engine.step():
                outputs[update.sequence_id] += [*(update.prompt_logprobs or ()), *update.logprobs]
        return outputs, engine.stats()


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_crowded_little_cache_gives_the_bits_of_a_solo_run(tiny_model, family, backend):
    run = partial(generate, tiny_model(family), backend=backend)
    alone, _ = run(max_num_seqs=1, enable_prefix_caching=False, enable_chunked_prefill=False)
    crowded, stats = run(block_size=5, num_gpu_blocks_override=13, max_num_batched_tokens=19)
    assert [len(alone[number]) for number in range(4)] == [24, 24, 24, 32 + 24]
    assert crowded == alone
    assert stats.num_preemptions > 0
    assert stats.cached_prompt_tokens > 0
