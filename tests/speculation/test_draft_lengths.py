"""What the lookup proposes, and how many drafts the speculator spends rows on, at a real model's costs."""

import random
from dataclasses import replace

import pytest

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DrafterInfo
from octavo.core.plan import ChunkResult, Guess, SamplingRule, StepResult
from octavo.core.sequence import SequenceRequest
from octavo.engine.speculation.lookup import Lookup
from octavo.engine.startup import build_engine
from tests.engine.fake_model import SHAPES, FakeExecutor, model_info


def longest_matches(tokens, shortest, longest):
    """Where each of the best earlier matches of the list's ending ends."""
    for length in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        if ends := [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]:
            return ends
    return []


@pytest.mark.parametrize(("shortest", "longest"), [(1, 8), (2, 3), (4, 4), (1, 1), (3, 40)])
def test_the_lookup_continues_a_longest_match(shortest, longest):
    rng = random.Random(shortest)
    for _ in range(20):
        tokens = [0xD800]
        lookup = Lookup(tokens, shortest, longest)
        while len(tokens) < 90:
            start = rng.randrange(len(tokens))
            tokens += rng.choice([tokens[start : start + rng.randint(1, 30)], [rng.choice([0, 255, 256, 0xD800])]])
            options = [(tokens[end:] * 5)[:5] for end in longest_matches(tokens, shortest, longest)] or [[]]
            assert lookup.guess(5).token_ids in options
            assert Lookup(tokens, shortest, longest).guess(5).token_ids == options[-1]


class Scripted(FakeExecutor):
    """A model of 1.7B parameters that writes `text`. Its drafter, if any, is right while `is_right` is set."""

    def __init__(self, text, has_drafter):
        super().__init__(SHAPES["full"])
        self.model_info = model_info(self.states, num_parameters=1_700_000_000, weight_bytes=2_700_000_000)
        if has_drafter:
            drafter = DrafterInfo(135_000_000, 135_000_000, 200_000_000, "bfloat16", 4096)
            self.model_info = replace(self.model_info, drafter=drafter)
        self.text, self.is_right, self.lengths, self.orders = text, True, [], []

    def collect(self):
        chunks = self.plans.popleft()[0].chunks
        self.lengths.append(sum(len(chunk.drafts) for chunk in chunks) / len(chunks))
        return StepResult([self._answer(chunk) for chunk in chunks])

    def _answer(self, chunk):
        result, end = ChunkResult(self.text[chunk.end], followers=[]), chunk.end + 1
        for token_id in chunk.drafts:
            if token_id != self.text[end - 1]:
                break
            result.followers.append(ChunkResult(self.text[end]))
            end += 1
        if order := chunk.draft_order:
            self.orders.append(order)
            count = 1 + sum(order.chances[6] ** made >= order.min_chance for made in range(1, order.count))
            guessed = [token_id + (not self.is_right) for token_id in self.text[end : end + count]]
            result.guess = Guess(guessed, [6] * len(guessed))
        return result


def start(text, users=1, prompt_tokens=50, max_tokens=1500, **config):
    executor = Scripted(text, "model" in config)
    engine = build_engine(EngineArgs("fake", speculative_config=config, max_num_batched_tokens=8192), executor)
    for user in range(users):
        engine.add(SequenceRequest(user, text[:prompt_tokens], SamplingRule(), max_tokens))
    return engine, executor


def length_after(engine, executor, steps):
    for _ in range(steps):
        engine.step()
    return executor.lengths[-1]


LOOP = list(range(20)) * 100


def test_a_copy_is_drafted_at_full_length():
    assert length_after(*start(LOOP, method="ngram", num_speculative_tokens=12), steps=6) == 12


def test_text_that_repeats_only_by_chance_gets_hardly_any_drafts():
    engine, executor = start(random.Random(0).choices(range(40), k=2000), method="ngram")
    length_after(engine, executor, 400)
    assert sum(executor.lengths[100:]) < 15


def test_sequences_that_gain_nothing_pay_little_for_one_that_does():
    """Alone, or beside others like it, it drafts far more."""
    lengths = []
    for num_idle in (0, 3):
        engine, executor = start([*LOOP[:200], *range(100, 2000)], users=4 - num_idle, method="ngram")
        for user in range(num_idle):
            engine.add(SequenceRequest(9 + user, list(range(5000, 5200)), SamplingRule(), 1000))
        lengths.append(length_after(engine, executor, 4) * 4 / (4 - num_idle))
    assert 0 < lengths[1] <= 3 < lengths[0]


def test_a_crowd_that_repeats_itself_adds_at_most_half_to_a_newcomers_steps():
    """With 32 sequences, a step's time nearly follows its rows."""
    engine, executor = start(LOOP + list(range(100, 1100)), users=31, method="ngram")
    assert length_after(engine, executor, 60) > 2
    engine.add(SequenceRequest(99, list(range(5000, 7000)), SamplingRule(), 100))
    assert 0 < length_after(engine, executor, 5) < 0.7


def test_drafts_shrink_as_the_load_grows():
    lengths = [length_after(*start(LOOP, users, model="small"), steps=2) for users in (1, 4, 64)]
    assert lengths[0] > lengths[1] > lengths[2] <= 1


def test_drafts_stop_while_guesses_fail_and_return_when_they_succeed():
    engine, executor = start(LOOP, model="small")
    assert length_after(engine, executor, 10) == 8
    executor.is_right = False
    assert length_after(engine, executor, 100) == 0
    assert executor.orders[-1].chances[6] < executor.orders[-1].min_chance  # The drafter stops after one guess.
    executor.is_right = True
    assert length_after(engine, executor, 90) == 8


@pytest.mark.parametrize(
    ("config", "lengths"),
    [
        ({"disable_by_batch_size": 2}, [4, 0, 0]),
        ({"num_speculative_tokens_per_batch_size": [[1, 1, 9], [2, 2, 1], [3, 8, 0]]}, [4, 1, 0]),
        ({"max_model_len": 53}, [0, 0, 0]),
    ],
)
def test_limits_in_the_config(config, lengths):
    runs = (start(LOOP, users, method="ngram", num_speculative_tokens=4, **config) for users in (1, 2, 3))
    assert [length_after(*run, steps=5) for run in runs] == lengths


def test_the_counts():
    engine, executor = start([*LOOP[:60], *range(100, 200)], max_tokens=20, method="ngram", num_speculative_tokens=3)
    while engine.has_work:
        engine.step()
    stats = engine.stats()
    assert executor.lengths[:5] == [0, 3, 3, 3, 0]
    assert (stats.num_drafts, stats.draft_tokens, stats.accepted_by_position) == (3, 9, (3, 2, 2))
    assert stats.generated_tokens == 20
