import os
import shlex
import subprocess
from pathlib import Path

from octavo.backends.cpu import build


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
