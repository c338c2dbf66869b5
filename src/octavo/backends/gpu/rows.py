"""Ops that treat each row by itself: the RMS norm, the gated activation and scaling."""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu

_NORM_VALUES = 4096
_NORM_TILES = (128, 1024, _NORM_VALUES)


def rms_norm(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out, width = gpu.empty(*x.shape), len(weight)
    tile = next((tile for tile in _NORM_TILES if tile >= width), _NORM_VALUES)
    num_runs, runs = x.numel() // width, _NORM_VALUES // tile
    arguments = (x, weight, out, num_runs, x.shape[1] // width, x.stride(0), width, float(eps))
    gpu.launch(_rms_norm, (triton.cdiv(num_runs, runs),), *arguments, RUNS=runs, TILE=tile)
    return out


def scale(x: torch.Tensor, factor: float, residual: torch.Tensor | None) -> torch.Tensor:
    return x * factor if residual is None else torch.add(residual, x, alpha=factor)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """In float32. The limit is infinite where there is none."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit(do_not_specialize=["num_runs", "runs_per_row"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_runs: tl.tensor,
    runs_per_row: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    RUNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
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
        tl.store(out + runs * width + columns, values * tl.load(weight + columns, mask=columns < width), mask=inside)
