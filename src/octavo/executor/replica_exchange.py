"""`ExpertExchange` on torch.distributed: rows go by NCCL or Gloo, and the bids for rounds always by Gloo."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from octavo.backends.base import Buffer
from octavo.core import host
from octavo.executor.collectives import NO_TIMEOUT, all_gather, choose_interface
from octavo.executor.group import Seat
from octavo.executor.lockstep import Bid, Lockstep


class ReplicaExchange(Lockstep):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat.rank.parallel.replicas, self._send_bid, self._receive_bid)
        self._seat = seat

    def join(self) -> None:
        """Connect to the other replicas, and make each kind of exchange once."""
        seat = self._seat
        library = "gloo" if seat.card is None else "nccl"
        for one in {"gloo", library}:
            choose_interface(seat, one)
        self._store = seat.open_store()
        with host.unobtrusive_threads():
            dist.init_process_group(
                "gloo", store=self._store, timeout=NO_TIMEOUT, rank=seat.replica, world_size=self.size
            )
        self._bidding: Any = dist.group.WORLD
        self._rows = dist.new_group(timeout=NO_TIMEOUT, backend=library)

        # Connections are made on first use, which must not fall inside the capture of a graph.
        probe = torch.zeros(self.size, device="cpu" if seat.card is None else f"cuda:{seat.card}")
        if seat.card is not None:
            self.gather(probe.new_zeros(1), probe)
        self.all_to_all(torch.zeros_like(probe), probe, [1] * self.size, [1] * self.size)
        probe.cpu()
        self.start()

    def gather(self, part: Buffer, out: Buffer) -> None:
        all_gather(out.view(-1), part.view(-1), group=self._rows)

    def all_to_all(self, rows: Buffer, out: Buffer, counts: Sequence[int], out_counts: Sequence[int]) -> None:
        dist.all_to_all_single(torch.as_tensor(out), torch.as_tensor(rows), list(out_counts), list(counts), self._rows)

    def _send_bid(self, bid: Bid) -> None:
        message = [torch.tensor(bid)]
        for send in [self._bidding.send(message, peer, 0) for peer in range(self.size) if peer != self._seat.replica]:
            send.wait()

    def _receive_bid(self) -> Bid:
        message = torch.empty(len(Bid._fields), dtype=torch.int64)
        self._bidding.recv_anysource([message], 0).wait()
        round_number, pass_number, num_rows, can_replay = message.tolist()
        return Bid(round_number, pass_number, num_rows, bool(can_replay))
