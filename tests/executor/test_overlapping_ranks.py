"""Tensor ranks that are given each step before they are asked for the last one's tokens."""

import pickle
from collections import deque

import pytest

from octavo import LLM, EngineArgs
from octavo.core.parallelism import SOLE_RANK
from octavo.engine import startup
from octavo.executor.distributed import DistributedExecutor
from octavo.executor.group import Seat
from octavo.executor.worker import Worker
from octavo.runner.residence import Residence
from octavo.runner.runner import Runner
from octavo.text.grammar.pool import Lookahead
from tests.runner.test_overlapped_runner import SETTINGS, STYLES, PretendedAccelerator, answers
from tests.support.speculation import make_drafts_free


class RankInThisProcess:
    def __init__(self, args, backend):
        self.seats = [Seat(SOLE_RANK, 0, 0, 1, dict, card=0)]
        self.worker, self._replies = Worker(), deque()
        self.worker._residence, self.worker._seat = Residence(lambda: Runner(args, backend), args), self.seats[0]

    def send(self, index, order):
        if reply := self.worker.handle(order):
            assert not pickle.loads(reply).failure, pickle.loads(reply).failure.traceback
            self._replies.append(reply)

    def receive(self, seconds):
        return 0, self._replies.popleft()

    def close(self):
        self.worker._residence.close()


@pytest.fixture(scope="module")
def plain(tiny_model):
    return LLM(tiny_model("llama"), **SETTINGS)


@pytest.mark.parametrize("style", ["penalties", "logprobs", "grammar"])
def test_a_cards_rank_starts_each_pass_before_it_waits_for_the_last(tiny_model, plain, monkeypatch, style):
    args, backend = EngineArgs(str(tiny_model("llama")), **SETTINGS), PretendedAccelerator()
    group = RankInThisProcess(args, backend)
    executor = DistributedExecutor(args, group, set())
    residence = group.worker._residence
    executor.model_info, executor.device_info = residence.model_info, residence.device_info
    monkeypatch.setattr(startup, "_start_executors", lambda _: [executor])
    monkeypatch.setattr("octavo.executor.worker.collect_garbage_rarely", lambda: None)
    monkeypatch.setattr(Lookahead, "wait_briefly", lambda self: bool(self.answer.result()))
    llm = LLM(args.model, **SETTINGS)
    styles = [STYLES[style], {"max_tokens": 20, "ignore_eos": True}, STYLES[style]]
    assert answers(llm, styles) == answers(plain, styles)
    log = " ".join(backend.log)
    assert log.count("carried wait") >= 19 and "wait wait" not in log.removesuffix(" wait")


@pytest.mark.full
def test_two_tensor_ranks_with_late_masks_give_what_they_give_in_turn(tiny_model):
    styles = [STYLES["grammar"], STYLES["penalties"], STYLES["logprobs"]]
    found = []
    for overlaps in (False, True):
        llm = LLM(tiny_model("llama"), tensor_parallel_size=2, async_scheduling=overlaps, **SETTINGS)
        assert llm.llm_engine.info.overlaps_planning == overlaps
        found.append(answers(llm, styles))
        llm.llm_engine.shutdown()
    assert found[0] == found[1]


@pytest.mark.full
def test_two_tensor_ranks_that_draft_give_what_they_give_without(tiny_model, monkeypatch):
    make_drafts_free(monkeypatch)
    model, styles = tiny_model("llama"), [STYLES["grammar"], STYLES["penalties"], STYLES["logprobs"]]
    drafting = {"async_scheduling": True, "spec_model": str(model), "spec_tokens": 3}
    found = []
    for settings in ({"speculation": False}, drafting):
        llm = LLM(model, tensor_parallel_size=2, **settings, **SETTINGS)
        found.append(answers(llm, styles))
        stats = llm.llm_engine.stats()
        llm.llm_engine.shutdown()
    assert found[0] == found[1]
    assert stats.accepted_tokens > 10
