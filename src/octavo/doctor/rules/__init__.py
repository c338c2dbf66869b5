"""The rules, in the order of causes: a library that cannot load comes before a kernel that cannot run."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from octavo.doctor.environment import Environment
from octavo.doctor.findings import Finding
from octavo.doctor.paste import Paste
from octavo.doctor.rules import (
    compilers,
    gpu_install,
    hardware,
    known,
    libraries,
    packages,
    resources,
    undefined_symbols,
)

Rule: TypeAlias = Callable[[Environment, Paste], Iterator[Finding]]

RULES: tuple[Rule, ...] = (
    libraries.symbol_versions,
    undefined_symbols.undefined_symbols,
    libraries.missing_libraries,
    hardware.illegal_instruction,
    packages.numpy_generation,
    known.regressions,
    compilers.stale_cache,
    compilers.toolkit_too_old,
    compilers.mismatched_headers,
    gpu_install.unsuitable_torch,
    gpu_install.missing_build_tools,
    hardware.nvidia_architecture,
    hardware.amd_architecture,
    known.messages,
    hardware.driver,
    resources.memory_taken,
    resources.cache_too_small,
    resources.out_of_memory,
    resources.peer_to_peer_hang,
    packages.failed_probes,
    packages.missing_module,
    packages.torch_pins,
    libraries.shadowing_path,
    hardware.unused_gpu,
)
