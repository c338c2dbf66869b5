"""The engine's end of an executor, over scripted ranks: whom it waits for, and whom it blames."""

import logging
import pickle
from collections import deque

import pytest

from octavo import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.parallelism import Parallelism
from octavo.executor import distributed
from octavo.executor.group import RankLostError, Seat
from octavo.executor.local import group as local_group
from octavo.executor.worker import Failure, Reply


class TwoRanks:
    """`answer` maps a rank and an order's name to a `Reply`, a `RankLostError` or None."""

    def __init__(self, answer):
        self.seats = [Seat(rank, 0, rank.index, 2, dict) for rank in Parallelism(2).ranks()]
        self.answer, self.events = answer, deque()

    def send(self, index, order):
        if event := self.answer(index, pickle.loads(order)[0]):
            self.events.append((index, event))

    def receive(self, seconds):
        if not self.events:
            return None
        index, event = self.events.popleft()
        if isinstance(event, RankLostError):
            raise event
        return index, pickle.dumps(event)


def executor_of(group):
    return distributed.DistributedExecutor(EngineArgs("unused", tensor_parallel_size=2), group, set())


def test_a_rank_that_died_owing_no_answer_is_blamed_rather_than_the_peer_that_noticed():
    script = {
        (0, "load"): Reply(7),
        (1, "load"): Reply(failure=Failure("RuntimeError: Connection closed by peer", "", None)),
        (0, "check"): RankLostError(0, "has ended"),
    }
    with pytest.raises(StartupError, match=r"^The process of rank 0 has ended\.$"):
        executor_of(TwoRanks(lambda *order: script.get(order))).load(None)


def test_a_long_load_names_the_rank_that_is_behind_and_goes_on(monkeypatch):
    group, lines = TwoRanks(lambda index, _: Reply(7) if index == 0 else None), []

    class Reader(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())
            if "rank 0" not in lines[-1]:
                group.events.append((1, Reply(9)))

    logger = logging.Logger("reader")
    logger.addHandler(Reader())
    monkeypatch.setattr(distributed, "logger", logger)
    monkeypatch.setattr(distributed, "_REMINDER_SECONDS", 0.01)
    assert executor_of(group).load(None) == 9
    assert lines[-1] == "Still waiting for rank 1 to load."


def test_the_terminal_goes_to_the_one_rank_that_draws_a_progress_bar(monkeypatch):
    shown = []
    monkeypatch.setattr(local_group, "spawn", lambda _, shows_progress: shown.append(shows_progress))
    args = EngineArgs("unused", pipeline_parallel_size=2, data_parallel_size=2)
    for group in local_group.start_local_groups(args, on_cards=False):
        group._processes.clear()
        group.close()
    assert shown == [False, True, False, False]
