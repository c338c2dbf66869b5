"""Sampling and scoring, against the portable ops."""

import itertools

import numpy as np
import pytest
import torch

from octavo.backends.base import Draw
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels import selection
from octavo.backends.portable.backend import PortableBackend
from tests.kernels.test_sampling_kernels import awkward_logits, random_edits
from tests.support.gpu_rig import NARROW, ON_CARD

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # The interpreter's, about inf.
PORTABLE = PortableBackend(exact=True)


@pytest.mark.parametrize(("vocabulary", "step"), [(1, 9), (257, 1), (9001, 7)])
def test_sampling(gpu, vocabulary, step):
    rng = np.random.default_rng(0)
    settings = [(0, 0, 1, 0)] * 2 + list(itertools.product([0.01, 0.8], [0, 1, 40, 2**40], [1, 0.93, 1e-60], [0, 0.05]))
    seeds = rng.integers(2**64, size=len(settings), dtype=np.uint64).tolist()
    draws = [
        Draw(row, *setting, seeds[row], 3 * row, random_edits(rng, vocabulary) if row % 3 == 1 else None)
        for row, setting in enumerate(settings)
    ][::-step]
    logits = awkward_logits(len(settings), vocabulary)

    def run(ops):
        processed = ops.from_host(logits)
        return ops.sample(processed, draws, keep_processed=True), ops.to_host(processed)

    for actual, expected in zip(run(GpuBackend(gpu)), run(PORTABLE), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_vocabulary_of_150_000(gpu, monkeypatch):
    """Logits rounded to bfloat16, as a model's are, so many tie. The narrow nucleus makes the first winner lose."""
    rng, shortlists, find = np.random.default_rng(0), [], selection._find_shortlists
    monkeypatch.setattr(selection, "_find_shortlists", lambda *args: shortlists.append(find(*args)) or shortlists[-1])
    settings = [(0, 0, 1, 0), (0.7, 20, 0.8, 0), (1, 0, 0.05, 0), (1, 0, 1, 0.3)]
    if ON_CARD:
        settings += itertools.product([0.3, 1.5], [0, 1, 50, 1000, 40_000], [1, 0.9, 0.3], [0, 0.01])
    draws = [Draw(row, *setting, 11 + row, row) for row, setting in enumerate(settings)]
    logits = (2 * torch.from_numpy(rng.standard_normal((len(draws), 150_000), np.float32))).bfloat16().float().numpy()
    ops, one = GpuBackend(gpu), np.int32([1])
    tokens = ops.sample(ops.from_host(logits), draws)
    np.testing.assert_array_equal(tokens, PORTABLE.sample(logits.copy(), draws))
    width = 2 + 37 * 64  # A list's length and first winner, and room for the runs of 37 parts.
    lengths, first_winners = shortlists[0][1][: len(draws) * width].view(-1, width)[:, :2].T.tolist()
    assert 20 <= lengths[1] < 30 and max(lengths[0], lengths[3]) < 30  # Of 2,344 runs.
    assert first_winners[2] != tokens[2]
    actual, expected = (own.score(own.from_host(logits), one, one, 20, normalise=True) for own in (ops, PORTABLE))
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_array_equal(actual.token_ranks, expected.token_ranks)
    np.testing.assert_allclose(actual.top_values, expected.top_values, rtol=0, atol=1e-5)


def test_the_noise_is_the_contracts(gpu):
    """Among equal logits it alone decides. 16-bit logits end up processed in float32."""
    ops, draws = GpuBackend(gpu), [Draw(row, 0.7, 0, 1, 0, 2**64 - 1 - row, 2**31 - 1 - row) for row in range(12)]
    logits = torch.ones(12, 5000, dtype=NARROW, device=gpu.device)
    expected = PORTABLE.sample(np.ones((12, 5000), np.float32), draws)
    np.testing.assert_array_equal(ops.sample(logits.clone(), draws), expected)
    ops.sample(logits, draws[:1], keep_processed=True)
    assert ops.to_host(logits)[0, 0] == np.float32(1) / np.float32(0.7)


@pytest.mark.parametrize(
    ("vocabulary", "count", "normalise"), [(1, 1, True), (5, 5, False), (2500, 20, True), (9, 0, True)]
)
def test_scoring(gpu, vocabulary, count, normalise):
    logits, rows = awkward_logits(12, vocabulary), np.array([11, 6, 5, 4, 3, 2, 1, 0], np.int32)
    token_ids = np.random.default_rng(0).integers(vocabulary, size=len(rows)).astype(np.int32)
    actual, expected = (
        ops.score(ops.from_host(logits), rows, token_ids, count, normalise=normalise)
        for ops in (GpuBackend(gpu), PORTABLE)
    )
    np.testing.assert_array_equal(actual.token_ranks, expected.token_ranks)
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_allclose(actual.values, expected.values, rtol=0, atol=1e-5)
    np.testing.assert_allclose(actual.top_values, expected.top_values, rtol=0, atol=1e-5)
