"""Which processors a rank computes on: VLLM_CPU_OMP_THREADS_BIND, and the division of a machine between ranks."""

import os
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path

from octavo.core.errors import SettingError
from octavo.core.host import ROOT


def binding_is_off() -> bool:
    return _binding() == "nobind" or not hasattr(os, "sched_setaffinity")


def chosen_processors() -> list[set[int]]:
    """The usable processors of each part of VLLM_CPU_OMP_THREADS_BIND, whose bars separate ranks."""
    if (text := _binding()) in ("", "auto", "all", "nobind"):
        return []
    if not hasattr(os, "sched_setaffinity"):
        raise SettingError("VLLM_CPU_OMP_THREADS_BIND works only on Linux; unset it.")
    usable = os.sched_getaffinity(0)
    try:
        if all(parts := [_read_list(part, usable) for part in text.split("|")]):
            return parts
    except ValueError:
        pass
    raise SettingError(
        f"VLLM_CPU_OMP_THREADS_BIND is {text!r}; set it to auto, or to some of the processors "
        f"{min(usable)}-{max(usable)}, as in 0-3,8."
    )


def shares_of_machine(num_ranks: int) -> list[set[int]]:
    """The processors of each of this machine's ranks."""
    chosen = chosen_processors() or [os.sched_getaffinity(0)]
    if len(chosen) == 1:
        return divide(chosen[0], num_ranks)
    if len(chosen) < num_ranks:
        raise SettingError(
            f"VLLM_CPU_OMP_THREADS_BIND has {len(chosen)} parts, but the machine has {num_ranks} ranks; "
            "give one for each, or a single one for all to divide."
        )
    return chosen[:num_ranks]


def divide(processors: Collection[int], num_ranks: int, root: Path = ROOT) -> list[set[int]]:
    """Equal shares, as ranks wait for the slowest. Where the numbers allow, none crosses a NUMA node or splits a core.

    Memory follows, since a page goes to the node whose processor first touches it.
    """
    if num_ranks > len(processors):
        return [set(processors)] * num_ranks
    nodes = _nodes(processors, root)
    if num_ranks % len(nodes) == 0 and min(map(len, nodes)) >= (each := num_ranks // len(nodes)):
        return [share for node in nodes for share in _cut(node, each)]
    return _cut([processor for node in nodes for processor in node], num_ranks)


def format_list(processors: Collection[int]) -> str:
    """As in 0-3,8."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(processors)), lambda pair: pair[1] - pair[0]))
    return ",".join(str(run[0][1]) + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)


def _nodes(processors: Collection[int], root: Path) -> list[list[int]]:
    """The processors of each NUMA node, with the threads of a core side by side."""
    places = []
    for processor in processors:
        folder = root / f"sys/devices/system/cpu/cpu{processor}"
        node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
        try:
            core = min(_read_list((folder / "topology/thread_siblings_list").read_text(), processors))
        except (OSError, ValueError):
            core = processor
        places.append((node, core, processor))
    return [[place[2] for place in node] for _, node in groupby(sorted(places), lambda place: place[0])]


def _cut(processors: Sequence[int], count: int) -> list[set[int]]:
    total = len(processors)
    return [set(processors[total * index // count : total * (index + 1) // count]) for index in range(count)]


def _read_list(text: str, among: Collection[int]) -> set[int]:
    spans = [(int(ends[0]), int(ends[-1])) for ends in (part.split("-", 1) for part in text.split(","))]
    return {processor for processor in among for first, last in spans if first <= processor <= last}


def _binding() -> str:
    return os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "").strip()
