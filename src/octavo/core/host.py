"""What this machine lets the process use. Containers are limited by cgroups, which the usual figures ignore."""

import math
import os
import platform
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """The processors that we may run on, capped by any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(cores, 1)


def total_memory_bytes(root: Path = ROOT) -> int:
    installed = _counters(root / "proc/meminfo").get("MemTotal", 0) * 1024
    installed = installed or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_memory_limits(root).values()])


def free_memory_bytes(root: Path = ROOT) -> int:
    """What we can take without swapping. Cached files count as free, since the kernel gives them up."""
    free = total_memory_bytes(root)
    if (available := _counters(root / "proc/meminfo").get("MemAvailable")) is not None:
        free = min(free, available * 1024)
    for folder, limit in _memory_limits(root).items():
        used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
        stat = _counters(folder / "memory.stat")
        cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
        free = min(free, limit - used + cached)
    return max(free, 0)


def cpu_name(root: Path = ROOT) -> str:
    for line in _read(root / "proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return " ".join(value.split())
    return f"{platform.machine()} CPU"


def _memory_limits(root: Path) -> dict[Path, int]:
    texts = {
        folder: _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        for folder in _cgroup_folders(root, "memory")
    }
    return {folder: int(text) for folder, text in texts.items() if text.isdigit()}


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """Our cgroup and all above it, in either version of the interface: a limit on any of them binds."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            folders += [mount / part for part in (own, *own.parents)]
    return folders


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
