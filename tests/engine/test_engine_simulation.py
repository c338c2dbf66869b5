"""Random settings and traffic through the real scheduler and pool: every output must equal a solo run's."""

import itertools
import random
from collections import deque

import pytest

from octavo.core.adapter import Adapter
from octavo.core.cache_layout import lay_out_cache
from octavo.core.memory import blocks_for_context
from octavo.core.plan import SamplingRule
from tests.engine.fake_drafter import DRAFTER_STATES
from tests.engine.fake_model import HYBRID_SHAPES, RECURRENT, SHAPES, VOCAB_SIZE, paged
from tests.engine.rig import Rig

CONTEXT = 56
NUM_REQUESTS = 14
ADAPTERS = [None, *(Adapter(name, name, {}) for name in "abc")]


def random_rig(rng, shape, method, **settings):
    block_size, chunked = rng.choice([1, 2, 3, 4, 7, 8, 16]), rng.random() < 0.7
    budget = rng.choice([1, 3, 8, 17, 64]) if chunked else rng.choice([CONTEXT, 100])
    states = (SHAPES | HYBRID_SHAPES)[shape] + ((DRAFTER_STATES[method],) if method in DRAFTER_STATES else ())
    layout = lay_out_cache(paged(states), block_size)
    num_blocks = int(blocks_for_context(layout, CONTEXT, budget) * rng.choice([1, 1, 1.3, 2, 10]))
    if RECURRENT in states and rng.random() < 0.7:  # Few slots. A number of blocks would leave plenty.
        spec_tokens = settings.setdefault("spec_tokens", method and rng.choice([1, 3, 9])) or 0
        slot_bytes = RECURRENT.num_bytes(spec_tokens * (1 + (method == "draft_model")))
        settings["kv_cache_memory_bytes"] = num_blocks * layout.page_bytes + rng.choice([3, 5, 9]) * slot_bytes
    else:
        settings["num_gpu_blocks_override"] = num_blocks
    return Rig(
        shape,
        block_size=block_size,
        max_model_len=CONTEXT,
        max_num_batched_tokens=budget,
        max_num_seqs=rng.choice([1, 3, 8, 8]),
        enable_chunked_prefill=chunked,
        enable_prefix_caching=rng.random() < 0.7 or "transfer" in settings,
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        enable_lora=rng.random() < 0.4,
        max_loras=rng.choice([1, 2]),
        spec_method=method,
        spec_model="small" if method == "draft_model" else None,
        **{"spec_tokens": method and rng.choice([1, 3, 9])} | settings,
    )


def add_random_request(rng, rig):
    """Often a prompt continues an earlier exchange, as a chat does."""
    prompt = []
    if rig.requests and rng.random() < 0.7:
        earlier = rng.choice(rig.requests)
        history = [*earlier.prompt_token_ids, *rig.outputs[earlier.sequence_id].token_ids]
        prompt = history[: rng.choice([CONTEXT, rng.randint(1, len(history))])]
    prompt = (prompt + rng.choices(range(VOCAB_SIZE), k=rng.randint(0 if prompt else 1, 20)))[:CONTEXT]
    max_tokens = min(rng.choice([0, 1, 5, 20, CONTEXT]), CONTEXT - len(prompt))
    options = {
        "priority": rng.randint(-1, 1),
        "cache_salt": rng.choice([None, None, None, "salt"]),
        "family_id": rng.choice([None, len(rig.requests)]),
        "job_id": rng.choice([None, "a", "b"]),
        "eos_token_id": 0,
        "adapter": rng.choice(ADAPTERS) if rig.args.enable_lora else None,
    }
    for _ in range(1 if options["family_id"] is None else rng.randint(1, 3)):
        rule = SamplingRule(
            seed=rng.randrange(3),
            top_k=rng.choice([0, 2, 3]) if rig.args.spec_method else 0,  # Few tokens make phrases to look up.
            stop_token_ids=rng.choice([frozenset(), frozenset({0, 1})]),
            num_logprobs=rng.choice([None, 0]),
            num_prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        rig.add(prompt, max_tokens, rule, **options)


def plan_step(rig, in_flight):
    running = list(rig.scheduler._running)
    decoding = [sequence for sequence in running if sequence.gap == 1]
    step = rig.scheduler.schedule()
    for sequence in decoding:
        assert sequence in step.sequences or sequence in rig.scheduler._waiting, "a decode was passed over"
    if not rig.engine.info.enable_chunked_prefill:
        assert all(chunk.end == len(chunk.token_ids) for chunk in step.plan.chunks)
    assert len({chunk.adapter for chunk in step.plan.chunks} - {None}) <= rig.args.max_loras
    if step.sequences:
        rig.executor.submit(step.plan)
        in_flight.append(step)
    assert in_flight or not rig.engine.has_work, "the scheduler is stuck"


def simulate(shape, seed, method=None):
    rng = random.Random(f"{shape} {seed}")
    rig, in_flight, aborted = random_rig(rng, shape, method), deque(), set()
    depth, arrival_rate = rng.choice([1, 1, 2, 4]), rng.choice([0.1, 0.5, 0.9])
    for _ in range(20_000):
        while len(rig.requests) < NUM_REQUESTS and rng.random() < arrival_rate:
            add_random_request(rng, rig)
        if rng.random() < 0.01:
            rig.engine.reset_prefix_cache()
        plan_step(rig, in_flight)
        if rig.requests and rng.random() < 0.03:
            victim = rng.randrange(len(rig.requests))
            rig.engine.abort(victim)
            if victim not in rig.finish_order:
                aborted.add(victim)
        if in_flight and (len(in_flight) >= depth or rng.random() < 0.3):
            updated = rig.record(rig.scheduler.update(in_flight.popleft(), rig.executor.collect(), []))
            assert aborted.isdisjoint(updated)
        rig.audit()
        if len(rig.requests) >= NUM_REQUESTS and not rig.engine.has_work:
            check_ending(rig, aborted)
            return rig.engine.stats()
    raise AssertionError("some sequence starved")


def check_ending(rig, aborted):
    for request in rig.requests:
        output, expected = rig.outputs[request.sequence_id], rig.expected(request.sequence_id)
        if request.sequence_id in aborted:
            assert output.token_ids == expected.token_ids[: len(output.token_ids)]
        else:
            assert output == expected
    stats = rig.engine.stats()
    assert (stats.num_running, stats.num_waiting, stats.cache_usage) == (0, 0, 0)
    assert stats.generated_tokens == sum(len(output.token_ids) for output in rig.outputs.values())
    assert stats.prompt_tokens == sum(len(rig.requests[answered].prompt_token_ids) for answered in rig.cached)
    assert stats.cached_prompt_tokens == sum(rig.cached.values())
    assert rig.engine.info.enable_prefix_caching or stats.cached_prompt_tokens == 0


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 600), marks=pytest.mark.full)], ids=str)
def test_every_sequence_gets_its_solo_output(shape, seeds):
    simulate_all([shape], seeds)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 50), marks=pytest.mark.full)], ids=str)
def test_speculation_changes_no_output(method, seeds):
    runs = simulate_all(SHAPES, seeds, method)
    assert sum(0 < stats.accepted_tokens < stats.draft_tokens for stats in runs) > len(runs) / 3
    assert any(sum(stats.accepted_by_position[2:]) for stats in runs)


@pytest.mark.parametrize("method", [None, "ngram", "draft_model", "mtp"])
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 40), marks=pytest.mark.full)], ids=str)
def test_recurrent_states_change_no_output(method, seeds):
    runs = simulate_all(HYBRID_SHAPES, seeds, method)
    assert not method or sum(0 < stats.accepted_tokens < stats.draft_tokens for stats in runs) > len(runs) / 3


def simulate_all(shapes, seeds, method=None):
    runs = []
    for shape, seed in itertools.product(shapes, seeds):
        try:
            runs.append(simulate(shape, seed, method))
        except Exception as error:
            error.add_note(f"simulate({shape!r}, {seed}, {method!r})")
            raise
    # The traffic is only a test if it causes both.
    assert sum(stats.num_preemptions > 0 for stats in runs) > len(runs) / 5
    assert sum(stats.cached_prompt_tokens > 0 for stats in runs) > len(runs) / 5
    return runs
