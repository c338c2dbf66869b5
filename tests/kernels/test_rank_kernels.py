"""A rank's part of the embedding and of the experts, against float64 arithmetic."""

import numpy as np

from tests.kernels.test_expert_and_adapter_kernels import Weights, assert_close, backends, token_batch


def test_tokens_that_a_table_lacks_get_zeros(make_backend):
    table = np.random.default_rng(0).standard_normal((33, 263), np.float32)
    for backend, _ in backends(make_backend, "float32"):
        rows = backend.embed(backend.load_matrix([table]), backend.upload(token_batch([99, 100, 132, 133, 9000])), 100)
        np.testing.assert_array_equal(backend.to_host(rows), np.pad(table[[0, 32]], ((1, 2), (0, 0))))


def test_routes_to_other_ranks_experts_are_skipped(make_backend):
    for backend, tolerance in backends(make_backend, "float32"):
        rng, rows, width, inner, mine = np.random.default_rng(1), 61, 38, 22, range(3, 6)
        gate_ups = {e: Weights.load(backend, rng, "float32", inner, width, gated=True) for e in mine}
        downs = {e: Weights.load(backend, rng, "float32", width, inner) for e in mine}
        x, slots = rng.standard_normal((rows, width), np.float32), rng.integers(4, size=rows)
        chosen, shares = rng.random((rows, 9)).argsort()[:, :2], rng.random((rows, 2), np.float32)
        expected = np.zeros((rows, width))
        for (row, place), expert in np.ndenumerate(chosen):
            if expert in mine:
                gate, up = np.split(gate_ups[expert].by_slot[slots[row]] @ x[row], 2)
                gate, up = np.minimum(gate, 0.8), np.clip(up, -0.8, 0.8)
                expected[row] += (
                    shares[row, place] * downs[expert].by_slot[slots[row]] @ (gate / (1 + np.exp(-gate)) * up)
                )
        stacks = [backend.load_stack([weights.matrix for weights in half.values()]) for half in (gate_ups, downs)]
        routes = np.hstack([chosen, shares]).astype(np.float32)
        for kept in slice(None), ~expected.any(axis=1):  # Of the second lot, none has anything to do here.
            arrays = [backend.from_host(values[kept].astype(np.float32)) for values in (x, routes, slots[:, None])]
            mixed = backend.mix_experts(*arrays[:2], *stacks, slots=arrays[2], first_expert=mine.start)
            assert_close(backend.to_host(mixed), expected[kept], tolerance)
