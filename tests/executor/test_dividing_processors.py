"""Ranks and threads get equal shares of a machine, along its NUMA nodes and cores."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from octavo.backends.cpu import build
from octavo.backends.cpu.library import Library
from octavo.core import host
from octavo.core.errors import SettingError
from octavo.core.host import linux
from octavo.core.processors import divide, format_list, shares_of_machine, threads_by_node


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "numa_nodes", partial(linux.numa_nodes, root=tmp_path))
    monkeypatch.delenv("VLLM_CPU_OMP_THREADS_BIND", raising=False)
    return tmp_path / "sys/devices/system/cpu"


@pytest.fixture
def two_sockets(sysfs):
    """Two nodes of four cores. The second threads of the cores are numbered 8 to 15, as Linux does it."""
    for processor in range(16):
        core, folder = processor % 8, sysfs / f"cpu{processor}"
        (folder / f"node{core // 4}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{core},{core + 8}\n")


@pytest.mark.parametrize(
    ("processors", "num_ranks", "expected"),
    [
        (range(16), 1, "0-15"),
        (range(16), 2, "0-3,8-11|4-7,12-15"),
        (range(16), 4, "0-1,8-9|2-3,10-11|4-5,12-13|6-7,14-15"),
        (range(8), 3, "0-1|2-4|5-7"),
        (range(1, 8), 2, "1-3|4-7"),
        ([0, 1, 2, 4], 4, "0|1|2|4"),
        ([2, 6], 3, "2,6|2,6|2,6"),
    ],
)
def test_shares_follow_the_topology(two_sockets, processors, num_ranks, expected):
    assert "|".join(map(format_list, divide(set(processors), num_ranks))) == expected


def test_a_machine_that_shows_no_topology(sysfs):
    assert divide({0, 1, 2, 3}, 2) == [{0, 1}, {2, 3}]


@pytest.mark.parametrize(
    ("processors", "num_threads", "expected"),
    [
        (range(16), 16, "0-7 on 0-3,8-11|8-15 on 4-7,12-15"),
        (range(16), 3, "0 on 0-3,8-11|1-2 on 4-7,12-15"),
        (range(1, 6), 5, "0-2 on 1-3|3-4 on 4-5"),
        (range(3, 8), 2, "0-1 on 4-7"),
        (range(4), 4, ""),
        (range(16), 1, ""),
    ],
)
def test_one_ranks_threads_spread_over_its_nodes(two_sockets, monkeypatch, processors, num_threads, expected):
    monkeypatch.setattr(host, "allowed_processors", lambda: set(processors))
    found = (f"{format_list(threads)} on {format_list(node)}" for threads, node in threads_by_node(num_threads))
    assert "|".join(found) == expected
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    assert threads_by_node(num_threads) == []


@pytest.mark.skipif(not host.CAN_BIND or len(host.allowed_processors()) < 2, reason="binds threads to two processors")
def test_the_kernels_threads_stay_on_their_nodes(sysfs):
    allowed = sorted(host.allowed_processors())
    nodes = allowed[: len(allowed) // 2], allowed[len(allowed) // 2 :]
    for number, node in enumerate(nodes):
        for processor in node:
            (sysfs / f"cpu{processor}/node{number}").mkdir(parents=True)
    before = set(Path("/proc/self/task").iterdir())
    with closing(Library(build.BASELINE, 2 * len(allowed))):
        started = set(Path("/proc/self/task").iterdir()) - before
        bindings = sorted(sorted(os.sched_getaffinity(int(thread.name))) for thread in started)
    assert bindings == [nodes[0]] * (2 * len(nodes[0]) - 1) + [nodes[1]] * 2 * len(nodes[1])
    assert sorted(host.allowed_processors()) == allowed


def test_bars_give_each_rank_its_own_processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "4-7|0,2")
    assert shares_of_machine(2) == [{4, 5, 6, 7}, {0, 2}]
    with pytest.raises(SettingError, match="has 2 parts, but the machine has 3 ranks"):
        shares_of_machine(3)
