"""Octavo as users get it: installed from a wheel or a git URL into a new environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from octavo.backends.cpu import build

ROOT = Path(__file__).parents[2]
PROGRAM = """
import importlib.util, sys
from octavo import LLM, SamplingParams
assert importlib.util.find_spec("torch") is None
question = [{"role": "user", "content": "What is the capital of France?"}]
print(LLM(sys.argv[1]).chat(question, SamplingParams(temperature=0))[0].outputs[0].text)
"""

pytestmark = pytest.mark.full


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=", *command, cwd=folder)
    return folder


def build_wheel(repository, folder):
    run(sys.executable, "-m", "build", "--outdir", folder, repository)  # by way of the source distribution
    (wheel,) = folder.glob("octavo-*-py3-none-*.whl")
    libraries = {Path(name).name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")}
    assert libraries == {build.library_name(variant) for variant in build.variants()}
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_is_small_and_answers_without_torch_or_a_compiler(source, repository, smollm, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    package = build_wheel(repository, tmp_path) if source == "wheel" else f"git+{repository.as_uri()}"
    run(environment / "bin/pip", "install", "--quiet", package)
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < 300e6

    variables = os.environ | {"PATH": str(environment / "bin"), "CC": "", "PYTHONPATH": ""}
    assert "baseline passes" in run("python", Path(__file__).with_name("check_wheel.py"), cwd=tmp_path, env=variables)
    assert "Paris" in run("python", "-c", PROGRAM, smollm, cwd=tmp_path, env=variables)
    assert "--max-model-len" in run("octavo", "serve", "--help", cwd=tmp_path, env=variables)
