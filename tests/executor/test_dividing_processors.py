"""Ranks get equal shares of a machine, along its NUMA nodes and cores."""

import os

import pytest

from octavo.core.errors import SettingError
from octavo.core.processors import divide, format_list, shares_of_machine


@pytest.fixture
def two_sockets(tmp_path):
    """Two nodes of four cores. The second threads of the cores are numbered 8 to 15, as Linux does it."""
    for processor in range(16):
        core, folder = processor % 8, tmp_path / f"sys/devices/system/cpu/cpu{processor}"
        (folder / f"node{core // 4}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{core},{core + 8}\n")
    return tmp_path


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
    assert "|".join(map(format_list, divide(set(processors), num_ranks, two_sockets))) == expected


def test_a_machine_that_shows_no_topology(tmp_path):
    assert divide({0, 1, 2, 3}, 2, tmp_path) == [{0, 1}, {2, 3}]


def test_bars_give_each_rank_its_own_processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "4-7|0,2")
    assert shares_of_machine(2) == [{4, 5, 6, 7}, {0, 2}]
    with pytest.raises(SettingError, match="has 2 parts, but the machine has 3 ranks"):
        shares_of_machine(3)
