import os
import shlex
import subprocess
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from octavo.backends.cpu import build, library
from octavo.backends.cpu.backend import CpuBackend
from octavo.core import host
from tests.kernels.test_integer_kernels import make
from tests.kernels.test_product_kernels import BF16, linear, normal


def compiled(name, folder):
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-I", build.SOURCES, source, "-o", program, "-pthread"], check=True)
    return program


def test_pools_that_share_the_cores_never_run_at_once_and_change_over_within_a_run(tmp_path):
    program = compiled("turn_takers", tmp_path)
    overlaps, changes = map(int, subprocess.check_output([program, "shared"], timeout=100).split())
    assert overlaps == 0 and changes > 4
    assert int(subprocess.check_output([program], timeout=100).split()[0]) > 0


def test_a_worker_that_is_woken_late_can_be_woken_again(tmp_path):
    """Were it forgotten, the pool would run a thread short for ever and hang when it is closed."""
    assert subprocess.run([compiled("late_announcer", tmp_path)], timeout=30, check=False).returncode == 0


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "q4_k"])
def test_many_threads_cut_a_product_finer_and_change_no_bit(make_backend, builds, kind):
    """Rows are then prepared in parts, and blocks are shorter. The threads are on two made-up nodes."""
    weight = normal(40, 2400, dtype=BF16) if kind == "bfloat16" else make(kind, 40, 2400)[0]
    alone, x = make_backend(False, threads=1), normal(150, weight.shape[1])
    expected, variant = linear(alone, x, weight), alone.library.variant
    nodes = [(threads, sorted(host.allowed_processors())) for threads in (range(5), range(5, 12))] * host.CAN_BIND
    with mock.patch.object(library, "threads_by_node", lambda _: nodes):
        crowd = CpuBackend(exact=False, library=library.Library(variant, 12, builds[variant.name]))
    with closing(crowd):
        for rows in (1, 2, 7, 30, 150):
            np.testing.assert_array_equal(linear(crowd, x[:rows], weight), expected[:rows])
