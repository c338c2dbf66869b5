"""`Collectives` for the ranks of one machine, in shared memory. A recorded step holds them as native calls."""

import mmap
import os
from ctypes import addressof, c_int32

import numpy as np

from octavo.backends.base import Buffer
from octavo.backends.cpu import abi, build
from octavo.backends.cpu.library import Library
from octavo.core.parallelism import Rank

_ABSENT = abi.Rows()


class SharedMemoryCollectives:
    def __init__(self, descriptor: int, rank: Rank) -> None:
        """`descriptor` is an empty file that all ranks of the replica have open."""
        self.size = rank.parallel.tensor
        self._rank = rank
        size_bytes = rank.parallel.num_devices * abi.MAILBOX_BYTES
        os.ftruncate(descriptor, size_bytes)  # Every rank sets the same size, so their order does not matter.
        first_of_stage = rank.index - rank.tensor
        self._mailboxes = np.frombuffer(mmap.mmap(descriptor, size_bytes), np.uint8)[
            first_of_stage * abi.MAILBOX_BYTES :
        ]
        self._library = Library(build.BASELINE, 1)
        """For host buffers, outside any step."""

    def arguments(self, x: abi.Rows = _ABSENT, out: abi.Rows = _ABSENT) -> abi.ExchangeArguments:
        """For the ops of kernels/exchange.c."""
        return abi.ExchangeArguments(x, out, abi.address(self._mailboxes), self._rank.tensor, self.size)

    def join(self) -> None:
        probe = np.zeros(1, np.float32)
        if self._rank.stage > 0:
            self.receive(probe)
        self.sum(probe)
        if not self._rank.in_last_stage:
            self.send(probe)

    def sum(self, buffer: Buffer) -> None:
        if self.size > 1:
            self._call("sum_ranks", buffer, buffer)

    def gather(self, part: Buffer, out: Buffer) -> None:
        self._call("gather_ranks", part, out)

    def send(self, buffer: Buffer) -> None:
        self._call("send_to_stage", buffer, buffer)

    def receive(self, buffer: Buffer) -> None:
        self._call("receive_from_stage", buffer, buffer)

    def _call(self, name: str, *buffers: Buffer) -> None:
        """Each buffer goes as a single row."""
        arrays, one = [np.asarray(buffer) for buffer in buffers], c_int32(1)
        assert all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays)
        rows = [abi.Rows(abi.address(array), addressof(one), array.size, 0) for array in arrays]
        self._library.call(name, self.arguments(*rows))
