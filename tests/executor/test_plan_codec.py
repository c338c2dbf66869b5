"""Plans that travel as changes: the ranks see what the scheduler made, and little is sent or kept."""

import pickle
import random

import numpy as np
import pytest

from octavo.core.adapter import Adapter, WeightUpdate
from octavo.core.plan import Chunk, SamplingRule, StepPlan
from octavo.executor.plan_codec import PlanDecoder, PlanEncoder
from tests.engine.fake_model import SHAPES
from tests.engine.test_engine_simulation import add_random_request, random_rig


class Wire:
    def __init__(self, patience=2, max_adapters=2):
        self.encoder, self.decoder = PlanEncoder(patience, max_adapters), PlanDecoder()

    def carry(self, plan):
        """Returns the bytes that it took."""
        message = pickle.dumps(self.encoder.encode(plan))
        arrived = self.decoder.decode(pickle.loads(message))
        assert list(map(_contents, arrived.chunks)) == list(map(_contents, plan.chunks))
        return len(message)


def _contents(chunk):
    values = {name: getattr(chunk, name) for name in Chunk.__slots__}
    return values | {"adapter": chunk.adapter and (chunk.adapter.digest, list(chunk.adapter.updates))}


@pytest.mark.parametrize("shape", SHAPES)
def test_random_traffic_arrives_as_it_was_planned(shape, monkeypatch):
    preemptions = 0
    for seed in range(10):
        rng = random.Random(seed)
        rig, wire = random_rig(rng, shape, rng.choice([None, "ngram", "mtp"])), Wire(patience=rng.randint(1, 3))
        submit = rig.executor.submit
        monkeypatch.setattr(rig.executor, "submit", lambda plan, s=submit, w=wire: w.carry(plan) and s(plan))
        for _ in range(10):
            add_random_request(rng, rig)
            rig.step()
        rig.drain()
        preemptions += rig.engine.stats().num_preemptions
        for _ in range(6):
            wire.carry(StepPlan([]))
        assert wire.decoder._lists == wire.decoder._rules == wire.encoder._older == {}
    assert preemptions


def test_a_decoding_step_sends_no_history():
    wire, rule = Wire(), SamplingRule(logit_bias=dict.fromkeys(range(300), 1.0))
    sequences = [(list(range(1000, 5000)), [list(range(300, 425))]) for _ in range(16)]

    def step():
        for tokens, _ in sequences:
            tokens.append(7)
        return wire.carry(StepPlan([Chunk(t, 4000, len(t) - 1, len(t), tables, rule, True) for t, tables in sequences]))

    assert step() > 16 * 8000
    assert max(step() for _ in range(9)) < 16 * 100


def test_a_sequence_that_is_only_repeated_is_not_forgotten():
    wire, rule = Wire(patience=2), SamplingRule()
    chunks = [Chunk(list(range(1000, 5000)), 4000, 3999, 4000, [[index]], rule, True) for index in range(3)]
    wire.carry(StepPlan(chunks))
    for places in ([2, 0], *[[1, 0]] * 6):
        wire.carry(StepPlan([], places))
    assert [wire.carry(StepPlan([chunk])) > 8000 for chunk in (chunks[0], chunks[2], chunks[1])] == [False, False, True]


def test_a_repeated_sequences_new_block_reaches_the_list_that_the_rank_holds():
    wire, tokens, table = Wire(patience=1), [1, 2, 3], [7]
    plan = StepPlan([Chunk(tokens, 3, 0, 3, [table], SamplingRule(), True)])
    [held] = wire.decoder.decode(pickle.loads(pickle.dumps(wire.encoder.encode(plan)))).chunks
    wire.carry(StepPlan([], [0]))
    tokens.append(4)
    table.append(9)
    wire.carry(StepPlan([], [0], grown=[0]))
    assert (held.token_ids, held.block_tables) == ([1, 2, 3, 4], [[7, 9]])


def test_an_adapter_travels_once_for_as_long_as_it_is_among_the_last_used():
    wire, update = Wire(max_adapters=2), WeightUpdate(np.ones((4, 9000)), np.ones((9000, 4)), 1.0)
    adapters = {name: Adapter(name, name, {"module": update}) for name in "abc"}

    def is_sent(name):
        return wire.carry(StepPlan([Chunk([1], 1, 0, 1, [[0]], SamplingRule(), True, adapter=adapters[name])])) > 9000

    assert "".join(name.upper() if is_sent(name) else name for name in "aabacabb") == "AaBaCaBb"
    assert sorted(wire.decoder._adapters) == ["a", "b"]
