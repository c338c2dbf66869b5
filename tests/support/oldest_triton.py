"""The oldest Triton that Octavo supports, for a process of its own."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("OCTAVO_TEST_OLDEST_TRITON", ".venv/oldest-triton")).absolute()


def oldest_triton():
    """The environment's variables that select it."""
    if not FOLDER.is_dir():
        pytest.skip("`make test-full` installs it.")
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    linker = max(Path("/usr/bin").glob("ld.lld*"), key=str)  # That Triton has none of its own for AMD.
    return {"PYTHONPATH": path, "TRITON_HIP_LLD_PATH": str(linker)}
