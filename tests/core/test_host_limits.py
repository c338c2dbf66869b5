"""Cores and memory, read from imitation /proc and /sys trees."""

import os

import pytest

from octavo.core.host import linux as host

GIB = 2**30
MEMINFO = f"MemTotal: {64 * 2**20} kB\nMemFree: 5 kB\nMemAvailable: {40 * 2**20} kB\n"
UNLIMITED = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/container/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/pod/container/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{8 * GIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{5 * GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/hidden/by/the/container\n4:memory:/hidden/by/the/container\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "total", "free"),
    [({}, 16, 64, 40), (UNLIMITED, 16, 64, 40), (VERSION_2, 3, 8, 6), (VERSION_1, 1, 4, 2)],
)
def test_limits(tmp_path, monkeypatch, files, cores, total, free):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name, text in {"proc/meminfo": MEMINFO, "proc/cpuinfo": "model name\t: Fast  Chip\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == cores
    assert (host.total_memory_bytes(tmp_path), host.free_memory_bytes(tmp_path)) == (total * GIB, free * GIB)
    assert host.cpu_name(tmp_path) == "Fast Chip"
