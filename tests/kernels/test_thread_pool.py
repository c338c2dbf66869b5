import os
import shlex
import subprocess
from pathlib import Path

from octavo.backends.cpu import build


def test_a_worker_that_is_woken_late_can_be_woken_again(tmp_path):
    """Were it forgotten, the pool would run a thread short for ever and hang when it is closed."""
    source, program = Path(__file__).with_name("late_announcer.c"), tmp_path / "late_announcer"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-I", build.SOURCES, source, "-o", program, "-pthread"], check=True)
    assert subprocess.run([program], timeout=30, check=False).returncode == 0
