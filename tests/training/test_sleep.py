"""Sleep frees memory, and waking changes no bit."""

import gc
import shutil

import psutil
import pytest

from octavo import ValidationError
from tests.support.new_weights import bits, start, write_pair
from tests.support.tiny_adapters import read_checkpoint
from tests.support.tiny_models import write_tiny_model

MIB = 1 << 20


def test_each_level_frees_its_memory_with_no_help_from_the_collector(tmp_path):
    """Servers and ranks freeze what they have made at start-up, so the collector would never free a cycle."""
    sizes = {"hidden_size": 192, "intermediate_size": 2048, "head_dim": 256, "num_hidden_layers": 4}
    model = write_tiny_model(tmp_path, "llama", vocab_size=300, num_attention_heads=16, num_key_value_heads=16, **sizes)
    llm = start(model, enable_sleep_mode=True, dtype="float32", max_model_len=512)
    info = llm.llm_engine.info
    prompt = [5] * 256
    cache_bytes = len(prompt) * 4 * 2 * 16 * 256 * 4
    expected = bits(llm, prompt, 1)

    def freed_by(action):
        before = psutil.Process().memory_info().rss
        action()
        return before - psutil.Process().memory_info().rss

    gc.collect()
    gc.disable()
    try:
        assert freed_by(lambda: llm.sleep(1)) > 0.9 * cache_bytes > 24 * MIB
        assert freed_by(lambda: llm.sleep(2)) > 0.9 * info.loaded_weight_bytes > 48 * MIB
        llm.wake_up()
        assert -freed_by(lambda: [llm.reload_weights() for _ in range(2)]) < info.loaded_weight_bytes / 2
    finally:
        gc.enable()
    assert bits(llm, prompt, 1) == expected


def test_tags_wake_a_part_each(tmp_path):
    old, new = write_pair(tmp_path)
    llm = start(old, enable_sleep_mode=True)
    assert llm.wake_up(["weights"]) and not llm.is_sleeping()
    llm.sleep(2)
    assert not llm.wake_up(["weights"]) and llm.is_sleeping()
    with pytest.raises(ValidationError, match="asleep"):
        bits(llm)
    with pytest.raises(ValidationError, match="tags must be"):
        llm.wake_up(["kv-cache"])
    llm.reload_weights(new)
    assert llm.wake_up(["kv_cache"]) and not llm.is_sleeping()
    assert bits(llm) == bits(start(new))


def test_only_level_0_needs_no_flag(tmp_path):
    llm = start(write_pair(tmp_path)[0])
    for level, cause in {1: "--enable-sleep-mode", 3: "0, 1 or 2", "1": "0, 1 or 2"}.items():
        with pytest.raises(ValidationError, match=cause):
            llm.sleep(level)
    before = bits(llm)
    llm.sleep(0)
    assert llm.is_sleeping() and llm.wake_up(["scheduling"])
    assert bits(llm) == before and llm.llm_engine.stats().prefix_cache_hits


def test_weights_whose_files_have_changed_are_not_read_again(tmp_path):
    old, new = write_pair(tmp_path)
    llm = start(old, enable_sleep_mode=True)
    before = bits(llm)
    tensors = read_checkpoint(old)
    shutil.copyfile(new / "model.safetensors", old / "model.safetensors")
    llm.sleep(1)
    llm.wake_up()
    assert bits(llm) == before
    with pytest.raises(ValidationError, match="has changed or gone"):
        llm.load_weights({"model.norm.weight": tensors["model.norm.weight"]}, partial=True)
    llm.sleep(2)
    with pytest.raises(ValidationError, match=r"stays asleep.*has changed or gone"):
        llm.wake_up()
    shutil.rmtree(old)
    llm.load_weights(tensors)
    llm.sleep(2)
    llm.wake_up()
    assert bits(llm) == before
