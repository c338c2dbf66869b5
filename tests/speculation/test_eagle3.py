"""Every logit that an EAGLE-3 draft gives inside a busy engine, against plain torch with no cache, in both formats."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from octavo import LLM, SamplingParams
from octavo.cli.main import main
from octavo.core.errors import SettingError
from tests.speculation.test_mtp_against_transformers import TOLERANCE, guesses  # noqa: F401
from tests.support.families import write_family
from tests.support.runner_rig import random_tokens
from tests.support.thread_ranks import split_llm

pytestmark = pytest.mark.usefixtures("_free_drafts")
VOCAB, HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_DIM, DEPTH = 211, 64, 96, 4, 2, 16, 8
LAYER = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": VOCAB,
}
ORIGINAL = LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 50, "torch_dtype": "float32"}
SPECULATORS = {
    "architectures": ["Eagle3Speculator"],
    "speculators_model_type": "eagle3",
    "draft_vocab_size": 50,
    "norm_before_residual": True,
    "target_hidden_size": None,
    "transformer_layer_config": LAYER,
}
DRAFTS = {
    # The config, the model's layers whose inputs it reads, and the tables that it has.
    "original": (ORIGINAL, [2, 4, 5], ["lm_head"]),
    "speculators": (
        SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]},
        [1, 3, 7],
        ["lm_head", "embed_tokens"],
    ),
    "every option": (
        LAYER
        | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 2, "fc_norm": True, "norm_output": True}
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 5], "norm_before_fc": True}},
        [1, 6],
        [],
    ),
}
BASE = {"dtype": "float32", "skip_tokenizer_init": True, "block_size": 8, "max_num_batched_tokens": 19}
BASE |= {"max_model_len": 64, "max_num_seqs": 4}
FIRST = random_tokens(27, VOCAB)
# The last entry of a shared block depends on the token after it, in which the second prompt first differs.
PROMPTS = [FIRST, [*FIRST[:-3], 5, 6], [*FIRST[:-1], 7]]
PARAMS = SamplingParams(temperature=2.0, seed=1, max_tokens=9, allowed_token_ids=[4, 8], ignore_eos=True, logprobs=2)


class Draft:
    """Random weights under the published names, and what they compute."""

    def __init__(self, name):
        self.config, self.layers, tables = DRAFTS[name]
        self.depth = self.config.get("num_hidden_layers", 1)
        self.has_norms = "fc_norm" in self.config
        shapes = {"fc": (HIDDEN, len(self.layers) * HIDDEN), "norm": (HIDDEN,), "layers.0.hidden_norm": (HIDDEN,)}
        shapes |= {table: (50 if table == "lm_head" else VOCAB, HIDDEN) for table in tables}
        if self.has_norms:
            shapes |= {"input_norm": (2 * HIDDEN,), "fc_norm.0": (HIDDEN,), "fc_norm.1": (HIDDEN,)}
        for index in range(self.depth):
            inputs = HIDDEN if index else 2 * HIDDEN
            layer = {"self_attn.q_proj": (HEADS * HEAD_DIM, inputs), "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM)}
            layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KV_HEADS * HEAD_DIM, inputs))
            layer |= {
                "mlp.gate_proj": (WIDTH, HIDDEN),
                "mlp.up_proj": (WIDTH, HIDDEN),
                "mlp.down_proj": (HIDDEN, WIDTH),
            }
            layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
            shapes |= {f"layers.{index}.{module}": shape for module, shape in layer.items()}
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            module: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 + (len(shape) == 1)
            for module, shape in shapes.items()
        }
        self.token_ids = torch.arange(50) * 4 if "lm_head" in tables else None

    def write(self, folder, config=None, **changed):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config | (config or {})))
        tensors = {f"{module}.weight": weight for module, weight in self.weights.items()}
        if self.token_ids is not None:
            tensors |= {"d2t": self.token_ids - torch.arange(50), "t2d": torch.arange(VOCAB) % 4 == 0}
        tensors |= changed
        if self.config is ORIGINAL:
            renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
            torch.save(renamed, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def logits(self, target, tokens, num_guessed):
        known = len(tokens) - num_guessed
        states = target(torch.tensor([tokens[: known - 1]]), output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][0] for layer in self.layers], dim=1)
        if self.has_norms:
            parts = self._norm(features, "input_norm").split(HIDDEN, dim=1)
            features = torch.cat([self._norm(part, f"fc_norm.{n}") for n, part in enumerate(parts)], dim=1)
        previous = features @ self.weights["fc"].T
        embedded = self.weights.get("embed_tokens", target.get_input_embeddings().weight)[list(tokens[1:])]
        while len(previous) <= len(embedded):
            last = self._layers(embedded[: len(previous)], previous)[-1:]
            previous = torch.cat([previous, self._norm(last, "norm") if self.has_norms else last])
        logits = self.weights.get("lm_head", target.lm_head.weight) @ self._norm(last[0], "norm")
        if self.token_ids is not None:
            logits = torch.full((VOCAB,), -torch.inf).scatter(0, self.token_ids, logits)
        return logits.numpy()

    def _layers(self, embedded, x):
        for index in range(self.depth):
            name = f"layers.{index}"
            inputs = self._norm(x if index else embedded, f"{name}.input_layernorm")
            if index == 0:
                normed = self._norm(x, "layers.0.hidden_norm")
                inputs = torch.cat([inputs, normed], dim=1)
                x = normed if self.config.get("norm_before_residual") else x
            q, k, v = (
                (inputs @ self.weights[f"{name}.self_attn.{part}_proj"].T).view(len(x), -1, HEAD_DIM).transpose(0, 1)
                for part in "qkv"
            )
            attend = torch.nn.functional.scaled_dot_product_attention
            heads = attend(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
            x = x + heads @ self.weights[f"{name}.self_attn.o_proj"].T
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            gate, up, down = (self.weights[f"{name}.mlp.{part}_proj"].T for part in ("gate", "up", "down"))
            x = x + (torch.nn.functional.silu(normed @ gate) * (normed @ up)) @ down
        return x

    def _norm(self, x, module):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weights[module]


def rotated(heads):
    angles = torch.arange(heads.shape[1])[:, None] * 500.0 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("target"), "llama", vocab_size=VOCAB, num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def target(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def answers(llm):
    return [output.outputs for output in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


def worst_error(found, draft, target):
    assert {depth for _, depth in found} >= {0, 1}
    errors = []
    for (tokens, depth), logits in found.items():
        expected = draft.logits(target, tokens, depth)
        assert (np.isinf(logits) == np.isinf(expected)).all()
        errors.append(np.abs(logits[np.isfinite(logits)] - expected[np.isfinite(logits)]).max())
    return max(errors)


@pytest.mark.parametrize(
    ("name", "layout", "backend"),
    [
        ("original", "", "cpu"),
        ("speculators", "", "portable"),
        ("every option", "", "cpu"),
        ("original", "tp2 pp3", "cpu"),
        pytest.param("speculators", "tp2 pp2", "cpu", marks=pytest.mark.full),
        pytest.param("every option", "tp2 pp4", "cpu", marks=pytest.mark.full),
    ],
)
def test_draft_logits(model, target, tmp_path, guesses, name, layout, backend):  # noqa: F811
    draft, settings = Draft(name), BASE | {"layout": layout, "backend": backend}
    config = {"method": "eagle3", "model": draft.write(tmp_path / "draft"), "num_speculative_tokens": 3}
    llm = split_llm(model, speculative_config=config, **settings)
    assert answers(llm) == answers(split_llm(model, speculation=False, **settings))
    stats = llm.llm_engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens and stats.prefix_cache_hits == 16 + 24
    assert worst_error(guesses, draft, target) < TOLERANCE
    draft.layers = [draft.layers[0] + 1, *draft.layers[1:]]
    assert worst_error(dict(list(guesses.items())[:6]), draft, target) > 100 * TOLERANCE


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_on_the_gpu_back_end(tmp_path, guesses, monkeypatch):  # noqa: F811
    from tests.support import interpreter
    from tests.support.gpu_rig import ON_CARD

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    if not ON_CARD:
        interpreter.adjust(monkeypatch)
        monkeypatch.setattr("octavo.runner.runner.profiling_steps", lambda layout, limits: ())
    model, draft = write_family(tmp_path / "model", "llama", vocab_size=VOCAB), Draft("original")
    draft.layers = [0, 1, 1]
    folder = draft.write(tmp_path / "eagle3", {"eagle_aux_hidden_state_layer_ids": draft.layers})
    llm = LLM(model, backend="gpu", spec_model=folder, spec_tokens=2, kv_cache_memory_bytes=1 << 20, **BASE)
    llm.generate([FIRST[:9]], PARAMS, use_tqdm=False)
    assert llm.llm_engine.stats().draft_tokens > 0
    assert worst_error(guesses, draft, transformers.AutoModelForCausalLM.from_pretrained(model)) < TOLERANCE


def test_a_quantised_draft_beside_a_quantised_hybrid(tmp_path, capsys):
    model = str(write_family(tmp_path / "model", "qwen3_5_text", vocab_size=VOCAB))
    folder = Draft("original").write(tmp_path / "eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    settings = BASE | {"dtype": "auto", "quantization": "int8", "kv_cache_dtype": "int8"}
    llm = LLM(model, speculative_config={"model": folder, "quantization": "int8"}, **settings)
    assert answers(llm) == answers(LLM(model, speculation=False, **settings))
    stats, info = llm.llm_engine.stats(), llm.llm_engine.info
    assert 0 < stats.accepted_tokens < stats.draft_tokens and info.model.drafter.weight_dtype == "int8"
    assert main(["plan", model, "--json", "-q", "int8", "-sc.model", folder, "-sc.quantization", "int8"]) == 0
    assert json.loads(capsys.readouterr().out)["weight_bytes"] == info.model.weight_bytes >= info.loaded_weight_bytes


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"vocab_size": 300}, {}, "has a vocabulary of 300 tokens, not 211"),
        ({"target_hidden_size": 32}, {}, "reads rows of 32 values, not 64"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, r"reads the layers \[2, 16, 29\], but the model has 8"),
        ({"draft_vocab_size": None}, {}, "not that of an EAGLE-3 draft"),
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type"),
        ({}, {"d2t": torch.full((50,), 200)}, "does not give distinct tokens"),
        ({}, {"d2t": torch.zeros(49, dtype=torch.long)}, "needs a tensor 'd2t' of 50 integers"),
        ({}, {"mask_hidden": torch.zeros(1, 192)}, "has no use for the checkpoint's tensor"),
        ({}, {"fc.weight": torch.zeros(192, 64).T}, "not contiguous"),
    ],
)
def test_refusals(model, tmp_path, config, tensors, message):
    with pytest.raises(SettingError, match=message):
        LLM(model, spec_model=Draft("original").write(tmp_path / "eagle3", config, **tensors), **BASE)


def test_a_pickle_runs_no_code(model, tmp_path):
    with pytest.raises(SettingError, match=r"it asks for \w+\.mkdir"):
        LLM(model, spec_model=Draft("original").write(tmp_path / "eagle3", x=RunsCode(tmp_path / "ran")), **BASE)
    assert not (tmp_path / "ran").exists()


def test_a_model_with_hyper_connections_is_refused(narrow_model, tmp_path):
    with pytest.raises(SettingError, match="no plain residual"):
        LLM(narrow_model("deepseek_v4"), spec_model=Draft("original").write(tmp_path / "eagle3"), **BASE)
