"""Which processors compute what: VLLM_CPU_OMP_THREADS_BIND, and the division of a machine between ranks and threads."""

import os
from collections.abc import Collection, Sequence
from itertools import accumulate, groupby, pairwise

from octavo.core import host
from octavo.core.errors import SettingError


def binding_is_off() -> bool:
    return _binding() == "nobind" or not host.CAN_BIND


def chosen_processors() -> list[set[int]]:
    """The usable processors of each part of VLLM_CPU_OMP_THREADS_BIND, whose bars separate ranks."""
    if (text := _binding()) in ("", "auto", "all", "nobind"):
        return []
    if not host.CAN_BIND:
        raise SettingError("VLLM_CPU_OMP_THREADS_BIND works only on Linux; unset it.")
    usable = host.allowed_processors()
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
    chosen = chosen_processors() or [host.allowed_processors()]
    if len(chosen) == 1:
        return divide(chosen[0], num_ranks)
    if len(chosen) < num_ranks:
        raise SettingError(
            f"VLLM_CPU_OMP_THREADS_BIND has {len(chosen)} parts, but the machine has {num_ranks} ranks; "
            "give one for each, or a single one for all to divide."
        )
    return chosen[:num_ranks]


def divide(processors: Collection[int], num_ranks: int) -> list[set[int]]:
    """Equal shares, as ranks wait for the slowest. Where the numbers allow, none crosses a NUMA node or splits a core.

    Memory follows, since a page goes to the node whose processor first touches it.
    """
    if num_ranks > len(processors):
        return [set(processors)] * num_ranks
    nodes = host.numa_nodes(processors)
    if num_ranks % len(nodes) == 0 and min(map(len, nodes)) >= (each := num_ranks // len(nodes)):
        return [share for node in nodes for share in _cut(node, each)]
    return _cut([processor for node in nodes for processor in node], num_ranks)


def threads_by_node(num_threads: int) -> list[tuple[range, list[int]]]:
    """Some consecutive threads for each NUMA node, in proportion to its processors. Empty where none is to be bound."""
    nodes = [] if binding_is_off() or num_threads == 1 else host.numa_nodes(host.allowed_processors())
    if len(nodes) < 2:
        return []
    total = sum(map(len, nodes))
    starts = [num_threads * before // total for before in accumulate(map(len, nodes), initial=0)]
    return [(range(*ends), node) for ends, node in zip(pairwise(starts), nodes, strict=True) if ends[0] < ends[1]]


def format_list(processors: Collection[int]) -> str:
    """As in 0-3,8."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(processors)), lambda pair: pair[1] - pair[0]))
    return ",".join(str(run[0][1]) + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)


def _cut(processors: Sequence[int], count: int) -> list[set[int]]:
    total = len(processors)
    return [set(processors[total * index // count : total * (index + 1) // count]) for index in range(count)]


def _read_list(text: str, among: Collection[int]) -> set[int]:
    spans = [(int(ends[0]), int(ends[-1])) for ends in (part.split("-", 1) for part in text.split(","))]
    return {processor for processor in among for first, last in spans if first <= processor <= last}


def _binding() -> str:
    return os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "").strip()
