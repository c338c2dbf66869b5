"""A flag that the layout leaves with nothing to do says so."""

import logging

import pytest

from octavo import EngineArgs
from octavo.engine.startup import build_engine
from tests.engine.fake_model import SHAPES, FakeExecutor


@pytest.mark.parametrize(
    ("settings", "steps_in_flight", "said"),
    [
        ({"async_scheduling": True}, 1, "--async-scheduling has no effect, as on a CPU"),
        ({"async_scheduling": True, "pipeline_parallel_size": 2}, 2, "--async-scheduling has no effect, as a pipeline"),
        ({"async_scheduling": True, "tensor_parallel_size": 2}, 2, None),
        ({"enable_expert_parallel": True}, 1, "--enable-expert-parallel has no effect"),
        ({"enable_expert_parallel": True, "data_parallel_size": 2}, 1, None),
        ({"enable_expert_parallel": True, "data_parallel_size": 2, "enable_lora": True}, 1, "Under --enable-lora"),
        ({"enable_expert_parallel": True, "tensor_parallel_size": 2}, 1, None),
    ],
)
def test_the_log_says_so(settings, steps_in_flight, said, caplog):
    executor = FakeExecutor(next(iter(SHAPES.values())))
    executor.max_steps_in_flight = steps_in_flight
    with caplog.at_level(logging.INFO, "octavo"):
        build_engine(EngineArgs("model", num_gpu_blocks_override=64, **settings), executor)
    assert (said in caplog.text) if said else ("no effect" not in caplog.text)
