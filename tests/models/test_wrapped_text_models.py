"""The text model of a multimodal checkpoint, under each spelling of its tensors, against transformers' whole model."""

import json

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, LoRARequest
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.loading.model_spec import ModelSpec
from tests.models.test_families_against_transformers import PROMPT, VOCAB, gap, reference_logprobs
from tests.support.families import CONFIGS, write_family
from tests.support.generation import answer, greedy
from tests.support.quantiser import fp8_config, write_checkpoint
from tests.support.tiny_adapters import random_factors, read_checkpoint, write_adapter

TOLERANCE = 2e-4
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
WRAPPED = {
    "mistral3": ("mistral", {}, TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}),
    "qwen2_5_vl": (
        "qwen2",
        {"model_type": "qwen2_5_vl_text", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        QWEN_TOWER,
    ),
    "qwen2_vl": (
        "qwen2",
        {"model_type": "qwen2_vl_text", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        {"embed_dim": 16, "hidden_size": 64, "depth": 1, "num_heads": 2},
    ),
    "qwen3_vl": (
        "qwen3",
        {"model_type": "qwen3_vl_text", "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "gemma3": ("gemma3_text", {}, TOWER | {"image_size": 32}),
    "gemma4": ("gemma4_text", {}, None),
    "gemma4_unified": ("gemma4_unified", {}, None),
    "kimi_k25": ("deepseek_v3", {"model_type": "kimi_k2"}, TOWER),
}
"""A wrapper's `model_type`: the tiny text model, the changes to its config, and the tower's config."""
SPELLINGS = {
    "old": lambda name: f"language_model.{name}",
    "new": lambda name: name.replace("model.", "model.language_model.", 1),
}


def wrap(folder, text_folder, wrapper="mistral3", spelling="old", **outer):
    _, changes, tower = WRAPPED[wrapper]
    text = json.loads((text_folder / "config.json").read_text()) | changes
    del text["architectures"]
    config = {"model_type": wrapper, "text_config": text, "vision_config": tower, **outer}
    if wrapper == "gemma3":
        config["mm_tokens_per_image"] = 4  # The default is more than the tiny tower has patches.
    config.setdefault("tie_word_embeddings", text.get("tie_word_embeddings", False))
    tensors = {SPELLINGS[spelling](name): tensor for name, tensor in read_checkpoint(text_folder).items()}
    return write_checkpoint(folder, config, tensors | {"vision_tower.norm.weight": np.ones(3, np.float32)})


@pytest.fixture
def text(tmp_path):
    return write_family(tmp_path / "text", "mistral", vocab_size=VOCAB)


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_against_the_whole_model(tmp_path, wrapper):
    text = write_family(tmp_path / "text", WRAPPED[wrapper][0], vocab_size=VOCAB)
    folders = [wrap(tmp_path / spelling, text, wrapper, spelling) for spelling in SPELLINGS]
    reference, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        folders[wrapper != "kimi_k25"], dtype=torch.float32, output_loading_info=True
    )
    assert not [name for name in loading["missing_keys"] if "language_model" in name or "lm_head" in name]
    reference.save_pretrained(tmp_path / "saved")
    expected = reference_logprobs(reference.eval())
    for folder in (*folders, tmp_path / "saved"):
        assert gap(folder, expected, "cpu") < TOLERANCE, folder.name


def test_kimi_as_transformers_saves_a_new_one(tmp_path):
    text = write_family(tmp_path / "text", "deepseek_v3", vocab_size=VOCAB)
    kind = transformers.AutoModelForImageTextToText
    loaded = kind.from_pretrained(wrap(tmp_path / "published", text, "kimi_k25"), dtype=torch.float32)
    new = kind.from_config(loaded.config)
    new.load_state_dict(loaded.state_dict())
    new.save_pretrained(tmp_path / "saved")
    assert gap(tmp_path / "saved", reference_logprobs(new.eval()), "cpu") < TOLERANCE


def test_a_config_with_the_text_models_keys_at_the_top(tmp_path):
    outer = {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"], "rms_norm_eps": 1e-6}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen2"] | outer | {"vision_config": QWEN_TOWER}))
    plain = write_family(tmp_path / "plain", "qwen2")
    assert (
        ModelSpec(EngineArgs(str(tmp_path), language_model_only=True)).config
        == ModelSpec(EngineArgs(str(plain))).config
    )


@pytest.mark.parametrize("overrides", [{"sliding_window": 5}, {"text_config": {"sliding_window": 5}}])
def test_overrides_reach_the_text_model(tmp_path, text, overrides, caplog):
    assert ModelSpec(EngineArgs(str(wrap(tmp_path, text)), hf_overrides=overrides)).config.windows == (5, 5)
    assert not caplog.records


def test_a_wrapper_with_another_head_is_refused(tmp_path, text):
    with pytest.raises(StartupError, match="Mistral3ForTokenClassification"):
        ModelSpec(EngineArgs(str(wrap(tmp_path, text, architectures=["Mistral3ForTokenClassification"]))))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_modules_that_quantisation_leaves_alone(tmp_path, text, spelling):
    exempt = "model.layers.1.mlp.down_proj"
    quantisation = fp8_config(modules_to_not_convert=[SPELLINGS[spelling](exempt)])
    folder = wrap(tmp_path, text, spelling=spelling, quantization_config=quantisation)
    weights = ModelSpec(EngineArgs(str(folder))).inventory(np.dtype(np.float16)).weights
    kinds = {name: weight.format.name for name, weight in weights.items() if "down_proj" in name}
    assert kinds == {"model.layers.0.mlp.down_proj.weight": "fp8", f"{exempt}.weight": "float32"}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_adapter_of_the_whole_model(tmp_path, text, spelling):
    factors = random_factors(text, 0)
    prefix = "base_model.model."
    nested = {prefix + SPELLINGS[spelling](name.removeprefix(prefix)): values for name, values in factors.items()}
    nested[f"{prefix}model.vision_tower.fc.lora_A.weight"] = np.ones((4, 3), np.float32)
    llm = LLM(wrap(tmp_path / "wrapped", text), skip_tokenizer_init=True, enable_lora=True, max_model_len=128)
    base, plain, found = (
        answer(llm, PROMPT, greedy(1, logprobs=3), lora_request=adapter and LoRARequest(adapter.name, number, adapter))
        for number, adapter in enumerate(
            [None, write_adapter(tmp_path / "plain", factors), write_adapter(tmp_path / "nested", nested)]
        )
    )
    assert base != plain == found
