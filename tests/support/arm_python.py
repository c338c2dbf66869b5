"""An arm64 Python for qemu-user, unpacked from the distribution's packages without touching the system's."""

import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = ["numpy", "ml-dtypes", "pytest"]


def arm_python(folder, processor):
    """The command that runs it, and the folder that holds its packages."""
    root, packages, done = folder / "root", folder / "packages", folder / "done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        unpack_debian_packages(folder / "apt", root, ["python3", "libstdc++6"])
        version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
        wheels = ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64", "--only-binary=:all:"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={packages}", f"--python-version={version}"]
        subprocess.run([*pip, *wheels, *PACKAGES], check=True)
        done.touch()
    libraries = ":".join(str(root / place / "aarch64-linux-gnu") for place in ("lib", "usr/lib"))
    loader = next(path for path in root.rglob("ld-linux-aarch64.so.1") if not path.is_symlink())
    variables = ["-E", f"LD_LIBRARY_PATH={libraries}", "-E", f"PYTHONHOME={root / 'usr'}"]
    return ["qemu-aarch64", "-cpu", processor, *variables, loader, root / "usr/bin/python3"], packages


def unpack_debian_packages(state: Path, root: Path, names):
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *names], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    shutil.rmtree(state)
