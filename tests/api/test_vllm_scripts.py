"""What scripts written for vLLM import and call, beyond `generate`."""

import asyncio
import importlib
import subprocess
import sys

import pytest

import octavo
from octavo import AsyncLLM, EngineArgs, EngineDeadError, LLMEngine, SamplingParams, UnsupportedError, ValidationError
from octavo.sampling_params import RequestOutputKind
from octavo.v1.metrics.reader import Counter, Gauge

PROMPTS = ["Owls hunt", "Once upon a time", "One, two"]
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=8)


def greedy(max_tokens=12, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **fields)


def solo_tokens(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    "path",
    [
        "engine.arg_utils.AsyncEngineArgs",
        "engine.arg_utils.EngineArgs",
        "engine.async_llm_engine.AsyncLLMEngine",
        "engine.llm_engine.LLMEngine",
        "entrypoints.llm.LLM",
        "inputs.TextPrompt",
        "inputs.TokensPrompt",
        "outputs.CompletionOutput",
        "outputs.RequestOutput",
        "pooling_params.PoolingParams",
        "sampling_params.SamplingParams",
        "v1.engine.async_llm.AsyncLLM",
        "v1.engine.exceptions.EngineDeadError",
        "v1.engine.llm_engine.LLMEngine",
    ],
)
def test_an_import_path_leads_to_the_public_class(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"octavo.{module}"), name) is getattr(octavo, name)


@pytest.mark.parametrize(("module", "command"), [("api_server", "serve"), ("run_batch", "run-batch")])
def test_vllms_modules_run_the_commands(module, command):
    shown = subprocess.check_output([sys.executable, "-m", f"octavo.entrypoints.openai.{module}", "--help"], text=True)
    assert shown.startswith(f"usage: octavo {command} ")


def test_vllms_exception_catches_a_bad_parameter():
    from octavo.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError):
        SamplingParams(top_p=7)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_stepping_gives_what_generate_gives(llm, kind):
    engine, tokens = llm.llm_engine, {prompt: [] for prompt in PROMPTS}
    for prompt in PROMPTS:
        engine.add_request(prompt, prompt, greedy(output_kind=kind))
    assert engine.get_num_unfinished_requests() == 3
    while engine.has_unfinished_requests():
        for output in engine.step():
            before = tokens[output.request_id] if kind is RequestOutputKind.DELTA else []
            tokens[output.request_id] = before + output.outputs[0].token_ids
    assert tokens == {prompt: solo_tokens(llm, prompt, greedy()) for prompt in PROMPTS}
    assert engine.step() == []


def test_an_aborted_request_gives_nothing_and_frees_its_id(llm):
    engine = llm.llm_engine
    engine.add_request("a", "Forever", ENDLESS)
    with pytest.raises(ValidationError, match="is running"):
        engine.add_request("a", "Again", greedy())
    engine.abort_request(["a", "unknown"])
    assert not engine.has_unfinished_requests()
    engine.add_request("a", "Owls hunt", greedy(output_kind=RequestOutputKind.FINAL_ONLY))
    assert [(output.prompt, output.finished) for output in engine.step()] == [("Owls hunt", True)]


def test_every_step_of_a_dead_engine_raises(tiny_model):
    engine = LLMEngine.from_engine_args(EngineArgs(str(tiny_model("llama")), max_model_len=256))
    engine.pause(freeze=True).result()
    engine.add_request("a", "Forever", ENDLESS)
    engine.shutdown()
    for _ in range(3):
        with pytest.raises(EngineDeadError):
            engine.step()


def test_metrics_count_the_work(llm):
    before = {metric.name: metric for metric in llm.get_metrics()}
    llm.generate([[5, 6, 7], [8, 9]], greedy(4), use_tqdm=False)
    after = {metric.name: metric for metric in llm.get_metrics()}
    for name, gain in (("vllm:prompt_tokens", 5), ("vllm:generation_tokens", 8)):
        assert after[name] == Counter(name, after[name].labels, before[name].value + gain)
    assert isinstance(after["vllm:num_requests_running"], Gauge)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_pause_holds_new_requests_and_treats_open_ones_by_its_mode(llm, tiny_model, mode):
    engine = AsyncLLM(EngineArgs(str(tiny_model("llama")), max_model_len=256))
    long = greedy(240, n=16)

    async def last(outputs):
        return [output async for output in outputs][-1].outputs[0]

    async def main():
        stream = engine.generate("Owls hunt", long, "open")
        await anext(stream)
        await engine.pause_generation(mode=mode)
        assert await engine.is_paused()
        generated = engine.stats().generated_tokens
        assert (generated == 240 * 16) == (mode == "wait")
        new, dropped = (asyncio.create_task(last(engine.generate("One", greedy(), name))) for name in ("new", "gone"))
        await asyncio.sleep(0.1)
        await engine.abort("gone")
        assert (await dropped).finish_reason == "abort"
        assert (new.done(), engine.stats().generated_tokens) == (False, generated)
        await engine.resume_generation()
        return await last(stream), await new

    opened, new = asyncio.run(main())
    assert new.token_ids == solo_tokens(llm, "One", greedy())
    if mode == "abort":
        assert opened.finish_reason == "abort"
    else:
        assert opened.token_ids == solo_tokens(llm, "Owls hunt", greedy(240))


def test_the_old_keyword_for_token_ids_works_with_one_warning(llm):
    with pytest.warns(FutureWarning, match="old spelling") as caught:
        outputs = llm.generate(prompt_token_ids=[[5, 6], [7]], sampling_params=greedy(), use_tqdm=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert [output.outputs[0].token_ids for output in outputs] == [solo_tokens(llm, i, greedy()) for i in ([5, 6], [7])]


def test_missing_features_give_their_reason(llm):
    calls = {
        "no profiler": [llm.start_profile, llm.stop_profile],
        "no torch model": [llm.apply_model, AsyncLLM.apply_model],
    }
    for reason, functions in calls.items():
        for function in functions:
            with pytest.raises(UnsupportedError, match=reason):
                function("anything", level=1)
