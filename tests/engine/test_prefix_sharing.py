"""What is reused, what is kept apart, and what is evicted first."""

import random

import pytest

from octavo.core.plan import SamplingRule
from octavo.engine.block_keys import KeyChain
from octavo.engine.block_pool import BlockPool
from tests.engine.fake_model import SHAPES, VOCAB_SIZE
from tests.engine.rig import Rig


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("length", "cached"), [(7, 0), (8, 0), (9, 8), (32, 24), (33, 32)])
def test_a_repeat_reuses_whole_blocks_but_computes_its_last_token(shape, length, cached):
    rig = Rig(shape, block_size=8)
    assert [rig.run(text(length)) for _ in range(3)] == [0, cached, cached]
    assert rig.executor.computed_tokens == 3 * length - 2 * cached
    stats = rig.engine.stats()
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (3 * length, 2 * cached)


def test_generated_blocks_serve_the_next_turn():
    rig = Rig()
    rig.run(text(5), 12)
    assert rig.run(text(5) + rig.outputs[0].token_ids + text(3)) == 16


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("steps_apart", [0, 1])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_users_who_arrive_together_compute_their_prefix_once(shape, steps_apart, policy):
    rig = Rig(shape, block_size=32, max_num_batched_tokens=512, scheduling_policy=policy)
    for user in range(8):
        rig.add(text(768) + text(20, user + 1), 1, priority=-user)
        for _ in range(steps_apart):
            rig.step()
    rig.drain()
    assert rig.executor.computed_tokens == 768 + 8 * 20
    assert [rig.outputs[user] for user in (0, 7)] == [rig.expected(user) for user in (0, 7)]


def test_a_shared_prefix_survives_the_abort_of_the_sequence_that_fills_it():
    rig = Rig()
    first, second = rig.add(text(17)), rig.add(text(17))
    step = rig.scheduler.schedule()
    assert [(chunk.start, chunk.end) for chunk in step.plan.chunks] == [(0, 17), (16, 17)]
    rig.executor.submit(step.plan)
    rig.engine.abort(first)
    assert rig.record(rig.scheduler.update(step, rig.executor.collect(), [])) == [second]
    rig.drain()
    assert rig.outputs[second] == rig.expected(second)


@pytest.mark.parametrize("shape", SHAPES)
def test_without_prefix_caching_only_samples_of_one_request_share(shape):
    rig = Rig(shape, block_size=8, enable_prefix_caching=False)
    for family_id in (1, 1, 1, 2, None, None):
        rig.add(text(26), 1, family_id=family_id)
    rig.drain()
    rig.check_outputs()
    assert rig.executor.computed_tokens == 4 * 26 + 2 * 2
    assert set(rig.cached.values()) == {0}
    assert rig.engine.stats().prefix_cache_queries == 0


@pytest.mark.parametrize("family", [False, True])
def test_without_prefix_caching_the_same_few_blocks_are_used_again(family):
    rig = Rig(enable_prefix_caching=False)
    for seed in range(10):
        rig.run(text(18, seed), family_id=seed if family else None)
    assert rig.touched == set(range(5))


def test_salts_and_first_blocks_keep_prefixes_apart():
    rig = Rig()
    salts = [None, "", "a", "b", "\ud800"]
    assert [rig.run(text(13), cache_salt=salt) for salt in salts] == [0] * 5
    assert [rig.run(text(13), cache_salt=salt) for salt in salts] == [12] * 5
    assert rig.run(text(4, seed=1) + text(13)[4:]) == 0


def test_keys_differ_wherever_a_naive_encoding_would_collide():
    cases = [
        ([1, 2], {}),
        ([1, 2], {"salt": ""}),
        ([1, 2], {"salt": "blue"}),
        ([1, 2], {"family": "blue"}),
        ([1, 2], {"saltb": "lue"}),
        ([1, 2], {"family": "1", "salt": "2"}),
        ([1, 2], {"family": "1salt2"}),
        ([1, 2], {"family": "1" + "\0" * 7 + "\4salt" + "\0" * 7 + "\x012"}),
        ([2, 1], {}),
        ([1, 23], {}),
        ([12, 3], {}),
        ([1 + 2**16, 2], {}),
        ([0, 0, 1, 2], {}),
        ([0, 1, 1, 2], {}),
    ]
    digests = {KeyChain(tokens, 2, namespace).digest(len(tokens) // 2 - 1) for tokens, namespace in cases}
    assert len(digests) == len(cases)
    assert KeyChain([1, 2, 9], 2, {"salt": None}).digest(0) == KeyChain([1, 2], 2, {}).digest(0)


def test_scoring_a_cached_prompt_computes_all_of_it():
    rig = Rig(max_num_batched_tokens=5)
    rig.run(text(21))
    assert rig.run(text(21), 0, rule=SamplingRule(num_prompt_logprobs=0)) == 0
    assert len(rig.outputs[1].prompt_logprobs) == 20
    assert len(rig.touched) == 7  # The new copies replace the old, rather than joining them.


def test_eviction_takes_the_oldest_sequence_and_its_tail_first():
    rig = Rig(num_gpu_blocks_override=9)
    for seed in (1, 2):
        rig.run(text(17, seed))
    rig.run(text(12, seed=3))  # One blank block and two evictions.
    assert rig.run(text(17, seed=1)[:13]) == 8


def test_a_hit_is_cut_back_to_where_the_window_is_whole():
    rig = Rig("compressed", block_size=8)
    rig.run(text(41))
    window = next(number for number, group in enumerate(rig.executor.layout.groups) if group.window == 4)
    last_carry = max((key for key in rig.pool._block_of if key[1] == window), key=lambda key: key[2])
    block = rig.pool._block_of["lost"] = rig.pool._block_of.pop(last_carry)
    rig.pool._key_of[block] = "lost"
    assert rig.run(text(41)) == 32


def test_reset_waits_for_running_sequences():
    rig = Rig()
    rig.add(text(9))
    rig.step()
    assert not rig.engine.reset_prefix_cache()
    assert rig.run(text(9)) == 8
    assert rig.engine.reset_prefix_cache()
    assert rig.run(text(9)) == 0


@pytest.mark.parametrize(("grow", "order"), [(True, [1, 3, 4, 2, 0]), (False, [1, 2, 0, 3, 4])])
def test_the_order_in_which_free_blocks_are_taken(grow, order):
    pool = BlockPool(5, grow_before_evicting=grow)
    assert [pool.allocate() for _ in range(3)] == [0, 1, 2]
    pool.publish(0, "head")
    pool.publish(2, "tail")
    pool.release([2, 1, 0])
    assert [pool.allocate() for _ in range(5)] == order
    assert (pool.num_free, pool.find("head"), pool.find("tail")) == (0, None, None)


def test_a_pool_costs_nothing_until_it_is_used():
    pool = BlockPool(10**15, grow_before_evicting=True)
    assert (pool.allocate(), pool.num_free) == (0, 10**15 - 1)
