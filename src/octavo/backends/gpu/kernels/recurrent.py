"""Recurrent layers. `RecurrentOps` documents the methods.

A scan's program keeps some columns of one head's state in registers, and takes its sequence's tokens in turn. A
convolution needs only a few earlier inputs, so its rows run side by side. Pending rows are written by a launch of their
own, since many programs read each of those that they replace.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.kernels.cache import GpuCache
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.recurrent import L2_NORM_EPS, Convolution, DeltaRule, GatedNorm, SelectiveScan
from octavo.core.cache_layout import RecurrentState

_CHANNELS = 1024
_STATE_VALUES = 2048
_NORM_VALUES = 2048


class GpuRecurrent:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def convolve(self, x: torch.Tensor, layer: Convolution, cache: GpuCache, batch: GpuBatch) -> torch.Tensor:
        gpu, access = self._gpu, batch.slot_access
        x = x[:, layer.first_column : layer.first_column + layer.channels]
        slots = _slot_arguments(cache, layer.state, layer.state_size(layer.channels, layer.taps))
        sizes = {"CHANNELS": layer.channels, "TAPS": layer.taps, "TILE": _CHANNELS}
        tiles = triton.cdiv(layer.channels, _CHANNELS)
        earlier = gpu.empty(len(access.sources), layer.taps, layer.channels, dtype=torch.float32)
        gpu.launch(_recall_inputs, (len(earlier), tiles), earlier, access.sources, access.num_pending, **slots, **sizes)
        out = gpu.empty(len(x), layer.channels)
        arrays = x, earlier, layer.weight, layer.bias, out, batch.row_starts, access.sequences, access.saves
        gpu.launch(_convolve, (len(x), tiles), *arrays, x.stride(0), **slots, **sizes)
        self._keep_pending([x], slots, cache, batch)
        return out

    def delta_rule(
        self, qkv: torch.Tensor, gates: torch.Tensor, layer: DeltaRule, cache: GpuCache, batch: GpuBatch
    ) -> torch.Tensor:
        heads = layer.num_value_heads
        size = layer.state_size(layer.num_key_heads, heads, layer.key_dim, layer.value_dim)
        shape = heads, layer.num_key_heads, layer.key_dim, layer.value_dim
        options = {"skip": None, "dt_low": None, "dt_high": None, "eps": L2_NORM_EPS}
        return self._scan(qkv, gates, layer, size, shape, options, cache, batch)

    def selective_scan(
        self, xbc: torch.Tensor, gates: torch.Tensor, layer: SelectiveScan, cache: GpuCache, batch: GpuBatch
    ) -> torch.Tensor:
        size = layer.state_size(layer.num_heads, layer.num_groups, layer.head_dim, layer.state_dim)
        shape = layer.num_heads, layer.num_groups, layer.state_dim, layer.head_dim
        low, high = map(float, layer.dt_limit)
        options = {"skip": layer.d, "dt_low": low, "dt_high": high, "eps": None}
        return self._scan(xbc, gates, layer, size, shape, options, cache, batch)

    def gated_norm(self, x: torch.Tensor, gates: torch.Tensor, norm: GatedNorm) -> torch.Tensor:
        out = self._gpu.empty(*x.shape)
        tile = min(triton.next_power_of_2(norm.size), _NORM_VALUES)
        runs = _NORM_VALUES // tile
        grid = len(x), triton.cdiv(x.shape[1] // norm.size, runs)
        arguments = x, gates[:, norm.first_gate_column :], norm.weight, out, x.stride(0), gates.stride(0)
        sizes = {"WIDTH": x.shape[1], "SIZE": norm.size, "WEIGHT_SIZE": len(norm.weight), "RUNS": runs, "TILE": tile}
        self._gpu.launch(_gated_norm, grid, *arguments, float(norm.eps), norm.gate_first, **sizes)
        return out

    def _scan(
        self,
        x: torch.Tensor,
        gates: torch.Tensor,
        layer: DeltaRule | SelectiveScan,
        size: RecurrentState,
        shape: tuple[int, int, int, int],
        options: dict[str, Any],
        cache: GpuCache,
        batch: GpuBatch,
    ) -> torch.Tensor:
        """`shape` has the heads and the key heads, and a state's rows and columns."""
        heads, _, key_dim, value_dim = shape
        access = batch.slot_access
        gates = gates[:, layer.first_gate_column :][:, : size.row_values - x.shape[1]]
        slots = _slot_arguments(cache, layer.state, size)
        keys = triton.next_power_of_2(key_dim)
        columns = min(triton.next_power_of_2(value_dim), max(_STATE_VALUES // keys, 1))
        sizes = dict(zip(("HEADS", "KEY_HEADS", "KEY_DIM", "VALUE_DIM"), shape, strict=True))
        sizes |= {"KEYS": keys, "COLUMNS": columns, "IS_DELTA": isinstance(layer, DeltaRule)}
        if sizes["IS_DELTA"] and keys <= 128 and self._gpu.target.capability == 90:
            sizes["maxnreg"] = 128  # Left alone, the assembler stops at 96 registers, and spills.
        out = self._gpu.empty(len(x), heads * value_dim)
        grid = len(access.sources), heads, triton.cdiv(value_dim, columns)
        arrays = x, gates, layer.a_log, layer.dt_bias, out, batch.row_starts, access.sources, access.num_pending
        self._gpu.launch(_scan, grid, *arrays, access.saves, x.stride(0), gates.stride(0), **slots, **options, **sizes)
        self._keep_pending([x, gates], slots, cache, batch)
        return out

    def _keep_pending(self, parts: list[torch.Tensor], slots: dict[str, Any], cache: GpuCache, batch: GpuBatch) -> None:
        """A pending row has the parts side by side."""
        if not cache.layout.slots.max_pending:
            return
        access = batch.slot_access
        first = 0
        for part in parts:
            rows, width = part.shape
            arguments = part, access.pending_slots, access.pending_indices, part.stride(0), width, first
            self._gpu.launch(_keep_pending, (rows, triton.cdiv(width, _CHANNELS)), *arguments, **slots, TILE=_CHANNELS)
            first += width


def _slot_arguments(cache: GpuCache, state: int, size: RecurrentState) -> dict[str, Any]:
    """`slots` is float32 and flat, and begins at the state's part of slot 0. Its pending rows follow each state."""
    layout = cache.layout
    return {
        "slots": cache.pool[layout.slots_start + layout.slots.offsets[state] :].view(torch.float32),
        "slot_stride": layout.slots.slot_bytes // 4,
        "STATE_VALUES": size.values,
        "ROW_VALUES": size.row_values,
    }


@triton.jit
def _only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """For a scalar condition, with which the interpreter's `&` gives integers."""
    return tl.where(condition, mask, False)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the rounding of 1 + small, so that a short time step keeps its precision."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0) + small * tl.where(rounded > 0, tl.log(1 + small) / tl.maximum(rounded, 2.0**-24), 1.0)


@triton.jit
def _recall_inputs(
    earlier: tl.tensor,
    sources: tl.tensor,
    num_pending: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    STATE_VALUES: tl.constexpr,
    ROW_VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Gives earlier [sequences, TAPS, CHANNELS] the TAPS - 1 inputs before each sequence's rows.

    A slot has that many inputs, which its pending rows continue. Grid: (sequences, channel tiles).
    """
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = tl.load(sources + sequence).to(tl.int64)
    kept = slots + source * slot_stride + tl.load(num_pending + sequence) * ROW_VALUES + channels
    for tap in tl.static_range(TAPS - 1):
        inputs = tl.load(kept + tap * CHANNELS, mask=_only_if(source >= 0, channels < CHANNELS), other=0)
        tl.store(earlier + (sequence * TAPS + tap) * CHANNELS + channels, inputs, mask=channels < CHANNELS)


@triton.jit
def _convolve(
    x: tl.tensor,
    earlier: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    x_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    STATE_VALUES: tl.constexpr,
    ROW_VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """x [rows, CHANNELS] and weight [CHANNELS, TAPS] to out [rows, CHANNELS]. Grid: (rows, channel tiles)."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = channels < CHANNELS
    sequence = tl.load(sequences + row).to(tl.int64)
    first_row = tl.load(row_starts + sequence)
    save = tl.load(saves + row).to(tl.int64)
    saved = slots + save * slot_stride + channels
    total = tl.zeros([TILE], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, mask=inside, other=0)
    for tap in tl.static_range(TAPS):
        read = row + tap - (TAPS - 1)
        kept = earlier + (sequence * TAPS + row + tap - first_row) * CHANNELS
        inputs = _load_either(x + read * x_stride, kept, read < first_row, channels, inside)
        total += tl.load(weight + channels * TAPS + tap, mask=inside, other=0) * inputs
        if tap > 0:
            tl.store(saved + (tap - 1) * CHANNELS, inputs, mask=_only_if(save >= 0, inside))
    tl.store(out + row * CHANNELS + channels, _silu(total), mask=inside)


@triton.jit
def _load_either(own: tl.tensor, kept: tl.tensor, is_kept: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """From a row of the step, or from one that a slot kept. One path serves both, so they give the same bits."""
    values = tl.load(own + columns, mask=tl.where(is_kept, False, mask), other=0).to(tl.float32)
    return tl.where(is_kept, tl.load(kept + columns, mask=_only_if(is_kept, mask), other=0), values)


@triton.jit
def _scan(
    x: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    sources: tl.tensor,
    num_pending: tl.tensor,
    saves: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    skip: tl.tensor,
    dt_low: tl.tensor,
    dt_high: tl.tensor,
    eps: tl.tensor,
    IS_DELTA: tl.constexpr,
    STATE_VALUES: tl.constexpr,
    ROW_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The delta rule, or Mamba-2's scan with B, C and x as key, query and value. `out` is [rows, HEADS, VALUE_DIM].

    A state is stored transposed, [HEADS, VALUE_DIM, KEY_DIM], so that each sum runs along a row, within a warp.
    Grid: (sequences, HEADS, column tiles).
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    keys = tl.arange(0, KEYS)[None, :]
    columns = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    is_key, is_column = keys < KEY_DIM, columns < VALUE_DIM
    columns += head * VALUE_DIM
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    ALL_VALUES: tl.constexpr = HEADS * VALUE_DIM
    key_columns = (ALL_KEYS if IS_DELTA else ALL_VALUES) + key_head * KEY_DIM + keys
    query_columns = key_columns + (-ALL_KEYS if IS_DELTA else ALL_KEYS)
    value_columns = columns + (2 * ALL_KEYS if IS_DELTA else 0)

    source = tl.load(sources + sequence).to(tl.int64)
    places = columns * KEY_DIM + keys
    state = tl.load(slots + source * slot_stride + places, mask=_only_if(source >= 0, is_column & is_key), other=0)
    tl.debug_barrier()  # Warps may hold copies of a small state, and none may save over it before all have read it.
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    first_row = tl.load(row_starts + sequence)
    start = first_row - tl.load(num_pending + sequence)
    for row in range(start, tl.load(row_starts + sequence + 1)):
        is_pending = first_row > row
        offset = tl.cast(row, tl.int64)
        own, own_gates = x + offset * x_stride, gates + offset * gate_stride
        kept = slots + source * slot_stride + STATE_VALUES + (offset - start) * ROW_VALUES
        kept_gates = kept + 2 * ALL_KEYS + ALL_VALUES
        key = _load_either(own, kept, is_pending, key_columns, is_key)
        query = _load_either(own, kept, is_pending, query_columns, is_key)
        value = _load_either(own, kept, is_pending, value_columns, is_column)
        gate = _load_either(own_gates, kept_gates, is_pending, head, head < HEADS)
        if IS_DELTA:
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + eps)
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + eps) * KEY_DIM)
            dt = _softplus(_load_either(own_gates, kept_gates, is_pending, HEADS + head, head < HEADS) + bias)
            state *= tl.exp(rate * dt)
            state += key * (tl.sigmoid(gate) * (value - tl.sum(state * key, 1, keep_dims=True)))
            result = tl.sum(state * query, 1, keep_dims=True)
        else:
            dt = tl.minimum(tl.maximum(_softplus(gate + bias), dt_low), dt_high)
            state = state * tl.exp(rate * dt) + key * (dt * value)
            result = tl.sum(state * query, 1, keep_dims=True) + tl.load(skip + head) * value
        if first_row <= row:
            tl.store(out + offset * ALL_VALUES + columns, result, mask=is_column)
            save = tl.load(saves + row).to(tl.int64)
            if save >= 0:
                tl.store(slots + save * slot_stride + places, state, mask=is_column & is_key)


@triton.jit(do_not_specialize=["x_stride", "width", "first"])
def _keep_pending(
    x: tl.tensor,
    pending_slots: tl.tensor,
    pending_indices: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    STATE_VALUES: tl.constexpr,
    ROW_VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """x [rows, width] to its pending rows, from their column `first` on. Grid: (rows, column tiles)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(pending_slots + row).to(tl.int64)
    mask = _only_if(slot >= 0, columns < width)
    kept = slots + slot * slot_stride + STATE_VALUES + tl.load(pending_indices + row) * ROW_VALUES + first
    tl.store(kept + columns, tl.load(x + row * x_stride + columns, mask=mask), mask=mask)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    WEIGHT_SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """x and gates [rows, WIDTH] to `out`, each run of SIZE columns by itself. Grid: (rows, tiles of RUNS runs)."""
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    gates += row * gate_stride
    firsts = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * SIZE
    squares = tl.zeros([RUNS, TILE], tl.float32)
    for start in range(0, SIZE, TILE):
        within = start + tl.arange(0, TILE)[None, :]
        inside = (firsts < WIDTH) & (within < SIZE)
        values = tl.load(x + firsts + within, mask=inside, other=0).to(tl.float32)
        if GATE_FIRST:
            values *= _silu(tl.load(gates + firsts + within, mask=inside, other=0).to(tl.float32))
        squares += values * values
    factors = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / SIZE + eps)
    for start in range(0, SIZE, TILE):
        within = start + tl.arange(0, TILE)[None, :]
        inside = (firsts < WIDTH) & (within < SIZE)
        values = tl.load(x + firsts + within, mask=inside, other=0).to(tl.float32) * factors
        values *= tl.load(weight + firsts % WEIGHT_SIZE + within, mask=inside, other=0)
        values *= _silu(tl.load(gates + firsts + within, mask=inside, other=0).to(tl.float32))
        tl.store(out + row * WIDTH + firsts + within, values, mask=inside)
