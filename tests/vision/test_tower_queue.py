"""The tower's share of a step, and the bounded cache of its outputs."""

import random
from dataclasses import replace

import pytest

from octavo.core import pictures
from octavo.core.errors import ValidationError
from octavo.models.towers.pieces import Pieces
from octavo.runner.pictures import Pictures
from tests.support.tiny_vision import make_prompt, run, two_pictures


@pytest.fixture
def readings(monkeypatch):
    """The tiles that the tower has begun, and the runners' ends."""
    tiles, runners, read = [], set(), Pictures._read

    def noting(self, tower, key, tile, piece_flops):
        tiles.append(tile)
        runners.add(self)
        return read(self, tower, key, tile, piece_flops)

    monkeypatch.setattr(Pictures, "_read", noting)
    return tiles, runners


def steps_until_first_tokens(engine, requests):
    for request in requests:
        engine.add(request)
    firsts, count = {}, 0
    while engine.has_work:
        count += 1
        for update in engine.step():
            firsts.setdefault(update.sequence_id, count)
    return [firsts[request.sequence_id] for request in requests]


def test_a_stream_gets_a_token_in_every_step_while_a_picture_is_read(engine_of):
    engine = engine_of("qwen3_vl", max_num_batched_tokens=16, speculation=False)
    vision = engine.info.model.vision
    engine.add(make_prompt(vision, (12, 12, 0), 2).request(0))
    engine.add(make_prompt(vision, 3).request(1, 30))
    assert [[update.sequence_id for update in engine.step()] for _ in range(30)] == [[1]] * 30
    assert engine.stats().num_waiting == 1 and engine.stats().cache_usage == 0


def test_a_small_picture_passes_a_large_one(engine_of):
    engine = engine_of("qwen3_vl", max_num_batched_tokens=64)
    vision = engine.info.model.vision
    large, small = make_prompt(vision, (12, 12, 0), 2), make_prompt(vision, (2, 2, 1), 2)
    slow, quick = steps_until_first_tokens(engine, [large.request(0), small.request(1)])
    assert quick <= 4 < 20 <= slow


def test_pictures_that_overfill_the_cache_hold_up_no_small_one_and_no_second_question(engine_of, monkeypatch):
    monkeypatch.setattr(pictures, "_CACHE_TOKENS", 100)
    engine = engine_of("qwen3_vl", max_num_batched_tokens=64)
    vision = engine.info.model.vision
    run(engine, make_prompt(vision, (6, 6, 3), 9).request())
    parts = [((12, 12, 0), 2), ((12, 12, 1), 2), ((2, 2, 2), 2), ((6, 6, 3), 12)]
    requests = [make_prompt(vision, *one).request(number) for number, one in enumerate(parts)]
    first, second, small, known = steps_until_first_tokens(engine, requests)
    assert max(small, known) <= 4 < 20 <= first <= second - 20


def test_a_tile_is_read_once_for_each_salt_until_the_cache_is_reset(engine_of, readings):
    tiles, _ = readings
    engine = engine_of("idefics3")
    vision = engine.info.model.vision
    tile = (1, 1, 0)
    run(engine, make_prompt(vision, 3, tile, tile, 1).request(0), make_prompt(vision, 4, tile, 1).request(1))
    run(engine, make_prompt(vision, 5, tile, 1).request())
    assert len(tiles) == 1
    run(engine, make_prompt(vision, 5, tile, 1).request(cache_salt="another"))
    assert len(tiles) == 2
    assert engine.reset_prefix_cache()
    run(engine, make_prompt(vision, 5, tile, 1).request())
    assert len(tiles) == 3
    engine.reset_encoder_cache()
    run(engine, make_prompt(vision, 6, tile, 1).request())
    assert len(tiles) == 4


def test_a_reset_spares_the_outputs_that_a_request_waits_for(engine_of, readings):
    engine = engine_of("qwen3_vl", max_num_batched_tokens=16, enable_prefix_caching=False)
    prompt = make_prompt(engine.info.model.vision, (2, 2, 0), (6, 6, 1), 2)
    [expected] = run(engine, prompt.request())
    engine.reset_encoder_cache()
    [answer] = run(engine, prompt.request(), after_each_step=engine.reset_encoder_cache)
    assert answer.token_ids == expected.token_ids and len(readings[0]) == 4


def test_a_prefix_hit_needs_no_output(engine_of, readings, monkeypatch):
    monkeypatch.setattr(pictures, "_CACHE_TOKENS", 1)
    engine = engine_of("idefics3")
    for length in (9, 12):
        run(engine, make_prompt(engine.info.model.vision, 3, (1, 1, 0), length).request())
    assert len(readings[0]) == 1


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_random_traffic_with_aborts_in_a_tiny_cache(engine_of, readings, monkeypatch, name):
    """Everything ends with its own tokens, and the runner never keeps more than one prompt needs."""
    solo = engine_of(name, enable_prefix_caching=False)
    vision, chance = solo.info.model.vision, random.Random(0)
    sizes = [(chance.randint(1, 3), chance.randint(1, 4), seed) for seed in range(12)]
    prompts = [
        make_prompt(vision, chance.randint(0, 12), *chance.sample(sizes, chance.randint(0, 3)), 2) for _ in range(30)
    ]
    expected = [run(solo, prompt.request())[0].token_ids for prompt in prompts]
    readings[1].clear()
    monkeypatch.setattr(pictures, "_CACHE_TOKENS", 20)
    engine = engine_of(name, max_num_batched_tokens=8, scheduling_policy="priority")
    found, aborted, arrivals = [[] for _ in prompts], set(), list(enumerate(prompts))
    while arrivals or engine.has_work:
        if arrivals and chance.random() < 0.3:
            number, prompt = arrivals.pop(0)
            engine.add(prompt.request(number, priority=chance.randint(0, 2)))
        if chance.random() < 0.03 and not found[victim := chance.randrange(len(prompts) - len(arrivals) or 1)]:
            engine.abort(victim)
            aborted.add(victim)
        if engine.has_work:
            for update in engine.step():
                found[update.sequence_id] += update.token_ids
            assert not engine.last_step.is_stalled
        for runner in readings[1]:
            assert sum(map(len, runner._outputs.values())) <= 36
    assert aborted and all(found[number] == expected[number] for number in range(len(prompts)) if number not in aborted)
    run(engine, make_prompt(vision, 2).request())
    [runner] = readings[1]
    assert not runner._readings and sum(map(len, runner._outputs.values())) <= 20


def test_a_step_that_fails_in_the_tower_is_made_again(engine_of, monkeypatch):
    engine = engine_of("qwen3_vl", max_num_batched_tokens=8)
    request = two_pictures(engine.info.model.vision).request()
    engine.add(request)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Pieces, "attend", lambda *_: 1 / 0)
        while True:
            engine.step()
    token_ids = []
    while engine.has_work:
        token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
    assert token_ids == run(engine_of("qwen3_vl"), request)[0].token_ids


def test_tiles_that_do_not_fit_are_refused(engine_of):
    engine = engine_of("qwen3_vl")
    request = two_pictures(engine.info.model.vision).request()
    first, second = request.tile_spans
    for spans, message in (([second, first], "in order"), ([first._replace(rows=2)], "reads no tile")):
        with pytest.raises(ValidationError, match=message):
            engine.add(replace(request, tile_spans=spans))
    with pytest.raises(ValidationError, match="--language-model-only"):
        engine_of("qwen3_vl", language_model_only=True).add(request)
