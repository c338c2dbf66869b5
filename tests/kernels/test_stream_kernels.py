import numpy as np
import pytest

from octavo.backends.portable.backend import PortableBackend
from octavo.backends.streams import MAX_STREAMS, StreamGates

EPS = 1e-3
"""Large enough to show in every place where it is added."""


def inputs(rows, count, width, sharpness=1):
    rng = np.random.default_rng([count, width])
    streams, update, logits, base = (
        rng.standard_normal(shape, np.float32)
        for shape in ((rows, count * width), (rows, width), (rows, count * (2 + count)), count * (2 + count))
    )
    return streams, update, logits * sharpness, np.array([0.7, 1.3, 2.1], np.float32), base


def run(backend, count, rounds, streams, update, logits, scale, base):
    gates = StreamGates(count, backend.load_vector(scale), backend.load_vector(base), EPS, rounds)
    streams, update, logits = map(backend.from_host, (streams, update, logits))
    results = backend.streams.collapse(streams, logits, gates), backend.streams.merge(streams, update, logits, gates)
    return np.hstack([backend.to_host(result) for result in results])


def in_float64(count, rounds, streams, update, logits, scale, base):
    rows = len(streams)
    logits = logits.astype(np.float64) * np.repeat(scale, [count, count, count**2]) + base
    reading, writing = np.split((1 + np.tanh(logits[:, : 2 * count] / 2)) / 2, 2, axis=1)
    mixing = logits[:, 2 * count :].reshape(rows, count, count)
    mixing = np.exp(mixing - np.logaddexp.reduce(mixing, axis=2, keepdims=True)) + EPS
    mixing /= mixing.sum(1, keepdims=True) + EPS
    for _ in range(rounds - 1):
        mixing /= mixing.sum(2, keepdims=True) + EPS
        mixing /= mixing.sum(1, keepdims=True) + EPS
    streams = streams.reshape(rows, count, -1)
    merged = 2 * writing[:, :, None] * update[:, None] + np.einsum("rij,riw->rjw", mixing, streams)
    return np.hstack([np.einsum("ri,riw->rw", reading + EPS, streams), merged.reshape(rows, -1)])


@pytest.mark.parametrize(
    ("count", "width", "rounds", "sharpness"),
    [(4, 64, 20, 1), (4, 37, 1, 1), (1, 1, 2, 1), (3, 21, 3, 100), (17, 5, 2, 1), (MAX_STREAMS, 3, 2, 1)],
)
def test_collapse_and_merge(make_backend, count, width, rounds, sharpness):
    arrays = inputs(5, count, width, sharpness)
    expected = in_float64(count, rounds, *arrays)
    for backend in (make_backend(), PortableBackend(exact=True)):
        np.testing.assert_allclose(run(backend, count, rounds, *arrays), expected, rtol=0, atol=2e-5)


def test_a_row_has_the_same_bits_alone(make_backend):
    streams, update, logits, *vectors = inputs(9, 4, 45)
    for many, one in ((make_backend(), make_backend(threads=1)), (PortableBackend(exact=True),) * 2):
        together = run(many, 4, 20, streams, update, logits, *vectors)
        for row in range(len(streams)):
            alone = run(one, 4, 20, *(x[row : row + 1] for x in (streams, update, logits)), *vectors)
            np.testing.assert_array_equal(alone[0], together[row])


def test_collapse_needs_only_the_reading_part(make_backend):
    streams, _, logits, scale, base = arrays = inputs(3, 4, 19)
    backend = make_backend()
    gates = StreamGates(4, backend.load_vector(scale[:1]), backend.load_vector(base[:4]), EPS, 20)
    collapsed = backend.streams.collapse(backend.from_host(streams), backend.from_host(logits[:, :4]), gates)
    np.testing.assert_array_equal(backend.to_host(collapsed), run(backend, 4, 20, *arrays)[:, :19])


def test_spread(make_backend):
    x = inputs(3, 1, 13)[0]
    for backend in (make_backend(), PortableBackend(exact=True)):
        np.testing.assert_array_equal(backend.to_host(backend.streams.spread(backend.from_host(x), 5)), np.tile(x, 5))
