"""`octavo plan`, against what the engine allocates and against the published models' known sizes."""

import json

import pytest

from octavo.cli.main import main
from octavo.core.engine_args import EngineArgs
from octavo.core.parallelism import Parallelism
from octavo.engine.startup import start_engine
from tests.support.published_models import PUBLISHED
from tests.support.reports import report

GIB = 1 << 30
DISTILL, QWEN_MOE, R1, V32, V4 = PUBLISHED


@pytest.fixture
def plan(tmp_path, capsys):
    def run(model, flags="", *words, as_json=True):
        if model in PUBLISHED:
            (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[model][0]))
        status = main(
            ["plan", str(tmp_path if model in PUBLISHED else model), *flags.split(), *words, *["--json"] * as_json]
        )
        output, errors = capsys.readouterr()
        if not (as_json and output):
            return status, output or errors
        result = json.loads(output)
        assert status == (0 if result["fits"] else 1)
        return result

    return run


@pytest.mark.parametrize(
    "name", ["llama", "mistral", "qwen3", "qwen2_moe", "granitemoe", "deepseek_v3", "deepseek_v32", "deepseek_v4", None]
)
def test_it_matches_what_the_engine_allocates(plan, tiny_model, smollm, name):
    model = tiny_model(name) if name else smollm
    planned = plan(model, "--max-model-len 512")
    engine = start_engine(EngineArgs(str(model), max_model_len=512))
    info = engine.info
    engine.close()
    assert info.loaded_weight_bytes <= planned["weight_bytes"] <= 1.05 * info.loaded_weight_bytes
    assert planned["cache_bytes"] == pytest.approx(info.cache_bytes, rel=0.05)
    assert (planned["context"], planned["serve_cannot_run"]) == (info.max_model_len, [])


@pytest.mark.parametrize(
    ("model", "flags", "per_token", "megabytes_per_sequence"),
    [
        (DISTILL, "", 196_608, 0),
        (DISTILL, "--kv-cache-dtype fp8 -tp 4", 196_608 // 8, 0),
        (DISTILL, "-pp 2", 196_608 // 2, 0),
        (QWEN_MOE, "", 196_608, 0),
        (QWEN_MOE, "-tp 8", 196_608 // 8, 0),
        (R1, "-tp 8", 70_272, 0),
        (R1, "--kv-cache-dtype fp8", 40_016, 0),
        (V32, "", 85_888, 0),
        (V32, "--kv-cache-dtype fp8 -tp 8", 48_068, 0),
        (V4, "-tp 4", 6_880, 18),
        (V4, "--kv-cache-dtype fp8", 3_850, 15),
    ],
)
def test_the_cache_of_the_published_models(plan, model, flags, per_token, megabytes_per_sequence):
    planned = plan(model, flags, "--gpu", "Vast 2000GB")
    assert planned["cache_bytes_per_token"] == per_token
    assert round(planned["cache_bytes_per_sequence"] / 1e6) == megabytes_per_sequence


@pytest.mark.parametrize(
    ("model", "ranks", "whole_on_every_rank"),
    [
        (DISTILL, 8, ("norm",)),
        (QWEN_MOE, 2, ("norm", "mlp.gate.", "shared_expert_gate")),
        (R1, 16, ("norm", "mlp.gate.", "q_a_proj", "kv_a_proj")),
        (V4, 8, ("norm", "ffn.gate.", "wq_a", "wkv", "compressor", "indexer", "hc_")),
    ],
)
def test_a_rank_holds_its_share_of_the_published_tensors(plan, model, ranks, whole_on_every_rank):
    tensors = PUBLISHED[model][1]()[0]
    shares = (
        t.num_bytes / (1 if any(w in name for w in whole_on_every_rank) else ranks) for name, t in tensors.items()
    )
    assert 1 <= plan(model, f"-tp {ranks} --gpu B300")["weight_bytes"] / sum(shares) <= 1.05


def test_whole_experts_are_dealt_out(plan):
    sliced, whole = (plan(QWEN_MOE, f"--gpu H100 {flags}")["weight_bytes"] for flags in ("-tp 2", "-tp 2 -ep"))
    assert whole == pytest.approx(sliced, rel=0.005)
    # 60 experts leave 15 on each of 4 ranks, and 8 on the fullest of 8; all else is halved.
    expert = 24 * 3 * 2048 * 1408 * 2
    four, eight = (plan(QWEN_MOE, f"--gpu H100 -ep -tp {ranks}")["weight_bytes"] for ranks in (4, 8))
    assert eight == pytest.approx((four - 15 * expert) / 2 + 8 * expert, rel=0.01)


@pytest.mark.parametrize(("layers", "stages", "sizes"), [(61, 4, [15, 15, 16, 15]), (7, 4, [2, 2, 2, 1]), (5, 1, [5])])
def test_stages_cover_every_layer_once(layers, stages, sizes):
    runs = Parallelism(pipeline=stages).stage_layers(layers)
    assert ([len(run) for run in runs], [layer for run in runs for layer in run]) == (sizes, list(range(layers)))


def test_context_and_users_follow_from_the_memory(plan):
    planned = plan(DISTILL, "--gpu-memory-utilization 0.9 --max-model-len 32K", "--gpu", "Owl 48GB")
    tokens = (0.9 * 48 * GIB - 2 * GIB - planned["weight_bytes"]) / 196_608
    assert tokens - 32 < planned["longest_context"] <= tokens
    assert planned["users"] == [{"tokens": length, "users": tokens // length} for length in (4096, 32768)]


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        (DISTILL, "--gpu RTX-4090", "--tensor-parallel-size 2"),
        (DISTILL, "--gpu L40S --max-model-len 100000", "--kv-cache-dtype fp8"),
        (DISTILL, "--gpu H100 -tp 3", "--tensor-parallel-size 1"),
        (R1, "--gpu H100 -tp 8", "--pipeline-parallel-size 2"),
    ],
)
def test_what_does_not_fit_gets_flags_that_do(plan, model, flags, expected):
    planned = plan(model, flags)
    remedies = [remedy["flags"] for remedy in planned["remedies"]]
    assert not planned["fits"] and expected in remedies
    assert all(plan(model, f"{flags} {remedy}")["fits"] for remedy in remedies)


@pytest.mark.parametrize(
    ("model", "flags", "phrase"),
    [
        (DISTILL, "-tp 5", "8 KV heads"),
        (DISTILL, "-pp 49", "48 layers"),
        (V4, "-tp 6", "64 attention heads: use 1, 2, 4, 8, 16, 32 or 64"),
        (QWEN_MOE, "-tp 3", "16 attention heads"),
    ],
)
def test_a_split_that_the_model_does_not_allow(plan, model, flags, phrase):
    assert phrase in plan(model, f"--gpu H200 {flags}")["reason"]


def test_replicas_multiply_the_devices_and_the_users(plan):
    one, three = (plan(DISTILL, f"--gpu H100 -tp 2 -dp {count}") for count in (1, 3))
    assert (three["num_devices"], three["weight_bytes"]) == (6, one["weight_bytes"])
    assert [entry["users"] for entry in three["users"]] == [3 * entry["users"] for entry in one["users"]]
    assert plan(DISTILL, "-tp 2 -dp 3 --gpu", "4x H100")["reason"] == "These flags need 6 GPUs, not 4."


def test_the_machine_comes_from_a_report(plan, tmp_path):
    (tmp_path / "report").write_text(report(gpus=["NVIDIA GeForce RTX 3090"] * 2))
    flags = f"--report {tmp_path / 'report'} --port 80 --enable-elastic-ep"
    status, output = plan(DISTILL, f"{flags} -tp 2", as_json=False)
    assert status == 0 and "2 x NVIDIA GeForce RTX 3090 (24.00 GiB)" in output
    refusals = output.partition("This version's `octavo serve` cannot run this plan:")[2]
    assert "--enable-elastic-ep" in refusals
    assert plan(DISTILL, f"{flags} -tp 4")["reason"] == "These flags need 4 GPUs, not 2."


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--gpu Owl", "--gpu 'Owl 48GB'"),
        ("--gpu H100 --report x", "not both"),
        ("--gpu H100 -ep", "routed experts"),
        ("--gpu H100 --quantization bitsandbytes", "bitsandbytes"),
        ("--gpu H100 --block-size 0", "--block-size"),
    ],
)
def test_a_wrong_command_line(plan, flags, phrase):
    status, message = plan(DISTILL, flags)
    assert status == 2 and phrase in message
