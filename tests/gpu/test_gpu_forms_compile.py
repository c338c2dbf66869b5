"""Packed weights, 8-bit latent caches and the ops' options compile for every architecture, with no card."""

import json
import os
import subprocess
import sys

import pytest

from octavo.backends.gpu.runtime.cards import TARGETS
from tests.support.gpu_rig import ON_CARD
from tests.support.oldest_triton import oldest_triton

ARCHITECTURES = ["sm_80", "sm_90", "sm_120", "gfx942"]


@pytest.mark.full
@pytest.mark.skipif(ON_CARD, reason="It needs no card.")
@pytest.mark.parametrize("variables", [dict, oldest_triton], ids=["newest Triton", "oldest Triton"])
def test_they_fit_and_use_matrix_instructions(variables, pytestconfig):
    command = [sys.executable, "-m", "tests.support.gpu_forms", *ARCHITECTURES]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables()
    builds = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment))
    for arch in ARCHITECTURES:
        own = [build for build in builds if build["arch"] == arch]
        assert [build for build in own if build["shared_bytes"] > TARGETS[arch].shared_bytes] == []
        multiplying = sorted(build["name"] for build in own if build["has_matrix_instructions"])
        assert multiplying == [*["attend"] * 3, "attend_both_ways", "attend_latent", "attend_latent", *["matmul"] * 6]
