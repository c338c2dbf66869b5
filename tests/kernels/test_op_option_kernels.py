"""Activations, the row ops, attention's options and encoders' attention, against the portable ops."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.base import Activation, EncoderAttention
from octavo.backends.cache_formats import INT8
from octavo.backends.portable.backend import PortableBackend
from tests.support.attention_rig import Shape
from tests.support.op_options import (
    ACTIVATIONS,
    ATTENTION_OPTIONS,
    EncoderShape,
    OptionContext,
    activated,
    encoded,
    normal,
    packed,
    row_ops,
)

PORTABLE = PortableBackend(exact=True)
FORMULAS = {
    "silu": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: max(x, 0),
    "relu2": lambda x: max(x, 0) ** 2,
    "tanh": math.tanh,
}


@pytest.mark.parametrize("function", FORMULAS)
def test_an_activation_follows_its_formula_over_the_whole_range(make_backend, function):
    sizes = np.concatenate([np.linspace(0, 9, 1000), np.geomspace(1e-9, 1e9, 100)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    expected = [*map(FORMULAS[function], x[:-1].tolist()), np.nan]
    for backend in (make_backend(), PORTABLE):
        matrix = backend.load_matrix([x[:, None]], activation=Activation(function))
        got = backend.to_host(backend.linear(backend.from_host(np.ones((1, 1), np.float32)), matrix))[0]
        np.testing.assert_allclose(got, expected, rtol=5e-7, atol=3e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_products_with_an_activation(make_backend, activation):
    np.testing.assert_allclose(activated(make_backend(), activation), activated(PORTABLE, activation), 2e-5, 2e-5)


@pytest.mark.parametrize("width", [7, 384, 8200])
def test_row_ops(make_backend, width):
    got = row_ops(make_backend(), width)
    for name, expected in row_ops(PORTABLE, width).items():
        np.testing.assert_allclose(got[name], expected, rtol=3e-6, atol=3e-6, err_msg=name)


SHAPES = [Shape(4, 2, 22, 16, window=40, norms=True, lengths=(270, 3)), Shape(2, 1, 512, 16, lengths=(19,))]


@functools.cache
def portable_attention(shape, options):
    return OptionContext(PORTABLE, shape, options).run([1000])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids="+".join)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_options_with_the_same_bits_in_any_chunks(make_backend, shape, options, exact):
    whole = OptionContext(make_backend(exact, threads=1), shape, options).run([1000])
    np.testing.assert_allclose(whole, portable_attention(shape, options), rtol=0, atol=5e-5 if exact else 3e-3)
    np.testing.assert_array_equal(OptionContext(make_backend(exact), shape, options).run([1, 17, 5, 64]), whole)


@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids="+".join)
def test_each_attention_option_matters(options):
    shape = replace(SHAPES[0], lengths=(9,))
    for left_out in options:
        fewer = tuple(option for option in options if option != left_out)
        assert np.abs(portable_attention(shape, options) - portable_attention(shape, fewer)).max() > 0.02, left_out


@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids="+".join)
def test_outliers_of_the_norms_are_equalised_with_any_option(make_backend, options):
    """One pair of the keys' channels is 1,000 times the rest, which would leave those no level of int8."""
    shape = Shape(4, 2, 16, 16, norms=True, lengths=(30,))

    def run(backend, *, equalised):
        context = OptionContext(backend, shape, options)
        layer = context.layer
        columns = [0, 1] if layer.adjacent_pairs else [0, 5 if "partial_rope" in options else 8]
        layer.key_norm.reshape(-1, 16)[:, columns] *= 1000
        layer.query_norm.reshape(-1, 16)[:, columns] /= 1000
        context.layer = replace(layer, output=backend.load_matrix([normal(0, 32, 64)]) if equalised else None)
        return context.run([30])

    expected = run(PORTABLE, equalised=False)
    errors = [np.abs(run(make_backend(cache_dtype=INT8), equalised=on) - expected).max() for on in (True, False)]
    assert errors[0] < 0.06 < errors[1]


ENCODERS = [
    EncoderShape(3, 3, 32, (12, 200, 1, 49)),
    EncoderShape(2, 2, 64, (290, 5), bias=True),
    EncoderShape(3, 1, 22, (400, 9, 10), reach=8, rope_and_norms=True),
    EncoderShape(1, 1, 256, (130, 2), reach=64, rope_and_norms=True, bias=True),
]
portable_encoded = functools.cache(functools.partial(encoded, PORTABLE))


def rounding_bound(backend):
    """AMX rounds weights and values to bfloat16's 8 bits. As int16, values have 13 bits and a sign."""
    return 2**-8 if "amx" in backend.library.variant.name else 2**-10


def attended(backend, qkv):
    layer, batch = EncoderAttention(1, 1, qkv.shape[2], qkv.shape[2] ** -0.5), backend.upload(packed([len(qkv)]))
    return backend.to_host(backend.encoder_attention(backend.from_host(qkv.reshape(len(qkv), -1)), layer, batch))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", ENCODERS)
def test_encoder_attention_with_the_same_bits_alone_and_in_a_batch(make_backend, shape, exact):
    backend, expected = make_backend(exact), portable_encoded(shape)
    together = encoded(backend, shape)
    errors = np.linalg.norm(together - expected, axis=1) / np.linalg.norm(expected, axis=1)
    is_rounded = (np.repeat(shape.lengths, shape.lengths) > 32) & (not exact)
    np.testing.assert_array_less(errors, np.where(is_rounded, rounding_bound(backend), 5e-6))
    alone = [encoded(make_backend(exact, threads=1), shape, [length]) for length in shape.lengths]
    np.testing.assert_array_equal(np.concatenate(alone), together)


@pytest.mark.parametrize("case", ["largest", "outlier columns", "tiny", "zeros"])
def test_an_encoders_rounding_overflows_nothing(make_backend, case):
    backend, qkv = make_backend(False), normal(0, 700, 3, 32)
    queries, keys, values = qkv.transpose(1, 0, 2)
    values += 3
    if case == "largest":
        queries[:] = keys[:] = values[:] = 1
    elif case == "outlier columns":
        qkv[:, :, 7] *= [1e-4, 1e4, 1e6]
    else:
        qkv *= np.array([[1e-12], [1e12], [1e-12]] if case == "tiny" else [[0], [0], [1]], np.float32)
    weights = np.exp(queries.astype(float) @ keys.T / 32**0.5)
    expected = weights / weights.sum(1, keepdims=True) @ values
    errors = np.linalg.norm(attended(backend, qkv) - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert errors.max() < rounding_bound(backend)


def test_many_small_weights_keep_their_share_beside_a_peak(make_backend):
    """Each is below half of int16's step at the peak's scale. Only those in the peak's block of 64 may be lost."""
    qkv = np.ones((2000, 3, 32), np.float32)
    qkv[:, 1], qkv[5, 1], qkv[5, 2] = 0, 2, 0
    small = np.exp(-2 * 32**0.5)
    actual = attended(make_backend(False), qkv)
    np.testing.assert_allclose(actual, 1999 * small / (1 + 1999 * small), atol=64 * small)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_encoders_rounding_hides_no_value_that_is_not_finite(make_backend, part, value):
    qkv = np.abs(normal(0, 50, 3, 32))
    qkv[9, part, 4] = value
    assert not np.isfinite(attended(make_backend(False), qkv)[9, 4])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("exact", [True, False])
def test_a_range_of_queries_keeps_its_bits(make_backend, exact, threads):
    backend, shape = make_backend(exact, threads=threads), EncoderShape(2, 1, 22, (5, 900, 40), None, True, True)
    parts = [encoded(backend, shape, queries=range(*ends)) for ends in [(0, 2), (2, 77), (77, 78), (78, 945)]]
    np.testing.assert_array_equal(np.concatenate(parts), encoded(backend, shape))
