"""The kernel tests again: on processors that this one only emulates, and under sanitizers."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from octavo.backends.cpu import build
from octavo.backends.cpu.library import supported_variants
from tests.support.arm_python import arm_python

ROOT = Path(__file__).parents[2]
REPORT_CHOICE = """
from octavo.backends.select import create_backend
from octavo.core.engine_args import EngineArgs
print(create_backend(EngineArgs("unused")).describe().kernels)
"""

pytestmark = pytest.mark.full
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates other processors from x86-64")


@pytest.fixture(autouse=True)
def numpy_finds_its_own_processor(monkeypatch):
    """A host that pins OpenBLAS to its own instructions would crash numpy on an older, emulated processor."""
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)


def run_kernel_tests(python, name, library, selection="", **variables):
    tests = ROOT / "tests" / "kernels"
    command = [
        *python,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "--capture=sys",
        f"--confcutdir={tests}",
        f"-k={selection}",
        tests,
    ]
    variables |= {"KERNELS_UNDER_TEST": f"{name}={library}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@on_x86
@pytest.mark.parametrize(
    ("processor", "variant"),
    [("Nehalem", "baseline"), ("IvyBridge", "baseline"), ("Haswell", "avx2"), ("EPYC-Rome", "avx2-zen2")],
)
def test_an_older_processor_gets_kernels_that_it_can_run(processor, variant):
    build.ensure_library(next(each for each in build.variants() if each.name == variant))
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", REPORT_CHOICE]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.startswith(f"{variant}, ")


@on_x86
def test_the_kernels_for_zen_2():
    """Any processor with AVX2 can run them."""
    variant = next(each for each in build.variants() if each.name == "avx2-zen2")
    run_kernel_tests([sys.executable], variant.name, build.ensure_library(variant))


@on_x86
def test_avx_vnni_kernels(tmp_path):
    """qemu lacks these instructions, so a processor without them runs a model."""
    supported = {variant.name: variant for variant in supported_variants()}
    if "avx2-vnni" in supported:
        library = build.ensure_library(supported["avx2-vnni"])
    else:
        flags = (*supported["avx2"].flags, "-include", str(ROOT / "tests" / "kernels" / "avx_vnni_model.h"))
        build.compile_library(replace(supported["avx2"], flags=flags), library := tmp_path / "kernels.so")
    run_kernel_tests([sys.executable], "avx2-vnni", library)


@on_x86
def test_baseline_kernels_without_avx():
    python = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable]
    run_kernel_tests(python, "baseline", build.ensure_library(build.BASELINE))


@on_x86
@pytest.mark.parametrize(
    ("name", "processor", "selection"),
    [
        ("neon", "cortex-a72", ""),
        ("neon-dot", "neoverse-n1", "integer_kernels or self_test"),
        ("neon-i8mm", "max", "(integer_kernels and same_bits) or self_test"),
        ("neon-bf16", "max", "integer_kernels or product_k or outlier_k or adapter_k or self_test"),
    ],
)
def test_arm_kernels(name, processor, selection, tmp_path):
    """Each variant differs from the one before only in some products."""
    variant = next(each for each in build.ARM if each.name == name)
    build.compile_library(variant, tmp_path / "kernels.so", ["aarch64-linux-gnu-gcc"])
    python, packages = arm_python(ROOT / "build" / f"arm64-{name}", processor)  # tests may run side by side
    run_kernel_tests(python, variant.name, tmp_path / "kernels.so", selection, PYTHONPATH=f"{packages}:{ROOT / 'src'}")


@on_x86
def test_an_arm_processor_is_offered_only_kernels_that_it_can_run(tmp_path):
    main = tmp_path / "main.c"
    main.write_text(
        '#include "features.c"\n#include <stdio.h>\n'
        "int main(int count, char **names) { while (*++names) if (octavo_supports(*names)) puts(*names); }"
    )
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "-I", build.SOURCES, main, "-o", tmp_path / "list"], check=True)
    names = [variant.name for variant in build.variants("aarch64")]
    for processor, fastest in {"cortex-a72": "neon", "neoverse-n1": "neon-dot", "max": "neon-bf16"}.items():
        offered = subprocess.check_output(["qemu-aarch64", "-cpu", processor, tmp_path / "list", *names], text=True)
        assert offered.split() == names[names.index(fastest) :]


def test_the_16_lane_kernels_on_generic_vectors():
    """AVX-512's tiles, folded too, compiled without it. Optimising them for narrow registers would take minutes."""
    variant = build.Variant("generic16", ("-DGENERIC_LANES=16", "-DFOLDS=true", "-O0", "-Wno-psabi"), True, 0)
    run_kernel_tests([sys.executable], variant.name, build.ensure_library(variant))


def test_the_16_lane_kernels_without_vnni_on_a_model_of_their_byte_products(tmp_path):
    model = ROOT / "tests" / "kernels" / "byte_pairs_model.h"
    flags = ("-DGENERIC_LANES=16", "-iquote", str(build.SOURCES), "-include", str(model), "-O0", "-Wno-psabi")
    build.compile_library(build.Variant("avx512", flags, True, 0), tmp_path / "kernels.so")
    run_kernel_tests([sys.executable], "avx512", tmp_path / "kernels.so", "integer_k or self_test")


def test_the_amx_kernels_on_a_model_of_its_instructions(tmp_path):
    model = ROOT / "tests" / "kernels" / "amx_model.h"
    flags = ("-DGENERIC_LANES=16", "-DWANTS_AMX", "-include", str(model), "-O0", "-Wno-psabi")
    build.compile_library(build.Variant("amx-model", flags, True, 0), tmp_path / "kernels.so")
    run_kernel_tests(
        [sys.executable],
        "amx-model",
        tmp_path / "kernels.so",
        "product_k or integer_k or adapter_k or encoder_attention or self_test",
    )


def test_kernels_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    variant = supported_variants()[0]
    flags = (*variant.flags, "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    build.compile_library(replace(variant, flags=flags), tmp_path / "kernels.so", ["gcc"])
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    run_kernel_tests([sys.executable], variant.name, tmp_path / "kernels.so", **variables)
