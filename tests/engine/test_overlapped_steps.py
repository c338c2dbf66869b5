"""The loop that plans a step before the last one's tokens are known, in the scheduler's simulation."""

import copy
import random
from dataclasses import replace

import pytest

from octavo.core.plan import SamplingRule, StepPlan
from octavo.executor.plan_codec import compact
from tests.engine.fake_model import HYBRID_SHAPES, SHAPES
from tests.engine.rig import Rig
from tests.engine.test_engine_simulation import NUM_REQUESTS, add_random_request, check_ending, random_rig


class Relay:
    """Has the fake model see each plan as it was when submitted, and take awaited tokens from its own last result."""

    def __init__(self, executor):
        self.num_awaited = self.num_repeated = self.num_settled = self.num_void = 0
        self._last, self._supplied, self._chunks, self._tables, self._first_chunk = None, set(), [], [], 0
        self._executor, self._submit, self._collect = executor, executor.submit, executor.collect
        executor.submit, executor.collect, executor.supply_masks = self.submit, self.collect, self.supply_masks

    def submit(self, plan):
        assert all(min(chunk.token_ids) >= 0 for chunk in plan.chunks)
        chunks = [*map(self._repeat, plan.repeated), *plan.chunks]
        self._tables = [self._tables[place] for place in plan.repeated] + [one.block_tables for one in plan.chunks]
        for index in plan.grown:
            chunks[index].block_tables = self._tables[index]
        self._chunks = [replace(chunk, block_tables=list(map(list, chunk.block_tables))) for chunk in chunks]
        self._first_chunk = first = len(plan.repeated)
        self.num_repeated += first
        chunks = [replace(chunk, token_ids=[*chunk.token_ids, *chunk.last_tokens]) for chunk in self._chunks]
        assert all(len(chunk.token_ids) == chunk.end for chunk in chunks if chunk.last_tokens)
        self.num_settled += sum(bool(chunk.last_tokens) for chunk in chunks)
        self._submit(StepPlan(chunks, late_masks=[first + index for index in plan.late_masks]))

    def _repeat(self, place):
        """With the blocks that it had when it last came as a chunk, or was said to have grown."""
        last = self._chunks[place]
        assert last.rule.is_plain and last.state_route is None and not last.drafts
        return replace(last, start=last.end, end=last.end + 1, scored=range(0), awaited=place)

    def supply_masks(self, masks):
        self._supplied = {self._first_chunk + index for index in masks}
        for index, mask in masks.items():
            self._executor.plans[-1][0].chunks[self._first_chunk + index].mask = mask

    def collect(self):
        plan = self._executor.plans[0][0]
        for chunk in plan.chunks:
            if chunk.awaited is not None:
                assert len(chunk.token_ids) == chunk.end - 1
                chunk.token_ids.append(self._last.chunks[chunk.awaited].token_id)
                self.num_awaited += 1
        self._last = self._collect()
        for place, chunk in enumerate(plan.chunks):
            if place in plan.late_masks and place not in self._supplied:
                self._executor._erase(chunk, chunk.end - 1)
                self._last.chunks[place].token_id = -1
                self.num_void += 1
            elif chunk.mask is not None:
                assert chunk.mask == bytes(chunk.token_ids[chunk.num_prompt_tokens : chunk.end])
                assert len(chunk.draft_masks) == len(chunk.drafts)
        return compact(self._last)


class EchoGuide:
    """Its mask spells the output so far, and comes late by chance."""

    def __init__(self, rng):
        self._rng, self.mask = rng, b""

    def look_ahead(self, token_ids):
        return self

    def advance(self, token_id):
        self.mask += bytes([token_id])
        return False

    def fork(self):
        return copy.copy(self)

    def wait_briefly(self):
        return self._rng.random() < 0.8

    def is_done(self):
        return self._rng.random() < 0.5

    def when_done(self, callback):
        pass


def simulate(shape, seed, method, *, guided=False):
    rng = random.Random(f"overlap {shape} {seed}")
    rig, aborted = random_rig(rng, shape, method, async_scheduling=True), set()
    relay, arrival_rate = Relay(rig.executor), rng.choice([0.1, 0.5, 0.9])
    if guided:
        add = rig.add
        rig.add = lambda *given, **more: add(*given, make_guide=rng.choice([None, lambda: EchoGuide(rng)]), **more)
    for _ in range(20_000):
        while len(rig.requests) < NUM_REQUESTS and rng.random() < arrival_rate:
            add_random_request(rng, rig)
        if rng.random() < 0.01:
            rig.engine.reset_prefix_cache(recompute_running=rng.random() < 0.5)
        if (
            rig.requests
            and rng.random() < 0.03
            and (victim := rng.randrange(len(rig.requests))) not in rig.finish_order
        ):
            rig.engine.abort(victim)
            aborted.add(victim)
        assert aborted.isdisjoint(rig.step())
        rig.audit()
        if len(rig.requests) >= NUM_REQUESTS and not rig.engine.has_work:
            check_ending(rig, aborted)
            return rig.engine.stats(), relay
    raise AssertionError("some sequence starved")


@pytest.mark.parametrize("shape", [*SHAPES, *HYBRID_SHAPES])
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 100), marks=pytest.mark.full)], ids=str)
def test_every_sequence_gets_its_solo_output(shape, seeds):
    runs = [simulate(shape, seed, None) for seed in seeds]
    assert sum(relay.num_awaited for _, relay in runs) > sum(stats.generated_tokens for stats, _ in runs) / 2
    assert any(relay.num_repeated for _, relay in runs) == (shape in SHAPES)
    assert any(stats.num_preemptions for stats, _ in runs) and any(stats.cached_prompt_tokens for stats, _ in runs)


@pytest.mark.parametrize("shape", [*SHAPES, *HYBRID_SHAPES])
def test_grammars_overlap_and_a_token_drawn_without_its_mask_is_dropped(shape):
    runs = [simulate(shape, seed, None, guided=True) for seed in range(8)]
    assert sum(relay.num_awaited for _, relay in runs) > sum(stats.generated_tokens for stats, _ in runs) / 3
    assert any(relay.num_void for _, relay in runs)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.full)], ids=str)
def test_steps_with_drafts_are_planned_ahead(method, guided, seeds):
    runs = [simulate(shape, seed, method, guided=guided) for shape in (*SHAPES, *HYBRID_SHAPES) for seed in seeds]
    assert any(stats.accepted_tokens for stats, _ in runs)
    assert any(relay.num_awaited for _, relay in runs)
    assert any(relay.num_settled for _, relay in runs) == (method != "ngram")


def drafting_rig(shape, method, **settings):
    model = "small" if method == "draft_model" else None
    rig = Rig(shape, spec_method=method, spec_model=model, spec_tokens=3, num_gpu_blocks_override=999, **settings)
    return rig, Relay(rig.executor)


@pytest.mark.parametrize("shape", ["full", "hybrid"])
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_with_a_drafter_every_plan_is_made_and_every_result_taken_in_while_a_step_runs(shape, method):
    num_steps = {}
    for overlaps in (False, True):
        rig, _ = drafting_rig(shape, method, async_scheduling=overlaps)
        log = []
        for name in ("schedule", "update"):
            call = getattr(rig.scheduler, name)
            setattr(rig.scheduler, name, lambda *a, c=call, r=rig, to=log: to.append(len(r.executor.plans)) or c(*a))
        for length in (3, 4, 5, 6):
            rig.add([length] * length, max_tokens=100)
        rig.drain()
        rig.check_outputs()
        assert set(log[1:-3]) == {int(overlaps)}
        assert rig.engine.stats().accepted_tokens > 150
        num_steps[overlaps] = len(log) // 2
    assert num_steps[True] < 1.15 * num_steps[False]


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_hybrid_that_is_planned_ahead_leaves_a_snapshot_at_its_latest_boundary(method, drafts):
    for max_tokens in range(20, 28):
        limit = {} if drafts else {"speculative_config": {"disable_by_batch_size": 1}}
        rig, _ = drafting_rig("hybrid", method, async_scheduling=True, block_size=8, **limit)
        rig.run([1, 2, 3], max_tokens)
        assert (rig.engine.stats().accepted_tokens > 0) == drafts
        history = [1, 2, 3, *rig.outputs[0].token_ids]
        assert rig.run([*history, 4, 5]) == (len(history) - 1) // 8 * 8


def test_one_sequence_that_drafts_and_one_grammar_leave_the_others_overlapped():
    rig = Rig(async_scheduling=True, spec_method="ngram", spec_tokens=4, num_gpu_blocks_override=999)
    Relay(rig.executor)
    rig.add([0] * 30, max_tokens=40, rule=SamplingRule(top_k=1))
    guide = EchoGuide(random.Random(0))
    guide.wait_briefly = lambda: True
    rig.add([1], max_tokens=12, make_guide=lambda: guide)
    for _ in range(62):
        rig.add([2], max_tokens=12)
    in_flight = []
    for _ in range(11):
        rig.step()
        in_flight.append(len(rig.executor.plans))
    assert in_flight == [1] * 11
    assert len(rig.outputs[0].token_ids) > 11 == len(rig.outputs[1].token_ids) == len(rig.outputs[2].token_ids)
    rig.drain()
    rig.check_outputs()


def test_a_step_is_in_flight_until_the_last_token_and_none_is_wasted():
    rig = Rig(async_scheduling=True)
    Relay(rig.executor)
    rig.add([1, 2, 3], max_tokens=5)
    in_flight = []
    while rig.engine.has_work:
        rig.step()
        in_flight.append(len(rig.executor.plans))
    rig.check_outputs()
    assert in_flight == [1, 1, 1, 1, 0]
    assert rig.executor.computed_tokens == 3 + 4


def test_a_stop_is_seen_one_step_late_and_nothing_follows_it():
    rig = Rig(async_scheduling=True)
    Relay(rig.executor)
    rig.add([1, 2, 3], max_tokens=9, rule=SamplingRule(stop_token_ids=frozenset(range(50))))
    rig.drain()
    rig.check_outputs()
    assert len(rig.outputs[0].token_ids) == 1
    assert rig.executor.computed_tokens == 3 + 1
