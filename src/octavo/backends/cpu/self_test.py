"""Checks the chosen kernels against numpy at start, so that a bad build or processor never serves wrong text.

It takes a few milliseconds. Shapes are odd, to reach the tails of loops, and products avoid BLAS, to start no threads.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import NO_SLOT, AttentionLayer, Batch, Draw, EncoderAttention, Floats, SlotAccess
from octavo.backends.cache_formats import CacheDtype
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.cpu.library import Library
from octavo.backends.host_weights import IntegerBits, IntegerTensor, RunValues
from octavo.backends.latent import Entries, LatentAttention
from octavo.backends.recurrent import Convolution, DeltaRule, GatedNorm, SelectiveScan
from octavo.core.cache_layout import CacheGroup, CacheLayout, SlotLayout, StatePlace
from octavo.core.errors import StartupError

TOLERANCE = 5e-3
"""Relative to the largest value: above the rounding of a 16-bit cache, and far below any fault."""
COARSE_TOLERANCE = 0.15
"""For a cache of bytes, and for an encoder's attention, which AMX does in bfloat16."""
_INTEGER_KINDS: tuple[tuple[IntegerBits, int, Any], ...] = (
    (4, 32, np.float16),
    (8, 32, np.float16),
    (4, 64, ml_dtypes.bfloat16),
    (5, 64, ml_dtypes.bfloat16),
    (6, 64, ml_dtypes.bfloat16),
    (8, 256, ml_dtypes.bfloat16),
)
"""The bits, run and scales of GGUF and of `--quantization`. Each has loops of its own on some processor."""

Comparison: TypeAlias = tuple[str, NDArray[Any], NDArray[Any]]


def self_test(library: Library, *, exact: bool, cache_dtype: CacheDtype | None = None) -> None:
    backend = CpuBackend(exact=exact, library=library, cache_dtype=cache_dtype)
    cache_tolerance = COARSE_TOLERANCE if backend.cache_dtype.itemsize == 1 else TOLERANCE
    tolerances = {
        **dict.fromkeys((_products, _integer_products, _rotated_products, _norm), TOLERANCE),
        **dict.fromkeys((_attention, _latent_attention), cache_tolerance),
        _encoder_attention: COARSE_TOLERANCE if library.has_tiles else TOLERANCE,
        **dict.fromkeys((_recurrent, _sampling), TOLERANCE),
    }
    for check, tolerance in tolerances.items():
        for name, actual, expected in check(backend):
            if not np.abs(actual - expected).max() <= tolerance * np.abs(expected).max():
                raise StartupError(
                    f"The {library.variant.name} kernels failed their self-test on {name}; reinstall Octavo, "
                    "or meanwhile set OCTAVO_CPU_KERNELS=baseline or use --backend portable."
                )


def _values(*shape: int) -> Floats:
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) * np.float32(0.7) + sum(shape)).reshape(shape)


def _products(backend: CpuBackend) -> Iterator[Comparison]:
    x, source = _values(29, 261), _values(38, 261)
    for dtype in (ml_dtypes.bfloat16, np.float16, np.float32):
        weight = source.astype(dtype)
        matrix = backend.load_matrix([weight])
        expected = np.einsum("ri,oi->ro", x, weight.astype(np.float32))
        for rows in (1, len(x)):
            actual = backend.linear(backend.from_host(x[:rows]), matrix)
            yield f"{weight.dtype} products", actual.values, expected[:rows]
    whole_steps = source[:, :128].astype(np.float16)
    in_bulk = backend.linear(backend.from_host(x[:, :128]), backend.load_matrix([whole_steps], in_bulk=True))
    yield "products in bulk", in_bulk.values, np.einsum("ri,oi->ro", x[:, :128], whole_steps.astype(np.float32))
    gate, up = np.split(expected, 2, axis=1)
    gated = backend.gated_linear(backend.from_host(x), backend.load_gated_matrix(*np.split(source, 2)))
    yield "the gated activation", gated.values, gate * (1 + np.tanh(gate / 2)) / 2 * up


def _integer_products(backend: CpuBackend) -> Iterator[Comparison]:
    x, levels = np.sign(_values(29, 320)), _values(38, 320) ** 2  # Inputs of one magnitude lose nothing as int8.
    for bits, run, dtype in _INTEGER_KINDS:
        scales = RunValues(_values(38, -(-320 // run)).astype(dtype))
        weight = IntegerTensor(bits, (levels * (2**bits - 1)).astype(np.uint8), 2 ** (bits - 1), run, scales)
        matrix = backend.load_matrix([weight])
        expected = np.einsum("ri,oi->ro", x, weight.dequantise())
        for rows in (1, len(x)):
            yield f"int{bits} products", backend.linear(backend.from_host(x[:rows]), matrix).values, expected[:rows]


def _rotated_products(backend: CpuBackend) -> Iterator[Comparison]:
    x = np.zeros((29, 320), np.float32)
    x[:, 21::64] = np.sign(_values(29, 5))  # Each run's one input rotates into 64 of one magnitude.
    codes = (_values(38, 320) ** 2 * 15.9).astype(np.uint8) * 16  # AVX2 drops four bits of a product.
    weight = IntegerTensor(8, codes, 128, 256, RunValues(_values(38, 2).astype(ml_dtypes.bfloat16)), rotation=64)
    matrix, expected = backend.load_matrix([weight]), np.einsum("ri,oi->ro", x, weight.dequantise())
    for rows in (1, len(x)):
        yield "rotated products", backend.linear(backend.from_host(x[:rows]), matrix).values, expected[:rows]


def _norm(backend: CpuBackend) -> Iterator[Comparison]:
    x, weight = _values(2, 37), _values(37)
    actual = backend.rms_norm(backend.from_host(x), backend.load_vector(weight), 0.1)
    yield "the norm", actual.values, x / np.sqrt((x * x).mean(1, keepdims=True) + 0.1) * weight


def _attention(backend: CpuBackend) -> Iterator[Comparison]:
    tokens = 21
    dim = 20
    block_size = 16
    qkv = _values(tokens, 3, dim)
    frequencies = _values(dim // 2)
    positions = np.arange(tokens, dtype=np.int32)
    layer = AttentionLayer(0, 1, 1, dim, 0.3, backend.load_rope(frequencies, 1.0))
    cache = backend.allocate_cache(CacheLayout((CacheGroup(block_size),), (StatePlace(0, 0),), 8 * dim * block_size, 2))
    batch = Batch(positions, positions, np.array([0, tokens], np.int32), np.array([[[1, 0]]], np.int32), positions)
    actual = backend.attention(backend.from_host(qkv.reshape(tokens, -1)), layer, cache, backend.upload(batch))

    rope = np.exp(1j * positions[:, None] * frequencies)
    queries, keys = ((qkv[:, part, : dim // 2] + 1j * qkv[:, part, dim // 2 :]) * rope for part in (0, 1))
    weights = np.tril(np.exp(layer.scale * np.einsum("qd,kd->qk", queries, keys.conj()).real))
    yield "attention", actual.values, np.einsum("qk,kd->qd", weights / weights.sum(1, keepdims=True), qkv[:, 2])


def _latent_attention(backend: CpuBackend) -> Iterator[Comparison]:
    tokens = 9
    heads = 7
    width = 21
    value_dim = 17
    queries = _values(tokens, heads, width)
    entries = _values(tokens, width)
    positions = np.arange(tokens, dtype=np.int32)
    history = Entries(0, width)
    cache = backend.allocate_cache(CacheLayout((CacheGroup(16),), (StatePlace(0, 0),), 64 * width, 1))
    rows = np.array([0, tokens], np.int32)
    tables = np.zeros((1, 1, 1), np.int32)
    batch = backend.upload(Batch(positions, positions, rows, tables, positions))
    backend.latent.store([backend.from_host(entries)], history, cache, batch)
    layer = LatentAttention(heads, value_dim, 0.3, history=history)
    actual = backend.latent.attend([backend.from_host(queries.reshape(tokens, -1))], layer, cache, batch)

    weights = np.tril(np.exp(layer.scale * np.einsum("qhd,kd->hqk", queries, entries)))
    expected = np.einsum("hqk,kd->qhd", weights / weights.sum(2, keepdims=True), entries[:, :value_dim])
    yield "latent attention", actual.values, expected.reshape(tokens, -1)


def _encoder_attention(backend: CpuBackend) -> Iterator[Comparison]:
    tokens = 37  # Shorter texts stay in float32.
    dim = 32
    qkv = _values(tokens, 3, dim)
    positions = np.arange(tokens, dtype=np.int32)
    batch = Batch(positions, positions, np.array([0, tokens], np.int32), np.zeros((0, 1, 0), np.int32), positions)
    layer = EncoderAttention(1, 1, dim, 0.3)
    actual = backend.encoder_attention(backend.from_host(qkv.reshape(tokens, -1)), layer, backend.upload(batch))

    weights = np.exp(layer.scale * np.einsum("qd,kd->qk", qkv[:, 0], qkv[:, 1]))
    expected = np.einsum("qk,kd->qd", weights / weights.sum(1, keepdims=True), qkv[:, 2])
    yield "an encoder's attention", actual.values, expected


def _recurrent(backend: CpuBackend) -> Iterator[Comparison]:
    """One head, whose query, key and value all have `dim` values."""
    tokens = 3
    dim = 37
    x, gates = _values(tokens, 3 * dim), _values(tokens, 2)
    rows, gate_rows = backend.from_host(x), backend.from_host(gates)
    positions = np.arange(tokens, dtype=np.int32)
    none = np.full(tokens, NO_SLOT, np.int32)
    access = SlotAccess(none[:1], positions[:1], none, none, none)
    starts = np.array([0, tokens], np.int32)
    batch = backend.upload(Batch(positions, positions, starts, none[None, None], positions, slot_access=access))
    cache = backend.allocate_cache(CacheLayout((), (), 0, 0, SlotLayout((0,))))
    ops = backend.recurrent

    weight = _values(3 * dim, 4)
    actual = ops.convolve(rows, Convolution(0, 3 * dim, 4, weight.reshape(-1)), cache, batch)
    sums = sum(np.pad(x, ((3, 0), (0, 0)))[tap : tap + tokens] * weight[:, tap] for tap in range(4))
    yield "the convolution", actual.values, sums / (1 + np.exp(-sums))

    actual = ops.gated_norm(rows, rows, GatedNorm(3 * dim, x[0], 0.1, gate_first=False))
    yield "the gated norm", actual.values, x * x * x[0] / (1 + np.exp(-x)) / np.sqrt((x * x).mean(1)[:, None] + 0.1)

    delta_state = scan_state = np.zeros((dim, dim))
    delta_outputs, scan_outputs = [], []
    for (first, key, last), (b, a) in zip(x.reshape(tokens, 3, dim), np.exp(gates), strict=True):
        unit = key / np.sqrt((key * key).sum())
        delta_state = delta_state / (1 + a)  # exp(-softplus)
        delta_state += np.outer(unit, last - np.einsum("k,kv", unit, delta_state)) * b / (1 + b)
        delta_outputs.append(np.einsum("k,kv", first, delta_state) / np.sqrt(dim * (first * first).sum()))
        scan_state = scan_state / (1 + b) + np.outer(key, first) * np.log1p(b)
        scan_outputs.append(np.einsum("k,kv", last, scan_state))
    zero = np.zeros(1, np.float32)
    actual = ops.delta_rule(rows, gate_rows, DeltaRule(0, 1, 1, dim, dim, zero, zero), cache, batch)
    yield "the delta rule", actual.values, np.array(delta_outputs)
    scan = SelectiveScan(0, 1, 1, dim, dim, zero, zero, zero, (0, np.inf))
    yield "the selective scan", ops.selective_scan(rows, gate_rows, scan, cache, batch).values, np.array(scan_outputs)


def _sampling(backend: CpuBackend) -> Iterator[Comparison]:
    logits = _values(1, 301)
    first = np.zeros(1, np.int32)
    logprobs = np.sort(logits - np.log(np.exp(logits).sum()))[:, ::-1]
    scores = backend.score(backend.from_host(logits), first, first, 3, normalise=True)
    yield "logprobs", scores.top_values, logprobs[:, :3]
    token_ids = backend.sample(backend.from_host(logits), [Draw(0, 1.0, 1, 0.9, 0.0, 7, 0)])
    yield "sampling", logits[0, token_ids], logits.max(1)
