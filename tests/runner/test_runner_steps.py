"""A plan's results: the same bits however it is cut or crowded, and each sampling rule's effect."""

import math
from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.base import Draw
from octavo.core.plan import Chunk, ChunkResult, SamplingRule
from octavo.runner.logit_edits import logit_edits
from octavo.runner.sampler import MAX_LOGIT_ROWS
from tests.support.plain_sampling import plain_draw
from tests.support.runner_rig import BACKENDS, Rig, by_token, make_backend, random_tokens
from tests.support.tiny_models import write_tiny_model

VOCAB = 101
PROMPT = random_tokens(45, VOCAB)
REPORTING = SamplingRule(num_logprobs=VOCAB)
INF = math.inf

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two cache groups, head norms and biases."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_windows", vocab_size=VOCAB, torch_dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_chunks_neighbours_blocks_and_capture_change_no_bit(model, backend, dtype):
    with Rig(model, backend, dtype=dtype) as rig:
        expected = rig.score(PROMPT)
        assert rig.score(PROMPT, chunk_size=1) == expected

        def neighbours():
            return [rig.chunk(random_tokens(length, VOCAB, length), REPORTING) for length in (1, 5)]

        assert rig.score(PROMPT, chunk_size=13, neighbours=neighbours) == expected
        assert rig.execute(rig.chunk(PROMPT[:-1], REPORTING))[0].logprobs.top_logprobs == expected[-1].top_logprobs
    for options in ({"block_size": 1}, {"block_size": 7, "enforce_eager": True}):
        with Rig(model, backend, dtype=dtype, **options) as rig:
            assert rig.score(PROMPT, chunk_size=19) == expected


def test_a_chunk_reads_blocks_that_a_later_chunk_of_its_step_fills(model, backend):
    with Rig(model, backend) as rig:
        [expected] = rig.execute(rig.chunk(PROMPT, REPORTING))
        whole = rig.chunk(PROMPT, REPORTING)
        assert rig.execute(replace(whole, start=32), replace(whole, end=32, samples=False)) == [expected, ChunkResult()]


def test_blocks_that_left_a_window_are_not_read(model, backend):
    with Rig(model, backend, block_size=4) as rig:
        whole = rig.chunk(PROMPT, REPORTING)
        [expected] = rig.execute(whole)
        full, windowed = whole.block_tables
        num_gone = (44 - 8 + 1) // 4
        tables = [full, [2**30] * num_gone + windowed[num_gone:]]
        assert rig.execute(replace(whole, start=44, block_tables=tables)) == [expected]


def test_a_step_may_want_no_logits(model, backend):
    with Rig(model, backend) as rig:
        assert rig.execute() == []
        assert rig.execute(replace(rig.chunk(PROMPT, REPORTING), samples=False)) == [ChunkResult()]


def test_a_crowd_beyond_one_slice_of_logits(model, backend):
    with Rig(model, backend) as rig:
        chunks = []
        for index in range(MAX_LOGIT_ROWS + 12):
            rule = SamplingRule(1.0, seed=index, num_logprobs=[None, 0, 3][index % 3], num_prompt_logprobs=index % 2)
            chunk = rig.chunk(random_tokens(2, VOCAB, index), rule)
            chunks.append(replace(chunk, samples=index % 9 != 0, scored=range(1, 1 + (index % 5 == 0))))
        together = rig.execute(*chunks)
        assert together == [rig.execute(chunk)[0] for chunk in chunks]
    for chunk, result in zip(chunks, together, strict=True):
        assert (result.token_id is not None) == chunk.samples
        assert [report.token_id for report in result.prompt_logprobs] == [chunk.token_ids[p] for p in chunk.scored]
        count = len(result.logprobs.top_token_ids) if result.logprobs else None
        assert count == (chunk.rule.num_logprobs if chunk.samples else None)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


def test_the_four_logprobs_modes(model, backend):
    rule = SamplingRule(0.5, top_k=4, logit_bias={7: 20.0}, num_logprobs=VOCAB, num_prompt_logprobs=2)
    results = {}
    for mode in ("raw_logits", "raw_logprobs", "processed_logits", "processed_logprobs"):
        with Rig(model, backend, logprobs_mode=mode) as rig:
            [results[mode]] = rig.execute(replace(rig.chunk(PROMPT[:6], rule), scored=range(1, 6)))
    values = {mode: by_token(result.logprobs) for mode, result in results.items()}
    processed = values["raw_logits"].copy()
    processed[7] += 20
    processed = np.where(processed >= np.sort(processed)[-4], processed * 2, -INF)
    assert abs(np.logaddexp.reduce(values["raw_logits"])) > 1
    np.testing.assert_allclose(values["raw_logprobs"], log_softmax(values["raw_logits"]), atol=1e-5)
    np.testing.assert_allclose(values["processed_logits"], processed, atol=1e-5)
    np.testing.assert_allclose(values["processed_logprobs"], log_softmax(processed), atol=1e-5)
    for mode, result in results.items():
        assert (result.token_id, result.logprobs.token_id, result.logprobs.logprob) == (7, 7, values[mode][7])
        assert result.logprobs.rank == 1 + (values[mode] > values[mode][7]).sum()
        assert result.prompt_logprobs == results["raw_logprobs"].prompt_logprobs


LOGITS = [2.0, -2.0, 4.0, -1.0, 1.0, 3.0]
HISTORY, NUM_PROMPT_TOKENS = [0, 1, 2, 2, 3, 2], 3  # The output is 2, 3, 2.


def words(*spellings):
    return [array("i", token_ids) for token_ids in spellings]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repetition_penalty": 2.0}, [1, -4, 2, -2, 1, 3]),
        ({"frequency_penalty": 0.5}, [2, -2, 3, -1.5, 1, 3]),
        ({"presence_penalty": -0.5}, [2, -2, 4.5, -0.5, 1, 3]),
        ({"logit_bias": {4: 1.5, 0: -1.0}}, [1, -2, 4, -1, 2.5, 3]),
        ({"allowed_token_ids": [1, 4], "logit_bias": {0: 100.0}}, [-INF, -2, -INF, -INF, 1, -INF]),
        ({"min_tokens": 4, "stop_token_ids": {2, 5}, "logit_bias": {5: 100.0}}, [2, -2, -INF, -1, 1, -INF]),
        ({"bad_words": words([0], [3, 2, 4], [2, 3, 2, 1], [3, 5], [2, 2, 3, 2, 3])}, [-INF, -INF, 4, -1, -INF, 3]),
        (  # The bias flips token 3's sign before repetition looks at it: (-1 + 5) / 2 - 0.5 - 0.25.
            {"logit_bias": {3: 5.0}, "repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25},
            [1, -4, 0.75, 1.25, 1, 3],
        ),
        ({}, None),
        ({"min_tokens": 3, "stop_token_ids": {2}, "bad_words": words([3, 5])}, None),
    ],
)
def test_edits_against_values_worked_out_by_hand(backend, settings, expected):
    history = [*HISTORY, 5]  # A token beyond the chunk's end must not count.
    edits = logit_edits(Chunk(history, NUM_PROMPT_TOKENS, 5, 6, [], SamplingRule(**settings), samples=True))
    if expected is None:
        assert edits is None
        return
    with closing(make_backend(backend, exact=True)) as ops:
        logits = ops.from_host(np.array([LOGITS], np.float32))
        [token_id] = ops.sample(logits, [Draw(0, 0.0, 0, 1.0, 0.0, 0, 6, edits)], keep_processed=True)
        assert ops.to_host(logits)[0].tolist() == expected
    assert token_id == np.argmax(expected)


def test_a_draw_is_keyed_by_the_seed_and_the_new_position(model, backend):
    with Rig(model, backend, logprobs_mode="raw_logits") as rig:
        rules = [replace(REPORTING, temperature=1.5, seed=seed) for seed in range(8)]
        results = rig.execute(*(rig.chunk(PROMPT[:3], rule) for rule in rules))
    logits = by_token(results[0].logprobs).tolist()
    expected = [plain_draw(logits, Draw(0, 1.5, 0, 1.0, 0.0, seed, 3)) for seed in range(8)]
    assert [result.token_id for result in results] == expected
    assert len(set(expected)) > 3
