"""Each family with two pictures of odd sizes, in chunks that cut through them, at every position."""

import numpy as np
import pytest

from tests.support.tiny_vision import MODELS, expected_logprobs, reference, run, two_pictures

TOLERANCE = 5e-4


def gap(engine, name):
    prompt = two_pictures(engine.info.model.vision)
    [answer] = run(engine, prompt.request(scored=True))
    return np.abs(answer.logprobs - expected_logprobs(reference(name), prompt, answer.token_ids)).max()


@pytest.mark.parametrize("backend", ["cpu", pytest.param("portable", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", MODELS)
def test_every_position(engine_of, name, backend):
    assert gap(engine_of(name, backend=backend, max_num_batched_tokens=7), name) < TOLERANCE
