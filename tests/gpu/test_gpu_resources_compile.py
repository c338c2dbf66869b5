"""What the hot kernels ask of a card, read from their machine code with no card."""

import json
import os
import subprocess
import sys

import pytest

from octavo.backends.gpu.runtime.cards import TARGETS
from tests.support.gpu_hot import CASES, EXPERT_FORMS, EXPERTS, INT4_DECODING, MULTIPLYING
from tests.support.gpu_rig import ON_CARD

pytestmark = [pytest.mark.full, pytest.mark.timeout(3000), pytest.mark.skipif(ON_CARD, reason="It needs no card.")]

CARDS = {"sm_80": (2039e9, 1.41e9), "sm_90": (3350e9, 1.755e9)}
"""The SXM models' bytes a second, and their clocks."""
SCHEDULERS = 4
"""Each issues one warp's instruction a cycle."""


def compiled(pytestconfig, arch, *cases):
    command = [sys.executable, "-m", "tests.support.gpu_hot", arch, *cases]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | {"TRITON_INTERPRET": "0"})
    return list(map(json.loads, output.splitlines()))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120", "gfx942"])
def test_experts_tiles_fit_and_take_one_instruction_at_every_height(arch, pytestconfig):
    """Another instruction, or another spread of inputs over threads, would add in another order."""
    kernels = compiled(pytestconfig, arch, *EXPERTS)
    assert max(one["shared_bytes"] for one in kernels) <= TARGETS[arch].shared_bytes
    for form in EXPERT_FORMS:
        own = [one for one in kernels if one["case"].startswith(form)]
        assert len(own) == 4 and all(one["has_matrix_instructions"] for one in own)
        assert len({tuple(one["instructions"]) for one in own}) == 1, form


@pytest.mark.parametrize("arch", CARDS)
def test_none_spills_and_int4_keeps_up_with_memory(arch, pytestconfig):
    kernels = compiled(pytestconfig, arch)
    assert {one["case"] for one in kernels} == set(CASES)
    assert [one for one in kernels if one["spilled_bytes"]] == []
    assert all(one["has_matrix_instructions"] for one in kernels if one["kernel"].startswith(MULTIPLYING))
    assert max(one["shared_bytes"] for one in kernels) <= TARGETS[arch].shared_bytes

    bandwidth, clock = CARDS[arch]
    for one in (one for one in kernels if one["case"] in INT4_DECODING):
        sizes, loop = one["sizes"], one["loop"]
        num_weights = sizes["BLOCK_N"] * sizes["BLOCK_K"]
        memory_cycles = num_weights / 2 / (bandwidth / TARGETS[arch].num_units / clock)
        assert len(loop) * sizes["num_warps"] / SCHEDULERS < memory_cycles, one["case"]
        # The loop is the whole of it: two multiply-adds for each pair of weights.
        assert sum(opcode.startswith("HFMA2") for opcode in loop) * 32 * sizes["num_warps"] >= num_weights
