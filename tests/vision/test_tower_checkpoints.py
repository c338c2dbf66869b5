"""Towers as they are published, dropped or overridden, and what `octavo plan` says of them."""

import json

import numpy as np
import pytest

from octavo.cli.main import main
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.loading.model_spec import ModelSpec
from tests.support.quantiser import write_checkpoint
from tests.support.tiny_adapters import read_checkpoint
from tests.support.tiny_gguf import write_gguf, write_wide_model
from tests.support.tiny_vision import make_prompt, reference, run, two_pictures


def rewritten(folder, model, tensors):
    return write_checkpoint(folder, json.loads((model / "config.json").read_text()), tensors)


def state_of(name):
    """Under the names that the model has in memory, which differ from those that it is saved under."""
    return {key: tensor.numpy() for key, tensor in reference(name).state_dict().items()}


def answer(engine):
    return run(engine, two_pictures(engine.info.model.vision).request())


def describe(folder, **settings):
    return ModelSpec(EngineArgs(str(folder), **settings)).describe(np.dtype(np.float16))


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_the_first_and_the_latest_spellings(engine_of, vision_model, tmp_path, name):
    def first(key):
        key = key.replace("model.language_model.", "language_model.model." if name == "gemma3" else "model.model.")
        return key.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")

    latest = state_of(name)
    for index, tensors in enumerate([latest, {first(key): tensor for key, tensor in latest.items()}]):
        assert answer(engine_of(rewritten(tmp_path / str(index), vision_model(name), tensors))) == answer(
            engine_of(name)
        )


def test_experts_that_are_stored_transposed_or_not(engine_of, vision_model, tmp_path):
    """Qwen3-VL's are published as [experts, inputs, outputs]."""
    plain = state_of("qwen3_vl_moe")
    turned = {key: one.swapaxes(1, 2).copy() if ".experts." in key else one for key, one in plain.items()}
    assert turned["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 64, 48)
    for index, tensors in enumerate([plain, turned]):
        folder = rewritten(tmp_path / str(index), vision_model("qwen3_vl_moe"), tensors)
        assert answer(engine_of(folder)) == answer(engine_of("qwen3_vl_moe"))


def test_text_is_the_same_with_the_tower_without_it_and_once_it_is_dropped(engine_of, vision_model, tmp_path):
    model = vision_model("qwen3_vl")
    dropped = rewritten(tmp_path, model, {k: one for k, one in read_checkpoint(model).items() if "visual" not in k})
    whole, skipped, bare = engine_of(model), engine_of(model, language_model_only=True), engine_of(dropped)
    request = make_prompt(None, 20).request(scored=True)
    assert run(whole, request) == run(skipped, request) == run(bare, request)
    assert bare.info.model.vision is None and "no weights for the vision tower" in bare.info.model.why_no_vision
    assert bare.info.loaded_weight_bytes == skipped.info.loaded_weight_bytes < whole.info.loaded_weight_bytes


def test_a_convolution_with_its_channels_last_is_refused(engine_of, vision_model, tmp_path):
    tensors = {
        key: one.transpose(0, 2, 3, 1).copy() if one.ndim == 4 else one for key, one in state_of("idefics3").items()
    }
    with pytest.raises(StartupError, match=r"patch_embedding.weight' has shape \[24, 4, 4, 3\]"):
        engine_of(rewritten(tmp_path, vision_model("idefics3"), tensors))


def test_overrides_reach_the_tower_and_a_bad_one_names_the_way_out(vision_model, caplog):
    folder = vision_model("idefics3")
    assert (
        describe(folder, hf_overrides={"scale_factor": 4, "vision_config": {"image_size": 64}}).vision.tile_size == 64
    )
    assert not caplog.records
    with pytest.raises(StartupError, match=r"vision_config\.num_channels .* --language-model-only"):
        describe(folder, hf_overrides={"vision_config": {"num_channels": 1}})


def test_a_new_rope_type_keeps_the_axes(vision_model):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    spec = ModelSpec(EngineArgs(str(vision_model("qwen3_vl")), hf_overrides=yarn))
    assert spec.config.rope.scaling and spec.config.rope.axes == (0, 1, 2, 0, 1, 2, 0, 0)


def test_the_plan_counts_the_tower(vision_model, capsys):
    def plan(*flags):
        assert main(["plan", str(vision_model("qwen3_vl")), *flags]) == 0
        return capsys.readouterr().out

    whole, text = json.loads(plan("--json")), json.loads(plan("--json", "--language-model-only"))
    assert whole["tower_parameters"] == reference("qwen3_vl").model.visual.num_parameters()
    assert whole["num_parameters"] == text["num_parameters"] and text["tower_parameters"] is None
    assert whole["weight_bytes"] - text["weight_bytes"] >= 4 * whole["tower_parameters"]
    assert "to read the largest picture" in plan()


def test_a_gguf_file_says_why_it_takes_no_pictures(tmp_path):
    write_gguf(tmp_path / "model.gguf", write_wide_model(tmp_path / "model", "qwen3", vocab_size=64))
    info = describe(tmp_path / "model.gguf")
    assert info.vision is None and "GGUF file holds no vision tower" in info.why_no_vision
