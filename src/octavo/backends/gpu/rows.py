"""Ops that treat each row by itself: the RMS norm, the gated activation and scaling."""

import math

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu

_TILE = 1024
_NORM_TILE = 4096


def rms_norm(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    (rows, columns), width = x.shape, len(weight)
    out = gpu.empty(rows, columns)
    tile = _NORM_TILE if width > _TILE else _TILE
    gpu.launch(_rms_norm, (rows, columns // width), x, weight, out, x.stride(0), columns, width, eps, TILE=tile)
    return out


def activate(gpu: Gpu, x: torch.Tensor, limit: float | None = None) -> torch.Tensor:
    """silu of each row's first half, times its second."""
    rows, width = len(x), x.shape[1] // 2
    out = gpu.empty(rows, width)
    bound = math.inf if limit is None else float(limit)
    gpu.launch(_activate, (rows, triton.cdiv(width, _TILE)), x, out, x.stride(0), width, bound, TILE=_TILE)
    return out


def scale(x: torch.Tensor, factor: float, residual: torch.Tensor | None) -> torch.Tensor:
    return x * factor if residual is None else torch.add(residual, x, alpha=factor)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """In float32. The limit is infinite where there is none."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * width
    x += row * x_stride + first
    out += row * out_stride + first
    squares = tl.zeros([TILE], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + columns, mask=columns < width, other=0).to(tl.float32)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + columns, mask=columns < width).to(tl.float32)
        tl.store(out + columns, values * factor * tl.load(weight + columns, mask=columns < width), mask=columns < width)


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, x_stride: tl.tensor, width: tl.tensor, limit: tl.tensor, TILE: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * x_stride + columns, mask=columns < width).to(tl.float32)
    up = tl.load(x + row * x_stride + width + columns, mask=columns < width).to(tl.float32)
    tl.store(out + row * width + columns, gated(gate, up, limit), mask=columns < width)
