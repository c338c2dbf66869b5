"""Who loads, waits and is unloaded, in a simulation with a clock of its own; and how the memory is divided."""

import heapq
import itertools
import math
import random

import pytest

from octavo.server.model_set import policy
from octavo.server.model_set.policy import Occupant, Policy
from octavo.server.model_set.sizing import MIB, Footprint, divide


class World:
    """Carries out the decisions, and checks the invariants against its own books."""

    def __init__(self, rule, sizes, load_seconds=0.5, fails=lambda: False):
        self.rule, self.models = rule, [Occupant(size) for size in sizes]
        self.load_seconds, self.fails = load_seconds, fails
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.in_memory, self.ready, self.running, self.requests = set(), set(), [0] * len(sizes), {}
        self.loads, self.unloads, self.waits, self.refused = [], [], [], []
        self.timer = math.inf

    def at(self, time, action):
        heapq.heappush(self.events, (time, next(self.order), action))

    def send(self, time, index, seconds, then=lambda: None):
        def arrive():
            self.requests[ticket := object()] = index, seconds, then, self.now
            self.models[index].waiting[ticket] = self.now

        self.at(time, arrive)

    def client(self, index, seconds, pause, until, start=0.0):
        """It sends its next request a pause after each answer."""
        if start < until:
            self.send(start, index, seconds, lambda: self.client(index, seconds, pause, until, self.now + pause))

    def run(self):
        while self.events or self.timer < math.inf:
            if self.events and self.events[0][0] <= self.timer:
                self.now, _, action = heapq.heappop(self.events)
                action()
            else:
                self.now = self.timer
            self.carry_out(self.rule.decide(self.models, self.now))
        assert not self.requests, "a request was never answered"
        return self

    def carry_out(self, decision):
        assert decision.again_at > self.now
        self.timer = decision.again_at
        self.refused += [self.requests.pop(ticket)[0] for ticket in decision.refuse]
        for index, seconds, then, arrival in map(self.requests.pop, decision.admit):
            assert index in self.ready
            self.running[index] += 1
            self.waits.append((index, self.now - arrival))
            self.at(self.now + seconds, lambda index=index, then=then: self.finish(index, then))
        for index in map(self.models.index, decision.unload):
            assert not self.running[index], "a stream was cut"
            self.ready.remove(index)
            self.unloads.append((index, self.now))
            self.at(self.now + 0.05, lambda index=index: self.free(index))
        for index in map(self.models.index, decision.load):
            assert index not in self.in_memory
            self.in_memory.add(index)
            self.loads.append(index)
            self.at(self.now + self.load_seconds, lambda index=index: self.end_load(index))
        assert len(self.in_memory) <= self.rule.max_loaded
        assert sum(self.models[index].num_bytes for index in self.in_memory) <= self.rule.budget_bytes

    def finish(self, index, then):
        self.running[index] -= 1
        self.models[index].finish_request(self.now)
        then()

    def end_load(self, index):
        if self.fails():
            for ticket in self.models[index].take_waiting():
                self.requests.pop(ticket)[2]()
            self.free(index)
        else:
            self.ready.add(index)
            self.models[index].finish_load(self.now)

    def free(self, index):
        self.in_memory.remove(index)
        self.models[index].state = "unloaded"

    def longest_wait(self, index=None):
        return max(wait for one, wait in self.waits if index in (None, one))


@pytest.mark.parametrize("seed", range(60))
def test_under_any_traffic_nothing_is_exceeded_or_cut_and_nobody_starves(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 10) for _ in range(rng.randint(2, 6))]
    rule = Policy(rng.randint(max(sizes), sum(sizes)), rng.randint(1, len(sizes)), rng.choice([math.inf, 0, 3]))
    world = World(rule, sizes, rng.choice([0.1, 0.5]), fails=lambda: seed % 3 == 0 and rng.random() < 0.2)
    for index in range(len(sizes)):
        for _ in range(rng.randint(1, 3)):
            world.client(index, rng.uniform(0.3, 3), rng.choice([0, 0.01, 1, 8]), until=150, start=rng.uniform(0, 5))
    # Each other model can go first once: for a load, a turn, its longest request and an unloading.
    assert world.run().longest_wait() <= len(sizes) * (0.5 + 4 + 3 + 0.05)


def overlapping_clients():
    world = World(Policy(1, 1), [1, 1])
    for start in (0, 0.9):
        world.client(0, 1, 0, until=200, start=start)
    world.send(10, 1, 1)
    return world.run()


def test_a_model_that_is_never_idle_makes_room_after_its_turn(monkeypatch):
    assert 2 < overlapping_clients().longest_wait(1) < 4
    monkeypatch.setattr(policy, "TURN_SECONDS", (1e9, 1e9))
    assert overlapping_clients().longest_wait(1) > 180


def alternating_clients():
    world = World(Policy(1, 1), [1, 1])
    for index in (0, 1):
        world.client(index, 0.1, 0.01, until=100)
    return world.run()


def test_two_clients_do_not_cause_a_swap_for_each_request(monkeypatch):
    world = alternating_clients()
    counts = [sum(one == index for one, _ in world.waits) for index in (0, 1)]
    assert sum(counts) > 25 * len(world.loads) and min(counts) > 0.85 * max(counts)
    monkeypatch.setattr(policy, "LINGER_SECONDS", (0, 0))
    world = alternating_clients()
    assert len(world.waits) == len(world.loads)


def test_the_model_used_longest_ago_goes_and_at_once():
    world = World(Policy(99, 2), [1, 1, 1])
    for time, index in [(0, 0), (5, 1), (10, 0), (20, 2)]:
        world.send(time, index, 1)
    assert world.run().unloads == [(1, 20)]


def test_an_idle_model_goes_before_a_busy_one_and_none_goes_in_vain():
    world = World(Policy(11, 9), [5, 1, 5, 5])
    for time, index, seconds in [(0, 0, 100), (1, 1, 1), (5, 2, 1), (20, 3, 1)]:
        world.send(time, index, seconds)
    assert world.run().unloads == [(2, 20)]


def test_a_small_model_passes_one_that_waits_only_if_it_does_not_delay_it():
    for size, passes in [(1, True), (2, False)]:
        world = World(Policy(10, 9), [5, 9, size])
        for time, index, seconds in [(0, 0, 100), (1, 1, 1), (2, 2, 500)]:
            world.send(time, index, seconds)
        assert (world.run().longest_wait(2) < 1) == passes and world.longest_wait(1) < 101


def test_idle_time_counts_from_the_end_of_the_last_request():
    world = World(Policy(9, 9, idle_seconds=10), [1])
    world.send(0, 0, 30)
    world.send(35, 0, 1)
    assert world.run().unloads == [(0, 46)]


def test_a_pinned_model_stays_and_what_cannot_fit_beside_it_is_refused():
    world = World(Policy(10, 9, idle_seconds=5), [6, 6, 4])
    world.at(1, lambda: setattr(world.models[0], "is_pinned", True))
    for time, index in [(0, 0), (10, 1), (11, 2)]:
        world.send(time, index, 1)
    assert (world.run().refused, world.in_memory, world.loads) == ([1], {0}, [0, 2])


@pytest.mark.parametrize(
    ("ranges", "budget", "max_loaded", "expected"),
    [
        ([(2, 10), (3, 10), (1, 1)], 30, 3, [10, 10, 1]),
        ([(2, 10), (3, 10), (1, 1)], 12, 3, [5, 6, 1]),
        ([(2, 10), (3, 10), (1, 1)], 12, 1, [10, 10, 1]),
        ([(7, 12), (8, 12), (1, 1)], 12, 3, [11, 11, 1]),
    ],
)
def test_caches_shrink_so_that_models_fit_together_but_never_below_a_context(ranges, budget, max_loaded, expected):
    footprints = [Footprint(None, 0, least * MIB, most * MIB) for least, most in ranges]
    assert divide(footprints, budget * MIB, max_loaded) == [part * MIB for part in expected]
