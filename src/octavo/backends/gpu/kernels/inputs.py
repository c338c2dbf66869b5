"""What some formats of weights need done to x first: a Hadamard transform, GPTQ's order, or rounding to FP8."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends import host_weights
from octavo.backends.gpu.kernels.pairs import PAIR_NUMBERS, SMALL_BLOCK_M, Pairs, find_tile
from octavo.backends.gpu.kernels.primitives import absmax_scales, encode, load_columns
from octavo.backends.gpu.kernels.weights import FP8_GROUP
from octavo.backends.gpu.runtime.device import Gpu

_HADAMARD_RUNS = 64
_REORDER_BLOCK_K = 128
_FP8_VALUES = 1024


def hadamard(gpu: Gpu, x: torch.Tensor, size: int) -> torch.Tensor:
    """The Hadamard transform of each `size` columns, as a product with signs, which every type holds exactly."""
    if size == 1:
        return x
    signs = _hadamard_signs(size, x.dtype, x.device)
    out = torch.empty_like(x)
    columns = min(len(signs), 64)
    grid = triton.cdiv(x.numel() // size, _HADAMARD_RUNS), len(signs) // columns
    sizes = {"SIZE": size, "PADDED": len(signs), "RUNS": _HADAMARD_RUNS, "COLUMNS": columns}
    gpu.launch(_hadamard, grid, x, signs, out, x.numel() // size, **sizes)
    return out


@functools.cache
def _hadamard_signs(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Padded to the least size of a matrix instruction."""
    signs = np.sign(host_weights.hadamard(np.eye(size, dtype=np.float32), size))
    return torch.from_numpy(np.pad(signs, (0, max(16 - size, 0)))).to(device, dtype)


@triton.jit(do_not_specialize=["count"])
def _hadamard(
    x: tl.tensor,
    signs: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x [count, SIZE] times signs [PADDED, PADDED] to `out`. Grid: (count / RUNS, PADDED / COLUMNS)."""
    runs = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = tl.zeros([RUNS, COLUMNS], tl.float32)
    for step in range(PADDED // COLUMNS):
        own = tl.load(signs + (step * COLUMNS + tl.arange(0, COLUMNS))[:, None] * PADDED + columns)
        acc = tl.dot(load_columns(x, runs, runs < count, SIZE, step, COLUMNS), own, acc, input_precision="ieee")
    tl.store(out + runs[:, None] * SIZE + columns, acc * SIZE**-0.5, mask=(runs < count)[:, None] & (columns < SIZE))


def reorder(gpu: Gpu, x: torch.Tensor, input_orders: torch.Tensor, pairs: Pairs) -> torch.Tensor:
    K = x.shape[1]
    out = gpu.empty(len(pairs), K, dtype=x.dtype)
    grid = pairs.num_tiles(SMALL_BLOCK_M), triton.cdiv(K, _REORDER_BLOCK_K)
    arguments = x, input_orders, out, K, len(pairs) // len(x)
    gpu.launch(_reorder, grid, *arguments, **pairs.arguments(gpu), BLOCK_M=SMALL_BLOCK_M, BLOCK_K=_REORDER_BLOCK_K)
    return out


@triton.jit(do_not_specialize=["pairs_per_x", *PAIR_NUMBERS])
def _reorder(
    x: tl.tensor,
    input_orders: tl.tensor,
    out: tl.tensor,
    K: tl.tensor,
    pairs_per_x: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_block_m: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """x [M / pairs_per_x, K] to out [M, K], with columns as input_orders [members, K] says. Grid: tiles of M, K."""
    m_tile = tl.program_id(0)
    columns = (tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    member, pairs = find_tile(m_tile, order, tile_members, is_sorted, num_rows, per_row, sorted_block_m, BLOCK_M)
    if member >= 0:
        sources = tl.load(input_orders + member * K + columns, mask=columns < K, other=0)
        rows = pairs.to(tl.int64)[:, None]
        mask = (pairs >= 0)[:, None] & (columns < K)
        values = tl.load(x + rows // pairs_per_x * K + sources, mask=mask)
        tl.store(out + rows * K + columns, values, mask=mask)


def to_fp8(gpu: Gpu, x: torch.Tensor, group_size: int = FP8_GROUP) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes, and a scale for each `group_size` columns of a row."""
    M, K = x.shape
    codes = gpu.empty(M, K, dtype=torch.uint8)
    scales = gpu.empty(M, triton.cdiv(K, group_size), dtype=torch.float32)
    padded = triton.next_power_of_2(group_size)
    block_m = max(_FP8_VALUES // padded, 1)
    grid = triton.cdiv(M, block_m), scales.shape[1]
    warps = min(max(padded // _FP8_VALUES, 4), 16)
    gpu.launch(_to_fp8, grid, x, codes, scales, M, K, BLOCK_M=block_m, GROUP_SIZE=padded, num_warps=warps)
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit(do_not_specialize=["M"])
def _to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """x [M, K] to E4M3 codes [M, K] and scales [M, K / GROUP_SIZE]. Grid: (M tiles, groups)."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    group = tl.program_id(1)
    values = load_columns(x, rows, rows < M, K, group, GROUP_SIZE).to(tl.float32)
    scale = absmax_scales(values, 448.0)
    # `encode` would turn NaN and infinity into numbers, so the scale carries them to the result.
    faults = tl.sum(values * 0, 1)
    tl.store(scales + rows * tl.num_programs(1) + group, scale + faults, mask=rows < M)
    scaled = tl.div_rn(values, tl.broadcast_to(scale[:, None], BLOCK_M, GROUP_SIZE))
    columns = (group * GROUP_SIZE + tl.arange(0, GROUP_SIZE))[None, :]
    mask = (rows < M)[:, None] & (columns < K)
    tl.store(codes + rows[:, None] * K + columns, encode(scaled, "float8_e4m3fn"), mask=mask)
