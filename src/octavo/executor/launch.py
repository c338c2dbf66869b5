"""Starts the ranks of every replica, up to the point at which they are connected and can load."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from octavo.backends.select import chosen_backend
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo
from octavo.core.errors import SettingError, StartupError
from octavo.core.extras import install_line
from octavo.executor.distributed import DistributedExecutor
from octavo.executor.group import RankGroup, Seat
from octavo.executor.local.group import start_local_groups
from octavo.executor.worker import Description, RecordKeeper
from octavo.loading.pooling_spec import open_model_spec

logger = logging.getLogger(__name__)


def check_extras(args: EngineArgs) -> None:
    needs = {
        "ray": ("--distributed-executor-backend ray", args.distributed_executor_backend == "ray"),
        "torch": ("Splitting a model", args.parallelism.num_devices > 1 and not _shares_memory(args)),
    }
    if args.parallelism.replicas > 1:
        needs["torch"] = "Sharing experts among replicas", True
    for package, (feature, is_needed) in needs.items():
        if is_needed and find_spec(package) is None:
            raise StartupError(f"{feature} needs {package}; install it with: {install_line('distributed')}")


def _shares_memory(args: EngineArgs) -> bool:
    """The exchanges through shared memory are ops of the C kernels."""
    return args.distributed_executor_backend != "ray" and chosen_backend(args) == "cpu"


def launch(args: EngineArgs) -> list[DistributedExecutor]:
    """One executor for each replica. All report the same model and device, so that they get the same limits."""
    check_extras(args)
    logged = _check_split(args)
    groups = _start_groups(args)
    try:
        executors = [DistributedExecutor(args, group, logged) for group in groups]
        for executor in executors:
            executor.begin_describing()
        descriptions = [description for executor in executors for description in executor.describe()]
        device = _least_device(descriptions, [seat for group in groups for seat in group.seats])
        for executor in executors:
            executor.model_info = descriptions[0].model
            executor.device_info = device
            executor.begin_joining()
        for executor in executors:
            executor.join()
    except BaseException:
        for group in groups:
            group.close()
        raise
    return executors


def _check_split(args: EngineArgs) -> set[str]:
    """Refuse a size that the model does not allow before any process starts. Returns what that has logged."""
    keeper = RecordKeeper()
    root = logging.getLogger("octavo")
    root.addHandler(keeper)
    try:
        open_model_spec(args, args.parallelism.ranks()[0])
    finally:
        root.removeHandler(keeper)
    return {text for _, _, text in keeper.records}


def _start_groups(args: EngineArgs) -> Sequence[RankGroup]:
    if args.distributed_executor_backend == "ray":
        from octavo.executor.ray.placement import connect, start_ray_groups

        if connect():
            return start_ray_groups(args)
        logger.warning("No Ray cluster is running, so all ranks run on this machine; RAY_ADDRESS can name a cluster.")
    num_cards = count_cards(args)
    if 0 < num_cards < args.num_ranks:
        raise SettingError(
            f"These flags need {args.num_ranks} GPUs, but this machine shows {num_cards}: lower the sizes, or reach "
            "other machines with --distributed-executor-backend ray."
        )
    return start_local_groups(args, on_cards=num_cards > 0, shares_memory=_shares_memory(args))


def count_cards(args: EngineArgs) -> int:
    """0 if the ranks compute on the CPU, or if torch cannot use the cards, which the ranks will explain."""
    if chosen_backend(args) != "gpu" or find_spec("torch") is None:
        return 0
    import torch

    return torch.cuda.device_count()


def _least_device(descriptions: Sequence[Description], seats: Sequence[Seat]) -> DeviceInfo:
    """What any rank can count on. Ranks on a CPU share its memory, and a stage's ranks share its arithmetic."""
    shares = [
        (description.device, seat.num_neighbours if seat.card is None else 1)
        for description, seat in zip(descriptions, seats, strict=True)
    ]
    return replace(
        descriptions[0].device,
        total_memory_bytes=min(device.total_memory_bytes // sharers for device, sharers in shares),
        free_memory_bytes=min(device.free_memory_bytes // sharers for device, sharers in shares),
        flops=min(device.flops for device, _ in shares) * seats[0].rank.parallel.tensor,
    )
