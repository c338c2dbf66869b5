"""Qwen3.5 and Qwen3-Next as they are published: wrapped, in FP8, with their MTP layers, and at their real sizes."""

import functools
import json
import math

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, EngineArgs, SamplingParams
from octavo.cli.main import main
from octavo.core.errors import SettingError, StartupError
from octavo.engine.speculation.guessers import Guesser
from octavo.loading.draft_specs import open_spec
from tests.models.test_families_against_transformers import PROMPT, VOCAB, gap, load_reference, reference_logprobs
from tests.speculation.test_mtp_against_transformers import guesses  # noqa: F401
from tests.support import outliers
from tests.support.families import CONFIGS, cases, write_family
from tests.support.quantiser import fp8_config, quantise, write_checkpoint
from tests.support.runner_rig import random_tokens
from tests.support.speculation import make_drafts_free
from tests.support.tiny.qwen3_5 import tensor_shapes, with_separate_experts
from tests.support.tiny_adapters import read_checkpoint

slow = functools.partial(pytest.param, marks=pytest.mark.full)
TOLERANCE = 2e-4
TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


def wrapped(config):
    text = {key: value for key, value in config.items() if key != "architectures"}
    return {
        "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
        "text_config": text,
        "vision_config": TOWER,
    }


def nested(tensors):
    return {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}


def tiny(folder, name):
    return CONFIGS[name] | {"vocab_size": VOCAB}, read_checkpoint(write_family(folder, name, vocab_size=VOCAB))


@pytest.mark.parametrize("name", cases(["qwen3_5_text", "qwen3_5_moe_text"], {"qwen3_5_moe_text"}))
def test_a_long_prompt_in_the_wrapper_cold_and_from_snapshots(tmp_path, name):
    config, tensors = tiny(tmp_path / "text", name)
    folder = write_checkpoint(tmp_path / "wrapped", wrapped(config), nested(tensors))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    prompt = random_tokens(1100, VOCAB)
    llm = LLM(folder, dtype="float32", skip_tokenizer_init=True, max_num_batched_tokens=200, max_logprobs=VOCAB)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=VOCAB, ignore_eos=True)
    cold, warm, forked = (llm.generate([p], params, use_tqdm=False)[0] for p in (prompt, prompt, prompt[:900]))
    assert cold.num_cached_tokens == 0 and warm.num_cached_tokens == 1088 and forked.num_cached_tokens >= 768
    assert warm.outputs == cold.outputs
    for output in (cold, forked):
        expected = reference_logprobs(reference, [*output.prompt_token_ids, *output.outputs[0].token_ids])[-5:]
        found = [[report[token].logprob for token in range(VOCAB)] for report in output.outputs[0].logprobs]
        assert np.abs(found - expected).max() < TOLERANCE


@pytest.mark.parametrize("name", cases(["qwen3_5_moe_text", "qwen3_next"], {"qwen3_next"}))
def test_fp8_with_separate_experts(tmp_path, name):
    config, tensors = tiny(tmp_path / "plain", name)
    tensors = with_separate_experts(tensors)
    plain = ("embed_tokens", "lm_head", ".gate", "_gate", "conv1d", "proj_a", "proj_b", "proj_ba", "fc")
    stored, meant = quantise(tensors, lambda module: None if module.endswith(plain) else "fp8", block=(16, 32))
    expected = reference_logprobs(load_reference(write_checkpoint(tmp_path / "meant", config, meant)))
    folder = write_checkpoint(tmp_path / "fp8", config | {"quantization_config": fp8_config((16, 32))}, stored)
    assert gap(folder, expected, "cpu") < TOLERANCE < gap(tmp_path / "plain", expected, "cpu") / 50


@pytest.mark.parametrize("factor", [1024, 1 / 1024])
def test_outlier_channels_under_the_default_arithmetic(tmp_path, factor):
    config, tensors = tiny(tmp_path / "plain", "qwen3_5_text")
    centred = [name for name in tensors if "norm" in name and "linear_attn" not in name]
    tensors |= {name: tensors[name] + 1 for name in centred}
    for layer in outliers.parents(tensors, "input_layernorm"):
        readers = rf"{layer}\.\w+_attn\.([qkv]_proj|in_proj_\w+)"
        outliers.norm_against(tensors, f"{layer}.input_layernorm", readers, factor, outliers.three)
    for net in outliers.parents(tensors, "out_proj"):
        channels = outliers.three(size := config["linear_value_head_dim"])
        outliers.scale_outputs(tensors, f"{net}.norm", channels, factor)
        columns = outliers.in_each_head(channels, config["linear_num_value_heads"], size)
        outliers.scale_inputs(tensors, f"{net}.out_proj", columns, 1 / factor)
    outliers.values(tensors, config, factor, outliers.three)
    tensors |= {name: tensors[name] - 1 for name in centred}
    stored = {name: tensor if name in centred else tensor.astype("bfloat16") for name, tensor in tensors.items()}
    folder = write_checkpoint(tmp_path / "outliers", config, stored)
    assert gap(folder, reference_logprobs(load_reference(folder)), "cpu", dtype="auto") < 0.05 / 3


@pytest.mark.parametrize("name", cases(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], {"qwen3_5_text"}))
def test_the_mtp_layer(tmp_path, monkeypatch, guesses, name):  # noqa: F811
    """transformers has no MTP, so its tensors are loaded as a model of one layer, whose input is replaced."""
    make_drafts_free(monkeypatch)
    config, tensors = tiny(tmp_path / "model", name)
    alone = {key: value for key, value in tensors.items() if "embed_tokens" in key or "lm_head" in key}
    alone |= {f"model{key[3:]}": value for key, value in tensors.items() if key.startswith(("mtp.layers", "mtp.norm"))}
    one_layer = config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model, layer = map(load_reference, (tmp_path / "model", write_checkpoint(tmp_path / "layer", one_layer, alone)))

    def norm(x, module):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + torch.tensor(tensors[f"mtp.{module}.weight"]), 1e-6)

    @torch.no_grad()
    def expected(token_ids, num_guessed):
        known, ids = len(token_ids) - num_guessed, torch.tensor([token_ids])
        previous = model.model(ids[:, : known - 1]).last_hidden_state
        for end in range(known, len(token_ids) + 1):
            embedded = norm(model.model.embed_tokens(ids[:, 1:end]), "pre_fc_norm_embedding")
            both = torch.cat([embedded, norm(previous, "pre_fc_norm_hidden")], -1)
            hidden = layer.model(inputs_embeds=both @ torch.tensor(tensors["mtp.fc.weight"]).T).last_hidden_state
            previous = torch.cat([previous, hidden[:, -1:]], 1)
        return layer.lm_head(hidden[0, -1]).numpy()

    llm = LLM(
        tmp_path / "model", dtype="float32", skip_tokenizer_init=True, spec_method="qwen3_next_mtp", spec_tokens=2
    )
    params = SamplingParams(temperature=2.0, seed=1, max_tokens=9, allowed_token_ids=[3, 4], ignore_eos=True)
    llm.generate([PROMPT[:20]], params, use_tqdm=False)
    assert {depth for _, depth in guesses} == {0, 1}
    assert max(np.abs(logits - expected(*key)).max() for key, logits in guesses.items()) < TOLERANCE


def test_fused_mtp_experts_are_fetched_from_a_shard_of_their_own(tmp_path):
    config, tensors = tiny(tmp_path / "model", "qwen3_5_moe_text")
    tensors = {key: value for key, value in tensors.items() if not key.startswith("mtp.layers.0.mlp.experts")}
    for fused in ("gate_up_proj", "down_proj"):
        tensors[f"mtp.layers.0.mlp.experts.{fused}"] = tensors[f"model.layers.0.mlp.experts.{fused}"]
    folder = write_checkpoint(tmp_path / "sharded", config, tensors, num_shards=len(tensors))
    assert LLM(folder, skip_tokenizer_init=True, spec_method="mtp").llm_engine.info.model.drafter


@pytest.mark.parametrize(
    ("changes", "error", "phrase"),
    [
        ({"attn_output_gate": False}, StartupError, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, StartupError, "output_gate_type"),
        ({"linear_num_value_heads": 5}, StartupError, "a multiple of the 2 key heads"),
        ({"layer_types": ["sliding_attention"] * 3}, StartupError, "layer_types"),
        ({"mtp_num_hidden_layers": 0}, SettingError, "has no MTP layer"),
    ],
)
def test_refusals(tmp_path, changes, error, phrase):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_5_text"] | changes))
    with pytest.raises(error, match=phrase):
        open_spec(EngineArgs(str(tmp_path), spec_method="mtp"))


_REAL = {
    "vocab_size": 248320,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "max_position_embeddings": 262144,
    "torch_dtype": "bfloat16",
}
_SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "linear_num_value_heads": 16}
_SPARSE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
PUBLISHED = {
    "Qwen3.5-0.8B": CONFIGS["qwen3_5_text"] | _REAL | _SMALL | {"num_hidden_layers": 24},
    "Qwen3.5-35B-A3B": CONFIGS["qwen3_5_moe_text"]
    | _REAL
    | _SPARSE
    | {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
    "Qwen3-Next-80B-A3B": CONFIGS["qwen3_next"]
    | _REAL
    | _SPARSE
    | {"num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10, "vocab_size": 151936},
}


@pytest.mark.parametrize(
    ("name", "tensors", "parameters", "mtp_parameters"),
    [
        ("Qwen3.5-0.8B", 320, 752_393_024, 20_452_864),
        slow("Qwen3.5-35B-A3B", 693, 34_660_610_688, 844_640_768),
        slow("Qwen3-Next-80B-A3B", 75_944 - 1_553, 79_674_391_296, 1_650_471_424),
    ],
)
def test_published_sizes(tmp_path, name, tensors, parameters, mtp_parameters):
    """The figures are those of the published files' headers, less any vision tower."""
    config = PUBLISHED[name]
    shapes = tensor_shapes(config)
    assert sum(not tensor.startswith("mtp.") for tensor in shapes) == tensors
    shapes = shapes if "Next" in name else nested(shapes) | {"model.visual.pos_embed.weight": (2304, 768)}
    header, size = {}, 0
    for tensor, shape in shapes.items():
        header[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    with (tmp_path / "model.safetensors").open("wb") as file:  # A hole stands for the data.
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    (tmp_path / "config.json").write_text(json.dumps(config if "Next" in name else wrapped(config)))
    spec = open_spec(EngineArgs(str(tmp_path), spec_method="mtp", language_model_only=True))
    spec.check_files()
    info = spec.describe(np.dtype(np.float16))
    assert (info.num_parameters, info.drafter.num_parameters) == (parameters, mtp_parameters)


def test_the_plan_counts_recurrent_states_as_the_engine_does(tmp_path, capsys):
    def plan(*flags):
        assert main(["plan", str(tmp_path), "--json", "--load-format", "dummy", "--skip-tokenizer-init", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "config.json").write_text(json.dumps(wrapped(PUBLISHED["Qwen3.5-0.8B"]) | {"vision_config": None}))
    state_bytes = 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    assert plan("--gpu", "RTX-4090")["recurrent_state_bytes"] == state_bytes
    assert plan("--gpu", "RTX-4090", "-tp", "2")["recurrent_state_bytes"] == state_bytes // 2

    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_5_text"]))
    planned = plan("--kv-cache-memory-bytes", "600000", "--spec-method", "ngram", "--spec-tokens", "2")
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "spec_method": "ngram", "spec_tokens": 2}
    info = LLM(tmp_path, kv_cache_memory_bytes=600_000, **settings).llm_engine.info
    assert (planned["num_recurrent_states"], planned["context"]) == (info.slots.count, info.max_model_len)
    assert planned["cache_bytes"] == info.cache_bytes <= 600_000


@pytest.mark.parametrize(
    ("name", "draft"), [("qwen3_next", "qwen3_5_text"), slow("qwen3_5_text", "llama"), slow("llama", "qwen3_5_text")]
)
def test_a_draft_model_of_another_kind(tmp_path, monkeypatch, name, draft):
    """Each guess is what the draft model would say alone, so its own states have followed the sequence."""
    make_drafts_free(monkeypatch)
    model, small = (write_family(tmp_path / folder, folder, vocab_size=VOCAB) for folder in (name, draft))
    settings = {"skip_tokenizer_init": True, "block_size": 8, "max_model_len": 128}
    rule = {"temperature": 0, "allowed_token_ids": [3, 4], "ignore_eos": True}
    guessed, learn = {}, Guesser.learn

    def recording_learn(guesser, token_ids, chunk, result):
        if result.guess and result.guess.token_ids:
            guessed[tuple(token_ids)] = result.guess.token_ids
        learn(guesser, token_ids, chunk, result)

    def run(llm, prompts, count):
        outputs = llm.generate(prompts, SamplingParams(max_tokens=count, logprobs=1, **rule), use_tqdm=False)
        return [output.outputs[0] for output in outputs]

    monkeypatch.setattr(Guesser, "learn", recording_learn)
    prompts = [PROMPT[:30], PROMPT[:27], PROMPT[:3]]
    llm = LLM(model, spec_model=str(small), spec_tokens=3, max_num_batched_tokens=19, **settings)
    assert run(llm, prompts, 30) == run(LLM(model, **settings), prompts, 30)
    assert 0 < llm.llm_engine.stats().accepted_tokens < llm.llm_engine.stats().draft_tokens
    alone = run(LLM(small, **settings), list(map(list, guessed)), 3)
    assert [list(own.token_ids[: len(guess)]) for own, guess in zip(alone, guessed.values(), strict=True)] == list(
        guessed.values()
    )
