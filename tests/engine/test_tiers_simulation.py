"""Tiers under the fake model: slow, lossy ranks, tiny pools, aborts and restarts change no output and leak nothing."""

import copy
import random

import pytest

from octavo.core.transfers import Answer, Search
from tests.engine.fake_model import HYBRID_SHAPES, SHAPES
from tests.engine.test_engine_simulation import NUM_REQUESTS, add_random_request, check_ending, random_rig


class FakeRanks:
    """Every rank's tier, in one dictionary that outlives an engine. Copies happen at random moments between plans."""

    def __init__(self, rng):
        self.rng, self.kept = rng, {}

    def __call__(self, executor):
        self.executor, self.unsaved, self.reads = executor, {}, []
        return self.transfer

    def transfer(self, order):
        rng = self.rng
        self.reads = [read for read in self.reads if read.ticket not in order.abandoned] + order.reads
        for place in order.reused:
            self.unsaved.pop(place, None)
        self.unsaved |= {item.place: item for item in order.saves}
        for place in [place for place in self.unsaved if order.flushes or rng.random() < 0.5]:
            item = self.unsaved.pop(place)
            self.kept[item.key] = item.num_pending, copy.deepcopy(self._read(place))
        if self.kept and rng.random() < 0.02:
            del self.kept[rng.choice(list(self.kept))]
        answers = []
        while self.reads and rng.random() < 0.6:
            if not isinstance(read := self.reads[0], Search) and self.executor.plans:
                break  # A real rank would have run those by now.
            found = self._search(read) if isinstance(read, Search) else self._load(read)
            answers += [Answer(self.reads.pop(0).ticket, frozenset(found))] * self.num_ranks
        return answers

    def _search(self, search):
        for key, is_needed in search.keys:
            if key in self.kept:
                yield key, 0
            elif is_needed:
                return

    def _load(self, load):
        executor = self.executor
        for (is_slot, number), key, _ in load.items:
            if key not in self.kept:
                return
            num_pending, content = copy.deepcopy(self.kept[key])
            if is_slot:
                executor.slots._states[number], executor.slots._pending[number] = content
            else:
                executor._to_wipe = [block for block in executor._to_wipe if block != number]
                executor._pages[number] = content
            yield key, num_pending

    def _read(self, place):
        slots = self.executor.slots
        if place.is_slot:
            return slots._states[place.number], slots._pending[place.number]
        return self.executor._pages[place.number]


def simulate(shape, seed, method):
    """Two engines of one setting get the same requests, one after the other. Returns the tokens that were restored."""
    ranks, requests, restored = FakeRanks(random.Random(seed)), [], 0
    for _ in range(2):
        rng = random.Random(f"{shape} {seed}")
        ranks.num_ranks = rng.choice([1, 2, 3])
        settings = {"kv_offloading_size": 1, "pipeline_parallel_size": ranks.num_ranks}
        rig, aborted = random_rig(rng, shape, method, transfer=ranks, **settings), set()
        rng = ranks.rng
        for _ in range(20_000):
            while len(rig.requests) < NUM_REQUESTS and rng.random() < 0.3:
                if len(rig.requests) < len(requests):
                    rig.requests.append(requests[len(rig.requests)])
                    rig.engine.add(rig.requests[-1])
                else:
                    add_random_request(rng, rig)
            if rng.random() < 0.01:
                rig.engine.reset_prefix_cache()
            if rig.requests and rng.random() < 0.02:
                rig.engine.abort(victim := rng.randrange(len(rig.requests)))
                aborted |= {victim} - set(rig.finish_order)
            if rig.engine.has_work:
                rig.step()
                assert not rig.engine.last_step.is_stalled
            elif len(rig.requests) >= NUM_REQUESTS:
                break
        check_ending(rig, aborted)
        rig.audit()
        requests, restored = rig.requests, restored + rig.engine.stats().restored_tokens
        rig.engine.close()
    return restored


@pytest.mark.parametrize(
    ("method", "seeds"),
    [
        ("ngram", range(3)),
        *(pytest.param(one, range(3, 12), marks=pytest.mark.full) for one in (None, "ngram", "draft_model", "mtp")),
    ],
    ids=str,
)
def test_restored_prefixes_change_no_output(method, seeds):
    for shapes in (SHAPES, HYBRID_SHAPES):
        restored = [simulate(shape, seed, method) for shape in shapes for seed in seeds]
        assert sum(map(bool, restored)) > len(restored) / 3
