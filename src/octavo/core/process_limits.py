"""The kernel's limits, for the helper processes in which a client's input is worked on."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def reset_signals() -> None:
    """For a helper's start, as it inherits what its parent ignores or blocks."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # A service manager sends this to every process, and the server needs its helpers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def set_limit(kind: int, limit: int) -> None:
    with suppress(ValueError, OSError):  # A lower limit is in force, or the system has none of this kind.
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """SIGPROF has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
