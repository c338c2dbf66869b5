"""Each family, with every feature on at once, gives the bits that it gives without those that must change none.

Quantisation, the adapter and the layout are part of what is computed, so the reference has them too. It answers each
request alone, whole and cold.
"""

import random
import re

import numpy as np
import pytest

from octavo import LoRARequest, SamplingParams
from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.memory import blocks_for_context
from octavo.loading.draft_specs import open_spec
from octavo.models.registry import all_families
from octavo.sampling_params import StructuredOutputsParams
from tests.support.families import has_experts, write_family
from tests.support.speculation import make_drafts_free
from tests.support.thread_ranks import settings_of, split_llm
from tests.support.tiny_adapters import random_adapter
from tests.support.tiny_tokenizers import write_tokenizer

BLOCK = 8
BUDGET = 16
NUM_OUTPUTS = 24
PATTERN = "([ab]{3},){6}"


def empty_pool(model, layout, **settings):
    args = EngineArgs(str(model), **settings, **settings_of(layout))
    return lay_out_cache(open_spec(args).describe(np.dtype(np.int8), parallel=args.parallelism).states, BLOCK)


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.model_type)
def test_every_feature_at_once(family, tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "1")
    make_drafts_free(monkeypatch)
    tokenizer = write_tokenizer(tmp_path / "model", "byte_level")
    vocabulary = range(4, tokenizer.get_vocab_size())
    model = write_family(tmp_path / "model", family.model_type, vocab_size=vocabulary.stop)
    adapter = LoRARequest("adapter", 1, random_adapter(tmp_path / "adapter", model, seed=1))
    layout = "tp2 pp2" + " ep" * has_experts(family.model_type)
    draft = {"method": "mtp"} if family.build_with_mtp else {"method": "draft_model", "model": str(model)}
    speculation = {"speculative_config": draft | {"num_speculative_tokens": 3}}
    pool = empty_pool(model, layout, **speculation)

    # Two prompts share a block or more. The short ones are admitted together, and outgrow the pool.
    rng = random.Random(0)
    shared = rng.choices(vocabulary, k=max(pool.largest_block_size, 2 * BLOCK) + 3)
    prompts = [start + rng.choices(vocabulary, k=2) for start in (shared, shared, [], [], [], [])]
    few = [tokenizer.token_to_id(text) for text in "ab,"]
    common = {"max_tokens": NUM_OUTPUTS, "temperature": 2.0, "seed": 5, "logprobs": 2, "allowed_token_ids": few}
    grammar = SamplingParams(structured_outputs=StructuredOutputsParams(regex=PATTERN), **common)
    params = [grammar, SamplingParams(frequency_penalty=0.3, **common)] * 3
    adapters = [adapter] * 3 + [None] * 3
    context = len(prompts[0]) + NUM_OUTPUTS

    def start(**settings):
        fixed = {"quantization": "int8", "kv_cache_dtype": "int8", "enable_lora": True}
        return split_llm(model, layout=layout, max_model_len=context, block_size=BLOCK, **fixed, **settings)

    def answers(llm):
        return [output.outputs for output in llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)]

    reference = answers(start(max_num_seqs=1, enable_prefix_caching=False, enable_chunked_prefill=False))
    one_context = blocks_for_context(pool, context, BUDGET)
    busy = start(max_num_batched_tokens=BUDGET, num_gpu_blocks_override=one_context, **speculation)
    assert answers(busy) == reference

    stats = busy.llm_engine.stats()
    assert stats.num_preemptions > 0
    assert stats.prefix_cache_hits > 0
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert len(prompts[0]) > BUDGET
    assert re.fullmatch(PATTERN, reference[0][0].text)
