"""How large each column of some activations tends to be, estimated from the weights alone.

Ops hand on an estimate with their output, which is worked out only if `cache.py` asks for it. It starts at a
norm, whose output has the size of its weight whatever comes in. So it never depends on a batch.
"""

import hashlib
from collections.abc import Sequence
from ctypes import c_int32

import numpy as np

from octavo.backends.base import Batch, Floats
from octavo.backends.cpu import abi, ops
from octavo.backends.cpu.memory import Activations, Estimate
from octavo.backends.cpu.step import Dispatcher, NativeBatch
from octavo.backends.cpu.weights import PackedMatrix
from octavo.backends.latent import Rotation

_PROBES = 16
"""Rows that are enough to tell a magnitude to about a quarter of a bit."""


def rms(values: Floats, axis: int | tuple[int, ...]) -> Floats:
    return np.asarray(np.sqrt(np.square(values, dtype=np.float64).mean(axis)), np.float32)


def normed(width: int, weight: Floats, bias: Floats | None = None) -> Estimate:
    return lambda: np.tile(np.hypot(weight, 0 if bias is None else bias), width // len(weight))


def projected(dispatch: Dispatcher, x: Activations, matrix: PackedMatrix) -> Estimate | None:
    """Multiplies rows of random signs, which serves every format of weights alike. `dispatch` never records."""
    if (source := x.magnitudes) is None:
        return None

    def estimate() -> Floats:
        probes = dispatch.new(_PROBES, matrix.native.K, c_int32(_PROBES))
        noise = np.frombuffer(hashlib.shake_128().digest(probes.values.size), np.int8).reshape(_PROBES, -1)
        probes.values[:] = np.copysign(source(), noise)
        return rms(ops.dense(dispatch, probes, matrix, None, None).values, axis=0)

    return estimate


def sliced(x: Activations, start: int, stop: int) -> Estimate | None:
    source = x.magnitudes
    return None if source is None else lambda: source()[start:stop]


def scaled(x: Activations, factors: Floats) -> Estimate | None:
    source = x.magnitudes
    return None if source is None else lambda: np.abs(source().reshape(-1, len(factors)) * factors).reshape(-1)


def joined(parts: Sequence[Activations]) -> Estimate | None:
    sources = [part.magnitudes for part in parts if part.magnitudes]
    return (lambda: np.concatenate([source() for source in sources])) if len(sources) == len(parts) else None


def rotated(x: Activations, rotation: Rotation) -> Estimate | None:
    """Rope mixes the two members of a pair, so both get their joint magnitude."""
    if (source := x.magnitudes) is None:
        return None

    def estimate() -> Floats:
        heads = source().reshape(-1, rotation.head_dim).copy()
        pairs = len(rotation.rope.inverse_frequencies)
        columns = rotation.first_column + np.arange(2 * pairs)
        members = columns.reshape(pairs, 2).T if rotation.adjacent else columns.reshape(2, pairs)
        heads[:, members] = rms(heads[:, members], axis=1)[:, None]
        return heads.reshape(-1)

    return estimate


def of_columns(dispatch: Dispatcher, matrix: PackedMatrix) -> Floats:
    """The size of each input's weights, from some rows that are read back."""
    ids = np.linspace(0, matrix.native.N - 1, _PROBES).astype(np.int32)
    batch = NativeBatch(_PROBES)
    batch.fill(Batch(ids, ids, ids[:0], np.zeros((0, 0, 0), np.int32), ids[:0]))
    rows = dispatch.new(_PROBES, matrix.native.K, batch.tokens)
    dispatch.call("embed", abi.EmbedArguments(rows.native, matrix.native, batch.address, 0))
    return np.asarray(np.abs(rows.values).mean(axis=0))
