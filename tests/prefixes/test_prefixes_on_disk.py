"""`--prefix-cache-dir` and `--kv-offloading-size` on real runners: the same bits after a restart, or else a miss."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from octavo import LLM, EngineArgs, SamplingParams
from octavo.core import host
from octavo.core.errors import SettingError
from octavo.lora.request import LoRARequest
from octavo.runner import transfers
from octavo.runner.stores import FolderStore
from octavo.runner.tier_setup import check_tiers
from tests.support.families import FAMILY_NAMES, write_family
from tests.support.runner_rig import random_tokens
from tests.support.server_process import ServerProcess
from tests.support.speculation import make_drafts_free
from tests.support.thread_ranks import split_llm
from tests.support.tiny_adapters import random_adapter

PROMPT = random_tokens(75, 211)
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=3, ignore_eos=True)
BASE = {"skip_tokenizer_init": True, "block_size": 8, "max_model_len": 320}
GPU_SETTINGS = {"backend": "gpu", "dtype": "float32", "max_num_batched_tokens": 64, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama", vocab_size=211)


def ask(llm, prompt=PROMPT, salt=None, **options):
    [output] = llm.generate([{"prompt_token_ids": prompt, "cache_salt": salt}], PARAMS, use_tqdm=False, **options)
    return output.outputs, output.num_cached_tokens


def one_life(model, folder, *, make=LLM, request=None, **settings):
    """An engine starts, answers one request and ends."""
    llm = make(model, prefix_cache_dir=folder and str(folder), **BASE | settings)
    try:
        return ask(llm, **request or {})
    finally:
        llm.llm_engine.shutdown()


def files_in(folder):
    return sorted((path for path in folder.glob("prefixes/*") if path.name != "size"), key=os.path.getmtime)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_windows", {"kv_cache_dtype": "int8", "quantization": "int8"}),
        ("deepseek_v32", {"spec_method": "mtp"}),
        ("deepseek_v4", {}),
        ("qwen3_5_text", {}),
        ("nemotron_h", {"backend": "portable"}),
        pytest.param("llama", GPU_SETTINGS, marks=pytest.mark.full),
    ],
)
def test_every_kind_of_cache_comes_back_with_the_same_bits(tmp_path, name, settings):
    model = write_family(tmp_path / "model", name, vocab_size=211)
    request = {"prompt": random_tokens(290, 211) if name == "deepseek_v4" else PROMPT}
    (cold, none), (warm, cached) = (one_life(model, tmp_path, request=request, **settings) for _ in range(2))
    assert none == 0 and cached >= len(request["prompt"]) * 3 / 4
    assert warm == cold


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text"])
def test_a_conversation_goes_on_from_outputs_that_were_drafted(tmp_path, monkeypatch, name):
    """So few tokens are allowed that drafts are accepted, and rejected too."""
    make_drafts_free(monkeypatch)
    model = write_family(tmp_path / "model", name, vocab_size=211)
    params = SamplingParams(
        temperature=2,
        seed=1,
        presence_penalty=1,
        frequency_penalty=1,
        max_tokens=30,
        logprobs=2,
        ignore_eos=True,
        allowed_token_ids=[5, 6, 7],
    )
    plain, prompt = LLM(model, speculation=False, enable_prefix_caching=False, **BASE), PROMPT[:20]
    for turn, budget in enumerate((64, 19)):
        llm = LLM(model, prefix_cache_dir=str(tmp_path), max_num_batched_tokens=budget, **BASE)
        [found], [expected] = (one.generate([{"prompt_token_ids": prompt}], params) for one in (llm, plain))
        stats = llm.llm_engine.stats()
        llm.llm_engine.shutdown()
        assert found.outputs == expected.outputs and found.num_cached_tokens == 48 * turn
        assert 0 < stats.accepted_tokens < stats.draft_tokens
        prompt = [*prompt, *found.outputs[0].token_ids, 9, 9]


def test_the_files_are_what_is_used(model, tmp_path, monkeypatch):
    """The control for all the rest."""
    cold, _ = one_life(model, tmp_path)
    get = FolderStore.get
    monkeypatch.setattr(
        FolderStore, "get", lambda *arguments: (entry := get(*arguments))._replace(content=entry[1] // 2)
    )
    assert one_life(model, tmp_path)[0] != cold


def test_each_rank_keeps_its_own_part_and_all_must_have_it(tmp_path, monkeypatch):
    model = write_family(tmp_path / "model", "qwen3_5_text", vocab_size=211)
    settings = {"make": split_llm, "layout": "tp2 pp2"}
    cold, _ = one_life(model, tmp_path, **settings)
    read, get = [], FolderStore.get
    monkeypatch.setattr(FolderStore, "get", lambda store, name, size: read.append(name) or get(store, name, size))
    assert one_life(model, tmp_path, **settings) == (cold, 64)  # The last snapshot.
    (tmp_path / "prefixes" / read[-1].hex()).write_bytes(b"")
    warm, cached = one_life(model, tmp_path, **settings)
    assert warm == cold and cached < 64
    assert one_life(model, tmp_path, **settings | {"layout": "pp2"})[1] == 0


@pytest.mark.full
def test_ranks_in_other_processes(model, tmp_path):
    (cold, _), warm = (one_life(model, tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2) for _ in range(2))
    assert warm == (cold, 72)


@pytest.mark.full
def test_a_restarted_server_finds_only_its_api_keys_prefixes(model, tmp_path):
    def cached_tokens(server, key):
        body = {"prompt": PROMPT, "max_tokens": 1}
        _, answer = server.fetch("/v1/completions", body, {"Authorization": f"Bearer {key}"})
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = "--prefix-cache-dir", tmp_path, "--skip-tokenizer-init", "--enable-prompt-tokens-details", "--api-key"
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with ServerProcess(model, *flags, "one", "two", env=env) as server:
        assert cached_tokens(server.ready(), "one") == 0
        server.process.terminate()
        server.wait()
    with ServerProcess(model, *flags, "two", "one", env=env) as server:
        assert [cached_tokens(server.ready(), key) for key in ("two", "one")] == [0, 64]
        status, answer = server.fetch("/reset_prefix_cache?reset_external=true", b"", {"Authorization": "Bearer one"})
        assert (status, answer["error"]["param"]) == (400, "reset_external")


IDENTIFY = """
import sys
from octavo.core.engine_args import EngineArgs
from octavo.core.memory import size_memory
from octavo.executor.in_process import InProcessExecutor
from octavo.runner import tier_setup

tier_setup.Transfers = lambda *given: print(given[-1].hex())
for model in sys.argv[2:]:
    executor = InProcessExecutor(args := EngineArgs(model, prefix_cache_dir=sys.argv[1], max_model_len=64))
    layout = size_memory(args, executor.model_info, executor.device_info, {}).layout
    executor.load(layout, max_tokens=64, max_sequences=1, max_context=64)
    executor.close()
"""


@pytest.mark.full
def test_every_family_has_the_same_identity_in_another_process(tmp_path):
    """An address or a set in a config's `repr` would make each restart a miss."""
    models = [write_family(tmp_path / name, name) for name in FAMILY_NAMES]
    command = [sys.executable, "-c", IDENTIFY, tmp_path, *models]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.split() == second.split() and len(set(first.split()) - {b""}) == len(models)


def test_whatever_decides_the_bits_is_in_the_key(model, tmp_path, monkeypatch):
    model, folder = shutil.copytree(model, tmp_path / "model"), tmp_path / "kept"
    cold, _ = one_life(model, folder)
    monkeypatch.setenv("OCTAVO_NUM_THREADS", "1")
    harmless = {"max_model_len": 100, "max_num_batched_tokens": 16, "speculation": False, "num_gpu_blocks_override": 20}
    assert one_life(model, folder, **harmless) == (cold, 72)
    for change in (
        {"dtype": "float32"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"block_size": 4},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"request": {"salt": "pepper"}},
    ):
        assert one_life(model, folder, **change)[1] == 0, change
    with monkeypatch.context() as patch:
        patch.setenv("OCTAVO_CPU_KERNELS", "baseline")
        assert one_life(model, folder, kv_cache_dtype="fp8")[1] == 0
    assert one_life(model, folder)[1] == 72
    with next(model.glob("*.safetensors")).open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\0\0")
    assert one_life(model, folder)[1] == 0


def test_an_adapter_counts_by_its_content(model, tmp_path):
    def life(name, seed):
        lora = LoRARequest(name, 1, str(random_adapter(tmp_path / f"{name}{seed}", model, seed)))
        return one_life(model, tmp_path, enable_lora=True, request={"lora_request": lora})

    cold, _ = life("a", 0)
    assert life("a", 1)[1] == 0
    assert life("b", 0) == (cold, 72)


def test_new_weights_use_no_old_prefix_and_leave_none(model, tmp_path):
    llm = LLM(model, prefix_cache_dir=str(tmp_path), enable_sleep_mode=True, **BASE)
    cold, _ = ask(llm)
    llm.sleep()
    llm.wake_up()
    assert ask(llm) == (cold, 72)
    llm.reload_weights(model)
    before = set(files_in(tmp_path))
    assert ask(llm)[1] == ask(llm, PROMPT[::-1])[1] == 0
    llm.llm_engine.shutdown()
    assert set(files_in(tmp_path)) == before


def test_a_checkpoint_that_is_edited_during_a_sleep_gets_no_prefix_of_the_old_weights(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    llm = LLM(model, prefix_cache_dir=str(tmp_path), enable_sleep_mode=True, **BASE)
    cold, _ = ask(llm)
    llm.sleep()
    file = next(model.glob("*.safetensors"))
    before = file.stat()
    with file.open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\0\0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and `rsync -t` may leave it.
    llm.wake_up()
    assert ask(llm) == (cold, 72)
    llm.llm_engine.shutdown()
    assert one_life(model, tmp_path, enable_sleep_mode=True)[1] == 0


def test_a_folder_that_is_lost_during_a_sleep_does_not_stop_the_waking(model, tmp_path, caplog):
    llm = LLM(model, prefix_cache_dir=str(root := tmp_path / "kept"), enable_sleep_mode=True, **BASE)
    cold, _ = ask(llm)
    llm.sleep()
    shutil.rmtree(root)
    root.write_text("in the way")
    llm.wake_up()
    assert ask(llm) == (cold, 0)
    llm.llm_engine.shutdown()
    assert caplog.text.count("Prefixes cannot be kept") == 1


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
def test_a_damaged_file_is_a_miss_and_is_replaced(model, tmp_path, damage):
    cold, _ = one_life(model, tmp_path)
    path, other = files_in(tmp_path)[-5], files_in(tmp_path)[-1]  # The first block was used last.
    whole = path.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    path.write_bytes({"flipped": flipped, "cut": whole[:-1], "swapped": other.read_bytes()}[damage])
    assert one_life(model, tmp_path) == (cold, 32)
    assert one_life(model, tmp_path) == (cold, 72)


def test_one_miss_replaces_all_the_damaged_files_of_a_prefix(model, tmp_path):
    cold, _ = one_life(model, tmp_path)
    for path in files_in(tmp_path):
        path.write_bytes(path.read_bytes()[:100].ljust(path.stat().st_size, b"\0"))
    assert [one_life(model, tmp_path) for _ in range(2)] == [(cold, 0), (cold, 72)]


@pytest.mark.parametrize("call", [(os, "ftruncate"), (Path, "mkdir")], ids=["later", "from the start"])
def test_a_full_disk_harms_no_request(model, tmp_path, monkeypatch, caplog, call):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = one_life(model, None)
    monkeypatch.setattr(*call, full)
    assert one_life(model, tmp_path) == expected
    assert files_in(tmp_path) == [] and sum("No space left" in message for message in caplog.messages) == 1


def test_a_disk_that_hangs_is_a_miss(model, tmp_path, monkeypatch):
    cold, _ = one_life(model, tmp_path)
    recovered = threading.Event()
    monkeypatch.setattr(transfers, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(FolderStore, "get", lambda *_: recovered.wait() and None)
    assert one_life(model, tmp_path) == (cold, 0)
    recovered.set()


def test_two_running_servers_share_a_private_folder(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = (LLM(model, prefix_cache_dir=str(tmp_path), **BASE) for _ in range(2))
    cold, _ = ask(first)
    first.llm_engine.shutdown()
    assert ask(second) == (cold, 72)
    assert second.llm_engine.stats().restored_tokens == 72
    second.llm_engine.shutdown()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("prefixes/*")} == {0o600}
    assert stat.S_IMODE((tmp_path / "prefixes").stat().st_mode) == 0o700
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_host_memory_keeps_what_the_cache_drops(model):
    cached = {}
    for gib in (None, 0.01):
        llm = LLM(model, kv_offloading_size=gib, **BASE | {"max_model_len": 96, "num_gpu_blocks_override": 12})
        cold, _ = ask(llm)
        if gib:  # A tiny model would outrun the copies.
            llm.llm_engine.ask(lambda engine: engine._tiers.flush(), list).result()
        ask(llm, PROMPT[::-1])
        warm, cached[gib] = ask(llm)
        assert warm == cold
    assert cached == {None: 16, 0.01: 72}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix_cache_dir": ""}, "must be a folder"),
        ({"prefix_cache_dir": "/dev/null/x"}, "cannot be used"),
        ({"prefix_cache_dir": "x", "enable_prefix_caching": False}, "leave prefix caching on"),
        ({"prefix_cache_dir_size": 0}, "a whole number from 1"),
        ({"kv_offloading_size": -1}, "a number of GiB"),
        ({"kv_offloading_size": 1e9}, "more than this machine's"),
    ],
)
def test_refusals(model, settings, message):
    with pytest.raises(SettingError, match=message):
        LLM(model, **BASE | settings)


def test_the_host_memory_of_all_replicas_must_fit():
    args = EngineArgs("unused", kv_offloading_size=0.6 * host.total_memory_bytes() / 2**30)
    check_tiers(args)
    with pytest.raises(SettingError, match="for each of 2 replicas is more than"):
        check_tiers(replace(args, data_parallel_size=2))
