"""Activations, the row ops, attention's options and encoders' attention, against the portable ops."""

import numpy as np
import pytest
import torch

from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.portable.backend import PortableBackend
from tests.support.attention_rig import Shape
from tests.support.gpu_rig import NARROW, make_gpu
from tests.support.op_options import (
    ACTIVATIONS,
    ATTENTION_OPTIONS,
    EncoderShape,
    OptionContext,
    activated,
    encoded,
    row_ops,
)

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # About rows that are masked.

PORTABLE = PortableBackend(exact=True)


@pytest.mark.parametrize(("activation", "batch_invariant"), [(one, n % 2 == 0) for n, one in enumerate(ACTIVATIONS)])
def test_products_with_an_activation(activation, batch_invariant):
    backend = GpuBackend(make_gpu(batch_invariant=batch_invariant))
    np.testing.assert_allclose(activated(backend, activation), activated(PORTABLE, activation), 2e-5, 2e-5)


def test_row_ops():
    got = row_ops(GpuBackend(make_gpu()), 1100)
    for name, expected in row_ops(PORTABLE, 1100).items():
        np.testing.assert_allclose(got[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, NARROW], ids=str)
def test_rows_are_put_together_in_a_new_array_of_their_type(dtype):
    ops = GpuBackend(make_gpu(NARROW))
    whole = ops.from_host(np.arange(42, dtype=np.float32).reshape(7, 6)).to(dtype)[:, :5]
    first = ops.copy(whole[:2])
    padded = ops.pad_rows(first, 7)
    first.zero_()
    assert torch.equal(ops.put_rows(ops.put_rows(padded, 3, whole[3:]), 2, whole[2:3]), whole)
    assert padded.dtype == dtype and padded.is_contiguous()


@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids="+".join)
def test_attention_options_with_the_same_bits_in_any_chunks(options):
    shape = Shape(4, 2, 22, 16, window=12, norms=True, lengths=(18, 3))
    invariant, usual = GpuBackend(make_gpu(batch_invariant=True)), GpuBackend(make_gpu())
    whole, expected = (OptionContext(ops, shape, options).run([1000]) for ops in (invariant, PORTABLE))
    np.testing.assert_allclose(whole, expected, rtol=0, atol=5e-5)
    np.testing.assert_array_equal(OptionContext(invariant, shape, options).run([17]), whole)
    np.testing.assert_allclose(OptionContext(usual, shape, options).run([1000]), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "shape",
    [
        EncoderShape(2, 2, 32, (5, 70, 1), bias=True),
        EncoderShape(2, 1, 22, (9, 140), reach=8, rope_and_norms=True),
    ],
)
def test_encoder_attention_with_the_same_bits_alone_and_in_a_batch(shape):
    backend, expected = GpuBackend(make_gpu()), encoded(PORTABLE, shape)
    together = encoded(backend, shape)
    np.testing.assert_allclose(together, expected, rtol=0, atol=5e-5)
    np.testing.assert_array_equal(np.concatenate([encoded(backend, shape, [n]) for n in shape.lengths]), together)
    np.testing.assert_allclose(encoded(GpuBackend(make_gpu(NARROW)), shape), expected, rtol=0, atol=0.05)


def test_a_range_of_queries_keeps_its_bits():
    backend, shape = GpuBackend(make_gpu()), EncoderShape(1, 1, 22, (5, 140), rope_and_norms=True)
    parts = [encoded(backend, shape, queries=range(*ends)) for ends in [(0, 2), (2, 77), (77, 145)]]
    np.testing.assert_array_equal(np.concatenate(parts), encoded(backend, shape))
