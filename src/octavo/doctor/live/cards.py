"""The GPUs that the kernel's drivers show. It only looks at a few files, so every start can afford it."""

import re
import shutil
from pathlib import Path

ROOT = Path("/")
_INTEGRATED = {
    "gfx902",
    "gfx909",
    "gfx90c",
    "gfx1033",
    "gfx1035",
    "gfx1036",
    "gfx1037",
    "gfx1103",
    "gfx1150",
    "gfx1152",
}
"""The graphics of AMD's desktop and laptop processors, which nobody means to serve on."""


def has_nvidia() -> bool:
    if any(ROOT.glob("dev/nvidia[0-9]*")):
        return True
    if (ROOT / "dev/dxg").exists():  # WSL
        return (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    # A host makes its device files at first use. A container sees the driver's list, but cannot make them.
    return any(ROOT.glob("proc/driver/nvidia/gpus/*")) and shutil.which("nvidia-modprobe") is not None


def amd_targets() -> list[str]:
    """Such as gfx942, for each card."""
    if not (ROOT / "dev/kfd").exists():
        return []
    targets = []
    for node in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        try:
            found = re.search(r"^gfx_target_version ([1-9]\d*)(\d\d)(\d\d)$", node.read_text(), re.MULTILINE)
        except OSError:  # A container may not read about the cards that it was not given.
            continue
        if found:
            targets.append(f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}")
    return [target for target in targets if target not in _INTEGRATED]
