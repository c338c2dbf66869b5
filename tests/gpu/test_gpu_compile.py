"""`octavo compile` at the published models' real shapes. Triton must not be interpreting, so it runs in a process.

The newest Triton builds every model for every architecture. The oldest builds each model for one, unless
OCTAVO_TEST_EVERY_PAIR is set, which takes minutes more.
"""

import json
import os
import subprocess
import sys

import pytest

from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.cli.main import main
from tests.models.test_qwen_hybrids import PUBLISHED as QWEN_HYBRIDS
from tests.support.gpu_rig import ON_CARD
from tests.support.oldest_triton import oldest_triton
from tests.support.published_models import PUBLISHED
from tests.support.tiny.mamba_hybrids import PUBLISHED as MAMBA_HYBRIDS

ARCHS = ["sm_80", "gfx942", "sm_90", "sm_120"]
DENSE = "DeepSeek-R1-Distill-Qwen-14B"
MODELS = {
    DENSE: ({"num_hidden_layers": 1}, {"attend"}),
    "Qwen1.5-MoE-A2.7B-Chat": ({"num_hidden_layers": 1}, {"attend", "matmul"}),
    "DeepSeek-V3.2": ({"num_hidden_layers": 2, "first_k_dense_replace": 1}, {"attend_latent", "score_keys", "matmul"}),
    "DeepSeek-V4-Flash": (
        {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1},
        {"attend_latent", "score_keys", "matmul"},
    ),
}
"""Changes that leave one layer of each kind, and the kernels that must use matrix instructions."""
HYBRIDS = {
    "Qwen3.5": QWEN_HYBRIDS["Qwen3.5-0.8B"] | {"num_hidden_layers": 1},
    "Granite 4": MAMBA_HYBRIDS["granite-4.0-h-tiny"] | {"num_hidden_layers": 1},
}
"""A recurrent layer of each kind. test_gpu_forms_compile.py builds their kernels for every architecture."""
WITH_TOWERS = {
    "Qwen3-VL": {
        "model_type": "qwen3_vl",
        "text_config": {"num_hidden_layers": 2},
        "vision_config": {"depth": 1, "deepstack_visual_indexes": [0], "out_hidden_size": 4096},
    },
    "Gemma 4": {
        "model_type": "gemma4",
        "text_config": {"num_hidden_layers": 2, "use_bidirectional_attention": "vision"},
        "vision_config": {"num_hidden_layers": 1, "use_clipped_linears": True},
    },
}
"""At transformers' default widths."""
OTHERS = HYBRIDS | {name: config | {"dtype": "bfloat16"} for name, config in WITH_TOWERS.items()}
FLAGS = ["--enable-lora", "--quantization", "int4", "--kv-cache-dtype", "fp8", "-tp", "2"]
DRIVER = """
import contextlib, dataclasses, io, json, sys
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.cli.main import main
TARGETS["sm_86"] = dataclasses.replace(TARGETS["sm_86"], shared_bytes=12_000)
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(command)
    print(json.dumps([status, output.getvalue()]))
"""
compiles = [pytest.mark.full, pytest.mark.timeout(3000), pytest.mark.skipif(ON_CARD, reason="It needs no card.")]


def command(folder, model, arch, *flags):
    (folder / model).mkdir(exist_ok=True)
    (folder / model / "config.json").write_text(json.dumps(OTHERS.get(model) or PUBLISHED[model][0] | MODELS[model][0]))
    return ["compile", str(folder / model), "--arch", arch, *flags]


def run(commands, **variables):
    output = subprocess.check_output([sys.executable, "-c", DRIVER, json.dumps(commands)], env=os.environ | variables)
    return list(map(json.loads, output.splitlines()))


def check(folder, jobs, **variables):
    """Jobs are a model, an architecture and flags. Returns Triton's version and the kernels' descriptions."""
    descriptions = []
    for (model, arch, *_), (status, output) in zip(
        jobs, run([command(folder, *job, "--json") for job in jobs], **variables), strict=True
    ):
        report = json.loads(output)
        kernels = report["kernels"][arch]
        assert (status, [kernel for kernel in kernels if kernel["failure"]]) == (0, []), (model, arch)
        assert max(kernel["shared_bytes"] for kernel in kernels) <= TARGETS[arch].shared_bytes
        assert [one["kernel"] for one in kernels if one["multiplies_tiles"] and not one["matrix_instructions"]] == []
        assert all(0 < kernel["registers"] <= 512 and kernel["spilled_bytes"] >= 0 for kernel in kernels)
        multiplying = {one["kernel"].partition("(")[0] for one in kernels if one["multiplies_tiles"]}
        assert model in OTHERS or multiplying >= MODELS[model][1]
        descriptions += [kernel["kernel"] for kernel in kernels]
    return report["triton"], " ".join(descriptions)


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=compiles) for arch in ARCHS])
def test_under_the_newest_triton(arch, tmp_path):
    _, kernels = check(tmp_path, [(model, arch) for model in MODELS])
    assert "KIND=fp8" in kernels and "KIND=fp4" in kernels


@pytest.mark.parametrize("arch", [pytest.param("sm_120", marks=compiles)])
def test_flags_bring_their_own_kernels(arch, tmp_path):
    _, kernels = check(tmp_path, [(DENSE, arch, *FLAGS)])
    assert all(sign in kernels for sign in ("KIND=int4", "KIND=integer", "shrink(", "FORMAT=float8_e4m3fn"))


@pytest.mark.parametrize("archs", [pytest.param(["sm_90", "gfx942"], marks=compiles, id="towers")])
def test_pictures_bring_their_own_kernels(archs, tmp_path):
    _, kernels = check(tmp_path, [(*job, "--max-model-len", "2048") for job in zip(WITH_TOWERS, archs, strict=True)])
    assert all(sign in kernels for sign in ("attend_both_ways(", "prepare_heads(", "activate_values("))


@pytest.mark.parametrize("archs", [pytest.param(ARCHS, marks=compiles, id="3.3")])
def test_under_the_oldest_triton(archs, tmp_path):
    jobs = [*zip(MODELS, archs, strict=True), (DENSE, archs[0], *FLAGS), (DENSE, archs[-1], "--kv-cache-dtype", "int8")]
    jobs += zip(HYBRIDS, archs, strict=False)
    if os.environ.get("OCTAVO_TEST_EVERY_PAIR"):
        jobs = [(model, arch, *flags) for arch in archs for model, _, *flags in jobs]
    version, kernels = check(tmp_path, jobs, **oldest_triton())
    assert version.startswith("3.3.") and "IS_DELTA=True" in kernels and "IS_DELTA=False" in kernels


@pytest.mark.parametrize("arch", [pytest.param("sm_86", marks=compiles)])
def test_a_kernel_that_does_not_fit_is_named(arch, tmp_path):
    """The driver has made that card's shared memory tiny."""
    [(status, output)] = run([command(tmp_path, DENSE, arch, "--max-num-batched-tokens", "1")])
    [verdict] = [line for line in output.splitlines() if "would not run" in line and line.startswith("attend(")]
    assert "registers spilled    shared" in output
    assert status == 1 and verdict.endswith("the card has 11.7 KiB")


@pytest.mark.parametrize("flags", [[], ["--arch", "sm_75"]])
def test_the_architecture_must_be_known(flags, capsys):
    assert main(["compile", "model", *flags]) == 2
    assert "--arch must name one or more of sm_80" in capsys.readouterr().err
