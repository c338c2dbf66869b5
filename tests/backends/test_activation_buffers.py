"""Which of the CPU back end's buffers stay in memory."""

import weakref
from ctypes import c_int32

import pytest

from octavo.backends.cpu import memory

VOCABULARY = 152_064


@pytest.fixture
def regions(monkeypatch):
    """A weak reference to everything that is reserved."""
    regions, reserve = [], memory.reserve

    def watched(size):
        region = reserve(size)
        regions.append(weakref.ref(region))
        return region

    monkeypatch.setattr(memory, "reserve", watched)
    return regions


def take_pairs(buffers, sizes):
    for rows in sizes:
        logits, copy = (buffers.take(rows, VOCABULARY, c_int32(rows)) for _ in range(2))
        assert logits.native.data != copy.native.data
        del logits, copy


def test_batches_of_every_size_leave_only_the_buffers_of_the_largest(regions):
    buffers = memory.Buffers()
    take_pairs(buffers, range(1, 65))
    assert sum(region() is not None for region in regions) == 2
    reserved = len(regions)
    take_pairs(buffers, range(64, 0, -1))
    assert len(regions) == reserved


def test_a_recording_keeps_all_that_it_points_at(regions):
    buffers = memory.Buffers(recording=True)
    take_pairs(buffers, range(1, 65))
    assert len(regions) > 2
    assert all(region() is not None for region in regions)
