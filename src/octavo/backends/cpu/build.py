"""Compiles the kernels: every variant for a wheel, and in a checkout whichever is needed, when its source changes.

The wheel's build hook loads this file alone, so it imports only the standard library.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent / "kernels"
LIBRARIES = Path(__file__).parent / "lib"

# Only explicit multiply-adds may fuse: the same bits must come from every copy of a loop that the compiler makes.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-shared")


@dataclass(frozen=True)
class Variant:
    name: str
    flags: tuple[str, ...]
    integer_products: bool
    """Whether 16-bit weights multiply faster as integers than as floats."""
    flops_per_core: float
    bfloat16_products: bool = False
    """Whether bfloat16 weights multiply as they are."""
    few_rows_share: float = 1.0
    """Of `flops_per_core`, what a few rows reach on the slowest of its processors."""


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprfchw")
BASELINE = Variant("baseline", ("-DGENERIC_LANES=4",), False, 2e10)
_ARM_DOT = Variant("neon-dot", ("-march=armv8.2-a+dotprod",), False, 4e10)
_ARM_MATRICES = (
    Variant("neon-bf16", ("-march=armv8.2-a+dotprod+i8mm+bf16",), False, 4e10, bfloat16_products=True),
    Variant("neon-i8mm", ("-march=armv8.2-a+dotprod+i8mm",), False, 4e10),
)
ARM = (*_ARM_MATRICES, _ARM_DOT, Variant("neon", (), False, 4e10))
# All of Apple's cores have the dot product, and their matrix instructions are reported to be no faster.
APPLE = (_ARM_DOT, *_ARM_MATRICES)
X86 = (
    Variant("avx512-amx", (*_AVX512, "-mavx512vnni", "-DWANTS_AMX"), True, 4e11),
    Variant("avx512-zen", (*_AVX512, "-mavx512vnni", "-DFOLDS=true", "-DTUNED_FOR_AMD=true"), True, 2e11),
    Variant("avx512-vnni", (*_AVX512, "-mavx512vnni"), True, 2e11),
    Variant("avx512", _AVX512, True, 1.2e11),
    Variant("avx2-vnni", (*_AVX2, "-DWANTS_AVX_VNNI"), True, 1.5e11),
    Variant("avx2-zen2", (*_AVX2, "-DFOLDS=true", "-DTUNED_FOR_AMD=true"), True, 1e11, few_rows_share=0.3),
    Variant("avx2", (*_AVX2, "-DTUNED_FOR_AMD=true"), True, 1.2e11),
)


class BuildError(Exception):
    pass


def variants(machine: str | None = None) -> tuple[Variant, ...]:
    """The variants for a kind of processor, fastest first. Arm is `aarch64` on Linux and `arm64` on macOS."""
    known = {"x86_64": X86, "aarch64": ARM, "arm64": APPLE}
    return (*known.get(machine or platform.machine(), ()), BASELINE)


def library_name(variant: Variant) -> str:
    """A name that changes with the source, so that a stale build is never loaded."""
    digest = hashlib.sha256(repr((FLAGS, variant.flags, platform.machine())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"{variant.name}.{digest.hexdigest()[:12]}.so"


def wheel_tag() -> str:
    """The kernels do not link against Python, so one wheel serves all its versions.

    On macOS, Python's own platform may name two architectures and an older system than the kernels were built for.
    """
    if platform.system() == "Darwin":
        oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
        return f"py3-none-macosx_{oldest.partition('.')[0]}_0_{platform.machine()}"
    return "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")


def compile_library(variant: Variant, target: Path, compiler: Sequence[str] | None = None) -> None:
    compiler = compiler or shlex.split(os.environ.get("CC") or "cc")
    sources = sorted(map(str, SOURCES.glob("*.c")))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Built aside and then renamed, because another process may be loading or building the same file.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            built = Path(folder) / target.name
            command = [*compiler, *FLAGS, *variant.flags, *sources, "-o", str(built), "-pthread", "-lm"]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise BuildError(f"{compiler[0]} failed on the {variant.name} kernels: {result.stderr.strip()}")
            built.replace(target)
    except OSError as error:
        raise BuildError(f"the {variant.name} kernels could not be compiled ({error})") from error


def ensure_library(variant: Variant) -> Path:
    target = LIBRARIES / library_name(variant)
    if not target.exists():
        compile_library(variant, target)
        for stale in set(LIBRARIES.glob(f"{variant.name}.*.so")) - {target}:
            stale.unlink(missing_ok=True)
    return target
