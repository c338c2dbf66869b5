"""Who runs when there are more adapters than slots."""

import pytest

from octavo.core.adapter import Adapter
from tests.engine.rig import Rig

A, B, C = (Adapter(name, f"digest of {name}", {}) for name in "abc")


def test_a_turn_serves_all_who_had_arrived_and_the_base_model_needs_none():
    rig = Rig(enable_lora=True)
    for adapter in (A, B, A, None, B):
        rig.add([1, 2], 2, adapter=adapter)
    assert [rig.step() for _ in range(4)] == [[0, 2, 3], [0, 2, 3], [1, 4], [1, 4]]
    rig.check_outputs()


def test_latecomers_join_a_turn_only_while_nobody_waits_for_its_slot():
    rig = Rig(enable_lora=True, max_loras=2)
    rig.add([1], 4, adapter=A)
    rig.add([1], 9, adapter=B)
    rig.step()
    rig.add([1], 1, adapter=A)
    assert rig.step() == [0, 1, 2]
    for adapter in (C, A, B):
        rig.add([1], 3, adapter=adapter)
    assert [rig.step() for _ in range(3)] == [[0, 1, 5], [0, 1, 5], [1, 3, 5]]
    stats = rig.engine.stats()
    assert (stats.running_adapters, stats.waiting_adapters) == ({"b", "c"}, {"a"})
    assert (stats.num_waiting, stats.num_deferred) == (1, 1)


def test_a_steady_stream_starves_no_other_adapter():
    rig = Rig(enable_lora=True)
    rig.add([1], 5, adapter=A)
    rig.step()
    other = rig.add([1], 1, adapter=B)
    for _ in range(5):
        rig.add([1], 5, adapter=A)
        rig.step()
    assert other in rig.finish_order


@pytest.mark.parametrize(("priority", "served"), [(-1, 1), (0, 0)])
def test_only_a_better_priority_takes_a_slot_by_force(priority, served):
    rig = Rig(enable_lora=True, scheduling_policy="priority")
    rig.add([1], 5, adapter=A)
    rig.step()
    rig.add([1], 1, adapter=B, priority=priority)
    assert rig.step() == [served]
    rig.drain()
    rig.check_outputs()


def test_a_salt_cannot_pose_as_an_adapter():
    rig, prompt = Rig(enable_lora=True), list(range(13))
    assert rig.run(prompt, adapter=A) == 0
    assert [rig.run(prompt, cache_salt=salt) for salt in (A.name, A.digest)] == [0, 0]
    assert rig.run(prompt, adapter=Adapter("another name", A.digest, {})) == 12
