"""A prompt with pictures gives the same bits under every feature, and no cache confuses two pictures."""

import itertools
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo import LLM, LoRARequest
from octavo.checkpoint.adapter_file import read_adapter
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.engine.overlap import OverlappingScheduler
from octavo.executor.plan_codec import PlanDecoder, PlanEncoder
from octavo.runner.runner import Runner
from tests.support.families import cases
from tests.support.generation import answer, greedy
from tests.support.speculation import make_drafts_free
from tests.support.thread_ranks import ThreadRanks, settings_of
from tests.support.tiny_adapters import random_adapter
from tests.support.tiny_vision import IMAGE_TOKEN, MODELS, make_prompt, reference, run, two_pictures

KINDS = cases(MODELS, quick={"qwen3_vl", "qwen3_5", "gemma4"})
"""The quick ones have deepstack, M-RoPE, recurrent states, windows and spans that attend both ways."""
NEW_TOKENS = 12


def alone(engine, prompt=None, **options):
    prompt = prompt or two_pictures(engine.info.model.vision)
    return run(engine, prompt.request(max_tokens=NEW_TOKENS, **options))[0]


def crowd(engine):
    """The usual prompt comes third, and again fifth."""
    vision = engine.info.model.vision
    prompts = [make_prompt(vision, 20), two_pictures(vision, seed=7), two_pictures(vision)]
    prompts += [make_prompt(vision, (2, 2, 3), (4, 1, 4)), two_pictures(vision)]
    return run(engine, *(prompt.request(number, NEW_TOKENS) for number, prompt in enumerate(prompts)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", KINDS)
def test_chunks_neighbours_and_prefix_hits(engine_of, name, dtype):
    expected = alone(engine_of(name, dtype=dtype, enable_prefix_caching=False, enable_chunked_prefill=False))
    engine = engine_of(name, dtype=dtype, max_num_batched_tokens=11)
    answers = crowd(engine)
    assert answers[2] == answers[4] == expected != answers[1]
    assert (again := alone(engine)) == expected and again.num_cached_tokens >= 32


@pytest.mark.parametrize("name", KINDS)
def test_preemption(engine_of, name):
    """An urgent request takes the only seat in mid-prompt, and again in mid-output."""
    settings = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 13}
    engine, busy_steps = engine_of(name, **settings, enable_prefix_caching=False, speculation=False), itertools.count(1)

    def interrupt():
        if engine.stats().num_running and (count := next(busy_steps)) in (2, 9):
            engine.add(make_prompt(None, 2).request(count, 1, priority=-1))

    request = two_pictures(engine.info.model.vision).request(max_tokens=NEW_TOKENS)
    assert run(engine, request, after_each_step=interrupt) == [alone(engine_of(name))]
    assert engine.stats().num_preemptions == 2


@pytest.mark.parametrize("name", cases(["idefics3", "qwen3_vl", "gemma3"], quick={"gemma3"}))
def test_a_hit_ends_where_another_picture_begins_and_may_end_inside_the_same(engine_of, name):
    engine, fresh = engine_of(name), engine_of(name, enable_prefix_caching=False)
    vision = engine.info.model.vision
    first = make_prompt(vision, 19, (4, 4, 1), 9)
    alone(engine, first)
    other = make_prompt(vision, 19, (4, 4, 2), 9)
    assert other.token_ids == first.token_ids
    parting = make_prompt(vision, 19, (4, 4, 1), 2)
    for prompt, num_cached in ((other, 16), (parting, 32), (replace(first, spans=[]), 16)):
        found = alone(engine, prompt)
        assert found == alone(fresh, prompt) and found.num_cached_tokens == num_cached


def with_mtp(folder, copy):
    """Its layer is a copy of an attention layer, which guesses badly but is checked all the same."""
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    layer = {name.partition("layers.1.")[2]: one for name, one in tensors.items() if "language_model.layers.1." in name}
    tensors |= {f"mtp.layers.0.{name}": one for name, one in layer.items()}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors |= {f"mtp.{norm}.weight": layer["input_layernorm.weight"] for norm in norms}
    save_file(tensors | {"mtp.fc.weight": np.eye(64, 128, dtype=np.float32)}, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_speculation(engine_of, vision_model, tmp_path, monkeypatch, method):
    make_drafts_free(monkeypatch)
    folder = with_mtp(vision_model("qwen3_5"), tmp_path / "model")
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(folder)}}.get(method, {})
    engine = engine_of(folder, speculative_config=config, max_num_batched_tokens=16)
    assert crowd(engine) == crowd(engine_of(folder, speculation=False))
    assert engine.stats().draft_tokens


def adapter_for(engine, model, folder, keep):
    request = LoRARequest("adapter", 1, str(random_adapter(folder, model, 0, keep=keep)))
    return read_adapter(request, engine.info.model, EngineArgs(str(model)), in_memory=True)


def test_adapters_and_quantisation(engine_of, vision_model, tmp_path):
    settings = {"enable_lora": True, "quantization": "int8", "dtype": "auto"}
    whole, cut = engine_of("qwen3_vl", **settings), engine_of("qwen3_vl", **settings, max_num_batched_tokens=5)
    adapter = adapter_for(whole, vision_model("qwen3_vl"), tmp_path, lambda module: "language_model" in module)
    prompt = two_pictures(whole.info.model.vision)
    base, adapted = run(cut, prompt.request(0, NEW_TOKENS), prompt.request(1, NEW_TOKENS, adapter=adapter))
    assert adapted == alone(whole, adapter=adapter) != base == alone(whole)
    assert 0 < np.abs(base.logprobs[0] - alone(engine_of("qwen3_vl")).logprobs[0]).max() < 0.1
    assert whole.info.loaded_weight_bytes <= whole.info.model.weight_bytes


def test_an_adapter_that_changes_the_tower_takes_no_pictures(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}')
    adapter = LoRARequest(
        "adapter", 1, random_adapter(tmp_path / "adapter", folder, 0, keep=lambda name: "mlp" in name)
    )
    llm = LLM(folder, skip_tokenizer_init=True, enable_lora=True, max_model_len=64)
    prompt = {
        "prompt_token_ids": [7, *[IMAGE_TOKEN] * 4],
        "multi_modal_data": {"image": np.ones((16, 16, 3), np.uint8)},
    }
    assert answer(llm, prompt, greedy(1)).token_ids and answer(llm, [7], greedy(1), lora_request=adapter).token_ids
    with pytest.raises(ValidationError, match="changes the vision tower"):
        answer(llm, prompt, greedy(1), lora_request=adapter)


class Travelling(ThreadRanks):
    """Its plans are encoded and decoded, as they are for other processes."""

    def __init__(self, args, layout):
        super().__init__(args, layout)
        self.encoder, self.decoder = PlanEncoder(4, 1), PlanDecoder()

    def execute(self, plan):
        return super().execute(self.decoder.decode(self.encoder.encode(plan)))


def split_engine(engine_of, name, layout, **settings):
    with mock.patch("octavo.executor.in_process.Runner", lambda args, *_, **__: Travelling(args, layout)):
        return engine_of(name, **settings)


@pytest.mark.parametrize("name", cases(MODELS, quick={"qwen3_vl", "gemma4"}))
def test_tensor_ranks_and_stages(engine_of, name):
    expected = alone(engine_of(name))
    if name != "gemma4_small":  # Its layers share their keys, and so stay on one stage.
        assert crowd(split_engine(engine_of, name, "pp2", max_num_batched_tokens=11))[2] == expected
    layout = "tp2" if name == "gemma4_small" else "tp2 pp2"
    whole = alone(split_engine(engine_of, name, layout))
    assert crowd(split_engine(engine_of, name, layout, max_num_batched_tokens=11))[2] == whole
    assert np.abs(np.subtract(whole.logprobs, expected.logprobs)).max() < 5e-4


def test_a_tower_whose_heads_do_not_divide_stays_whole(engine_of):
    assert reference("idefics3").config.vision_config.num_attention_heads == 2
    split, expected = alone(split_engine(engine_of, "idefics3", "tp4")), alone(engine_of("idefics3"))
    assert np.abs(np.subtract(split.logprobs, expected.logprobs)).max() < 5e-4


def test_deepstack_stays_on_the_first_stage(vision_model):
    args = EngineArgs(str(vision_model("qwen3_vl")), **settings_of("pp4"))
    with pytest.raises(SettingError, match="first 2 layers"):
        Runner(args, rank=args.parallelism.ranks()[0])


@pytest.mark.full
@pytest.mark.parametrize(
    "settings", [{"pipeline_parallel_size": 2}, {"tensor_parallel_size": 2, "async_scheduling": True}]
)
def test_ranks_in_processes(engine_of, settings):
    engine = engine_of("qwen3_vl", max_num_batched_tokens=11, **settings)
    assert isinstance(engine._scheduler, OverlappingScheduler) == ("async_scheduling" in settings)
    for found, expected in zip(crowd(engine), crowd(engine_of("qwen3_vl")), strict=True):
        assert np.abs(np.subtract(found.logprobs, expected.logprobs)).max() < 5e-4
