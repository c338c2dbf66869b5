"""The engine in a process of its own, as on a GPU: the same outputs, and no end of either side that goes unnoticed."""

import asyncio
import logging
import signal
import subprocess
import sys

import psutil
import pytest

from octavo import LLM, AsyncLLM, EngineArgs, SamplingParams
from octavo.api.engine_process import choice, front
from octavo.core.errors import EngineDeadError, SettingError, StartupError, ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.sampling_params import StructuredOutputsParams
from tests.runner.test_overlapped_runner import PROMPTS, STYLES, answers
from tests.support.generation import answer, greedy
from tests.support.ranks import ENDLESS, wait_until_gone
from tests.support.server_process import ServerProcess, eventually, read_events
from tests.support.tiny_adapters import random_adapter
from tests.support.tiny_models import write_tiny_model

SETTINGS = {"enable_lora": True, "enable_sleep_mode": True, "structured_outputs_config": {"reasoning_parser": "qwen3"}}
LONG = {"skip_tokenizer_init": True, "hf_overrides": {"max_position_embeddings": 1 << 16}}
ON = {choice.SWITCH: "1"}


def start(kind, *arguments, **settings):
    """Also gives the engine's process."""
    before = set(psutil.Process().children())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(choice.SWITCH, "1")
        llm = kind(*arguments, **settings)
    (process,) = set(psutil.Process().children()) - before
    return llm, process


@pytest.fixture(scope="module")
def both(tiny_model):
    return LLM(tiny_model("llama"), **SETTINGS), start(LLM, tiny_model("llama"), **SETTINGS)[0]


@pytest.fixture
def small(tmp_path):
    return write_tiny_model(tmp_path, "llama", vocab_size=211)


@pytest.mark.parametrize("style", STYLES)
def test_every_way_of_choosing_tokens_gives_the_same_output(both, style):
    here, there = (answers(llm, [STYLES[style], {"max_tokens": 20}, STYLES[style]]) for llm in both)
    assert there == here


def test_a_thinking_budget_crosses_too(both):
    here, there = (answer(llm, "<think>", greedy(12, thinking_token_budget=2)).text for llm in both)
    assert there == here and "</think>" in there


def test_a_bad_grammar_is_refused_and_disturbs_nothing(both):
    with pytest.raises(ValidationError, match="cannot be followed"):
        answer(both[1], "A", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")))
    assert answer(both[1], "A", greedy()) == answer(both[0], "A", greedy())


def test_more_adapters_than_the_engines_process_keeps(both, tiny_model, tmp_path):
    folders = [random_adapter(tmp_path / str(seed), tiny_model("llama"), seed) for seed in range(3)]
    for order in ([0, 1, 2], [0, 0, 2], [1, 2, 1]):
        loras = [LoRARequest(f"a{index}", index + 1, str(folders[index])) for index in order]
        here, there = (llm.generate(PROMPTS, greedy(logprobs=0), lora_request=loras, use_tqdm=False) for llm in both)
        assert [one.outputs for one in there] == [one.outputs for one in here]
    assert there[0].outputs[0] != answer(both[1], PROMPTS[0], greedy(logprobs=0))


def test_calls_and_statistics_cross(both):
    llm, prompt = both[1], list(range(100, 200))
    expected = answer(llm, prompt, greedy(ignore_eos=True))
    before = llm.llm_engine.stats()
    assert answer(llm, prompt, greedy(ignore_eos=True)) == expected
    after = llm.llm_engine.stats()
    assert (after.generated_tokens - before.generated_tokens, after.num_running) == (8, 0)
    assert after.cached_prompt_tokens - before.cached_prompt_tokens == 96
    llm.sleep(level=2)
    llm.wake_up()
    assert answer(llm, prompt, greedy(ignore_eos=True)) == expected
    assert llm.llm_engine.stats().cached_prompt_tokens == after.cached_prompt_tokens


def test_a_pause_holds_it_an_abort_reaches_it_and_its_death_fails_every_request(small):
    llm, process = start(AsyncLLM, EngineArgs(str(small), **LONG))
    endless = greedy(60_000, ignore_eos=True)

    async def run():
        first, second = (llm.generate([5, 6], endless, name) for name in "ab")
        await anext(first), await anext(second)
        await llm.pause_generation(mode="keep")
        held = llm.stats().generated_tokens
        await asyncio.sleep(0.1)
        assert llm.stats().generated_tokens == held
        await llm.resume_generation()
        await first.aclose()
        await asyncio.to_thread(eventually, lambda: llm.stats().num_running == 1)
        await asyncio.to_thread(eventually, lambda: llm.stats().generated_tokens > held)
        process.kill()
        for stream in (second, llm.generate([5], endless, "c")):
            with pytest.raises(EngineDeadError, match=rf"engine's process \(pid {process.pid}\) was killed by SIGKILL"):
                async for _ in stream:
                    pass

    asyncio.run(run())
    assert llm.errored


def test_a_refusal_at_the_start_is_the_same_error_and_leaves_no_process(small, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "1")
    before = set(psutil.Process().children())
    with pytest.raises(SettingError, match=f"cannot reach the engine's process .* set {choice.SWITCH}=0"):
        front.EngineProcess(EngineArgs(str(small), hf_overrides={"key": lambda: 0}))
    weights = small / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        LLM(small, skip_tokenizer_init=True)
    assert set(psutil.Process().children()) <= before


def test_a_card_gets_it_unless_that_is_turned_off(monkeypatch):
    monkeypatch.setattr(choice, "has_card", lambda: True)
    monkeypatch.setattr(choice, "is_interpreted", lambda: False)
    on_card, on_cpu = (EngineArgs("unused", backend=backend) for backend in ("gpu", "cpu"))
    assert choice.wants_own_process(on_card) and not choice.wants_own_process(on_cpu)
    monkeypatch.setenv(choice.SWITCH, "0")
    assert not choice.wants_own_process(on_card)


@pytest.mark.full
def test_replicas_and_their_log_and_a_shutdown_that_leaves_no_process(small, caplog):
    with caplog.at_level(logging.INFO, "octavo"):
        llm, process = start(LLM, small, data_parallel_size=2, **LONG)
    assert "Started rank 0 of replica 1" in caplog.text
    family = [process, *process.children()]
    outputs = llm.generate([[5, 6]] * 4, greedy(ignore_eos=True), use_tqdm=False)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
    assert [stats.generated_tokens for stats in llm.llm_engine.replica_stats()] == [16, 16]
    del llm
    wait_until_gone(family)


@pytest.mark.full
def test_nothing_outlives_a_script_that_is_killed(tiny_model, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "1")
    script = f"""
from octavo import LLM, SamplingParams
from octavo.sampling_params import StructuredOutputsParams
llm = LLM({str(tiny_model("llama"))!r}, distributed_executor_backend="mp")
llm.generate("A", SamplingParams(structured_outputs=StructuredOutputsParams(regex="abc")), use_tqdm=False)
print(flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        assert len(family) >= 4  # The engine, its rank, and the grammars' two.
        family[0].suspend()
        parent.kill()
        wait_until_gone(family)


@pytest.mark.full
def test_a_server_fails_health_while_its_engine_is_frozen_and_ends_with_it(small):
    flags = "--skip-tokenizer-init", "--hf-overrides", '{"max_position_embeddings": 65536}'
    quick_checks = "from octavo.api import engine_thread\nengine_thread.IDLE_CHECK_SECONDS = 0.1"
    with ServerProcess(
        small, *flags, env=ON | {"VLLM_ENGINE_ITERATION_TIMEOUT_S": "1"}, prelude=quick_checks
    ) as server:
        engine = psutil.Process(int(server.ready().wait_for_log(r"process of its own \(pid (\d+)")[1]))
        engine.suspend()
        eventually(lambda: server.fetch("/health")[0] == 503)
        engine.resume()
        eventually(lambda: server.fetch("/health")[0] == 200)
        stream = server.send("/v1/completions", ENDLESS | {"stream": True, "max_tokens": 60_000}).getresponse()
        stream.readline()
        engine.send_signal(signal.SIGSEGV)
        assert "error" in read_events(stream)[-1]
        assert server.wait() == 1
        assert f"The engine's process (pid {engine.pid}) was killed by SIGSEGV." in server.log
