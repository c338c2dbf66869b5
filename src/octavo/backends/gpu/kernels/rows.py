"""The kernels that treat each row by itself: norms, rope, and what goes value by value."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.base import ROPE_AXES, Activation
from octavo.backends.gpu.kernels.activations import activate, activation_arguments, tanh
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Rotation

_ROPE_VALUES = 4096
_ROPE_AXES = tl.constexpr(ROPE_AXES)
_NORM_VALUES = 4096
_COLUMNS = 1024
_NORM_TILES = (128, 1024, _NORM_VALUES)


def rms_norm(
    gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
) -> torch.Tensor:
    out = gpu.empty(*x.shape)
    added = None if residual is None else residual.contiguous()
    width = len(weight)
    tile = next((tile for tile in _NORM_TILES if tile >= width), _NORM_VALUES)
    num_runs = x.numel() // width
    runs = _NORM_VALUES // tile
    arguments = (x, weight, added, out, num_runs, x.shape[1] // width, x.stride(0), width, float(eps))
    gpu.launch(_rms_norm, (triton.cdiv(num_runs, runs),), *arguments, RUNS=runs, TILE=tile)
    return out


@triton.jit(do_not_specialize=["num_runs", "runs_per_row"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_runs: tl.tensor,
    runs_per_row: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    RUNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """x [rows, runs_per_row * width] to `out`, each run of `width` columns by itself. Grid: (num_runs / RUNS,)."""
    runs = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    x += runs // runs_per_row * x_stride + runs % runs_per_row * width
    squares = tl.zeros([RUNS, TILE], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)[None, :]
        values = tl.load(x + columns, mask=(runs < num_runs) & (columns < width), other=0).to(tl.float32)
        squares += values * values
    factors = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)[None, :]
        inside = (runs < num_runs) & (columns < width)
        values = tl.load(x + columns, mask=inside, other=0).to(tl.float32) * factors
        values *= tl.load(weight + columns, mask=columns < width)
        if residual is not None:
            values += tl.load(residual + runs * width + columns, mask=inside).to(tl.float32)
        tl.store(out + runs * width + columns, values, mask=inside)


def layer_norm(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    out = gpu.empty(*x.shape)
    width = x.shape[1]
    gpu.launch(_layer_norm, (len(x),), x.contiguous(), weight, bias, out, eps, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _layer_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """x [rows, WIDTH] to `out`. Grid: (rows,)."""
    columns = tl.arange(0, DIM)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    values = tl.load(x + places, mask=mask, other=0).to(tl.float32)
    values = tl.where(mask, values - tl.sum(values) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(weight + columns, mask=mask, other=0)
    if bias is not None:
        values += tl.load(bias + columns, mask=mask)
    tl.store(out + places, values, mask=mask)


def mean_squares(gpu: Gpu, x: torch.Tensor, first: int, second: int) -> torch.Tensor:
    out = gpu.empty(len(x), 2, dtype=torch.float32)
    gpu.launch(_mean_squares, (len(x), 2), x, out, x.stride(0), first, second, COLUMNS=_COLUMNS)
    return out


@triton.jit(do_not_specialize=["first", "second"])
def _mean_squares(
    x: tl.tensor, out: tl.tensor, x_stride: tl.tensor, first: tl.tensor, second: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """x [rows, first + second + any] to out [rows, 2]. Grid: (rows, 2)."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    width = tl.where(part == 0, first, second)
    squares = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(x + row * x_stride + part * first + columns, mask=columns < width, other=0).to(tl.float32)
        squares += values * values
    tl.store(out + 2 * row + part, tl.sum(squares) / width)


# Value by value. Each kernel takes x [rows, width] to `out`, of the same shape. Grid: (rows, column tiles).


def _map_values(gpu: Gpu, kernel: Any, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    out = gpu.empty(*x.shape, dtype=x.dtype)
    grid = len(x), triton.cdiv(x.shape[1], _COLUMNS)
    gpu.launch(kernel, grid, x.contiguous(), out, x.shape[1], *arguments, COLUMNS=_COLUMNS)
    return out


@triton.jit
def _load_values(x: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's columns, their places, and their values in float32."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = tl.program_id(0).to(tl.int64) * width + columns
    return columns, places, tl.load(x + places, mask=columns < width, other=0).to(tl.float32)


def soft_cap(gpu: Gpu, x: torch.Tensor, cap: float) -> torch.Tensor:
    return _map_values(gpu, _soft_cap, x, float(cap))


@triton.jit
def _soft_cap(x: tl.tensor, out: tl.tensor, width: tl.tensor, cap: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    tl.store(out + places, cap * tanh(values / cap), mask=columns < width)


def activate_values(gpu: Gpu, x: torch.Tensor, activation: Activation) -> torch.Tensor:
    return _map_values(gpu, _activate_values, x, activation_arguments(activation)["function"], float(activation.alpha))


@triton.jit(do_not_specialize=["function"])
def _activate_values(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, function: tl.tensor, alpha: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    tl.store(out + places, activate(values, function, alpha), mask=columns < width)


def scale_columns(gpu: Gpu, x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return _map_values(gpu, _scale_columns, x, factors, len(factors))


@triton.jit
def _scale_columns(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, factors: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    tl.store(out + places, values * tl.load(factors + columns % size), mask=columns < width)


def scale_by_position(
    gpu: Gpu, x: torch.Tensor, columns: int, beta: float, period: int, positions: torch.Tensor
) -> torch.Tensor:
    return _map_values(gpu, _scale_by_position, x, positions, columns, float(beta), period)


@triton.jit
def _scale_by_position(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    positions: tl.tensor,
    scaled: tl.tensor,
    beta: tl.tensor,
    period: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    periods = tl.maximum(tl.load(positions + tl.program_id(0)), 0) // period
    factor = 1 + beta * tl.log(1 + periods.to(tl.float32))
    tl.store(out + places, tl.where(columns < scaled, values * factor, values), mask=columns < width)


def add_embedding(gpu: Gpu, x: torch.Tensor, table: torch.Tensor, ids: torch.Tensor, offset: int) -> torch.Tensor:
    return _map_values(gpu, _add_embedding, x, table, ids, offset, len(table) // x.shape[1])


@triton.jit(do_not_specialize=["offset", "table_rows"])
def _add_embedding(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    offset: tl.tensor,
    table_rows: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    row = tl.minimum(tl.maximum(tl.load(ids + tl.program_id(0)), 0) + offset, table_rows - 1)  # Padding is at -1.
    added = tl.load(table + row.to(tl.int64) * width + columns, mask=columns < width)
    tl.store(out + places, values + added, mask=columns < width)


def gate_heads(gpu: Gpu, heads: torch.Tensor, qkv: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Each head times the sigmoids of the gates that follow its query."""
    return _map_values(gpu, _gate_heads, heads, qkv, qkv.stride(0), head_dim)


@triton.jit
def _gate_heads(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns, places, values = _load_values(x, width, COLUMNS)
    gates = qkv + tl.program_id(0).to(tl.int64) * qkv_stride + columns + (columns // HEAD_DIM + 1) * HEAD_DIM
    factors = tl.sigmoid(tl.load(gates, mask=columns < width, other=0).to(tl.float32))
    tl.store(out + places, values * factors, mask=columns < width)


# Rope. Kernels compute cos and sin where they use them, since a table for a long context would cost more to read.


@dataclass(frozen=True)
class GpuRope:
    inverse_frequencies: torch.Tensor
    """float32"""
    magnitude: float
    axes: torch.Tensor | None = None


@triton.jit
def cos_sin(position: tl.tensor, inverse_frequencies: tl.tensor, magnitude: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scaled cosines and sines."""
    angles = position.to(tl.float32) * inverse_frequencies
    return tl.cos(angles) * magnitude, tl.sin(angles) * magnitude


def rotation_arguments(rotation: Rotation) -> dict[str, Any]:
    """The keywords of a kernel that calls `rope_terms`."""
    frequencies = rotation.rope.inverse_frequencies
    return {
        "frequencies": frequencies,
        "magnitude": rotation.rope.magnitude,
        "FIRST_ROTATED": rotation.first_column,
        "PAIRS": len(frequencies),
        "ADJACENT": rotation.adjacent,
    }


def head_rope_arguments(rope: GpuRope | None) -> dict[str, Any]:
    """The keywords of a kernel that calls `head_rope_terms`."""
    if rope is None:
        return {"frequencies": None, "magnitude": 1.0, "PAIRS": 0}
    return {
        "frequencies": rope.inverse_frequencies,
        "magnitude": rope.magnitude,
        "PAIRS": len(rope.inverse_frequencies),
    }


def axis_arguments(rope: GpuRope | None, batch: GpuBatch) -> dict[str, Any]:
    """The keywords of a kernel that calls `column_positions`."""
    axes = None if rope is None else rope.axes
    return {"axes": axes, "rope_offsets": None if axes is None else batch.rope_offsets}


@triton.jit
def column_positions(
    position: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    axes: tl.tensor,
    rope_offsets: tl.tensor,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """The [rows, 1] positions, or for a rope with axes those of each of a head's [1, columns] too."""
    if axes is not None:
        axis = tl.load(axes + (columns // 2 if ADJACENT else columns) % PAIRS)
        position += tl.load(rope_offsets + rows * _ROPE_AXES + axis, mask=inside, other=0)
    return position


def rotate(gpu: Gpu, x: torch.Tensor, rotation: Rotation, positions: torch.Tensor, inverse: bool) -> torch.Tensor:
    out = gpu.empty(*x.shape, dtype=x.dtype)
    num_heads = x.shape[1] // rotation.head_dim
    dim = triton.next_power_of_2(rotation.head_dim)
    heads = min(triton.next_power_of_2(num_heads), max(_ROPE_VALUES // dim, 1))
    grid = (len(x), triton.cdiv(num_heads, heads))
    arguments = (x.contiguous(), positions, out, num_heads, inverse)
    sizes = {"HEAD_DIM": rotation.head_dim, "DIM": dim, "HEADS": heads}
    gpu.launch(_rotate, grid, *arguments, **rotation_arguments(rotation), **sizes)
    return out


@triton.jit
def rope_terms(
    columns: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    FIRST_ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each column: whether it rotates, its partner, its cos, and the signed sin that multiplies the partner."""
    places = columns - FIRST_ROTATED
    is_rotated = (places >= 0) & (places < 2 * PAIRS)
    if ADJACENT:
        pairs = places // 2
        is_second = places % 2 == 1
    else:
        pairs = places % PAIRS
        is_second = places >= PAIRS
    DISTANCE: tl.constexpr = 1 if ADJACENT else PAIRS
    partners = tl.where(is_rotated, tl.where(is_second, columns - DISTANCE, columns + DISTANCE), columns)
    cos, sin = cos_sin(position, tl.load(frequencies + pairs, mask=is_rotated, other=0), magnitude)
    return is_rotated, partners, cos, tl.where(is_second, sin, -sin)


@triton.jit
def head_rope_terms(
    columns: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`rope_terms` for the first columns of a head. Those of any other column leave it as it is."""
    if PAIRS == 0:
        partners, cos, sin = columns, tl.full(columns.shape, 1, tl.float32), tl.zeros(columns.shape, tl.float32)
    else:
        is_rotated, partners, cos, sin = rope_terms(columns, position, frequencies, magnitude, 0, PAIRS, ADJACENT)
        cos = tl.where(is_rotated, cos, 1.0)
    return partners, cos, sin


@triton.jit(do_not_specialize=["num_heads"])
def _rotate(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_heads: tl.tensor,
    is_inverse: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    FIRST_ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """x [rows, heads, HEAD_DIM] at positions [rows] to `out`. Grid: (rows, head tiles)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, DIM)[None, :]
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    position = tl.load(positions + row) * tl.where(is_inverse, -1, 1)
    is_rotated, partners, cos, sin = rope_terms(
        columns, position, frequencies, magnitude, FIRST_ROTATED, PAIRS, ADJACENT
    )
    starts = (row * num_heads + heads) * HEAD_DIM
    mask = (heads < num_heads) & (columns < HEAD_DIM)
    values = tl.load(x + starts + columns, mask=mask).to(tl.float32)
    rotated = values * cos + tl.load(x + starts + partners, mask=mask & is_rotated, other=0).to(tl.float32) * sin
    tl.store(out + starts + columns, tl.where(is_rotated, rotated, values), mask=mask)
