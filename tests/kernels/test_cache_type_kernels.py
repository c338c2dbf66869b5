"""Each type of cache, on the kernels and on the portable ops: what it keeps of a value, and attention over it."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.cache_formats import FLOAT16, FP8, FP8_E5M2, INT8, INT16, LatentCoding
from octavo.backends.portable.backend import PortableBackend
from tests.support import latent_rig
from tests.support.attention_rig import Context, Shape

NARROW = [FP8, FP8_E5M2, INT8]
CODINGS = [LatentCoding(), LatentCoding(rotated=6), LatentCoding(rotated=4, byte_scales=True)]
each_narrow_type = pytest.mark.parametrize("dtype", NARROW, ids=str)


def levels(dtype):
    """The magnitudes that a code can stand for, rising, from the formats' definitions."""
    if dtype == INT8:
        return np.arange(128.0)
    bits, bias, count = (3, 7, 127) if dtype == FP8 else (2, 15, 124)
    exponents, fractions = np.divmod(np.arange(count), 2**bits)
    return (fractions / 2**bits + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)


def nearest(values, dtype):
    table, sizes = levels(dtype), np.abs(values.astype(np.float64))
    above = np.searchsorted(table, sizes).clip(1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    return np.copysign(table[above - ((sizes < middle) | ((sizes == middle) & (above % 2 == 1)))], values)


def scaled_nearest(runs, dtype, *, power_of_two=False):
    runs = runs.clip(-65504, 65504)
    scales = np.abs(runs).max(1, keepdims=True).clip(2**-24) / np.float32(levels(dtype)[-1])
    scales = 2 ** np.ceil(np.log2(scales)) if power_of_two else scales
    return nearest(runs / scales, dtype) * scales


def spoil(values):
    """Rows from tiny to beyond every range, with infinities and a row of zeros."""
    values *= 10.0 ** np.linspace(-9, 7, len(values))[:, None]
    values[1, :3], values[2] = [np.inf, -np.inf, 3e38], 0


def backends(make_backend, dtype):
    return make_backend(cache_dtype=dtype), PortableBackend(exact=True, cache_dtype=dtype)


def unturned(backend, shape):
    """Without rope, every back end rounds the very same keys."""
    context = Context(backend, shape)
    context.layer = replace(context.layer, rope=backend.load_rope(np.zeros(shape.dim // 2, np.float32), 1))
    return context


@each_narrow_type
def test_a_value_is_kept_as_its_nearest_code_and_saturates(make_backend, dtype):
    """With a window of one token, the output is that token's value as the cache holds it."""
    for backend in backends(make_backend, dtype):
        context = Context(backend, Shape(1, 1, 126, 16, window=1, lengths=(24,)))
        values, table = context.qkv[0][:, -126:], levels(dtype)
        spoil(values)
        values[3, : len(table) - 1] = ((table[1:] + table[:-1]) / 2)[-126:]  # Ties.
        expected = scaled_nearest(values, dtype) if dtype == INT8 else nearest(values, dtype)
        np.testing.assert_allclose(context.run([24]), expected, rtol=1e-6, atol=0)


@each_narrow_type
@pytest.mark.parametrize("coding", CODINGS)
def test_a_latent_entry_is_kept_in_scaled_groups_and_saturates(make_backend, dtype, coding):
    for backend in backends(make_backend, dtype):
        rig = latent_rig.LatentRig(backend, latent_rig.Shape(1, (133, 6), 139, (12,), 1, None, coding=coding))
        values, count = rig.inputs[0]["window"], 139 - coding.rotated
        spoil(values)
        groups = np.split(values[:, :count], range(coding.group, count, coding.group), axis=1)
        expected = [scaled_nearest(group, dtype, power_of_two=coding.byte_scales) for group in groups]
        expected.append(values[:, count:].clip(-65504, 65504).astype(np.float16))
        np.testing.assert_allclose(rig.run([12]), np.hstack(expected), rtol=1e-6, atol=0)


@functools.cache
def portable_attention(shape, dtype):
    return unturned(PortableBackend(exact=True, cache_dtype=dtype), shape).run([1000])


@pytest.mark.parametrize("dtype", [FLOAT16, *NARROW], ids=str)
@pytest.mark.parametrize("shape", [Shape(6, 2, 64, 32, lengths=(40, 3)), Shape(1, 1, 22, 16, 20, lengths=(270,))])
def test_attention_matches_the_portable_op_with_the_same_bits_in_any_chunks_and_blocks(make_backend, shape, dtype):
    whole = unturned(make_backend(threads=1, cache_dtype=dtype), shape).run([1000])
    np.testing.assert_allclose(whole, portable_attention(shape, dtype), rtol=0, atol=3e-4 if dtype == INT8 else 2e-5)
    in_pieces = unturned(make_backend(cache_dtype=dtype), replace(shape, block_size=5)).run([1, 1, 17, 5, 64])
    np.testing.assert_array_equal(in_pieces, whole)


@each_narrow_type
def test_latent_attention_matches_the_portable_ops_with_the_same_bits_in_any_chunks(make_backend, dtype):
    shape = replace(latent_rig.SHAPES["indexed"], lengths=(40, 2), coding=CODINGS[-1])
    kernels, portable = backends(make_backend, dtype)
    whole = latent_rig.LatentRig(kernels, shape).run([1000])
    np.testing.assert_allclose(whole, latent_rig.LatentRig(portable, shape).run([1000]), rtol=0, atol=4e-3)
    np.testing.assert_array_equal(latent_rig.LatentRig(kernels, shape).run([1, 1, 17]), whole)


def test_int8_keys_keep_their_small_channels_beside_a_large_one(make_backend):
    """The rotation makes the error several times smaller than that of keys rounded as they stand."""
    shape, results = Shape(1, 1, 64, 16, lengths=(32,)), []
    for backend in (PortableBackend(exact=True), *backends(make_backend, INT8)):
        context = unturned(backend, shape)
        context.qkv[0][:, 64] = 60
        results.append(context.run([32]))
    errors = [np.sqrt(np.mean((result - results[0]) ** 2)) for result in results[1:]]
    plainly = unturned(PortableBackend(exact=True), shape)
    plainly.qkv[0][:, 64] = 60
    plainly.qkv[0][:, 64:128] = scaled_nearest(plainly.qkv[0][:, 64:128], INT8)
    assert max(errors) < np.sqrt(np.mean((plainly.run([32]) - results[0]) ** 2)) / 3


@pytest.mark.parametrize("dtype", [INT16, INT8], ids=str)
@pytest.mark.parametrize("size", [1, 1e30])
def test_no_integer_sum_overflows(make_backend, dtype, size):
    """Parallel queries and keys, a whole segment of equal weights, and values that are all the largest code."""
    context = unturned(make_backend(cache_dtype=dtype), Shape(1, 1, 16, 16, lengths=(258,)))
    context.qkv[0][:] = size
    context.qkv[0][-2, 16:] = -size  # A key that should take no weight, and would if the other scores wrapped around.
    context.layer = replace(context.layer, scale=1.0)
    np.testing.assert_allclose(context.run([258]), min(size, 65504), rtol=3e-4)
