"""Joins a running Ray cluster, and has it place the ranks."""

import logging
import math
import os
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.backends.select import chosen_backend
from octavo.core.engine_args import EngineArgs
from octavo.core.environment import SWITCHES
from octavo.core.errors import SettingError, StartupError
from octavo.executor.group import Seat
from octavo.executor.ray.group import RankActor, RayGroup

_READ_BY_RANKS = ("VLLM_PLUGINS", "VLLM_CPU_OMP_THREADS_BIND")
_PASSED_ON = ("OCTAVO_", "NCCL_", "GLOO_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", *SWITCHES, *_READ_BY_RANKS)
"""The variables, by how they begin, that ranks get from the engine."""


def connect() -> bool:
    """Whether there is a cluster. None is ever started, as Ray would open ports and probe cloud metadata services."""
    if ray.is_initialized():
        return True
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local":
        return False
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It takes SIGTERM for a crash.
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        if address == "auto" and "Could not find any running Ray" in str(error):
            return False
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"Ray's cluster cannot be joined ({reason}); check `ray status` and RAY_ADDRESS.") from None
    return True


def start_ray_groups(args: EngineArgs) -> list[RayGroup]:
    """Ranks are numbered machine by machine, so that those of a stage share one where they can."""
    on_cards = (
        "GPU" in ray.cluster_resources() if args.backend == args.device == "auto" else chosen_backend(args) == "gpu"
    )
    num_cpus = 0 if on_cards else _cpus_of_a_rank(args.num_ranks)
    reservation = _Reservation(args, {"GPU": 1} if on_cards else {"CPU": num_cpus})
    try:
        bundles = reservation.wait()
        addresses = [address for address, _ in bundles]
        variables = variables_for_ranks()
        folder = str(Path.cwd())
        actor_class: Any = ray.remote(num_cpus=num_cpus, num_gpus=int(on_cards))(RankActor)
        groups = []
        size = args.parallelism.num_devices
        shares_experts = args.parallelism.replicas > 1
        for replica in range(args.data_parallel_size):
            peers = addresses if shares_experts else addresses[replica * size : (replica + 1) * size]
            seats = []
            actors = []
            for rank in args.parallelism.ranks(replica):
                address, bundle = bundles[number := replica * size + rank.index]
                seat = Seat(
                    rank,
                    replica,
                    place=addresses[:number].count(address),
                    num_neighbours=addresses.count(address),
                    open_store=partial(_open_store, reservation.namespace(0 if shares_experts else replica)),
                    address=address,
                    stays_on_loopback=len(set(peers)) == 1,
                    card=0 if on_cards else None,
                    max_threads=num_cpus or None,
                )
                strategy = PlacementGroupSchedulingStrategy(reservation.group, bundle)
                seats.append(seat)
                actors.append(
                    actor_class.options(scheduling_strategy=strategy).remote(variables, folder, has_card=on_cards)
                )
            groups.append(RayGroup(seats, actors, partial(reservation.release, replica)))
    except BaseException:
        remove_placement_group(reservation.group)
        raise
    return groups


def variables_for_ranks() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}


class _Reservation:
    """One placement group for all replicas. GPUs are packed, for their fast links; CPUs spread, for their memory."""

    def __init__(self, args: EngineArgs, needs: dict[str, float]) -> None:
        ((self._resource, amount),) = needs.items()
        self._wanted = amount * args.num_ranks
        if (total := ray.cluster_resources().get(self._resource, 0)) < self._wanted:
            raise SettingError(
                f"These flags need {self._wanted:g} {self._resource}s, but the Ray cluster has {total:g}: "
                "lower the sizes, or add machines with `ray start --address`."
            )
        self._seconds = args.distributed_timeout_seconds
        self._holders = set(range(args.data_parallel_size))
        self._name = f"octavo-{uuid.uuid4().hex}"
        self.group = placement_group([needs] * args.num_ranks, "PACK" if "GPU" in needs else "SPREAD")

    def wait(self) -> Sequence[tuple[str, int]]:
        """The address and the index of each bundle, machine by machine."""
        if not self.group.wait(self._seconds):
            raise StartupError(
                f"Ray found no {self._wanted:g} free {self._resource}s in {self._seconds} s "
                "(--distributed-timeout-seconds), as other jobs hold them; `ray status` lists those."
            )
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in _nodes()}
        placed = placement_group_table(self.group)["bundles_to_node_id"]
        order = sorted(placed, key=lambda bundle: (addresses[placed[bundle]], placed[bundle]))
        return [(addresses[placed[bundle]], bundle) for bundle in order]

    def namespace(self, replica: int) -> str:
        return f"{self._name}-{replica}"

    def release(self, replica: int) -> None:
        internal_kv._internal_kv_del("", del_by_prefix=True, namespace=self.namespace(replica))
        self._holders.discard(replica)
        if not self._holders:
            remove_placement_group(self.group)


def _cpus_of_a_rank(num_ranks: int) -> int:
    """As many as the smallest machine can give each of its ranks."""
    machines = [cpus for node in _nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]
    each = min(machines, default=0) // math.ceil(num_ranks / max(len(machines), 1))
    return max(int(min(each, ray.available_resources().get("CPU", 0) // num_ranks)), 1)


def _nodes() -> list[dict[str, Any]]:
    return list(ray.nodes())  # type: ignore[no-untyped-call]


def _open_store(namespace: str) -> Any:
    from octavo.executor.ray.store import RayStore

    return RayStore(namespace)
