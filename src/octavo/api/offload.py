"""Where an event loop sends work that grows with a request, so that the request delays only others of its size.

Work is sorted by size into thread pools. The pool for the largest has one thread, which bounds the memory that such
work takes at once. The pools belong to the process, as the GIL that they compete for does.
"""

import asyncio
import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import ParamSpec, TypeVar

from octavo.core import host
from octavo.core.background import in_background

P = ParamSpec("P")
T = TypeVar("T")

INLINE_SIZE = 2048
"""Work up to this size takes about a millisecond at worst, and usually less than the trip to a thread."""
# A step takes the GIL back tens of times. Beside a busy thread, each time costs one interval: 5 ms by default.
_SWITCH_SECONDS = 0.0002

_POOLS = tuple(
    (max_size, ThreadPoolExecutor(num_threads, "octavo-offload"))
    for max_size, num_threads in ((1 << 16, 4), (1 << 20, 2), (math.inf, 1))
)


async def offload(size: int, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function whose time follows `size`, in characters or bytes of input. Small work runs in place."""
    if size <= INLINE_SIZE:
        return function(*args, **kwargs)
    pool = next(pool for max_size, pool in _POOLS if size <= max_size)
    work = [partial(function, *args, **kwargs)]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, _switching.call, lambda: work.pop()())
    finally:
        work.clear()  # A cancelled call stays in the pool's queue until its turn, but must not keep its arguments.
        if pool is _POOLS[-1][1]:  # The largest work frees hundreds of megabytes.
            with suppress(RuntimeError):  # The interpreter is shutting down.
                pool.submit(_give_memory_back)


def _give_memory_back() -> None:
    # Python's cache of attribute lookups keeps names that extensions made on the way, and each holds on to its arena.
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
    host.trim_heap()


def text_size(text: str) -> int:
    """The size of tokenising a text, which follows its bytes. This bounds them without a pass over the text."""
    return len(text) if text.isascii() else 4 * len(text)


class _QuickSwitching:
    """Shortens the interpreter's switch interval for as long as any offloaded work runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_running = 0
        self._usual_seconds = sys.getswitchinterval()

    def call(self, function: Callable[[], T]) -> T:
        with self._lock:
            if self._num_running == 0:
                self._usual_seconds = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_seconds, _SWITCH_SECONDS))
            self._num_running += 1
        try:
            return function()
        finally:
            with self._lock:
                self._num_running -= 1
                if self._num_running == 0:
                    # The interpreter keeps whole microseconds, and rounds down.
                    sys.setswitchinterval(self._usual_seconds + 1e-7)


_switching = _QuickSwitching()


async def off_loop(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """For work that may block for minutes: on a thread of its own, which a stopping server does not wait for."""
    return await asyncio.wrap_future(in_background(partial(function, *args, **kwargs)))
