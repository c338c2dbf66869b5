import ml_dtypes
import numpy as np
import pytest

from octavo.backends.base import Activation, Batch, LowRank
from octavo.backends.portable.backend import PortableBackend

BF16 = ml_dtypes.bfloat16
# The last two take the integer path: the 12-bit code and plain int16.
FORMATS = [(np.float32, True), (np.float16, True), (BF16, True), (BF16, False), (np.float16, False)]
each_format = pytest.mark.parametrize(("dtype", "exact"), FORMATS)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def linear(backend, x, weight):
    return backend.to_host(backend.linear(backend.from_host(x), backend.load_matrix([weight])))


def embed(backend, table, token_ids):
    ids = np.array(token_ids, np.int32)
    batch = Batch(ids, ids, np.array([0, len(ids)], np.int32), np.zeros((1, 1, 1), np.int32), ids[:0])
    return backend.to_host(backend.embed(backend.load_matrix([table]), backend.upload(batch)))


def assert_close(actual, expected, exact):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=(3e-6 if exact else 4e-4) * np.abs(expected).max())


@each_format
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 7), (13, 70, 257), (41, 31, 515), (2, 64, 256)]
)
def test_products_match_the_portable_ops(make_backend, dtype, exact, rows, outputs, inputs):
    x, residual = normal(rows, inputs), normal(rows, 2 * outputs, seed=1)
    parts = [normal(outputs, inputs, dtype=dtype, seed=seed) for seed in (2, 3)]
    bias = normal(2 * outputs, dtype=dtype)

    def run(backend):
        plain = backend.linear(backend.from_host(x), backend.load_matrix(parts, bias), backend.from_host(residual))
        gated = backend.gated_linear(backend.from_host(x), backend.load_gated_matrix(*parts, bias))
        return backend.to_host(plain), backend.to_host(gated)

    for actual, expected in zip(run(make_backend(exact)), run(PortableBackend(exact=True)), strict=True):
        assert_close(actual, expected, exact)


@each_format
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(make_backend, dtype, exact):
    x, weight = normal(530, 261), normal(37, 261, dtype=dtype)
    together = linear(make_backend(exact), x, weight)
    alone = make_backend(exact, threads=1)
    matrix = alone.load_matrix([weight])
    for rows in [*range(1, 27), 49]:
        np.testing.assert_array_equal(alone.to_host(alone.linear(alone.from_host(x[-rows:]), matrix)), together[-rows:])


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_integer_sums_survive_their_worst_cases(make_backend, dtype):
    """Parallel vectors reach the Cauchy-Schwarz bound; the sweep finds each power-of-two scale's very edge."""
    weight = np.repeat(np.linspace(1, 2, 129)[:, None], 512, axis=1)
    weight = np.concatenate([weight, -weight, np.eye(4, 512) * 255 / 128, np.zeros((1, 512))]).astype(dtype)
    for x in (np.ones(512), np.full(512, -1e30), np.full(512, 1e-20), np.eye(1, 512)[0], np.linspace(0.9, 1.1, 512)):
        x = np.tile(x, (21, 1)).astype(np.float32)  # enough rows for every kind of tile
        assert_close(linear(make_backend(False), x, weight), x.astype(float) @ weight.astype(float).T, False)
    assert not linear(make_backend(False), np.zeros((1, 512), np.float32), weight).any()


@each_format
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row_or_column(make_backend, dtype, exact, poison):
    x, weight = normal(5, 300), normal(40, 300, dtype=dtype)
    clean = linear(make_backend(exact), x, weight)
    x[2, 17] = weight[7, 290] = poison
    spoiled = linear(make_backend(exact), x, weight)
    reached = np.logical_or.outer(np.arange(5) == 2, np.arange(40) == 7)
    np.testing.assert_array_equal(np.isfinite(spoiled), ~reached)
    np.testing.assert_array_equal(spoiled[~reached], clean[~reached])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_exact_embeddings_are_the_checkpoints_own(make_backend, dtype):
    table, token_ids = normal(70, 263, dtype=dtype), [69, 0, 31, 32, 48, 0]
    table[0, :4] = [6e-8, -3e-6, 65000, 0]
    np.testing.assert_array_equal(embed(make_backend(), table, token_ids), table[token_ids].astype(np.float32))


def test_integer_weights_keep_all_but_the_tiniest_bfloat16_exactly(make_backend):
    table = normal(64, 512, dtype=BF16)
    stored, given = embed(make_backend(False), table, range(64)), table.astype(np.float32)
    np.testing.assert_array_equal(stored[abs(given) >= 1 / 8], given[abs(given) >= 1 / 8])
    assert abs(stored - given).max() <= 2**-11


def test_unaligned_read_only_weights_load(make_backend):
    weight, x = normal(33, 50, dtype=BF16), normal(2, 50)
    shifted = np.frombuffer(b"\0" + weight.tobytes(), BF16, offset=1).reshape(weight.shape)
    for exact in (True, False):
        np.testing.assert_array_equal(linear(make_backend(exact), x, shifted), linear(make_backend(exact), x, weight))


def test_the_activation_is_right_over_its_whole_range(make_backend):
    backend, gates = make_backend(), np.concatenate([np.linspace(-30, 30, 601), [-1e4, -100, 100, 1e4]])
    matrix = backend.load_gated_matrix(np.array([[1, 0]], np.float32), np.array([[0, 1]], np.float32))
    x = np.stack([gates, np.ones_like(gates)], axis=1).astype(np.float32)
    expected = x[:, 0] * np.exp(-np.logaddexp(0, -x[:, 0].astype(float)))
    actual = backend.to_host(backend.gated_linear(backend.from_host(x), matrix))[:, 0]
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=1e-30)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (9, 37), (4, 960)])
def test_norm_matches_the_portable_op(make_backend, rows, width):
    def run(backend):
        x, weight = backend.from_host(normal(rows, width)), backend.load_vector(normal(width, dtype=BF16))
        return backend.to_host(backend.rms_norm(x, weight, 1e-2))

    assert_close(run(make_backend()), run(PortableBackend(exact=True)), True)


# Matrices that are loaded `in_bulk`, which AMX multiplies in three byte products


def bulk_linear(backend, x, weight):
    return backend.to_host(backend.linear(backend.from_host(x), backend.load_matrix([weight], in_bulk=True)))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 16, 64), (16, 1, 64), (17, 35, 320), (41, 32, 1088), (3, 33, 70)]
)
def test_products_in_bulk_match_float64(make_backend, dtype, rows, outputs, inputs):
    backend = make_backend(False)
    x, residual, bias = normal(rows, inputs), normal(rows, 2 * outputs, seed=1), normal(2 * outputs)
    parts = [normal(outputs, inputs, dtype=dtype, seed=seed) for seed in (2, 3)]
    sums = x.astype(float) @ np.concatenate(parts).astype(float).T + bias
    gate, up = np.split(sums, 2, axis=1)
    plain = backend.load_matrix(parts, bias, activation=Activation("relu"), in_bulk=True)
    gated = backend.load_gated_matrix(*parts, bias, in_bulk=True)
    x, residual_rows = backend.from_host(x), backend.from_host(residual)
    assert_close(backend.to_host(backend.linear(x, plain, residual_rows)), np.maximum(sums, 0) + residual, False)
    assert_close(backend.to_host(backend.gated_linear(x, gated)), gate * (1 + np.tanh(gate / 2)) / 2 * up, False)


def test_a_row_in_bulk_has_the_same_bits_in_any_batch_and_beside_an_adapter(make_backend):
    x, weight = normal(300, 576), normal(37, 576, dtype=np.float16)
    together = bulk_linear(make_backend(False), x, weight)
    alone = make_backend(False, threads=1)
    matrix = alone.load_matrix([weight], in_bulk=True)
    for rows in (1, 15, 16, 17, 33):
        np.testing.assert_array_equal(alone.to_host(alone.linear(alone.from_host(x[-rows:]), matrix)), together[-rows:])

    a, b = normal(4, 576, dtype=BF16).astype(np.float32), normal(37, 4, dtype=BF16).astype(np.float32)
    alone.set_adapter(matrix, 1, [LowRank(0, a, b)])
    slots = alone.from_host(np.float32(np.arange(40) % 2)[:, None])
    mixed = alone.to_host(alone.linear(alone.from_host(x[:40]), matrix, slots=slots))
    np.testing.assert_array_equal(mixed[::2], together[:40:2])
    assert_close(mixed[1::2], x[1:40:2].astype(float) @ (weight + b.astype(float) @ a).T, False)


@pytest.mark.parametrize("outlier", [1, 30, 255, 1e4])
def test_products_in_bulk_are_closer_than_bfloat16s(make_backend, outlier):
    x, weight = normal(32, 1024), normal(64, 1024, dtype=np.float16)
    x[np.arange(32), np.arange(32) * 31] *= outlier
    weight[np.arange(64), np.arange(64) * 13] *= min(outlier, 20)
    exact = x.astype(float) @ weight.astype(float).T
    rounded = x.astype(BF16).astype(float) @ weight.astype(BF16).astype(float).T
    assert np.linalg.norm(bulk_linear(make_backend(False), x, weight) - exact) < np.linalg.norm(rounded - exact) / 2


def test_a_value_that_is_not_finite_spoils_just_its_row_in_bulk(make_backend):
    x = normal(4, 128)
    x[0, 5], x[1, 100], x[2] = np.nan, np.inf, 0
    out = bulk_linear(make_backend(False), x, normal(5, 128, dtype=BF16))
    assert not np.isfinite(out[:2]).any() and not out[2].any() and np.isfinite(out[3]).all()
