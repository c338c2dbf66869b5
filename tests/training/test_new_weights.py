"""After an update an engine gives the bits of a fresh start on those weights, and after a refusal its old ones."""

import asyncio
import copy
import json
import os
import shutil
import signal
import tempfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from octavo import (
    LLM,
    AsyncLLM,
    EngineArgs,
    LoRARequest,
    PoolingParams,
    SamplingParams,
    UnsupportedError,
    ValidationError,
)
from tests.support import outliers, tiny_vision
from tests.support.families import cases
from tests.support.new_weights import PROMPT, SETTINGS, bits, one_step_only, start, trained, write_like, write_pair
from tests.support.oracle import from_pretrained
from tests.support.speculation import make_drafts_free
from tests.support.tiny_adapters import random_adapter, read_checkpoint
from tests.support.tiny_gguf import write_gguf, write_wide_model
from tests.support.tiny_poolers import assert_same_bits, texts, write_modules, write_pooler

UP = "model.layers.1.mlp.up_proj.weight"
SMALL_STEPS = {"max_num_batched_tokens": 16, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture
def spool(tmp_path, monkeypatch):
    """Lists the files that engines keep tensors in."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("octavo-weights-*/*"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"enforce_eager": True},
        {"dtype": "float32"},
        {"backend": "portable"},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"quantization": "fp8"},
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_updates_and_sleep_give_a_fresh_starts_bits(pair, settings):
    old, new = pair
    fresh = start(new, **{name: value for name, value in settings.items() if name != "data_parallel_size"})
    expected = bits(fresh)
    llm = start(old, enable_sleep_mode=True, **settings)

    def on_each_replica():
        first, second = bits(llm), bits(llm, PROMPT[::-1])
        return first, second

    before = on_each_replica()
    after = expected, bits(fresh, PROMPT[::-1])
    assert before[0] != after[0]
    llm.reload_weights(new)
    assert on_each_replica() == after
    llm.load_weights(read_checkpoint(old))
    assert on_each_replica() == before
    with pytest.raises(ValidationError, match="NaN"):  # Only the last stage's second rank reads it.
        broken = read_checkpoint(new)
        broken[UP][-1, -1] = np.nan
        llm.load_weights(broken)
    for level in (0, 1, 2):
        assert on_each_replica() == before
        llm.sleep(level)
        assert llm.wake_up()
    assert on_each_replica() == before


@pytest.mark.parametrize("family", cases(quick={"qwen2_moe", "qwen3_5_text"}))
def test_a_family_takes_the_parameters_of_transformers_model(family, tmp_path):
    """transformers has other names and layouts in memory than in its files, and lists no buffers."""
    old, _ = write_pair(tmp_path, family)
    model = from_pretrained(old)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 0.8 + 0.4 * torch.rand_like(parameter)
    model.save_pretrained(tmp_path / "saved")
    llm = start(old)
    before = bits(llm)
    llm.load_weights(model.named_parameters())
    assert bits(llm) == bits(start(tmp_path / "saved")) != before
    llm.reload_weights(tmp_path / "saved")
    assert bits(llm) != before


def test_the_factors_that_level_outliers_follow_the_weights(pair, tmp_path):
    old, _ = pair
    kinds = [outliers.norms, outliers.values, outliers.keys, outliers.mlps]
    spiky = outliers.write_with_outliers(tmp_path / "spiky", old, kinds, 1024, outliers.one)
    llm = start(old, kv_cache_dtype="int8")
    before = bits(llm)
    llm.load_weights(read_checkpoint(spiky))
    assert bits(llm) == bits(start(spiky, kv_cache_dtype="int8")) != before


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_adapters_and_drafters_go_on_after_updates_and_sleep(family, tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    old, new = write_pair(tmp_path, family)
    draft = {"method": "draft_model", "model": str(new)} if family == "llama" else {"method": "mtp", "model": str(old)}
    loras = [LoRARequest(f"a{n}", n, random_adapter(tmp_path / f"a{n}", old, seed=n)) for n in (1, 2)]
    llm = start(old, enable_lora=True, enable_sleep_mode=True, speculative_config=draft)

    def answers(llm):
        return [bits(llm, lora_request=lora) for lora in (*loras, None)]

    expected = answers(start(new, enable_lora=True))
    assert answers(llm) != expected
    num_layers = llm.model_config.hf_config.num_hidden_layers  # A trainer's model has no MTP layer.
    parameters = {name: t for name, t in read_checkpoint(new).items() if f"layers.{num_layers}." not in name}
    assert (len(parameters) < len(read_checkpoint(new))) == (family != "llama")
    for change in (lambda: llm.load_weights(parameters), lambda: llm.reload_weights(new), llm.sleep):
        change()
        llm.wake_up()
        drafted = llm.llm_engine.stats().draft_tokens
        assert answers(llm) == expected
        assert llm.llm_engine.stats().draft_tokens > drafted


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(UP), "lacks tensor 'model.layers.1.mlp.up_proj.weight'"),
        (lambda tensors: tensors.update({UP: tensors[UP][:-1]}), "up_proj.weight' has shape"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int32)}), "as int32"),
        (lambda tensors: tensors.update({UP: tensors[UP] * np.inf}), "NaN or infinity"),
        (lambda tensors: tensors.update({"value_head.weight": tensors[UP]}), "no use for .*value_head"),
    ],
)
def test_a_bad_tensor_changes_nothing(pair, tmp_path, spool, change, cause):
    old, new = pair
    llm = start(old)
    before = bits(llm)
    change(tensors := read_checkpoint(new))
    with pytest.raises(ValidationError, match=f"weights are unchanged.*{cause}"):
        llm.load_weights(tensors)
    with pytest.raises(ValidationError, match=f"weights are unchanged.*{cause}"):
        llm.reload_weights(write_like(old, tmp_path / "bad", tensors))
    assert bits(llm) == before
    assert llm.llm_engine.stats().prefix_cache_hits == 64
    assert spool() == []


def test_other_bad_updates_change_nothing(pair, tmp_path, monkeypatch):
    old, new = pair
    llm = start(old)
    before = bits(llm)
    other = shutil.copytree(new, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_theta": 77.0}))
    for cause, update in {
        "its theta is 77.0": lambda: llm.reload_weights(other),
        "no folder": lambda: llm.reload_weights(tmp_path / "absent"),
        "weights_path must be": lambda: llm.reload_weights(3),
        "no tensors": lambda: llm.load_weights({}),
        "a numpy array or a torch tensor": lambda: llm.load_weights({UP: [1.0]}),
        "pairs of a name": lambda: llm.load_weights([UP]),
        "which no weight has": lambda: llm.load_weights({UP: np.array(["a"])}),
        "is_checkpoint_format": lambda: llm.collective_rpc("reload_weights", kwargs={"is_checkpoint_format": False}),
    }.items():
        with pytest.raises(ValidationError, match=cause):
            update()
    with pytest.raises(UnsupportedError, match="any method but reload_weights"):
        llm.collective_rpc(print)
    monkeypatch.setattr("octavo.core.host.free_memory_bytes", lambda *_: 1000)
    with pytest.raises(ValidationError, match="sleep at level 2 first"):
        llm.reload_weights(new)
    assert bits(llm) == before


def test_a_checkpoint_may_be_overwritten_or_lack_its_config(pair, tmp_path):
    old, new = pair
    expected = bits(start(new, quantization="int8"))
    llm = start(served := shutil.copytree(old, tmp_path / "served"), quantization="int8")
    before = bits(llm)
    shutil.copyfile(new / "model.safetensors", served / "model.safetensors")
    llm.collective_rpc("reload_weights")
    assert bits(llm) == expected
    bare = shutil.copytree(old, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    assert llm.collective_rpc("reload_weights", kwargs={"weights_path": str(bare)}) == [None]
    assert bits(llm) == before


def test_partial_updates_add_up_and_keep_only_the_latest_tensors(pair, tmp_path, spool):
    old, new = pair
    llm = start(old)
    tensors, later = read_checkpoint(old), read_checkpoint(new)
    for seed, names in enumerate([[UP, "model.norm.weight"], ["model.embed_tokens.weight"], [UP]]):
        update = trained({name: later[name] for name in names}, seed)
        llm.load_weights({name: np.asfortranarray(tensor) for name, tensor in update.items()}, partial=True)
        tensors |= update
    assert bits(llm) == bits(start(write_like(old, tmp_path / "sum", tensors)))
    assert len(spool()) == 3
    llm.reload_weights()
    assert (bits(llm), spool()) == (bits(start(old)), [])


def test_a_tied_head_follows_its_embedding_until_it_differs(tmp_path):
    old, new = write_pair(tmp_path, tie_word_embeddings=True)
    llm = start(old)
    before = bits(llm)
    tensors = read_checkpoint(new)
    embedding = tensors["model.embed_tokens.weight"]
    llm.load_weights(tensors | {"lm_head.weight": embedding})
    assert bits(llm) == bits(start(new))
    llm.load_weights(read_checkpoint(old))
    assert bits(llm) == before
    llm.load_weights(untied := tensors | {"lm_head.weight": embedding[::-1].copy()})
    assert bits(llm) == bits(start(write_like(old, tmp_path / "untied", untied)))


def test_one_tensor_a_call_counts_as_one_update(pair):
    old, new = pair
    llm = start(old, load_format="dummy", distributed_executor_backend="external_launcher")
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    for folder in pair:
        for name, tensor in read_checkpoint(folder).items():
            assert model.load_weights([(name, torch.from_numpy(tensor))]) == {name}
        assert bits(llm) == bits(start(folder))
    model.load_weights([(UP, read_checkpoint(old)[UP])])
    with pytest.raises(ValidationError, match="lacks"):
        llm.reset_prefix_cache()
    assert bits(llm) == bits(start(new))
    llm.llm_engine.model_executor.driver_worker.model_runner.reload_weights(
        weights_iterator=iter(read_checkpoint(old).items()), is_checkpoint_format=True
    )
    assert bits(llm) == bits(start(old))


@pytest.mark.parametrize("settings", [{}, pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.full)], ids=str)
def test_requests_in_flight_lose_nothing_to_updates_refusals_and_sleep(pair, settings):
    old, _ = pair
    llm = start(old, enable_sleep_mode=True, **settings)
    prompts = [PROMPT[:length] for length in range(3, 70, 9)]
    params = SamplingParams(seed=1, max_tokens=120, logprobs=0, ignore_eos=True)
    expected = [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)]
    engine = llm.llm_engine
    engine.pause_generation(mode="keep")
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, params)
    engine.resume_generation()
    latest = {output.request_id: output.outputs for output in engine.step()}
    engine.sleep(2, mode="keep")
    assert engine.stats().num_waiting == len(prompts)
    engine.wake_up()
    with pytest.raises(ValidationError):
        engine.load_weights({UP: np.ones(3)})
    engine.reload_weights()
    while engine.has_unfinished_requests():
        latest |= {output.request_id: output.outputs for output in engine.step()}
    assert [latest[str(index)] for index in range(len(prompts))] == expected


def test_a_gguf_model_takes_another_file_or_plain_tensors(tmp_path):
    old = write_wide_model(tmp_path / "old", "llama")
    new = write_like(old, tmp_path / "new", trained(read_checkpoint(old)))
    first, second = (write_gguf(folder.with_suffix(".gguf"), folder, lambda _: "Q8_0") for folder in (old, new))
    llm = start(first)
    llm.reload_weights(second)
    assert bits(llm) == bits(start(second))
    llm.load_weights(read_checkpoint(old))
    assert bits(llm) == bits(start(old))


def test_ctrl_c_lets_an_update_end(pair, monkeypatch):
    old, new = pair
    llm = start(old)
    monkeypatch.setattr("octavo.runner.residence.Residence._check_size", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.reload_weights(new)
    assert bits(llm) == bits(start(new))


def test_dropping_the_engine_removes_its_tensors(pair, spool):
    llm = start(pair[0])
    llm.load_weights(read_checkpoint(pair[1]))
    assert spool()
    del llm
    assert spool() == []


def across_an_update(engine, outputs, new):
    """The last of a request's outputs, if the weights change after its first step."""

    async def read():
        return [output async for output in outputs][-1]

    async def main():
        with one_step_only(engine) as has_stepped:
            last = asyncio.ensure_future(read())
            await asyncio.to_thread(has_stepped.wait)
        await engine.pause_generation(mode="keep", clear_cache=False)
        await engine.reload_weights(new)
        await engine.resume_generation()
        return await last

    return asyncio.run(main())


def test_a_kept_request_goes_on_from_a_cache_that_the_new_weights_made(pair):
    old, new = pair
    engine = AsyncLLM(EngineArgs(str(old), **SETTINGS))
    params = SamplingParams(temperature=0, max_tokens=180, logprobs=3, ignore_eos=True)
    [kept] = across_an_update(engine, engine.generate(PROMPT, params, "kept"), new).outputs
    [fresh] = bits(start(new), PROMPT + kept.token_ids[:1], 179)
    assert list(kept.logprobs[:1]) == list(bits(start(old))[0].logprobs[:1])
    assert list(kept.logprobs[1:]) == list(fresh.logprobs)


def test_a_half_scored_prompt_is_scored_again(pair):
    old, new = pair
    engine = AsyncLLM(EngineArgs(str(old), **SETTINGS, **SMALL_STEPS))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [fresh] = start(new).generate([PROMPT], params, use_tqdm=False)
    kept = across_an_update(engine, engine.generate(PROMPT, params, "kept"), new)
    assert kept.prompt_logprobs == fresh.prompt_logprobs


def test_a_half_pooled_text_is_pooled_again(pair):
    old, new = pair
    settings = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}, **SMALL_STEPS}
    engine = AsyncLLM(EngineArgs(str(old), **SETTINGS, **settings))
    kept = across_an_update(engine, engine.encode({"prompt_token_ids": PROMPT}, PoolingParams(), "kept"), new)
    assert_same_bits([kept], start(new, **settings).encode([{"prompt_token_ids": PROMPT}], use_tqdm=False))


@pytest.mark.parametrize("tier", ["prefix_cache_dir", "kv_offloading_size"])
def test_no_tier_gives_back_what_other_weights_computed(pair, tmp_path, tier):
    old, new = pair
    settings = {tier: str(tmp_path) if tier == "prefix_cache_dir" else 0.1, "enable_sleep_mode": True}
    before, after = bits(start(old)), bits(start(new))
    llm = start(old, **settings)

    def from_the_tier():
        bits(llm)
        llm.llm_engine.ask(lambda engine: engine._tiers.flush(), list).result()
        llm.reset_prefix_cache()
        return bits(llm)

    assert from_the_tier() == before and llm.llm_engine.stats().restored_tokens
    llm.load_weights(read_checkpoint(new))
    assert from_the_tier() == after
    llm.sleep(2)
    llm.wake_up()
    assert from_the_tier() == after
    llm.llm_engine.shutdown()
    assert bits(start(old, **settings)) == before


def overwrite_unseen(checkpoint, by):
    """With the same size, inode and time, as when every file of an archive has one time."""
    path = checkpoint / "model.safetensors"
    stat = path.stat()
    shutil.copyfile(by / "model.safetensors", path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size


def test_a_checkpoint_that_changes_under_a_server_gets_none_of_its_prefixes(pair, tmp_path):
    old, new = pair
    served = write_like(old, tmp_path / "served", read_checkpoint(old))
    settings = {"prefix_cache_dir": str(tmp_path), "enable_sleep_mode": True}
    llm = start(served, **settings)
    overwrite_unseen(served, new)
    llm.sleep(1)
    llm.wake_up()
    assert bits(llm) == bits(start(old))
    llm.sleep(2)
    assert bits(start(served, **settings)) == bits(start(new))
    with pytest.raises(ValidationError, match="has changed or gone"):
        llm.wake_up()


def test_a_checkpoint_that_changes_while_it_is_read_is_refused(pair, tmp_path, monkeypatch):
    old, new = pair
    llm = start(old)
    before = bits(llm)
    saving = write_like(old, tmp_path / "saving", read_checkpoint(old))
    monkeypatch.setattr("octavo.runner.residence.Residence._check_size", lambda *_: overwrite_unseen(saving, new))
    with pytest.raises(ValidationError, match=r"unchanged.*has changed or gone"):
        llm.reload_weights(saving)
    assert bits(llm) == before


def test_a_retrained_draft_finds_none_of_the_old_ones_states(pair, tmp_path):
    old, new = pair
    draft = shutil.copytree(old, tmp_path / "draft")

    def restored_tokens():
        llm = start(old, prefix_cache_dir=str(tmp_path), speculative_config={"model": str(draft)})
        bits(llm)
        llm.llm_engine.shutdown()
        return llm.llm_engine.stats().restored_tokens

    assert [restored_tokens(), restored_tokens()] == [0, 64]
    shutil.copyfile(new / "model.safetensors", draft / "model.safetensors")
    assert restored_tokens() == 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.full) for name in tiny_vision.MODELS])
def test_a_picture_is_seen_again_by_a_new_tower(name, tmp_path):
    model = copy.deepcopy(tiny_vision.reference(name))
    model.save_pretrained(tmp_path / "old")
    for parameter in model.parameters():
        parameter.data *= 1.1
    model.save_pretrained(tmp_path / "new")
    old, new = (start(tmp_path / folder, dtype="float32") for folder in ("old", "new"))
    request = tiny_vision.two_pictures(old.llm_engine.info.model.vision).request()

    def answer(llm):
        [answer] = llm.llm_engine.ask(lambda engine: tiny_vision.run(engine, request), lambda one: one[0]).result()
        return answer

    assert answer(old) != answer(new)
    tensors = dict(model.named_parameters())
    of_tower = next(name for name in tensors if "vis" in name and ".1." in name)
    with pytest.raises(ValidationError, match="lacks"):
        old.load_weights({name: tensor for name, tensor in tensors.items() if name != of_tower})
    old.load_weights(tensors)
    assert answer(old) == answer(new)


@pytest.mark.full
def test_an_engine_in_a_process_of_its_own_takes_new_weights(pair, monkeypatch):
    old, new = pair
    expected = bits(start(new))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    llm = start(old, enable_sleep_mode=True)
    assert bits(llm) != expected
    llm.load_weights(read_checkpoint(new))
    llm.sleep(2)
    llm.wake_up()
    assert bits(llm) == expected


def test_a_new_dense_module_counts_in_updates_and_in_the_packed_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(tmp_path / "packed"))
    monkeypatch.setattr("octavo.loading.packed_image.LEAST_BYTES", 0)
    write_pooler(model := tmp_path / "model", "bert")
    write_modules(model, {"pooling_mode": "mean"}, [(48, 32, "torch.nn.modules.linear.Identity")])
    llm, dense = LLM(model), trained(read_checkpoint(model / "2_Dense"))
    assert list(tmp_path.glob("packed/*/*"))
    llm.load_weights({f"2_Dense.{name}": tensor for name, tensor in dense.items()}, partial=True)
    llm.load_weights(read_checkpoint(model))
    save_file(dense, model / "2_Dense" / "model.safetensors")
    restarted = LLM(model)
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", "off")
    expected = LLM(model).encode(texts(9), use_tqdm=False)
    for one in (llm, restarted):
        assert_same_bits(one.encode(texts(9), use_tqdm=False), expected)


def test_an_embedder_takes_new_weights(tmp_path):
    model = write_pooler(old := tmp_path / "old", "bert")
    write_modules(old, {"pooling_mode": "mean"})
    for parameter in model.parameters():
        parameter.data *= 1.1
    model.save_pretrained(new := shutil.copytree(old, tmp_path / "new"))
    llm = LLM(old, enable_sleep_mode=True)
    expected = LLM(new).encode(texts(9), use_tqdm=False)
    llm.sleep(2)
    llm.load_weights(model.named_parameters())
    llm.wake_up()
    assert_same_bits(llm.encode(texts(9), use_tqdm=False), expected)
