"""Starts ranks on this machine. They are fresh interpreters, so a user's script needs no `__main__` guard."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

from octavo.core import host
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.executor.group import RankLostError, Seat
from octavo.executor.local.rank import frame, read_frame

_EXIT_SECONDS = 5.0
_RANK = "octavo.executor.local.rank"


def start_local_groups(args: EngineArgs, *, on_cards: bool, shares_memory: bool = False) -> list["LocalGroup"]:
    groups: list[LocalGroup] = []
    try:
        for replica in range(args.data_parallel_size):
            groups.append(LocalGroup())
            host_group = groups[0] if args.parallelism.replicas > 1 else groups[-1]
            groups[-1].start(args, replica, on_cards, shares_memory, host_group.meeting_place)
    except OSError as error:
        for group in groups:
            group.close()
        raise StartupError(f"The system refused to start {args.num_ranks} ranks ({error}); use fewer.") from None
    return groups


class LocalGroup:
    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[socket.socket] = []
        self._unsent: list[deque[memoryview]] = []
        self._selector = selectors.DefaultSelector()
        self._resources = contextlib.ExitStack()

    @cached_property
    def meeting_place(self) -> tuple[int, str]:
        """Ranks meet in a file, which takes no port. It is their shared memory, or else torch's store."""
        return self._resources.enter_context(host.file_for_children("octavo-ranks"))

    def start(
        self, args: EngineArgs, replica: int, on_cards: bool, shares_memory: bool, meeting_place: tuple[int, str]
    ) -> None:
        descriptor, path = meeting_place
        store = partial(_open_store, path)
        memory = descriptor if shares_memory else None
        for rank in args.parallelism.ranks(replica):
            place = replica * args.parallelism.num_devices + rank.index
            card = place if on_cards else None
            self.seats.append(Seat(rank, replica, place, args.num_ranks, store, card=card, shared_memory=memory))
            ours, theirs = socket.socketpair()
            ours.setblocking(True)
            theirs.setblocking(True)
            self._connections.append(self._resources.enter_context(ours))
            self._unsent.append(deque())
            self._selector.register(ours, selectors.EVENT_READ, rank.index)
            with theirs:
                descriptors = [theirs.fileno(), descriptor]
                self._processes.append(spawn(descriptors, shows_progress=replica == 0 and rank.reports))

    def send(self, index: int, order: bytes) -> None:
        self._unsent[index].append(memoryview(frame(order)))
        self._flush(index)

    def receive(self, seconds: float) -> tuple[int, bytes] | None:
        deadline = time.monotonic() + seconds
        while ready := self._selector.select(deadline - time.monotonic()):
            for key, events in ready:
                if events & selectors.EVENT_READ:
                    try:
                        return key.data, read_frame(self._connections[key.data])
                    except EOFError:
                        raise RankLostError(key.data, describe_end(self._processes[key.data])) from None
                self._flush(key.data)
        return None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            end_process(process)
        self._selector.close()
        self._resources.close()

    def _flush(self, index: int) -> None:
        """Waiting for a rank to read could deadlock, as it may be waiting for us to read its last result."""
        connection = self._connections[index]
        unsent = self._unsent[index]
        connection.setblocking(False)  # macOS ignores MSG_DONTWAIT on a send.
        try:
            while unsent:
                unsent[0] = unsent[0][connection.send(unsent[0]) :]
                if not unsent[0]:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will say how it ended.
            unsent.clear()
        connection.setblocking(True)
        self._selector.modify(connection, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(unsent), index)


def spawn(descriptors: Sequence[int], *, shows_progress: bool, program: str = _RANK) -> "subprocess.Popen[bytes]":
    """Linux ends the child with the thread that started it, so that thread lives as long as the child does."""
    command = [sys.executable, "-P", "-m", program, str(descriptors[0]), str(os.getpid())]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    if not shows_progress:
        env |= {"TERM": "dumb", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        try:
            # Its own process group keeps Ctrl-C from it, so that the server can finish its open requests.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, pass_fds=descriptors, process_group=0)
        except OSError as error:
            started.set_exception(error)
        else:
            started.set_result(process)
            process.wait()

    threading.Thread(target=keep, name="octavo-rank", daemon=True).start()
    return started.result()


def end_process(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    assert process.stdin is not None
    process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # A wedged driver can hold even a killed process.
        process.wait(_EXIT_SECONDS)


def describe_end(process: "subprocess.Popen[bytes]") -> str:
    try:
        status = process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return "has closed its connection"
    if status >= 0:
        return f"exited with status {status}"
    name = next((one.name for one in signal.Signals if one == -status), f"signal {-status}")
    return f"was killed by {name}" + ", either on purpose or for lack of memory" * (name == "SIGKILL")


def _open_store(path: str) -> Any:
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    return FileStore(path, -1)
