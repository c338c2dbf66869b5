"""Memory for weights, cache and activations. All of it is reserved first and becomes resident only when written."""

import mmap
from collections import defaultdict
from collections.abc import Callable
from ctypes import addressof, c_int32
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Floats, HostTensor
from octavo.backends.cpu import abi
from octavo.core import host

Bytes: TypeAlias = NDArray[np.uint8]
Estimate: TypeAlias = Callable[[], Floats]
"""Works out the typical magnitude of each column: see magnitudes.py."""

HUGE_PAGE_BYTES = 2 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def reserve(size: int) -> Bytes:
    """Zeroed, page-aligned memory. Large regions ask for huge pages, which spare the TLB when they are streamed."""
    alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else 1
    try:
        region = host.reserve_pages(size + alignment, huge=alignment > 1)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Could not reserve {size} bytes.") from error
    data = np.frombuffer(region, np.uint8)
    start = -data.ctypes.data % alignment
    return data[start : start + size]


class Arena:
    """Lays weights end to end, so that small ones share huge pages and a step reads memory in one sweep."""

    def __init__(self, region_bytes: int) -> None:
        self._region_bytes = region_bytes
        self.used_bytes = 0
        self._rest: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        padded = round_up(size, 64)
        if padded > len(self._rest):
            self._rest = reserve(max(padded, self._region_bytes))
        taken = self._rest[:size]
        self._rest = self._rest[padded:]
        self.used_bytes += padded
        return taken

    def keep(self, values: HostTensor) -> Floats:
        vector = self.take(4 * len(values)).view(np.float32)
        vector[:] = values
        return vector


class Activations:
    """Rows of float32. `count` says how many are in use, and a recorded step changes it between replays."""

    __slots__ = ("capacity", "count", "data", "magnitudes", "native", "owner")

    def __init__(self, data: Floats, width: int, count: c_int32, owner: object) -> None:
        self.data = data
        self.capacity, stride = data.shape
        self.count = count
        self.owner = owner
        self.magnitudes: Estimate | None = None
        self.native = abi.Rows(abi.address(data), addressof(count), width, stride)

    @property
    def width(self) -> int:
        return int(self.native.width)

    @property
    def values(self) -> Floats:
        return self.data[: self.count.value, : self.width]

    def borrow(self) -> "Activations":
        """The same rows, without keeping their buffer from being handed out again."""
        return Activations(self.data, self.width, self.count, None)

    def slice(self, start: int, stop: int) -> "Activations":
        data = self.data[: self.count.value][start:stop]
        return Activations(data, self.width, c_int32(len(data)), self.owner)


class Buffers:
    """Hands out activations, and takes a buffer back when the last reference to its rows is gone.

    A step thus keeps reusing a few buffers, which stay in the CPU's cache and cost no page faults.
    """

    def __init__(self, *, recording: bool = False) -> None:
        """A recording points at every buffer that it was ever given, so none may be freed.

        Elsewhere the number of rows keeps changing. Buffers are then kept by width and replaced when outgrown, since
        a set for every size would more than double the memory of a large vocabulary's logits.
        """
        self._recording = recording
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def take(self, capacity: int, width: int, count: c_int32) -> Activations:
        stride = round_up(width, abi.PANEL)
        size = 4 * capacity * stride
        size_class = max(size - 1, mmap.PAGESIZE - 1).bit_length()
        free = self._free[size_class if self._recording else stride]
        buffer = free.pop() if free else None
        if buffer is None or len(buffer) < size:
            buffer = reserve(1 << size_class)
        return Activations(buffer[:size].view(np.float32).reshape(capacity, stride), width, count, _Lease(buffer, free))


class _Lease:
    __slots__ = ("_buffer", "_free")

    def __init__(self, buffer: Bytes, free: list[Bytes]) -> None:
        self._buffer = buffer
        self._free = free

    def __del__(self) -> None:
        self._free.append(self._buffer)
