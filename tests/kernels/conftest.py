"""Runs each kernel test on every variant that this processor supports, with guards around all buffers.

KERNELS_UNDER_TEST=name=path runs them on one given build instead, for emulators and sanitizers.
"""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from octavo.backends.cpu import backend as cpu_backend
from octavo.backends.cpu import build, memory
from octavo.backends.cpu.library import Library, supported_variants

GIVEN = os.environ.get("KERNELS_UNDER_TEST")
CANARY = 0xFF  # NaN in every float type, so a stray read shows too


def variants_to_test():
    """avx2-vnni adds just two instructions to avx2. A machine that would not choose it leaves it to the slow tests."""
    fastest, *others = supported_variants()
    return [fastest, *(variant for variant in others if variant.name != "avx2-vnni")]


@pytest.fixture(scope="session")
def builds():
    if GIVEN:
        name, path = GIVEN.split("=")
        if name == "avx512-amx":
            supported_variants()  # which asks Linux for the tiles
        return {name: Path(path)}
    variants = variants_to_test()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {v.name: path for v, path in zip(variants, pool.map(build.ensure_library, variants), strict=True)}


def variant_names():
    return [GIVEN.split("=")[0]] if GIVEN else [variant.name for variant in variants_to_test()]


@pytest.fixture(scope="session", params=variant_names())
def libraries(request, builds):
    """One variant's libraries by their number of threads. All run integer products, unless they have bfloat16's."""
    has_bfloat16 = request.param == "neon-bf16"
    variant = build.Variant(request.param, (), not has_bfloat16, 0, has_bfloat16)
    return {threads: Library(variant, threads, builds[request.param]) for threads in (1, 3)}


@pytest.fixture
def make_backend(libraries, monkeypatch):
    """Every buffer has its exact size, starts as NaN, follows canary bytes and ends at a page that faults."""
    canaries = []
    mprotect = ctypes.CDLL(None).mprotect

    def guarded(size):
        usable = memory.round_up(size + 64, mmap.PAGESIZE)
        region = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        region[:usable] = CANARY
        assert mprotect(ctypes.c_void_p(region.ctypes.data + usable), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        canaries.append(region[: usable - size])
        return region[usable - size : usable]

    def take_activations(_, capacity, width, count):
        stride = memory.round_up(width, 32)
        data = guarded(4 * capacity * stride).view(np.float32).reshape(capacity, stride)
        return memory.Activations(data, width, count, None)

    monkeypatch.setattr(cpu_backend, "reserve", guarded)
    monkeypatch.setattr(memory.Arena, "take", lambda _, size: guarded(size))
    monkeypatch.setattr(memory.Buffers, "take", take_activations)
    yield lambda exact=True, threads=3, **options: cpu_backend.CpuBackend(
        exact=exact, library=libraries[threads], **options
    )
    assert all((canary == CANARY).all() for canary in canaries)
