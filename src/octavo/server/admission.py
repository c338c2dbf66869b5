"""The bounds on the work that the server takes on, which are also those on its memory."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from octavo.core import environment
from octavo.core.errors import ValidationError
from octavo.server.errors import unavailable

MAX_JOB_TOKENS = 16 << 20


def check_size(num_sequences: int, num_tokens: int = 0) -> None:
    """Refuse a job that is too large however short the queue."""
    if num_sequences > (limit := environment.count("VLLM_MAX_N_SEQUENCES")):
        raise ValidationError(f"n times the number of prompts must be at most {limit}.", "n")
    if num_tokens > MAX_JOB_TOKENS:
        raise ValidationError(f"n times the prompts' tokens must be at most {MAX_JOB_TOKENS}.", "n")


class Queue:
    """Counts the open jobs, be they waiting or running. An empty queue takes any job, so a retry can always succeed."""

    def __init__(self, max_sequences: int, max_tokens: int, count_prefilled_tokens: Callable[[], int]) -> None:
        self._max_sequences, self._max_tokens = max_sequences, max_tokens
        self._count_prefilled_tokens = count_prefilled_tokens
        self.num_jobs = self._num_sequences = self._num_tokens = 0
        self.busy, self.empty = asyncio.Event(), asyncio.Event()
        self.empty.set()

    def check_room(self, num_sequences: int, num_tokens: int = 0) -> None:
        if self.num_jobs == 0:
            return
        if self._num_sequences + num_sequences > self._max_sequences:
            raise unavailable(f"The queue is full (--max-num-queued-reqs is {self._max_sequences}); try again later.")
        excess = self._num_tokens + num_tokens - self._max_tokens
        if excess > 0 and excess > self._count_prefilled_tokens():
            raise unavailable(f"The queue is full (--max-num-queued-tokens is {self._max_tokens}); try again later.")

    @contextmanager
    def holding(self, num_sequences: int, num_tokens: int) -> Iterator[None]:
        self.check_room(num_sequences, num_tokens)
        self._add(1, num_sequences, num_tokens)
        try:
            yield
        finally:
            self._add(-1, -num_sequences, -num_tokens)

    def _add(self, num_jobs: int, num_sequences: int, num_tokens: int) -> None:
        self.num_jobs += num_jobs
        self._num_sequences += num_sequences
        self._num_tokens += num_tokens
        true, false = (self.busy, self.empty) if self.num_jobs else (self.empty, self.busy)
        true.set()
        false.clear()
