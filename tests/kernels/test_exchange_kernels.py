"""Exchanges through shared memory, against numpy. Each rank is a thread, with a mapping and a pool of its own."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest

from octavo.backends.base import StepLimits
from octavo.backends.cpu import exchange
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.cpu.library import Library
from octavo.core.parallelism import Parallelism
from tests.kernels.test_expert_and_adapter_kernels import token_batch

# Then two items, a scattered sum, two rounds, and a row that is longer than a round.
SHAPES = [(0, 5), (1, 1), (3, 37), (7, 1301), (67, 1001), (131, 4099), (1, 2**19 + 3)]


@pytest.fixture
def run_ranks(make_backend, builds, monkeypatch):
    """`make_backend` puts guards round every buffer."""
    variant = make_backend().library.variant
    monkeypatch.setattr(exchange, "Library", lambda _, threads: Library(variant, threads, builds[variant.name]))

    def run(parallel, action):
        def as_rank(rank):
            collectives = exchange.SharedMemoryCollectives(file.fileno(), rank)
            collectives.join()
            library = Library(variant, 1 + rank.index % 2, builds[variant.name])
            return action(CpuBackend(exact=True, library=library), collectives, rank)

        with tempfile.TemporaryFile() as file, ThreadPoolExecutor(parallel.num_devices) as pool:
            return list(pool.map(as_rank, parallel.ranks()))

    return run


NOISE = np.random.default_rng(0).standard_normal(600_000, np.float32) ** 9
"""Of very different magnitudes, so that the order of a sum shows."""


def values_of(index, shape):
    return NOISE[1000 * index :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("parallel", [Parallelism(2), Parallelism(3, 2)], ids=["tp2", "tp3-pp2"])
def test_sums_are_in_rank_order_and_gathers_side_by_side(run_ranks, parallel):
    def act(backend, collectives, rank):
        results = []
        for shape in SHAPES:
            values = values_of(rank.index, shape)
            total = backend.ranks.sum(backend.from_host(values), collectives)
            width = parallel.tensor * shape[1] - (shape[1] > 1)  # The last rank has a column fewer.
            joined = backend.ranks.gather(
                backend.from_host(values[:, : width - rank.tensor * shape[1]]), width, collectives
            )
            results.append((total.values, joined.values))
        return results

    for rank, results in zip(parallel.ranks(), run_ranks(parallel, act), strict=True):
        for shape, (total, joined) in zip(SHAPES, results, strict=True):
            terms = [values_of(rank.index - rank.tensor + peer, shape) for peer in range(parallel.tensor)]
            assert np.array_equal(total, reduce(np.add, terms))
            assert total.size < 99 or len(terms) < 3 or not np.array_equal(total, reduce(np.add, terms[::-1]))
            assert np.array_equal(joined, np.hstack(terms)[:, : -1 if shape[1] > 1 else None])


@pytest.mark.parametrize("late_stage", [0, 2])
def test_stages_pass_rows_on_in_order_though_one_sleeps_or_the_pipe_fills(run_ranks, late_stage):
    def act(backend, collectives, rank):
        time.sleep(0.05 * (rank.stage == late_stage))
        results = []
        for shape in SHAPES:
            if rank.stage == 0:
                x = backend.from_host(values_of(rank.tensor, shape))
            else:
                x = backend.ranks.receive(shape[1], backend.upload(token_batch([0] * shape[0])), collectives)
            results.append(backend.to_host(x))
            if not rank.in_last_stage:
                backend.ranks.send(x, collectives)
                x.values[:] = 0
        return results

    for tensor, results in enumerate(run_ranks(Parallelism(2, 3), act)[-2:]):
        assert all(np.array_equal(rows, values_of(tensor, shape)) for shape, rows in zip(SHAPES, results, strict=True))


def test_a_recorded_step_exchanges_within_one_native_call(run_ranks):
    def act(backend, collectives, rank):
        table = backend.load_matrix([values_of(rank.index, (9, 40))])
        library, calls = backend.library, []
        run = library.run
        library.run = lambda table: calls.append(len(table)) or run(table)
        step = backend.capture(
            lambda batch: backend.ranks.gather(
                backend.ranks.sum(backend.embed(table, batch), collectives), 80, collectives
            ),
            StepLimits(4, 1, 1),
        )
        return [backend.to_host(step(token_batch(ids))) for ids in ([8, 0, 3], [5])], calls

    total = np.tile(values_of(0, (9, 40)) + values_of(1, (9, 40)), 2)
    for (first, second), calls in run_ranks(Parallelism(2), act):
        assert np.array_equal(first, total[[8, 0, 3]]) and np.array_equal(second, total[[5]])
        assert calls == [3, 3]


def test_host_buffers(run_ranks):
    def act(backend, collectives, rank):
        part, parts = values_of(rank.index, (2, 5)).copy(), np.empty((2, 2, 5), np.float32)
        collectives.gather(part, parts)
        collectives.sum(part)
        return part, parts

    terms = [values_of(index, (2, 5)) for index in range(2)]
    for total, parts in run_ranks(Parallelism(2), act):
        assert np.array_equal(total, sum(terms)) and np.array_equal(parts, terms)
