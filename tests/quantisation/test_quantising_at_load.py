"""`--quantization int8`, `int4` and `fp8`, from every kind of checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from octavo.cli.main import main
from octavo.cli.serve import parse_args
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.loading.model_spec import ModelSpec
from octavo.loading.quantisation import quantise
from tests.support import quantiser
from tests.support.packed_checkpoints import SIZES, VOCAB
from tests.support.published_models import PUBLISHED
from tests.support.runner_rig import Rig, random_tokens
from tests.support.thread_ranks import SplitRig
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, write_tiny_deepseek
from tests.support.tiny_models import write_tiny_model

PROMPT = random_tokens(20, VOCAB)
TOLERANCES = {"int8": 0.1, "fp8": 0.3, "int4": 0.6}
"""Of `distance`. They are wide, because tiny random models change experts at a touch."""


@pytest.fixture
def rounded(monkeypatch):
    """The weights that were quantised, by name. The cache is off."""
    results = {}

    def recording(name, *args):
        results[name] = quantise(name, *args)
        return results[name]

    monkeypatch.setenv("OCTAVO_PACKED_CACHE", "off")
    monkeypatch.setattr("octavo.loading.quantisation.quantise", recording)
    return results


def logprobs(model, backend="cpu", **options):
    with Rig(model, backend, **options) as rig:
        assert backend != "cpu" or rig.loaded_bytes <= rig.info.weight_bytes
        return rig.logprobs(PROMPT)


def distance(one, other):
    """1 for unrelated models."""
    return np.median(np.abs(one - other)) / np.median(np.abs(other - other[:, ::-1]))


@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe", "granitemoe", "deepseek_v32", "deepseek_v4"])
def test_families_stay_near_their_floats(tmp_path, family):
    write = write_tiny_deepseek if family in DEEPSEEK_CONFIGS else write_tiny_model
    model = write(tmp_path, family, vocab_size=VOCAB, torch_dtype="bfloat16")
    exact = logprobs(model, dtype="float32")
    for name, tolerance in TOLERANCES.items():
        assert 0.001 < distance(logprobs(model, quantization=name), exact) < tolerance, name


@pytest.mark.parametrize("name", TOLERANCES)
def test_the_model_is_exactly_that_of_its_rounded_weights(tmp_path, rounded, name):
    model = write_tiny_model(tmp_path / "model", "qwen2_moe", **SIZES | {"hidden_size": 256})
    found = logprobs(model, quantization=name, dtype="float32")
    tensors = load_file(model / "model.safetensors")
    matrices = {key for key, tensor in tensors.items() if tensor.ndim == 2 and not key.endswith("gate.weight")}
    tables = {"model.embed_tokens.weight", "lm_head.weight"}
    assert set(rounded) == (matrices - tables if name == "fp8" else matrices)
    if name == "int4":
        assert {key for key in rounded if rounded[key].bits > 4} == tables | {k for k in matrices if "v_proj" in k}

    tensors |= {key: tensor.dequantise() for key, tensor in rounded.items()}
    plain = quantiser.write_checkpoint(tmp_path / "plain", json.loads((model / "config.json").read_text()), tensors)
    assert np.abs(found - logprobs(plain, dtype="float32")).max() < 1e-4
    assert np.abs(found - logprobs(model, "numpy", quantization=name, dtype="float32")).max() < 1e-4


@pytest.mark.parametrize(("hidden", "usual"), [(256, 4), (192, 5)])
def test_int4_spends_its_bits_on_the_ends_of_a_model_and_on_narrow_ones(tmp_path, rounded, hidden, usual):
    sizes = {"hidden_size": hidden, "num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": hidden // 4}
    model = write_tiny_model(tmp_path, "llama", **SIZES | sizes)
    logprobs(model, quantization="int4")
    widths = {key.removeprefix("model.").removesuffix(".weight"): tensor.bits for key, tensor in rounded.items()}
    six = ["embed_tokens", "layers.0.mlp.down_proj", *(f"layers.7.mlp.{name}_proj" for name in ("gate", "up", "down"))]
    expected = dict.fromkeys(six, 6) | {f"layers.{index}.self_attn.v_proj": 8 for index in range(8)}
    assert {key: bits for key, bits in widths.items() if bits != usual and key != "lm_head"} == expected
    with SplitRig(model, "tp2 pp2", quantization="int4"):
        assert {key: tensor.bits for key, tensor in rounded.items()} == {
            key: widths[key.removeprefix("model.").removesuffix(".weight")] for key in rounded
        }


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_from_fp8(tmp_path, name):
    plain = write_tiny_model(tmp_path / "plain", "qwen2_moe", **SIZES, moe_intermediate_size=64)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": quantiser.fp8_config()}
    stored, meant = quantiser.quantise(load_file(plain / "model.safetensors"), quantiser.usual_kinds())
    packed = quantiser.write_checkpoint(tmp_path / "packed", config, stored)
    dequantised = quantiser.write_checkpoint(tmp_path / "dequantised", config | {"quantization_config": None}, meant)
    np.testing.assert_array_equal(logprobs(packed, quantization=name), logprobs(dequantised, quantization=name))


def test_fp4_is_kept(packed, rounded):
    logprobs(packed("mxfp4").folder, quantization="int8")
    assert {key.split(".")[-2] for key in rounded} == {"embed_tokens", "lm_head"}


def test_integers_are_rounded_again_only_to_fewer_bits(packed, rounded):
    model = packed("several_groups").folder  # It has 4 bits, but 8 in k_proj and down_proj, and FP8 in one o_proj.

    def modules(name):
        rounded.clear()
        assert distance(logprobs(model, quantization=name), logprobs(model)) < TOLERANCES[name]
        return {key.split(".")[-2] for key in rounded}

    assert modules("int8") == {"embed_tokens", "lm_head", "o_proj"}
    assert modules("int4") == {"embed_tokens", "lm_head", "o_proj", "k_proj", "down_proj"}


def test_dummy_weights_are_quantised_and_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_PACKED_CACHE", str(tmp_path / "cache"))
    model = write_tiny_model(tmp_path / "model", "granitemoe", **SIZES)
    plain, packed = (logprobs(model, load_format="dummy", quantization=name) for name in (None, "int4"))
    assert 0 < distance(plain, packed) < TOLERANCES["int4"]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("layout", ["tp2", "tp2 ep", "pp2"])
def test_ranks_round_and_keep_their_own_slices(tmp_path, monkeypatch, layout):
    model = write_tiny_model(tmp_path, "granitemoe", **SIZES)

    def split():
        with SplitRig(model, layout, quantization="int8") as rig:
            return rig.logprobs(PROMPT)

    first = split()
    assert distance(first, logprobs(model, dtype="float32")) < TOLERANCES["int8"]
    monkeypatch.setattr("octavo.loading.quantisation.quantise", None)
    np.testing.assert_array_equal(split(), first)


@pytest.mark.parametrize(("name", "bits", "more_bits"), [("int8", 8.0625, 8.0625), ("int4", 4.25, 6.25)])
def test_the_plan_sizes_a_published_model(tmp_path, capsys, name, bits, more_bits):
    config = next(config for config, _ in PUBLISHED.values() if config["model_type"] == "qwen2")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--gpu", "H100", "-q", name, "--json"]) == 0
    hidden, tables = config["hidden_size"], 2 * config["vocab_size"] * config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    rows = (2 * hidden + keys + 3 * config["intermediate_size"]) * bits + keys * 8.0625
    at_the_ends = config["num_hidden_layers"] // 8 * 4 * config["intermediate_size"] * (more_bits - bits)
    expected = (hidden * (config["num_hidden_layers"] * rows + at_the_ends) + tables * more_bits) / 8
    assert json.loads(capsys.readouterr().out)["weight_bytes"] == pytest.approx(expected, rel=0.002)


def test_the_flag(tmp_path):
    model = str(write_tiny_model(tmp_path, "llama", **SIZES | {"hidden_size": 256}))

    def weight_dtype(value):
        return ModelSpec(parse_args([model, "-q", value])[0]).describe(np.dtype(np.float16)).weight_dtype

    assert [*map(weight_dtype, ["int8", "INT4", "fp8", "None"])] == ["int8", "int4", "fp8", "bfloat16"]
    with pytest.raises(SettingError, match="awq cannot be honoured, as the checkpoint is not quantised"):
        weight_dtype("awq")
    for value in ("bitsandbytes", "", 8):
        with pytest.raises(SettingError, match="Octavo quantises to int8, int4, fp8 and reads AWQ"):
            ModelSpec(EngineArgs(model, quantization=value))
