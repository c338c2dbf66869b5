"""Both ends of a transfer of weights from a trainer, over Gloo.

The trainer serves a store, in which each server enters how many ranks it stands for, and makes a group of two with
each. So neither touches its process's default group, and a server receives a tensor once, however it is split.
A tensor travels as its length and then its bytes: Gloo ends a process that is sent more than it expects.
"""

import socket
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.api.tensor_spool import host_bytes
from octavo.core.background import in_background

dist: Any = torch.distributed  # It declares few of its names.

_TRAINER_PATIENCE = timedelta(minutes=5)


class Sender:
    """What vLLM's `trainer_init` returns, as far as trainers use it."""

    device = torch.device("cpu")

    def __init__(self, address: str, port: int, world_size: int, invite: Callable[[], object] = lambda: None) -> None:
        """`invite` asks the servers to join. It runs once the port is ours, and its failure ends the wait for them."""
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family).detach()
        self.group = SimpleNamespace(
            store=dist.TCPStore(
                address, port, None, True, _TRAINER_PATIENCE, wait_for_workers=False, master_listen_fd=listener
            )
        )
        self._pairs = []
        invitation = in_background(invite)
        try:
            rank = 1
            while rank < world_size:
                num_ranks = self._await_server(rank, invitation)
                self._pairs.append(_pair(self.group.store, rank, address, _TRAINER_PATIENCE, is_trainer=True))
                rank += num_ranks
            invitation.result()
        except BaseException:
            self.destroy()  # Frees the port for another try.
            raise

    def _await_server(self, rank: int, invitation: Future[object]) -> int:
        """Returns how many ranks it stands for."""
        deadline = time.monotonic() + _TRAINER_PATIENCE.total_seconds()
        while not self.group.store.check([f"ranks/{rank}"]):
            if invitation.done():
                invitation.result()
            if time.monotonic() > deadline:
                raise RuntimeError(f"No server joined as rank {rank} within {_TRAINER_PATIENCE}.")
            time.sleep(0.01)
        return int(self.group.store.get(f"ranks/{rank}"))

    def broadcast(self, tensor: torch.Tensor, src: int = 0, stream: object = None) -> None:
        data = host_bytes(tensor)
        for part in (torch.tensor([len(data)]), data):
            for sending in [pair.send([part], 1, 0) for pair in self._pairs]:
                sending.wait()

    @property
    def is_destroyed(self) -> bool:
        return not self._pairs

    def destroy(self) -> None:
        self._pairs = []
        self.group.store = None


class Receiver:
    """torch raises `RuntimeError` for a trainer that is silent or gone."""

    def __init__(self, address: str, port: int, first_rank: int, num_ranks: int, seconds: float) -> None:
        patience = timedelta(seconds=seconds)
        own_address = _address_towards(address, port)
        store = dist.TCPStore(address, port, None, False, patience, wait_for_workers=False)
        store.set(f"ranks/{first_rank}", str(num_ranks))
        self._pair = _pair(store, first_rank, own_address, patience, is_trainer=False)

    def receive(self, num_bytes: int) -> NDArray[np.uint8]:
        length = torch.zeros(1, dtype=torch.int64)
        self._pair.recv([length], 0, 0).wait()
        if length.item() != num_bytes:
            raise RuntimeError(f"it sent {length.item()} bytes, having announced {num_bytes}")
        data = torch.empty(num_bytes, dtype=torch.uint8)
        self._pair.recv([data], 0, 0).wait()
        return data.numpy()

    def hang_up(self) -> None:
        """Gloo closes its sockets when the group is freed, and an error's traceback may keep this object alive."""
        self._pair = None


def trainer_init(init_info: Any, rank: int = 0) -> Sender:
    """Wait for the servers, which are meanwhile asked to `init_weight_transfer_engine`."""
    if rank != 0:
        raise ValueError(f"Only the trainer's rank 0 can send weights, not its rank {rank}.")
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    return Sender(info["master_address"], info["master_port"], info["world_size"])


def packed_nccl_broadcast_producer(
    iterator: Iterable[Any],
    group: Sender,
    src: int,
    post_iter_func: Callable[[Any], torch.Tensor],
    buffer_size_bytes: int | None = None,
    num_buffers: int | None = None,
) -> None:
    """Send each tensor, while the servers are asked to `update_weights`. Packing them would only add a copy."""
    for item in iterator:
        group.broadcast(post_iter_func(item), src)


def _pair(store: Any, first_rank: int, own_address: str, patience: timedelta, *, is_trainer: bool) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=own_address)]
    options._timeout = patience
    return gloo(dist.PrefixStore(f"pair/{first_rank}", store), 0 if is_trainer else 1, 2, options)


def _address_towards(address: str, port: int) -> str:
    """This machine's own, on the route to the trainer. Connecting a datagram socket sends nothing."""
    family, kind, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])
