"""The clock's view of the engine, which reads none itself. The engine's thread writes here; any thread may read."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from octavo.core.sequence import SequenceUpdate

TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
STEP_TOKENS = (1, *(2**power for power in range(3, 15)))


class Tally:
    """A histogram with one writer, which spares each token the locks of a Prometheus one."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class StepLog:
    def __init__(self) -> None:
        self.step_tokens = Tally(STEP_TOKENS)
        self.token_seconds = Tally(TOKEN_SECONDS)
        self.last_token_times: dict[int, float] = {}
        """For each sequence that is past its prompt."""
        self._step_start: float | None = None

    @property
    def step_seconds(self) -> float:
        """How long the step in progress has taken; 0 between steps."""
        start = self._step_start
        return 0.0 if start is None else time.monotonic() - start

    def begin_step(self) -> None:
        """A step that has not ended keeps its start."""
        self._step_start = self._step_start or time.monotonic()

    def cancel_step(self) -> None:
        self._step_start = None

    def end_step(self, num_tokens: int, updates: Iterable[SequenceUpdate]) -> None:
        now, times, self._step_start = time.monotonic(), self.last_token_times, None
        if num_tokens:
            self.step_tokens.add(num_tokens)
        for update in updates:
            if (before := times.pop(update.sequence_id, None)) is not None:
                self.token_seconds.add(now - before)
            if update.finish_reason is None:
                times[update.sequence_id] = now

    def forget(self, sequence_id: int) -> None:
        self.last_token_times.pop(sequence_id, None)
