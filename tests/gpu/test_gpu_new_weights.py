"""New weights and sleep on the gpu back end, whose steps must be captured again."""

import pytest

from tests.support.new_weights import bits, start, write_pair
from tests.support.tiny_adapters import read_checkpoint


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_updates_and_sleep_give_a_fresh_starts_bits(tmp_path, unprofiled):
    old, new = write_pair(tmp_path, num_hidden_layers=1)
    settings = {"backend": "gpu", "batch_invariant": True, "num_gpu_blocks_override": 16, "max_num_seqs": 1}
    expected = bits(start(new, **settings), [5, 6, 7], 2)
    llm = start(old, enable_sleep_mode=True, **settings)
    before = bits(llm, [5, 6, 7], 2)
    with pytest.raises(ValueError, match="lacks"):
        llm.load_weights({"model.norm.weight": read_checkpoint(new)["model.norm.weight"]})
    assert bits(llm, [5, 6, 7], 2) == before != expected
    llm.load_weights(read_checkpoint(new))
    assert bits(llm, [5, 6, 7], 2) == expected
    llm.sleep()
    llm.wake_up()
    assert bits(llm, [5, 6, 7], 2) == expected
