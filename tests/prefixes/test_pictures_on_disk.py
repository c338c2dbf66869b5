"""A prefix with pictures comes back by their pixels, and the tower does not read them again."""

from contextlib import closing

import numpy as np

from octavo.runner.pictures import Pictures
from tests.support.tiny_vision import make_prompt, run, start, write_vision_model


def test_a_picture_counts_by_its_pixels(tmp_path, monkeypatch):
    model, tiles_read, run_tower = write_vision_model(tmp_path / "model", "qwen3_vl"), [], Pictures.run
    monkeypatch.setattr(Pictures, "run", lambda own, order: tiles_read.extend(order.runs) or run_tower(own, order))

    def life(seed):
        tiles_read.clear()
        with closing(start(model, prefix_cache_dir=str(tmp_path))) as engine:
            [answer] = run(engine, make_prompt(engine.info.model.vision, 3, (3, 5, seed), 20).request())
        return answer, bool(tiles_read)

    (cold, _), (other, other_was_read), (warm, was_read) = life(1), life(2), life(1)
    assert (other.num_cached_tokens, other_was_read) == (0, True)
    assert (warm.num_cached_tokens, was_read) == (32, False)
    assert np.array_equal(warm.logprobs, cold.logprobs) and not np.array_equal(other.logprobs, cold.logprobs)
