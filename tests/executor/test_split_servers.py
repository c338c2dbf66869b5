"""Command lines written for vLLM, on real ranks: here and on a Ray cluster, against transformers and peft."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import peft
import psutil
import pytest
import torch
import transformers

from octavo.checkpoint.source import ModelSource
from tests.lora.test_adapters_against_peft import adapt_with_peft
from tests.support.ranks import ENDLESS, addresses_in_use, ranks_of, wait_until_gone
from tests.support.ray_cluster import ray_cluster
from tests.support.runner_rig import random_tokens
from tests.support.server_process import ServerProcess, read_events
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, V3, write_tiny_deepseek
from tests.support.tiny_models import SMOLLM, TOKENIZER_FILES, write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about embeddings

VOCAB = 49153
PROMPT = random_tokens(150, VOCAB)
TOLERANCE = 2e-3
ON_RAY = ["--distributed-executor-backend", "ray"]


@dataclass(frozen=True)
class Case:
    model: str
    num_ranks: int
    flags: str
    changes: dict = field(default_factory=dict)
    module: str | None = None


CASES = {
    "distill": Case(
        "qwen2",
        2,
        "--tensor-parallel-size 2 --max-model-len 32768 --enforce-eager --gpu_memory_utilization=0.98 "
        "--enable-chunked-prefill",
    ),
    "moe_lora": Case(
        "qwen2_moe",
        2,
        "--dtype auto --tensor-parallel-size 2 --gpu-memory-utilization 0.92 --max-model-len 4096 --enable-lora "
        "--lora-modules qwen_moe_lora={adapter} --log-level INFO",
        module="octavo.entrypoints.openai.api_server",
    ),
    "r1": Case(
        "deepseek_v3",
        4,
        "--tensor-parallel-size 4 --trust-remote-code --max-model-len 32768 --enable-prefix-caching",
        {"rope_scaling": V3["rope_scaling"] | {"original_max_position_embeddings": 4096}},
    ),
    "v4": Case("deepseek_v4", 4, "--tensor-parallel-size 4", {"o_groups": 4}),
    "stages": Case("qwen3_moe", 4, "-tp 2 -pp 2 -ep --enable-lora --lora-modules qwen_moe_lora={adapter}"),
    "replicas": Case("qwen2_windows", 4, "-dp 2 -pp 2 --max-num-batched-tokens 64"),
}


def prepare(case, root):
    """Returns the checkpoint, the adapter if the flags name one, and the reference model."""
    write = write_tiny_deepseek if case.model in DEEPSEEK_CONFIGS else write_tiny_model
    model = write(root / "model", case.model, vocab_size=VOCAB, max_position_embeddings=131072, **case.changes)
    for file in TOKENIZER_FILES:
        shutil.copyfile(ModelSource(SMOLLM).metadata_folder() / file, model / file)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    if "{adapter}" not in case.flags:
        return model, None, reference
    adapt_with_peft(model, adapter := root / "adapter")
    return model, adapter, peft.PeftModel.from_pretrained(reference, adapter).eval()


def sample(server, name, prompt=PROMPT, **fields):
    fields |= {"max_tokens": 12, "ignore_eos": True, "temperature": 0.9, "seed": 1, "logprobs": 5, "model": name}
    (choice,) = server.complete(prompt, return_token_ids=True, return_tokens_as_token_ids=True, **fields)["choices"]
    return choice


def check_against_reference(server, name, reference):
    choice = sample(server, name, prompt_logprobs=5)
    reported = [{int(id): entry["logprob"] for id, entry in top.items()} for top in choice["prompt_logprobs"][1:]]
    for top in choice["logprobs"]["top_logprobs"]:
        reported.append({int(token.removeprefix("token_id:")): value for token, value in top.items()})
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + choice["token_ids"]]), use_cache=False).logits[0, :-1]
    for found, expected in zip(reported, logits.log_softmax(-1).numpy(), strict=True):
        assert np.abs(expected[list(found)] - list(found.values())).max() < TOLERANCE
        assert abs(max(found.values()) - expected.max()) < TOLERANCE


def check_same_bits(server, name):
    """Alone and uncached, against in a crowd and from the cache, with prompts large enough to change the exchange."""
    alone = sample(server, name, cache_salt="alone")
    crowd = [(name, PROMPT), (None, random_tokens(1100, VOCAB, seed=1)), (name, PROMPT[:70]), (name, PROMPT)]
    with ThreadPoolExecutor(len(crowd)) as pool:
        first, _, _, last = pool.map(lambda one: sample(server, *one), crowd)
    behind = server.complete([random_tokens(1100, VOCAB, seed=2), PROMPT], **_greedy(name, "behind"))["choices"][1]
    (ahead,) = server.complete(PROMPT, **_greedy(name, "ahead"))["choices"]
    assert alone == first == last
    assert behind["logprobs"] == ahead["logprobs"]


def _greedy(name, salt):
    return {"model": name, "max_tokens": 4, "logprobs": 5, "cache_salt": salt}


def stays_idle(ranks):
    """Even on a busy machine, a rank that spun would get more than two ticks of a second."""
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1)
    return all(sum(rank.cpu_times()[:2]) - seconds <= 0.02 for rank, seconds in zip(ranks, before, strict=True))


def check_losing_a_rank(server, ranks, case):
    stream = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
    assert stream.readline().startswith(b"data: {")
    ranks[-1].kill()
    name = f"rank 1 of replica 1 (pid {ranks[-1].pid})" if "-dp" in case.flags else f"rank {len(ranks) - 1} (pid "
    assert name in read_events(stream)[-1]["error"]["message"]
    assert server.wait() == 1
    assert f"The process of {name}" in server.log


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as started:
        yield started


@pytest.mark.parametrize(
    ("key", "on_ray"),
    [
        pytest.param(key, on_ray, marks=[] if (key, on_ray) == ("distill", False) else pytest.mark.full)
        for on_ray in (False, True)
        for key in CASES
        if not (on_ray and key == "stages")
    ],
)
def test_a_command_line_from_start_to_end(key, on_ray, request, tmp_path):
    case, (env, cluster_id) = CASES[key], request.getfixturevalue("cluster") if on_ray else ({}, None)
    model, adapter, reference = prepare(case, tmp_path)
    flags = [*case.flags.format(adapter=adapter).split(), *ON_RAY * on_ray, "--dtype", "float32"]
    with ServerProcess(model, *flags, env=env, module=case.module) as server:
        ranks, name = ranks_of(server.ready(), case.num_ranks), adapter and "qwen_moe_lora"
        check_against_reference(server, name, reference)
        check_same_bits(server, name)

        others = psutil.Process(cluster_id).children(recursive=True) if on_ray else []
        assert addresses_in_use([psutil.Process(server.process.pid), *ranks, *others]) <= {"127.0.0.1", "::1"}
        for rank in ranks:  # Local ranks share memory, and so need neither a network nor torch.
            has_torch = any("libtorch" in region.path for region in rank.memory_maps())
            assert bool(addresses_in_use([rank])) == has_torch == on_ray
        assert len({rank.ppid() for rank in ranks}) == (2 if on_ray else 1)  # A node's raylet is its ranks' parent.
        assert max(rank.memory_info().rss for rank in ranks) < 1 << 30  # The cache alone could take 4 GiB.
        assert on_ray or any(stays_idle(ranks) for _ in range(8))

        if key == "r1":
            server.process.kill()
        elif key == "v4":
            server.process.send_signal(signal.SIGTERM)
            assert server.wait() == 0
        else:
            check_losing_a_rank(server, ranks, case)
        wait_until_gone(ranks)
        assert "Traceback" not in server.log
        assert "--model still works" not in server.log


@pytest.mark.full
def test_a_cluster_that_is_too_small(cluster, tiny_model):
    with ServerProcess(tiny_model("llama"), "-dp", 5, *ON_RAY, env=cluster[0]) as server:
        assert server.wait() == 2
        assert server.log.startswith("octavo: error: These flags need 5 CPUs, but the Ray cluster has 4")
