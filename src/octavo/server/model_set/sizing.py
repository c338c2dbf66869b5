"""Divides one budget of memory among models. `octavo plan` shows the same figures that the server goes by.

A model gets its part as a --gpu-memory-utilization, and sizes its cache within that as it would alone. No part is so
small that it shortens the context: models that don't fit together at their full contexts take turns instead.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.memory import DEFAULT_GPU_SHARE, format_bytes
from octavo.loading.capacity import Capacity, CapacityEstimator, Setup, Sharding
from octavo.server.args import ServerArgs

MIB = 1 << 20


@dataclass(frozen=True)
class Footprint:
    model: ModelInfo
    context: int
    least_bytes: int
    """Weights, working memory, and the cache for one whole context."""
    most_bytes: int
    """With the cache that it would have alone."""


def memory_budget(args: ServerArgs, device: DeviceInfo, share: float | None) -> int:
    """`share` is the --gpu-memory-utilization of the whole set."""
    share = share or (DEFAULT_GPU_SHARE if device.is_gpu else 1)
    limit = min(device.free_memory_bytes, int(share * device.total_memory_bytes))
    if (args.memory_budget or 0) > limit:
        raise SettingError(
            f"--memory-budget asks for {format_bytes(args.memory_budget or 0)}, but only {format_bytes(limit)} can be "
            "had; lower it or remove it."
        )
    return args.memory_budget or limit


def with_part(args: EngineArgs, device: DeviceInfo, num_bytes: int) -> EngineArgs:
    share = (num_bytes + 0.5) / device.total_memory_bytes  # The engine rounds down.
    return replace(args, gpu_memory_utilization=min(share, 1.0))


def measure(args: EngineArgs, sharding: Sharding, device: DeviceInfo, budget_bytes: int) -> Footprint:
    """Raises `SettingError` if the model would not start even with the whole budget."""
    estimator = CapacityEstimator(sharding, os.environ)
    device = replace(device, free_memory_bytes=budget_bytes - budget_bytes % MIB)

    def within(num_bytes: int) -> Capacity:
        return estimator.capacity(Setup(with_part(args, device, num_bytes), device, args.parallelism))

    def cache_bytes(capacity: Capacity) -> int:
        return capacity.sizes.cache_bytes if capacity.sizes else -1

    share = args.gpu_memory_utilization
    alone = within(int(share * device.total_memory_bytes) if share else device.total_memory_bytes)
    if alone.refusal:
        raise SettingError(alone.refusal.replace("of memory is free", "is in the models' budget"))
    parts = range(MIB, budget_bytes + 1, MIB)
    most = parts[bisect_left(parts[:-1], cache_bytes(alone), key=lambda part: cache_bytes(within(part)))]
    least = most if share else parts[bisect_left(parts[:-1], alone.context, key=lambda part: within(part).context)]
    return Footprint(sharding.whole, alone.context, min(least, most), most)


def divide(footprints: Sequence[Footprint], budget_bytes: int, max_loaded: int) -> list[int]:
    """Each model's part: small enough to leave room for as many of the others as can be loaded beside it."""
    parts = [footprint.most_bytes for footprint in footprints]
    smallest_first = sorted(range(len(parts)), key=lambda index: footprints[index].least_bytes)
    for first in smallest_first:
        group = [first]
        for other in smallest_first:
            used = sum(footprints[index].least_bytes for index in (*group, other))
            if other != first and len(group) < max_loaded and used <= budget_bytes:
                group.append(other)
        for index, part in zip(group, _share_spare([footprints[index] for index in group], budget_bytes), strict=True):
            parts[index] = min(parts[index], part)
    return parts


def _share_spare(group: Sequence[Footprint], budget_bytes: int) -> list[int]:
    """Each gets its least and an equal amount of what is left, as far as it has a use for that."""

    def parts(extra: int) -> list[int]:
        return [min(one.least_bytes + extra, one.most_bytes) for one in group]

    extras = range(0, budget_bytes + 1, MIB)
    return parts(extras[bisect_right(extras, budget_bytes, key=lambda extra: sum(parts(extra))) - 1])
