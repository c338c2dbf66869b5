from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from octavo.backends.base import Batch, IntegerTensor, LowRank
from octavo.backends.host_weights import RunValues, for_each_row
from tests.support.coded_weights import FORMS

F16, BF16 = np.float16, ml_dtypes.bfloat16
LEVELS = np.array([-128, -99, -70, -41, -20, -9, -1, 0, 2, 7, 19, 33, 58, 81, 104, 127])
KINDS = {
    "q4_0": {"bits": 4, "zero": 8, "run": 32},
    "q4_k": {"bits": 4, "zero": 0, "run": 32, "offsets": True, "steps": True, "base_runs": 8},
    "q5_0": {"bits": 5, "zero": 16, "run": 32},
    "q6_k": {"bits": 6, "zero": 32, "run": 16, "steps": True, "base_runs": 16},
    "q8_0": {"bits": 8, "zero": 128, "run": 32},
    "q2_k": {"bits": 2, "zero": 0, "run": 16, "offsets": True, "steps": True, "base_runs": 16},
    "q3_k": {"bits": 3, "zero": 4, "run": 16, "steps": True, "base_runs": 16},
    "q5_1": {"bits": 5, "zero": 0, "run": 32, "offsets": True},
    "q5_k": {"bits": 5, "zero": 0, "run": 32, "offsets": True, "steps": True, "base_runs": 8},
    "iq4_nl": {"bits": 4, "zero": 0, "run": 32, "levels": True},
    "iq4_xs": {"bits": 4, "zero": 0, "run": 32, "levels": True, "steps": True, "base_runs": 8},
    "gptq": {"bits": 4, "zero": 8, "run": 128},
    "awq": {"bits": 4, "zero": 8, "run": 128, "offsets": True, "offset_steps": True},
    "reordered": {"bits": 4, "zero": 8, "run": 96, "offsets": True, "steps": True, "dtype": BF16, "reordered": True},
    "by channel": {"bits": 8, "zero": 0, "run": None, "offsets": True, "dtype": np.float32},
    "rotated": {"bits": 4, "zero": 8, "run": 128, "rotation": 4},
    "int4": {"bits": 4, "zero": 8, "run": 64, "rotation": 64, "dtype": BF16},
    "int5": {"bits": 5, "zero": 16, "run": 64, "rotation": 64, "dtype": BF16},
    "int8": {"bits": 8, "zero": 128, "run": 256, "rotation": 64, "dtype": BF16},
    "w8": {"bits": 8, "zero": 128, "run": None, "dtype": BF16},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, outputs, inputs, seed=0):
    """A random tensor, and its values in float64, worked out without the tensor's own help."""
    spec, random = KINDS[kind], np.random.default_rng(seed)
    run, rotation = spec["run"] or inputs, spec.get("rotation", 1)
    inputs -= inputs % rotation
    runs, run_of = -(-inputs // run), np.arange(inputs) // run
    step_range = (0, 16) if spec["bits"] == 2 else (-128, 128)

    def run_values(has_steps):
        base = random.normal(size=(outputs, runs)).astype(spec.get("dtype", F16))
        base = base[:, np.arange(runs) // spec.get("base_runs", 1) * spec.get("base_runs", 1)]
        steps = random.integers(*step_range, base.shape, np.int8) if has_steps else None
        return RunValues(base, steps), (base.astype(float) * (1 if steps is None else steps))[:, run_of]

    codes = random.integers(0, 2 ** spec["bits"], (outputs, inputs), np.uint8)
    scales, scale_values = run_values(spec.get("steps"))
    offsets, offset_values = (
        run_values(spec.get("offset_steps", spec.get("steps"))) if spec.get("offsets") else (None, 0)
    )
    levels = for_each_row(LEVELS, outputs) if spec.get("levels") else None
    values = ((codes if levels is None else LEVELS[codes]).astype(float) - spec["zero"]) * scale_values + offset_values
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(rotation)] for i in range(rotation)])
    values = (values.reshape(-1, rotation) @ signs / rotation**0.5).reshape(values.shape)
    order = np.random.default_rng(1).permutation(inputs).astype(np.int32) if spec.get("reordered") else None
    if order is not None:
        values[:, order] = values.copy()
    return IntegerTensor(spec["bits"], codes, spec["zero"], run, scales, offsets, order, rotation, levels), values


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def linear(backend, x, matrix):
    return backend.to_host(backend.linear(backend.from_host(x), matrix))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@each_kind
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 17, 71), (13, 35, 325)])
def test_products_are_exact_or_as_near_as_8_bit_activations_allow(make_backend, kind, rows, outputs, inputs):
    (first, second), values = zip(*(make(kind, outputs, inputs, seed) for seed in (0, 1)), strict=True)
    x = normal(rows, first.shape[1])
    gate, up = (x @ part.T for part in values)
    for exact, bound in ((True, 1e-6), (False, 0.012)):
        backend = make_backend(exact)
        assert relative_error(linear(backend, x, backend.load_matrix([first, second])), np.hstack([gate, up])) < bound
        gated = backend.to_host(backend.gated_linear(backend.from_host(x), backend.load_gated_matrix(first, second)))
        assert relative_error(gated, gate * (1 + np.tanh(gate / 2)) / 2 * up) < 2 * bound


@pytest.mark.parametrize("kind", [*KINDS, "fp4", "nvfp4"])
@pytest.mark.parametrize("inputs", [330, 384, 448, 512])  # The loops for few rows take only whole runs.
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(make_backend, kind, inputs):
    weight = make(kind, 33, inputs)[0] if kind in KINDS else FORMS[kind](np.random.default_rng(0), 33, inputs)
    x, crowd, alone = normal(53, weight.shape[1]), make_backend(False), make_backend(False, threads=1)
    together, matrix = linear(crowd, x, crowd.load_matrix([weight])), alone.load_matrix([weight])
    for rows in (1, 2, 3, 4, 5, 6, 7, 9, 17, 23, 24, 35):
        np.testing.assert_array_equal(linear(alone, x[-rows:], matrix), together[-rows:])


@pytest.mark.parametrize("kind", ["fp4", "nvfp4"])
def test_fp4_keeps_its_values_and_meets_two_bytes_or_one(make_backend, kind):
    rng = np.random.default_rng(0)
    parts, x = [FORMS[kind](rng, outputs, 322) for outputs in (21, 14)], normal(9, 322)
    values = np.vstack([part.dequantise() for part in parts])
    exact, usual = make_backend(True), make_backend(False)
    np.testing.assert_array_equal(linear(exact, np.eye(322, dtype=np.float32), exact.load_matrix(parts)), values.T)
    crowd = normal(150, 322)
    assert relative_error(linear(usual, crowd, usual.load_matrix(parts)), crowd @ values.T) < 1e-4
    as_in_gguf = usual.load_matrix([replace(part, activation_bytes=1) for part in parts])
    assert 1e-4 < relative_error(linear(usual, x, as_in_gguf), x @ values.T) < 0.012


@pytest.mark.parametrize("rows", [1, 9])
def test_the_halves_of_a_gated_matrix_have_their_own_levels(make_backend, rows):
    (gate, gate_values), (up, up_values) = (make("iq4_nl", 19, 64, seed) for seed in (0, 1))
    up = replace(up, codes=15 - up.codes, levels=up.levels[:, ::-1])
    backend, x = make_backend(False), np.sign(normal(rows, 64))
    actual = backend.to_host(backend.gated_linear(backend.from_host(x), backend.load_gated_matrix(gate, up)))
    gates = x @ gate_values.T
    assert relative_error(actual, gates * (1 + np.tanh(gates / 2)) / 2 * (x @ up_values.T)) < 1e-5


@pytest.mark.parametrize("run", [16, 32, 256])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_largest_codes_and_activations_overflow_nothing(make_backend, bits, run):
    """Activations of one magnitude round exactly, so only the last float32 bits may differ."""
    pairs = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.uint8)
    ones = np.vstack([pairs[:, np.arange(256) // width % 2] for width in (4, 2)])
    codes, signs = ones * (2**bits - 1), 1 - 2 * ones.astype(np.float32)
    x, backend = np.vstack([signs, signs * 1e30, signs * 1e-20]), make_backend(False)
    for zero in (0, 2 ** (bits - 1)):
        matrix = backend.load_matrix([IntegerTensor(bits, codes, zero, run, RunValues(np.ones((8, 256 // run), F16)))])
        for rows in (x, x[:4]):
            expected = rows.astype(float) @ (codes.astype(float) - zero).T
            np.testing.assert_allclose(linear(backend, rows, matrix), expected, rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 5])
def test_no_mixture_of_extreme_codes_and_activations_saturates_a_fold(make_backend, bits):
    """A fold multiplies sums of a code and another input's activation, so each quad's neighbour matters too."""
    patterns = np.array(list(product((-1, 0, 1), repeat=4)), np.float32)
    x = np.tile(patterns[:, [0, 1, 0, 1, 2, 3, 2, 3]], 8)
    codes = np.tile(np.array(list(product((0, 2**bits - 1), repeat=4)), np.uint8)[:, [0, 1, 0, 1, 2, 3, 2, 3]], 8)
    backend, zero = make_backend(False), 2 ** (bits - 1)
    matrix = backend.load_matrix([IntegerTensor(bits, codes, zero, 32, RunValues(np.ones((16, 2), F16)))])
    np.testing.assert_allclose(linear(backend, x, matrix), x @ (codes.astype(float) - zero).T, rtol=1e-6)


@pytest.mark.parametrize("ends", [(-16, 15), (-17, 15), (-16, 16)])
@pytest.mark.parametrize("rows", [1, 3, 16])
def test_levels_that_just_fit_five_bits_or_just_do_not_overflow_nothing(make_backend, ends, rows):
    patterns = np.tile(np.arange(16)[:, None] >> np.arange(4) & 1, 16)
    levels, x = np.array([ends[0], *range(14), ends[1]]), (1 - 2 * patterns[:rows]).astype(np.float32)
    scales = RunValues(np.ones((16, 2), F16))
    weight = IntegerTensor(4, (patterns * 15).astype(np.uint8), 0, 32, scales, levels=for_each_row(levels, 16))
    backend, expected = make_backend(False), x @ levels[patterns * 15].T
    np.testing.assert_allclose(linear(backend, x, backend.load_matrix([weight])), expected, rtol=1e-6)


def rotated(values):
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    return (values.reshape(-1, 64) @ signs / 8).reshape(values.shape)


def rotated_int8(codes):
    return IntegerTensor(8, codes.astype(np.uint8), 128, 256, RunValues(np.ones((len(codes), 1), BF16)), rotation=64)


@pytest.mark.parametrize("rows", [1, 16])
def test_the_largest_rotated_codes_and_activations_overflow_nothing(make_backend, rows):
    """Every pattern of a quad, so each half of an int16 sum meets its extremes. A run of 64 may be 16 * 15 off."""
    patterns = np.tile(np.arange(16)[:, None] >> np.arange(4) & 1, 64)
    backend, signs = make_backend(False), 2.0 * patterns - 1
    matrix, x = backend.load_matrix([rotated_int8(patterns * 255)]), rotated(signs).astype(np.float32)
    actual = np.vstack([linear(backend, x[first : first + rows], matrix) for first in range(0, 16, rows)])
    np.testing.assert_allclose(actual, signs @ (patterns * 255 - 128).T, atol=4 * 16 * 15 / 63)


@pytest.mark.parametrize("rows", [1, 2, 25])
def test_long_rotated_rows_are_rounded_alike_whole_or_in_parts(make_backend, rows):
    """Three threads share the groups of one or two rows, and a thread rounds four groups at a time."""
    weight, values = make("int8", 33, 2368)
    x, crowd, alone = normal(rows, 2368), make_backend(False), make_backend(False, threads=1)
    whole = linear(alone, x, alone.load_matrix([weight]))
    assert relative_error(whole, x @ values.T) < 0.012
    np.testing.assert_array_equal(linear(crowd, x, crowd.load_matrix([weight])), whole)


def test_rotated_sums_lose_far_less_than_rounding_the_weights_did_and_have_no_bias(make_backend):
    """The activations are whole numbers that round to themselves, so only AVX2's shifts are left."""
    rng, backend = np.random.default_rng(0), make_backend(False)
    x = np.clip(np.rint(rng.normal(0, 30, (64, 256))), -63, 63)
    x[:, ::64], x[:, 1::64] = 126, 0
    if backend.library.variant.name not in ("avx2", "avx2-zen2", "avx512"):  # These bound pairs, to 126.
        x[:, ::64] = 127
    codes = np.clip(np.rint(rng.normal(128, 40, (64, 256))), 0, 255)
    codes[0] = 128
    actual = linear(backend, rotated(x).astype(np.float32), backend.load_matrix([rotated_int8(codes)]))
    errors, of_rounding_weights = actual - x @ (codes - 128).T, np.sqrt((x * x).sum(1).mean() / 12)
    assert errors.std() < 0.4 * of_rounding_weights and abs(errors.mean()) < 0.02 * of_rounding_weights
    assert not actual[:, 0].any()


@pytest.mark.parametrize("kind", ["q4_0", "q8_0"])
def test_an_outlier_costs_only_its_own_run_precision(make_backend, kind):
    weight, values = make(kind, 32, 256)
    weight.scales.base[:, 0] = values[:, :32] = 0
    x, backend = normal(8, 256), make_backend(False)
    x[:, 3] = 1e4
    assert relative_error(linear(backend, x, backend.load_matrix([weight])), x @ values.T) < 0.012


@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "int8"])
def test_a_value_that_is_not_finite_spoils_only_its_row(make_backend, kind):
    backend, x = make_backend(False), normal(8, 320)
    matrix = backend.load_matrix([make(kind, 5, 320)[0]])
    expected = linear(backend, x, matrix)
    x[1, 17], x[2, 300], x[3] = np.nan, -np.inf, 0
    expected[1:3], expected[3] = np.nan, 0
    np.testing.assert_array_equal(linear(backend, x, matrix), expected)


@each_kind
def test_embeddings_are_the_weights_values(make_backend, kind):
    table, values = make(kind, 40, 330)
    backend, ids = make_backend(False), np.array([39, 0, 16, 31], np.int32)
    batch = Batch(ids, ids, np.array([0, len(ids)], np.int32), np.zeros((1, 1, 1), np.int32), ids[:0])
    rows = backend.to_host(backend.embed(backend.load_matrix([table]), backend.upload(batch)))
    assert relative_error(rows, values[ids]) < 1e-6
    assert relative_error(table.dequantise(), values) < 1e-6


@pytest.mark.parametrize("kind", ["reordered", "int8"])
@pytest.mark.parametrize("exact", [True, False])
def test_adapters_see_their_inputs_unrounded_and_in_order(make_backend, kind, exact):
    weight, _ = make(kind, 33, 320)
    weight.scales.base[:] = 0
    if weight.offsets:
        weight.offsets.base[:] = 0
    backend, x, slots = make_backend(exact), normal(9, 320), np.arange(9, dtype=np.float32)[:, None] % 2
    a, b = (factor.astype(BF16).astype(np.float32) for factor in (normal(4, 320), normal(33, 4)))
    matrix = backend.load_matrix([weight])
    backend.set_adapter(matrix, 1, [LowRank(0, a, b)])
    actual = backend.to_host(backend.linear(backend.from_host(x), matrix, slots=backend.from_host(slots)))
    assert relative_error(actual, slots * (x.astype(float) @ a.T @ b.T)) < 4e-4


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("q4_0", 4.5),
        ("q4_k", 4.625),
        ("q5_0", 5.5),
        ("q6_k", 6.5625),
        ("q2_k", 2.625),
        ("q3_k", 3.5625),
        ("iq4_xs", 4.3125),
    ],
)
def test_weights_stay_packed(make_backend, kind, bits):
    assert make_backend(False).load_matrix([make(kind, 64, 512)[0]]).data.nbytes * 8 == bits * 64 * 512
