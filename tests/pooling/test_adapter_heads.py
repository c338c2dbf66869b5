"""Adapters that replace a classifier's head, as PEFT's do for SEQ_CLS and TOKEN_CLS."""

import copy

import numpy as np
import pytest
from safetensors.numpy import load_file

from octavo import LLM, LoRARequest, PoolingParams, ValidationError
from tests.support.tiny_adapters import PREFIX, WEIGHTS, write_adapter
from tests.support.tiny_poolers import assert_same_bits, run_oracle, texts

SEQUENCES, TOKENS = "ForSequenceClassification", "ForTokenClassification"
TEXTS = texts(9, 0, 21, 4)
RAW = PoolingParams(use_activation=False)
TARGETS = {
    "bert": ["query", "dense"],
    "roberta": ["query", "dense"],
    "distilbert": ["q_lin", "lin2"],
    "modernbert": ["Wqkv", "dense"],
    "qwen3": ["q_proj", "down_proj"],
}
MORE_CASES = [
    *((name, SEQUENCES, (), "cpu") for name in ("roberta", "distilbert", "modernbert")),
    *((name, TOKENS, (), "cpu") for name in TARGETS),
    ("bert", SEQUENCES, ("pooler",), "cpu"),
    ("bert", SEQUENCES, (), "portable"),
    ("modernbert", TOKENS, (), "portable"),
]


def adapt(model, folder, head_seed, *, saved=()):
    """Returns a request and PEFT's model. Only the head depends on the seed, and with None it is the base's."""
    import peft
    import torch

    task = None if head_seed is None else "TOKEN_CLS" if type(model).__name__.endswith(TOKENS) else "SEQ_CLS"
    options = {"target_modules": TARGETS[model.config.model_type], "modules_to_save": list(saved) or None}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, task_type=task, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    torch.manual_seed(head_seed or 0)
    for name, weight in adapted.named_parameters():
        if ".modules_to_save." in name:
            weight.data += torch.randn_like(weight) * 0.1
    adapted.save_pretrained(folder / str(head_seed))
    return LoRARequest(str(head_seed), 1 + (head_seed or 0), str(folder / str(head_seed))), adapted


def assert_matches(output, oracle):
    np.testing.assert_allclose(output.outputs.data, run_oracle(oracle, output.prompt_token_ids), atol=3e-4)


@pytest.mark.parametrize(
    ("name", "head", "saved", "backend"),
    [
        ("bert", SEQUENCES, (), "cpu"),
        ("modernbert", SEQUENCES, ("head",), "cpu"),
        ("qwen3", SEQUENCES, (), "cpu"),
        *(pytest.param(*case, marks=pytest.mark.full) for case in MORE_CASES),
    ],
)
def test_each_request_of_a_batch_has_its_own_head(pooler, tmp_path, name, head, saved, backend):
    folder, model = pooler(name, head, num_labels=3 if head == SEQUENCES else 5)
    choices = [(None, model), adapt(model, tmp_path, None), *(adapt(model, tmp_path, n, saved=saved) for n in (1, 2))]
    prompts = [text for text in TEXTS[:3] for _ in choices]
    requests, oracles = zip(*choices * 3, strict=True)
    llm = LLM(folder, dtype="float32", backend=backend, enable_lora=True, max_loras=3)
    mixed = llm.encode(prompts, RAW, lora_request=list(requests))
    for output, oracle in zip(mixed, oracles, strict=True):
        assert_matches(output, oracle)
    alone = [llm.encode(text, RAW, lora_request=one)[0] for text, one in zip(prompts, requests, strict=True)]
    assert_same_bits(mixed, alone)
    assert abs(mixed[2].outputs.data - mixed[3].outputs.data).max() > 0.01


@pytest.mark.parametrize("own_process", ["0", pytest.param("1", marks=pytest.mark.full)])
def test_a_rerankers_heads_come_and_go(pooler, tmp_path, monkeypatch, own_process):
    """There is one slot, and the second adapter is kept in a file."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", own_process)
    folder, model = pooler("roberta", SEQUENCES, num_labels=1)
    (first, first_oracle), (second, second_oracle) = (adapt(model, tmp_path, seed) for seed in (1, 2))
    llm = LLM(folder, dtype="float32", enable_lora=True, max_cpu_loras=1)

    def score(request, oracle):
        outputs = llm.score(TEXTS[0], TEXTS[1:], pooling_params=RAW, lora_request=request)
        for output in outputs:
            assert_matches(output, oracle)
        return outputs

    base, before = score(None, model), score(first, first_oracle)
    other = score(second, second_oracle)
    assert_same_bits(score(LoRARequest(first.name, first.lora_int_id, second.path), second_oracle), other)
    assert llm.llm_engine.remove_lora(first.lora_int_id)
    assert_same_bits(score(None, model), base)
    assert_same_bits(score(first, first_oracle), before)


def test_a_head_that_does_not_fit_is_refused(pooler, tmp_path):
    folder, model = pooler("bert", SEQUENCES, num_labels=3)
    request, _ = adapt(model, tmp_path, 1)
    good = load_file(tmp_path / "1" / WEIGHTS)
    weight, bias, pooled = f"{PREFIX}classifier.weight", f"{PREFIX}classifier.bias", f"{PREFIX}bert.pooler.dense"
    llm = LLM(folder, enable_lora=True)
    for changes, saved, reason in [
        ({weight: good[weight][:2], bias: good[bias][:2]}, None, "has 2 labels, and the model's has 3"),
        ({weight: good[weight][:, :7]}, None, r"\[3, 7\], not \[3, 48\]"),
        ({weight: good[weight] * np.nan}, None, "classifier.weight' holds NaN"),
        ({bias: None}, None, "lacks 'classifier.bias'"),
        ({}, ["classifier", "pooler"], "lacks 'pooler.dense.weight'"),
        ({}, "classifier", "modules_to_save must be a list"),
        ({f"{PREFIX}bert.embeddings.LayerNorm.bias": np.ones(48, "f")}, ["LayerNorm"], "matches .*LayerNorm"),
        ({f"{pooled}.weight": np.eye(48, dtype="f"), f"{pooled}.bias": np.ones(48, "f")}, None, "replaces and adapts"),
    ]:
        tensors = {name: tensor for name, tensor in (good | changes).items() if tensor is not None}
        with pytest.raises(ValidationError, match=reason):
            llm.llm_engine.add_lora(LoRARequest("bad", 9, write_adapter(tmp_path, tensors, modules_to_save=saved)))
    with pytest.raises(ValidationError, match=r"no such head; .* saved as a classifier"):
        LLM(folder, convert="embed", enable_lora=True).llm_engine.add_lora(request)
