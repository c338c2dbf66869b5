"""Keeps replicas that share their experts in step, though each has its own scheduler and may be idle.

Passes run in numbered rounds. A replica that has a pass tells all others its number and rows. Each answers with a
pass of its own, or as idle. The highest number runs, so MTP layers go first and the replicas fall into phase. Those
with another pass stand in, and bid again. Timing decides who shares a round, and never a result.

An idle replica's own thread is waiting for orders, so another one stands in for it. They take turns under one lock.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

GRACE_SECONDS = 0.005
"""How long the others wait for a replica that has just run a pass, since its engine is planning the next one."""


class Bid(NamedTuple):
    round: int
    pass_number: int
    num_rows: int
    can_replay: bool


_IDLE = -1


class Lockstep:
    def __init__(self, size: int, tell: Callable[[Bid], None], listen: Callable[[], Bid]) -> None:
        """`tell` sends to all other replicas, and `listen` waits for the next bid of any."""
        self.size = size
        self.most_rows: int | None = None
        self.replays = False
        self._tell = tell
        self._listen = listen
        self._answer: Callable[[int], None] | None = None
        self._turn = threading.Lock()
        self._news = threading.Condition()
        self._bids: defaultdict[int, list[Bid]] = defaultdict(list)
        self._round = 0
        self._ran_last_round = False
        self._free_since = 0.0
        self._failure: Exception | None = None

    def start(self) -> None:
        for work in (self._collect_bids, self._stand_in):
            threading.Thread(target=self._guarded, args=(work,), name=f"octavo{work.__name__}", daemon=True).start()

    def stand_in_with(self, answer: Callable[[int], None]) -> None:
        self._answer = answer

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For all that the replica's own thread does. It raises what has stopped one of the other threads."""
        with self._turn:
            self._check()
            try:
                yield
            finally:
                self._free_since = time.monotonic()

    @contextmanager
    def round(self, number: int, num_rows: int, *, can_replay: bool = False) -> Iterator[None]:
        while (chosen := self._agree(number, num_rows, can_replay=can_replay)) != number:
            self._serve(chosen)
        self._ran_last_round = True
        try:
            yield
        finally:
            self.most_rows = None

    def _agree(self, number: int, num_rows: int, *, can_replay: bool = False) -> int:
        """Begins a round, and returns the number of its pass."""
        own = Bid(self._round, number, num_rows, can_replay)
        self._tell(own)
        with self._news:
            self._news.wait_for(lambda: self._failure or len(self._bids[own.round]) == self.size - 1)
            self._check()
            bids = [own, *self._bids.pop(own.round)]
            _, chosen, self.most_rows, _ = max(bids)
            self.replays = all(bid.can_replay for bid in bids if bid.pass_number == chosen)
            self._round += 1
        return chosen

    def _serve(self, number: int) -> None:
        assert self._answer is not None, "no replica steps until all have loaded"
        self._answer(number)
        self.most_rows = None

    def _collect_bids(self) -> None:
        while True:
            bid = self._listen()
            with self._news:
                self._bids[bid.round].append(bid)
                self._news.notify_all()

    def _stand_in(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._bids.get(self._round))
                awaited = self._round
            with self._turn:
                if self._round != awaited:
                    continue
                patience = self._free_since + GRACE_SECONDS - time.monotonic()
                if self._answer is not None and not (self._ran_last_round and patience > 0):
                    self._ran_last_round = False
                    self._serve(self._agree(_IDLE, 0))
                    continue
            time.sleep(patience if patience > 0 else GRACE_SECONDS)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            with self._news:
                self._failure = self._failure or error
                self._news.notify_all()

    def _check(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"the exchange with the other replicas has failed ({self._failure})") from self._failure
