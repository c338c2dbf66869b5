"""What can be checked of macOS without a Mac: the kernels build for it, and no code outside the seam needs Linux."""

import inspect
import os
import platform
import re
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from octavo.backends.cpu import build
from octavo.core.host import linux, macos
from tests.support.tiny_models import write_tiny_model

SOURCE = Path(build.__file__).parents[2]
MACH_O_ARM64_LIBRARY = (0xFEEDFACF, 0x0100000C, 0, 6)


def cross_compile(variant, folder, monkeypatch, *options):
    """zig has a spelling of its own for the architecture. The linker refuses a symbol that macOS lacks."""
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(folder))
    flags = [flag.replace("-march=armv8.2-a", "-mcpu=generic+v8_2a") for flag in variant.flags]
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos.12.0", "-fno-sanitize=all", "-g0"]
    build.compile_library(replace(variant, flags=(*flags, "-Werror", *options)), folder / "kernels.so", compiler)
    library = (folder / "kernels.so").read_bytes()
    assert struct.unpack_from("<4I", library) == MACH_O_ARM64_LIBRARY
    assert b"_sysctlbyname" in library and b"_pthread_set_qos_class_self_np" in library


def test_the_kernels_build_for_apple_silicon(tmp_path, monkeypatch):
    """This variant has all of the others' code. Optimising it is left to the slow tests."""
    cross_compile(next(each for each in build.APPLE if each.name == "neon-bf16"), tmp_path, monkeypatch, "-O0")


@pytest.mark.full
@pytest.mark.parametrize("variant", [build.APPLE[0], build.BASELINE], ids=lambda variant: variant.name)
def test_the_kernels_that_a_mac_loads_build_as_for_a_wheel(variant, tmp_path, monkeypatch):
    cross_compile(variant, tmp_path, monkeypatch, "-Wno-pass-failed")


@pytest.mark.parametrize(("target", "tag"), [("12.0", "12_0"), ("", "15_0")])
def test_a_wheel_names_the_oldest_system_that_it_was_built_for(monkeypatch, target, tag):
    for name, value in {"system": "Darwin", "machine": "arm64", "mac_ver": ("15.3.1", (), "arm64")}.items():
        monkeypatch.setattr(platform, name, lambda value=value: value)
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)
    assert build.wheel_tag() == f"py3-none-macosx_{tag}_arm64"


# The seam

LINUX_ONLY = re.compile(
    r"""sched_[gs]et|prctl|futex|memfd|eventfd|pidfd|epoll|malloc_trim|fdatasync|posix_fa|getauxval|syscall\(|__linux"""
    r"""|MAP_(POPULATE|NORESERVE)|MADV_(HUGEPAGE|REMOVE|POPULATE)|O_(DIRECT|TMPFILE)\b|MSG_DONTWAIT\)|os\.pipe2"""
    r"""|copy_file_range|sys\.platform|__APPLE__|["']/?(proc|sys)/|["']/dev/shm"""
)
MAY_NEED_LINUX = {
    "core/host/__init__.py",
    "core/host/linux.py",
    "backends/cpu/kernels/system.h",
    "doctor/live/cards.py",  # It looks for the files of GPU drivers, and finds none on a Mac.
    "doctor/live/collect.py",  # It reports the size of /dev/shm, if there is one.
}


def test_only_the_seam_names_linuxs_calls():
    files = (file for file in SOURCE.rglob("*") if file.suffix in {".py", ".c", ".h"})
    found = {str(file.relative_to(SOURCE)): LINUX_ONLY.search(file.read_text()) for file in files}
    assert {name: hit[0] for name, hit in found.items() if hit and name not in MAY_NEED_LINUX} == {}
    assert all(found[name] for name in MAY_NEED_LINUX)


def test_both_systems_offer_the_same_functions():
    def offered(module):
        return {
            name: [each for each in inspect.signature(value).parameters if each != "root"] if callable(value) else None
            for name, value in vars(module).items()
            if name[0] != "_" and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
        }

    assert offered(macos) == offered(linux)


AS_ON_A_MAC = """
import mmap, os, sys
from octavo.core import host
from octavo.core.host import macos

values = {"hw.perflevel0.logicalcpu": (6).to_bytes(4, sys.byteorder), "machdep.cpu.brand_string": b"Apple M2\\0"}
macos._sysctl = lambda name: values.get(name, b"")
vars(host).update({name: value for name, value in vars(macos).items() if name[0] != "_"})
for name in ("sched_getaffinity", "sched_setaffinity", "sched_getscheduler", "memfd_create"):
    vars(os).pop(name, None)
del mmap.MAP_POPULATE, mmap.MADV_HUGEPAGE
"""
PROGRAM = """
import sys
from octavo import LLM
from octavo.core import host
from octavo.core.log import configure_logging
from octavo.sampling_params import SamplingParams, StructuredOutputsParams

configure_logging()
llm = LLM(sys.argv[1], tokenizer=sys.argv[2], tensor_parallel_size=2)
choice = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["an owl"]))
print(llm.generate("Hello", choice)[0].outputs[0].text, host.cpu_name(), host.usable_cores(), sep=", ")
"""


def test_ranks_and_grammars_work_on_the_macos_side_of_the_seam(smollm, tmp_path):
    """Here psutil answers for macOS, and a table for its sysctl. Every process that starts is changed alike."""
    (tmp_path / "sitecustomize.py").write_text(AS_ON_A_MAC)
    model = write_tiny_model(tmp_path / "model", "qwen2", vocab_size=49152)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SOURCE.parent)])}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, model, smollm], env=variables, capture_output=True, text=True
    )
    assert result.stdout.endswith("an owl, Apple M2, 6\n"), result.stderr
    assert result.stderr.count("with any processor") == 2 and "sitecustomize" not in result.stderr
