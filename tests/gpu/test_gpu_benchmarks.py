"""The two GPU benchmarks still run. Their figures mean nothing here."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu_rig import ON_CARD

pytestmark = [pytest.mark.full, pytest.mark.skipif(ON_CARD, reason="With a card, `make bench-gpu` runs in earnest.")]
FOLDER = Path(__file__).parents[2] / "benchmarks"


def run(script, *words):
    return subprocess.check_output([sys.executable, FOLDER / script, *words], text=True)


def test_the_yardstick_gives_every_figure_an_aim():
    table = run("gpu.py", "--smoke").partition("aim\n")[2].splitlines()
    aimed = " ".join(line for line in table if ">=" in line or "<" in line)
    kinds = ["dense decode", "dense prefill", "int4", "fp8", "moe", "mla", "top-p", "penalties", "logprobs"]
    assert all(kind in aimed for kind in [*kinds, "--batch-invariant", "over HTTP", "warm start"])


def test_the_hosts_step_is_timed_against_a_stand_in():
    lines = run("host_step.py", "--users", "4", "--contexts", "40", "--steps", "5", "--rounds", "1").splitlines()
    context, median, *_, launches = map(float, lines[-1].split())
    assert context == 40 and median > 0 and launches > 0
