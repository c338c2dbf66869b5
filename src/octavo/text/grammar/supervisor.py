"""Starts, pauses and ends the grammar workers of worker.py, so that together they take one core and bounded memory.

- A worker that has not answered within a time slice is overdue. Overdue workers take turns, the least served first.
- Only a few workers start at a time, so a burst of costly grammars cannot outrun the checks on memory.
- An overdue worker that is ended for room makes its grammar heavy. Heavy grammars start again one at a time, and are
  then left to finish. So load can delay a grammar, but never fail it.

All of this belongs to the pool's event loop.
"""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from octavo.core import host
from octavo.text.grammar.messages import COMMAND, END, FORK, HEADER, Vocabulary, frame

SLICE_SECONDS = 0.025
_NUM_STARTING = 2
_SLIGHT_BYTES = 4 << 20
"""Ending a smaller worker frees little. On a busy machine it may be a cheap grammar, which must not count as heavy."""


@dataclass(frozen=True)
class Budget:
    compile_seconds: float = 4.0
    mask_seconds: float = 2.0
    """The most CPU time that a sequence can have in hand for its masks, and what it starts with."""
    seconds_per_token: float = 0.1
    """What each token adds to that."""
    worker_bytes: int = 256 << 20
    bytes_per_sequence: int = 64 << 20
    """What each further sequence of one grammar adds to that, up to the total."""
    total_bytes: int = 512 << 20
    """Of all workers together. Each also copies about 5 MB of the fork server's pages, which this leaves out."""
    idle_bytes: int = 128 << 20
    """Of the workers that are kept for grammars that no sequence follows."""
    idle_workers: int = 8
    slow_workers: int = 8
    """How many may take turns. Any more are ended, and start again one at a time."""


class Tenant(Protocol):
    """The grammar that a worker serves."""

    is_quick: bool
    is_heavy: bool

    @property
    def is_idle(self) -> bool:
        """Whether no request needs it."""

    @property
    def has_tasks(self) -> bool: ...

    def evict(self) -> None:
        """Give the worker up, soon."""


class ForkServer:
    """Holds the indexed vocabulary, so that a worker starts in milliseconds and shares its pages."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._numbers = itertools.count()
        self._control, theirs = socket.socketpair()
        search_path = os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "octavo.text.grammar.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": search_path, "TOKENIZERS_PARALLELISM": "false"},
                process_group=0,  # Ctrl-C is for the server alone.
            )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            pickle.dump(vocabulary, stdin)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> tuple[int, socket.socket]:
        """The new worker's number and socket."""
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self._control, [COMMAND.pack(number, FORK)], [theirs.fileno()])
        return number, ours

    def end(self, number: int) -> None:
        with suppress(OSError):
            self._control.sendall(COMMAND.pack(number, END))

    def close(self) -> None:
        """It ends its workers, and then itself."""
        with suppress(OSError):  # Closing is not enough if a fork of this process holds the socket too.
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._process.wait()


class Worker:
    def __init__(self, server: ForkServer, tenant: Tenant, permit: asyncio.Semaphore) -> None:
        self.tenant = tenant
        self._permit: asyncio.Semaphore | None = permit
        self.num_bytes = 0
        """The memory that it has taken since the fork, as of the last `measure`."""
        self.is_busy = True
        self.num_slices = 0
        """The time slices that it has had since it fell overdue."""
        self._server = server
        self._number, self._socket = server.fork()
        self._socket.setblocking(False)
        self.is_paused = False
        self._pid = 0
        self._inherited_bytes = 0

    async def wait_until_forked(self) -> None:
        self._pid = await self.receive()
        self._inherited_bytes = host.anonymous_bytes(self._pid)

    async def send(self, message: object) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, frame(message))
        except ConnectionError:
            raise EOFError from None

    async def receive(self) -> Any:
        """Raises `EOFError` if the worker has died."""
        (length,) = HEADER.unpack(await self._read(HEADER.size))
        return pickle.loads(await self._read(length))

    def measure(self) -> None:
        self.num_bytes = max(host.anonymous_bytes(self._pid) - self._inherited_bytes, 0)

    def set_paused(self, is_paused: bool) -> None:
        """The id is safe to use while the fork server lives, since that reaps a worker only after `close`."""
        if is_paused != self.is_paused and self._pid and self._server.is_alive:
            self.is_paused = is_paused
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def let_next_start(self) -> None:
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.release()

    def close(self) -> None:
        self._server.end(self._number)
        self._socket.close()
        self.let_next_start()

    async def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            try:
                size = await asyncio.get_running_loop().sock_recv_into(self._socket, rest)
            except ConnectionError:
                size = 0
            if size == 0:
                raise EOFError
            rest = rest[size:]
        return data


class Supervisor:
    def __init__(self, vocabulary: Callable[[], Vocabulary], budget: Budget) -> None:
        self._vocabulary, self._budget = vocabulary, budget
        self._server: ForkServer | None = None
        self._permits = {False: asyncio.Semaphore(_NUM_STARTING), True: asyncio.Semaphore(1)}
        """By whether the grammar is heavy."""
        self._workers: dict[Worker, None] = {}
        """The one that answered longest ago comes first."""
        self._overdue: dict[Worker, None] = {}
        self._next_slice: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def start_worker(self, tenant: Tenant) -> AsyncIterator[Worker]:
        """Call the worker's `let_next_start` once it is past whatever may be costly."""
        await (permit := self._permits[tenant.is_heavy]).acquire()
        try:
            if self._server is None or not self._server.is_alive:
                self._server = ForkServer(self._vocabulary())
            worker = Worker(self._server, tenant, permit)
        except BaseException:
            permit.release()
            raise
        self._workers[worker] = None
        try:
            try:
                await worker.wait_until_forked()
            except EOFError:
                raise RuntimeError("a process for the grammar could not be started.") from None
            yield worker
        finally:
            self._workers.pop(worker, None)
            worker.close()

    async def ask(self, worker: Worker, message: object) -> Any:
        """Raises `EOFError` if the worker dies."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(SLICE_SECONDS, self._note_overdue, worker)
        worker.is_busy = True
        try:
            await worker.send(message)
            reply = await worker.receive()
        finally:
            timer.cancel()
            worker.is_busy = False
            if worker in self._overdue:
                del self._overdue[worker]
                worker.set_paused(False)
                self._give_slice()
        if worker in self._workers:
            self._workers[worker] = self._workers.pop(worker)
        size = worker.num_bytes
        worker.measure()
        if worker.num_bytes > size:
            loop.call_soon(self.trim)
        return reply

    def trim(self) -> None:
        """End workers until the rest are within the budget: the idle, then the overdue, then those between tasks."""
        budget = self._budget
        idle = deque(worker for worker in self._workers if worker.tenant.is_idle)
        total = sum(worker.num_bytes for worker in self._workers)
        while idle and (
            total > budget.total_bytes
            or len(idle) > budget.idle_workers
            or sum(worker.num_bytes for worker in idle) > budget.idle_bytes
        ):
            total -= self._evict(idle.popleft())

        light = [worker for worker in self._overdue if not worker.tenant.is_heavy]
        slow = sorted((worker for worker in light if worker.num_slices > 1), key=lambda worker: worker.num_slices)
        surplus = slow[budget.slow_workers :]
        for worker in sorted(light, key=lambda worker: worker.num_bytes, reverse=True):
            if (total > budget.total_bytes and worker.num_bytes > _SLIGHT_BYTES) or worker in surplus:
                worker.tenant.is_heavy = True
                total -= self._evict(worker)

        # What is left of the overdue is one heavy worker, which will end soon, and is not worth another's replay.
        total -= sum(worker.num_bytes for worker in self._overdue)
        if total > budget.total_bytes:
            for worker in sorted(self._workers, key=lambda worker: worker.num_bytes, reverse=True):
                if total > budget.total_bytes and not (worker.is_busy or worker.tenant.has_tasks):
                    total -= self._evict(worker)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _evict(self, worker: Worker) -> int:
        """Returns the bytes that this frees."""
        self._workers.pop(worker, None)
        self._overdue.pop(worker, None)
        worker.tenant.evict()
        return worker.num_bytes

    def _note_overdue(self, worker: Worker) -> None:
        if worker.tenant.is_idle:  # Whoever wanted the answer has left.
            self._evict(worker)
        elif worker in self._workers:
            worker.tenant.is_quick, worker.num_slices = False, 0
            self._overdue[worker] = None
            if self._next_slice is None:
                self._give_slice()
            else:
                worker.set_paused(True)
                worker.measure()

    def _give_slice(self) -> None:
        if self._next_slice is not None:
            self._next_slice.cancel()
        self._next_slice = None
        for worker in list(self._overdue):
            if worker.tenant.is_idle:
                self._evict(worker)
            elif not worker.is_paused:
                worker.measure()
                if worker.num_slices and not worker.tenant.is_heavy:
                    worker.let_next_start()
        self.trim()
        if self._overdue:
            chosen = min(self._overdue, key=lambda worker: worker.num_slices)
            chosen.num_slices += 1
            for worker in self._overdue:
                worker.set_paused(worker is not chosen)
            self._next_slice = asyncio.get_running_loop().call_later(SLICE_SECONDS, self._give_slice)
