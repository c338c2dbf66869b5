"""The exchanges between ranks, on torch.distributed, and how a rank joins its replica's process group."""

import os
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from octavo.backends.base import Buffer, Floats
from octavo.core import host
from octavo.core.errors import StartupError
from octavo.executor.group import Seat

NO_TIMEOUT = timedelta(days=20)
"""The engine watches the clock, since it can tell which rank is silent. torch keeps milliseconds in 32 bits."""
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
"""Into one tensor. torch 2.13 warns that the older name will go."""


def choose_interface(seat: Seat, library: str) -> None:
    """A one-machine run ignores the user's."""
    variable = f"{library.upper()}_SOCKET_IFNAME"
    if seat.stays_on_loopback:
        os.environ[variable] = host.LOOPBACK_INTERFACE
    elif variable not in os.environ:
        os.environ[variable] = _interface_of(seat.address, variable)


def init_group(seat: Seat, library: str, **options: Any) -> Any:
    """Returns the store, which must live as long as the group."""
    choose_interface(seat, library)
    store = seat.open_store()
    rank = seat.rank
    dist.init_process_group(
        library, store=store, rank=rank.index, world_size=rank.parallel.num_devices, timeout=NO_TIMEOUT, **options
    )
    return store


def _interface_of(address: str, variable: str) -> str:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return str(name)
    raise StartupError(f"No network interface has {address}, Ray's address for its machine; name one in {variable}.")


SCATTER_VALUES = 1 << 16
"""Smaller sums go through inboxes. From this size on, each of more than two ranks adds up only its own slice: a second
round, but far fewer bytes."""
_INBOX_TAG = 1
_MAX_UNRECEIVED = 3


class GlooCollectives:
    """Between CPUs under Ray or the portable back end, made of Gloo's sends and receives.

    Gloo's own all-reduce adds in an order that depends on the buffer's size, and so on the batch. It also hands each
    call to a worker thread, which costs more than a decoding step's few rows take to send.
    """

    def __init__(self, seat: Seat) -> None:
        self.size = seat.rank.parallel.tensor
        self._seat = seat
        self._own = seat.rank.tensor
        self._first = seat.rank.index - self._own
        self._peers = [peer for peer in range(self.size) if peer != self._own]
        self._scratch: Floats = np.empty(0, np.float32)
        self._unreceived: deque[Any] = deque()

    def join(self) -> None:
        # Gloo's socket thread spins while the caller holds a connection's lock, so if it may preempt the caller, an
        # exchange can cost a whole time slice. It also polls a hundred times a second when idle.
        with host.unobtrusive_threads():
            self._store = init_group(self._seat, "gloo")
        self._world: Any = dist.group.WORLD
        self._inboxes = [_Inbox(self._world, self._first + peer) for peer in self._peers]
        probe = np.zeros(1, np.float32)
        if self._seat.rank.stage > 0:
            self.receive(probe)
        self.sum(probe)
        if not self._seat.rank.in_last_stage:
            self.send(probe)

    def sum(self, buffer: Buffer) -> None:
        if not self._peers:
            return
        values = np.asarray(buffer).reshape(-1)
        if len(values) < SCATTER_VALUES:
            self._add_up_few(values)
        elif self.size == 2:
            self._add_up([values] * self.size)
        else:
            slices = np.array_split(values, self.size)
            self._add_up(slices)
            self._exchange([slices[self._own]] * self.size, slices)

    def gather(self, part: Buffer, out: Buffer) -> None:
        parts = np.asarray(out).reshape(self.size, -1)
        parts[self._own] = np.asarray(part).reshape(-1)
        self._exchange([parts[self._own]] * self.size, list(parts))

    def send(self, buffer: Buffer) -> None:
        if len(self._unreceived) == _MAX_UNRECEIVED:
            self._unreceived.popleft().wait()
        copy = torch.from_numpy(np.asarray(buffer).copy())
        self._unreceived.append(self._world.send([copy], self._seat.rank.index + self.size, 0))

    def receive(self, buffer: Buffer) -> None:
        self._world.recv([torch.from_numpy(np.asarray(buffer))], self._seat.rank.index - self.size, 0).wait()

    def _add_up_few(self, values: Floats) -> None:
        outgoing = [torch.from_numpy(values)]
        sends = [self._world.send(outgoing, inbox.sender, _INBOX_TAG) for inbox in self._inboxes]
        terms = [inbox.wait(len(values)) for inbox in self._inboxes]
        for send in sends:
            send.wait()
        terms.insert(self._own, values)
        _add_in_order(terms, values)
        for inbox in self._inboxes:
            inbox.reopen()

    def _add_up(self, outgoing: Sequence[Floats]) -> None:
        """Send each peer its array. Ours becomes the sum of itself and what they send, in rank order."""
        total = outgoing[self._own]
        if len(self._scratch) < (needed := len(self._peers) * len(total)):
            self._scratch = np.empty(needed, np.float32)
        terms = list(self._scratch[:needed].reshape(len(self._peers), -1))
        terms.insert(self._own, total)
        self._exchange(outgoing, terms)
        _add_in_order(terms, total)

    def _exchange(self, outgoing: Sequence[Floats], incoming: Sequence[Floats]) -> None:
        """Each has an array for every rank of the stage, of which our own is passed over."""
        world = self._world
        first = self._first
        transfers = [world.recv([torch.from_numpy(incoming[peer])], first + peer, 0) for peer in self._peers]
        transfers += [world.send([torch.from_numpy(outgoing[peer])], first + peer, 0) for peer in self._peers]
        for transfer in transfers:
            transfer.wait()


class _Inbox:
    """A receive that is posted ahead of time. Gloo sends nothing until it has heard of one, which is a round trip."""

    def __init__(self, world: Any, sender: int) -> None:
        self.sender = sender
        self._values: Floats = np.empty(SCATTER_VALUES, np.float32)
        self._post = partial(world.recv, [torch.from_numpy(self._values)], sender, _INBOX_TAG)
        self.reopen()

    def reopen(self) -> None:
        self._receipt = self._post()

    def wait(self, count: int) -> Floats:
        self._receipt.wait()
        return self._values[:count]


@np.errstate(all="ignore")
def _add_in_order(terms: Sequence[Floats], total: Floats) -> None:
    so_far = terms[0]
    for term in terms[1:-1]:
        so_far += term
    np.add(so_far, terms[-1], out=total)


class NcclCollectives:
    """Between GPUs, on NCCL or RCCL, which torch calls by one name. Each is work in the current stream."""

    def __init__(self, seat: Seat, *, in_order: bool) -> None:
        """Unless `in_order`, more than two ranks add up in the library's order, which is faster and varies with size.

        A seat without a card runs the same calls on Gloo.
        """
        self.size = seat.rank.parallel.tensor
        self._seat = seat
        self._in_order = in_order and self.size > 2

    def join(self) -> None:
        card = self._seat.card
        rank = self._seat.rank
        device = torch.device("cpu") if card is None else torch.device("cuda", card)
        self._store = init_group(self._seat, "gloo" if card is None else "nccl")
        firsts = range(0, rank.parallel.num_devices, self.size)
        stages = [dist.new_group(list(range(first, first + self.size)), NO_TIMEOUT) for first in firsts]
        self._stage = stages[rank.stage]

        # Connections are made on first use, which must not fall inside the capture of a graph.
        probe = torch.zeros(1, device=device)
        if rank.stage > 0:
            self.receive(probe)
        self.sum(probe)
        self.gather(probe, probe.new_empty(self.size, 1))
        if not rank.in_last_stage:
            self.send(probe)
        probe.cpu()

    def sum(self, buffer: Buffer) -> None:
        if not self._in_order:
            dist.all_reduce(buffer, group=self._stage)
            return
        terms = buffer.new_empty(self.size, *buffer.shape)
        self.gather(buffer, terms)
        torch.add(terms[0], terms[1], out=buffer)
        for term in terms[2:]:
            buffer += term

    def gather(self, part: Buffer, out: Buffer) -> None:
        all_gather(out.view(-1), part.view(-1), group=self._stage)

    def send(self, buffer: Buffer) -> None:
        dist.send(buffer, self._seat.rank.index + self.size)

    def receive(self, buffer: Buffer) -> None:
        dist.recv(buffer, self._seat.rank.index - self.size)
