"""Towers, M-RoPE, deepstack and spans that attend both ways on the gpu back end, against transformers."""

from contextlib import closing

import numpy as np
import pytest

from octavo.backends.gpu.backend import GpuBackend
from tests.support.gpu_rig import ON_CARD
from tests.support.tiny_vision import expected_logprobs, make_prompt, reference, run, start, write_vision_model

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_small"])
def test_a_picture_and_the_tokens_after_it(name, tmp_path, unprofiled, monkeypatch):
    if not ON_CARD:
        monkeypatch.setattr("octavo.runner.runner.profiling_tiles", lambda *arguments: ())
    with closing(start(write_vision_model(tmp_path, name), backend="gpu", max_num_batched_tokens=8)) as engine:
        prompt = make_prompt(engine.info.model.vision, 3, (2, 3, 0), 1)
        [answer] = run(engine, prompt.request(max_tokens=3, scored=True))
    assert np.abs(answer.logprobs - expected_logprobs(reference(name), prompt, answer.token_ids)).max() < 2e-3


def test_a_tower_in_pieces(tmp_path, unprofiled, monkeypatch):
    """Only a tile that is cut has its rows put together on the device."""
    starts, put_rows = [], GpuBackend.put_rows
    monkeypatch.setattr(GpuBackend, "put_rows", lambda *arguments: starts.append(arguments[2]) or put_rows(*arguments))
    monkeypatch.setattr("octavo.runner.runner.profiling_tiles", lambda *arguments: ())
    monkeypatch.setattr("octavo.engine.tower_queue.tower_piece_flops", lambda step_flops: 100_000)
    with closing(start(write_vision_model(tmp_path, "qwen3_vl"), backend="gpu")) as engine:
        prompt = make_prompt(engine.info.model.vision, 1, (2, 3, 0), 1)
        [answer] = run(engine, prompt.request(max_tokens=1, scored=True))
    assert np.abs(answer.logprobs - expected_logprobs(reference("qwen3_vl"), prompt, answer.token_ids)).max() < 2e-3
    assert 0 in starts and max(starts) > 0
