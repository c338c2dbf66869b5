"""The contract between an executor and whatever starts its ranks and carries its orders to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from octavo.core.parallelism import Rank

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Seat:
    """Where one rank runs."""

    rank: Rank
    replica: int
    place: int
    """Its number among the ranks on its machine, those of other replicas included."""
    num_neighbours: int
    """The ranks on its machine, itself included."""
    open_store: Callable[[], Any]
    """Gives the `torch.distributed.Store` through which its replica's ranks, or replicas that share experts, meet."""
    address: str = LOOPBACK
    """Where the other ranks reach it."""
    stays_on_loopback: bool = True
    """Whether all the ranks that it exchanges with are on its machine."""
    card: int | None = None
    """Among the GPUs that its process sees."""
    max_threads: int | None = None
    shared_memory: int | None = None
    """The descriptor of a file that its replica's ranks all map. They exchange through that, and need no store."""


class RankLostError(Exception):
    """A rank's process has ended. `how` completes a sentence that begins with the rank's name."""

    def __init__(self, index: int, how: str) -> None:
        super().__init__(index, how)
        self.index = index
        self.how = how


class RankGroup(Protocol):
    """The ranks of one replica, each a `Worker` that takes its orders in turn. None outlives this process."""

    @property
    def seats(self) -> Sequence[Seat]: ...

    def send(self, index: int, order: bytes) -> None:
        """Never waits. Some of the order may leave only during `receive`."""

    def receive(self, seconds: float) -> tuple[int, bytes] | None:
        """Some rank's index and its next reply, or None if there is none in time. Raises `RankLostError`."""

    def close(self) -> None:
        """End the ranks, whatever they are doing."""
