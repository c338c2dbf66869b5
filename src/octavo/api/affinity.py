"""VLLM_CPU_OMP_THREADS_BIND. Threads inherit their maker's processors, so binding the start binds the engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.core.processors import chosen_processors


@contextmanager
def on_chosen_processors(*, has_ranks: bool = False) -> Iterator[None]:
    """Ranks in other processes inherit all of the parts, and each takes its own."""
    if not (parts := chosen_processors()):
        yield
        return
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, set().union(*parts) if has_ranks else parts[0])
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)
