"""The settings, their refusals, and what a user is shown of speculation."""

import json
import shutil

import pytest
from prometheus_client import generate_latest

from octavo import LLM, AsyncLLM, SamplingParams
from octavo.cli.main import main
from octavo.cli.serve import parse_args
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineStats
from octavo.core.errors import SettingError, StartupError
from octavo.core.speculation import SpeculativeConfig
from octavo.server.telemetry.logs import format_stats
from octavo.server.telemetry.metrics import Metrics
from tests.support.quantiser import write_checkpoint
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, random_tensors


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", None),
        ("-sc.method ngram -sc.num_speculative_tokens 4", SpeculativeConfig("ngram", 4)),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 3",
            SpeculativeConfig("ngram", 16, prompt_lookup_max=3),
        ),
        ("--spec-model small --spec-tokens 2", SpeculativeConfig("draft_model", 2, "small")),
        ('--speculative-config {"method":"deepseek_mtp","model":"M"}', SpeculativeConfig("mtp", 3)),
        ("--spec-model owner/M-EAGLE3", SpeculativeConfig("eagle3", 5, "owner/M-EAGLE3")),
        ("--num-speculative-tokens 1", SpeculativeConfig("mtp", 1)),
    ],
)
def test_spellings(line, expected):
    (args,) = (part for part in parse_args(["M", *line.split()]) if isinstance(part, EngineArgs))
    assert args.drafting == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "must be a JSON object"),
        ({"method": "eagle"}, "method must be ngram, draft_model, eagle3 or mtp, not 'eagle'"),
        ({"method": "eagle3"}, "needs a model for the method eagle3"),
        ({"method": ["ngram"]}, "method must be text"),
        ({"methd": "ngram"}, "has no key 'methd'; its keys are method"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "a whole number from 1 to 63, not 0"),
        ({"method": "ngram", "num_speculative_tokens": True}, "a whole number"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at least prompt_lookup_min, 4"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "quantization": "int8"}, "belongs to the method draft_model or eagle3, not ngram"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 4, 2], [4, 8, 1]]}, "rising batch sizes"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [3]}, "a list of"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_is_looked_for(config, message):
    with pytest.raises(SettingError, match=message):
        LLM("/no/such/model", speculative_config=config)


def test_a_shorthand_may_not_contradict_the_config():
    with pytest.raises(SettingError, match=r"--spec-tokens and .* disagree"):
        LLM("/no/such/model", spec_tokens=2, speculative_config={"num_speculative_tokens": 3})


def without_weights(model, folder, **changes):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return str(folder)


def test_what_does_not_suit_the_model_is_refused_before_any_weight_is_read(tiny_model, tmp_path):
    model = without_weights(tiny_model("llama"), tmp_path / "model")
    with pytest.raises(SettingError, match="has a vocabulary of 50000 tokens, not 49152"):
        LLM(model, spec_model=without_weights(tiny_model("qwen2"), tmp_path / "larger", vocab_size=50000))

    shuffled = without_weights(tiny_model("qwen2"), tmp_path / "shuffled")
    tokenizer = json.loads((path := tmp_path / "shuffled/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {
        text: token_id ^ (token_id >= 1000) for text, token_id in tokenizer["model"]["vocab"].items()
    }
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(SettingError, match="has another vocabulary: its token 49151 is"):
        LLM(model, spec_model=shuffled)

    with pytest.raises(SettingError, match=r"The draft model .* There is no folder"):
        LLM(model, spec_model="/no/such/draft", skip_tokenizer_init=True)
    with pytest.raises(SettingError, match=r"The draft model .*int3"):
        LLM(model, speculative_config={"model": model, "quantization": "int3"}, skip_tokenizer_init=True)
    for folder in (model, without_weights(tiny_model("deepseek_v3"), tmp_path / "v3", num_nextn_predict_layers=0)):
        with pytest.raises(SettingError, match="has no MTP layer"):
            LLM(folder, spec_method="mtp", skip_tokenizer_init=True)


def test_a_checkpoint_that_dropped_its_mtp_layer(tmp_path):
    config = DEEPSEEK_CONFIGS["deepseek_v4"] | {"vocab_size": 211}
    tensors = {name: tensor for name, tensor in random_tensors(config).items() if not name.startswith("mtp.")}
    with pytest.raises(StartupError, match=r"lacks tensor 'mtp\.0\.enorm\.weight'"):
        LLM(write_checkpoint(tmp_path, config, tensors), spec_method="mtp", skip_tokenizer_init=True)


def test_keys_without_effect_say_so(narrow_model, caplog):
    config = {"method": "ngram", "draft_tensor_parallel_size": 1}
    LLM(narrow_model("llama"), speculative_config=config, skip_tokenizer_init=True)
    assert sum("draft_tensor_parallel_size has no effect" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_the_plan_counts_what_the_engine_loads(narrow_model, capsys, method):
    model, draft = str(narrow_model("deepseek_v3")), str(narrow_model("llama")) if method == "draft_model" else None

    def plan(*flags):
        assert main(["plan", model, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    plain, drafting = (
        plan("--no-speculation"),
        plan("--spec-method", method, *(["--spec-model", draft] if draft else [])),
    )
    info = LLM(model, spec_method=method, spec_model=draft, skip_tokenizer_init=True).llm_engine.info
    assert drafting["weight_bytes"] == plain["weight_bytes"] + drafting["drafter_bytes"] == info.model.weight_bytes
    assert plain["weight_bytes"] < info.loaded_weight_bytes <= drafting["weight_bytes"]
    assert drafting["cache_bytes_per_token"] > plain["cache_bytes_per_token"]
    assert (draft or "the MTP layer") in drafting["speculation"]


@pytest.mark.usefixtures("_free_drafts")
def test_metrics(narrow_model):
    llm = LLM(narrow_model("llama"), spec_method="ngram", spec_tokens=2, skip_tokenizer_init=True)
    llm.generate([[7, 7, 7]], SamplingParams(allowed_token_ids=[7], max_tokens=10), use_tqdm=False)
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    assert [metrics[name].value for name in ("drafts", "draft_tokens", "accepted_tokens")] == [3, 6, 6]
    assert metrics["accepted_tokens_per_pos"].values == [3, 3]


def test_what_a_server_shows(narrow_model, monkeypatch):
    stats = EngineStats(num_drafts=4, draft_tokens=8, accepted_by_position=(3, 2))
    assert format_stats(EngineStats(), stats, 1).endswith(
        "Mean acceptance length: 2.25, Accepted: 5 tokens, Drafted: 8 tokens, Avg Draft acceptance rate: 62.5%"
    )
    assert "Draft" not in format_stats(stats, stats, 1)

    llm = AsyncLLM.from_engine_args(EngineArgs(str(narrow_model("llama")), skip_tokenizer_init=True, speculation=False))
    assert b"spec_decode" not in generate_latest(Metrics("m", llm).registry)
    monkeypatch.setattr(llm, "replica_stats", lambda: [stats])
    lines = generate_latest(Metrics("m", llm).registry).decode().splitlines()
    assert [line.removeprefix("vllm:spec_decode_num_") for line in lines if line.startswith("vllm:spec")] == [
        'drafts_total{engine="0",model_name="m"} 4.0',
        'draft_tokens_total{engine="0",model_name="m"} 8.0',
        'accepted_tokens_total{engine="0",model_name="m"} 5.0',
        'accepted_tokens_per_pos_total{engine="0",model_name="m",position="0"} 3.0',
        'accepted_tokens_per_pos_total{engine="0",model_name="m",position="1"} 2.0',
    ]
