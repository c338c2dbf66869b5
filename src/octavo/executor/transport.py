"""Chooses what carries the exchanges between a replica's ranks. Only torch.distributed's transports import torch."""

from typing import Protocol

from octavo.backends.base import Collectives
from octavo.core.engine_args import EngineArgs
from octavo.executor.group import Seat


class Transport(Collectives, Protocol):
    def join(self) -> None:
        """Connect to the other ranks, and make each kind of exchange once."""


def choose_transport(args: EngineArgs, seat: Seat) -> Transport:
    if seat.shared_memory is not None:
        from octavo.backends.cpu.exchange import SharedMemoryCollectives

        return SharedMemoryCollectives(seat.shared_memory, seat.rank)
    from octavo.executor.collectives import GlooCollectives, NcclCollectives

    if seat.card is None:
        return GlooCollectives(seat)
    return NcclCollectives(seat, in_order=bool(args.batch_invariant))
