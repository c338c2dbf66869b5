"""Replicas that share their experts: the rounds that keep them in step, and whole models over Gloo."""

import asyncio
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from octavo import LLM, AsyncLLM, EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.executor.lockstep import Lockstep
from octavo.loading.pooling_spec import open_model_spec
from tests.support.families import write_family
from tests.support.generation import greedy
from tests.support.runner_rig import random_tokens
from tests.support.speculation import make_drafts_free

VOCAB = 211
SHARED = {"enable_expert_parallel": True, "skip_tokenizer_init": True}


def connected(size):
    inboxes = [queue.SimpleQueue() for _ in range(size)]

    def end(own):
        def listen():
            if (bid := own.get()) is None:
                raise ConnectionError("closed")
            return bid

        return Lockstep(size, lambda bid: [inbox.put(bid) for inbox in inboxes if inbox is not own], listen)

    return [end(inbox) for inbox in inboxes], inboxes


def test_busy_and_idle_replicas_go_through_the_same_rounds():
    """A barrier stands for the exchange. The last replica never has work, and the others run out in turn."""
    (ends, inboxes), barrier = connected(4), threading.Barrier(4, timeout=120)
    logs, own_passes = [[] for _ in ends], [[] for _ in ends]

    def exchange(index, number):
        logs[index].append((number, ends[index].most_rows))
        barrier.wait()

    def work(index, count):
        rng = random.Random(index)
        for _ in range(count):
            time.sleep(rng.choice([0, 0, 0.001, 0.01]))
            number, rows = rng.choice([0, 0, 1]), rng.randrange(1, 99)
            with ends[index].turn(), ends[index].round(number, rows):
                own_passes[index].append((len(logs[index]), number, rows))
                exchange(index, number)

    for index, end in enumerate(ends):
        end.stand_in_with(lambda number, index=index: exchange(index, number))
        end.start()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4), [40, 25, 5, 0]))
    assert logs == [logs[0]] * 4 and 40 <= len(logs[0]) <= 70
    for round_number, logged in enumerate(logs[0]):
        ran = {(number, rows) for passes in own_passes for at, number, rows in passes if at == round_number}
        assert {number for number, _ in ran} == {logged[0]} and max(ran) == logged

    for inbox in inboxes:
        inbox.put(None)
    with pytest.raises(RuntimeError, match="replicas has failed"), ends[0].turn(), ends[0].round(0, 1):
        pass


def test_each_replica_lists_only_its_own_experts(tmp_path):
    args = EngineArgs(str(write_family(tmp_path, "deepseek_v3")), data_parallel_size=3, **SHARED)
    whole, part = (
        open_model_spec(args, rank).describe(np.dtype(np.float16))
        for rank in (EngineArgs("").parallelism.ranks()[0], args.parallelism.ranks(0)[0])
    )
    assert part.weight_bytes < whole.weight_bytes and part.states == whole.states
    crowded = EngineArgs(args.model, data_parallel_size=64, **SHARED)
    with pytest.raises(SettingError, match=r"--data-parallel-size 64 exceeds the model's \d+ experts"):
        open_model_spec(crowded, crowded.parallelism.ranks()[0])


def logprobs(outputs):
    return np.array(
        [at[token].logprob for one in outputs for token, at in zip(one.token_ids, one.logprobs, strict=True)]
    )


@pytest.mark.full
def test_deepseek_with_mtp_gives_the_same_bits_on_any_replica_beside_any_load(tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    model, params = str(write_family(tmp_path, "deepseek_v3", vocab_size=VOCAB)), greedy(8, ignore_eos=True, logprobs=1)
    prompts = [{"prompt_token_ids": random_tokens(5 + 9 * seed, VOCAB, seed)} for seed in range(4)]
    settings = {"dtype": "float32", "max_num_batched_tokens": 16, "enable_prefix_caching": False}
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    llm = AsyncLLM(EngineArgs(model, data_parallel_size=3, **SHARED | settings | drafting))

    async def ask(index, replica):
        outputs = [one async for one in llm.generate(prompts[index], params, f"{index}", data_parallel_rank=replica)]
        return outputs[-1].outputs[0]

    async def scenario():
        alone = [await ask(index, index % 3) for index in range(4)]
        together = await asyncio.gather(*(ask(index, (index + 1) % 3) for index in range(4)))
        with pytest.raises(ValidationError, match="replicas share their experts"):
            await llm.reload_weights(model)
        return alone, together

    try:
        alone, together = asyncio.run(scenario())
        assert llm.stats().draft_tokens > 0
    finally:
        llm.shutdown()
    assert alone == together
    whole = LLM(model, skip_tokenizer_init=True, speculation=False, **settings).generate(
        prompts, params, use_tqdm=False
    )
    expected = [one.outputs[0] for one in whole]
    assert [one.token_ids for one in alone] == [one.token_ids for one in expected]
    np.testing.assert_allclose(logprobs(alone), logprobs(expected), rtol=0, atol=1e-4)


@pytest.mark.full
def test_the_portable_back_end(tmp_path):
    """The replicas' prompts differ in length, and one ends early."""
    model = str(write_family(tmp_path, "qwen3_moe", vocab_size=VOCAB, num_hidden_layers=1))
    prompts = [{"prompt_token_ids": [5, 6, 7]}, {"prompt_token_ids": [9]}]
    params = [greedy(count, ignore_eos=True, logprobs=1) for count in (1, 2)]
    settings = {"dtype": "float32", "max_num_batched_tokens": 2, "max_num_seqs": 1, "max_model_len": 8}
    got, expected = (
        logprobs([one.outputs[0] for one in LLM(model, **settings | own).generate(prompts, params, use_tqdm=False)])
        for own in (SHARED | {"backend": "portable", "data_parallel_size": 2}, {"skip_tokenizer_init": True})
    )
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
