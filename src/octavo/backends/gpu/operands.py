"""What some forms of weights ask of the activations first: another order of the columns, or FP8."""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.cache_codes import encode, run_scales
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.pairs import LOW_TILE, PAIR_NUMBERS, Pairs, find_tile
from octavo.backends.gpu.weights import FP8_GROUP
from octavo.backends.gpu.widening import load_columns

_COLUMNS, _ROWS = 128, 8


def reorder(gpu: Gpu, x: torch.Tensor, orders: torch.Tensor, pairs: Pairs) -> torch.Tensor:
    """A row for each pair, with its columns in the order of the pair's member."""
    inputs = x.shape[1]
    out = gpu.empty(len(pairs), inputs, dtype=x.dtype)
    grid = pairs.num_tiles(LOW_TILE), triton.cdiv(inputs, _COLUMNS)
    arguments = x, orders, out, inputs, len(pairs) // len(x)
    gpu.launch(_reorder, grid, *arguments, **pairs.arguments(gpu), HEIGHT=LOW_TILE, COLUMNS=_COLUMNS)
    return out


def to_fp8(gpu: Gpu, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes, and a scale for each group of each row's."""
    rows, inputs = x.shape
    codes = gpu.empty(rows, inputs, dtype=torch.uint8)
    scales = gpu.empty(rows, triton.cdiv(inputs, FP8_GROUP), dtype=torch.float32)
    grid = triton.cdiv(rows, _ROWS), scales.shape[1]
    gpu.launch(_to_fp8, grid, x, codes, scales, rows, inputs, ROWS=_ROWS, GROUP=FP8_GROUP)
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit(do_not_specialize=["pairs_per_x", *PAIR_NUMBERS])
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    pairs_per_x: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_height: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, columns = tl.program_id(0), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    member, pairs = find_tile(tile, order, tile_members, is_sorted, num_rows, per_row, sorted_height, HEIGHT)
    if member >= 0:
        sources = tl.load(orders + member * inputs + columns, mask=columns < inputs, other=0)
        rows, mask = pairs.to(tl.int64)[:, None], (pairs >= 0)[:, None] & (columns < inputs)
        values = tl.load(x + rows // pairs_per_x * inputs + sources, mask=mask)
        tl.store(out + rows * inputs + columns, values, mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def _to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    rows, group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    values = load_columns(x, rows, rows < num_rows, inputs, group, GROUP).to(tl.float32)
    own = run_scales(values, 448.0)
    tl.store(scales + rows * tl.num_programs(1) + group, own, mask=rows < num_rows)
    columns = (group * GROUP + tl.arange(0, GROUP))[None, :]
    mask = (rows < num_rows)[:, None] & (columns < inputs)
    tl.store(codes + rows[:, None] * inputs + columns, encode(values / own[:, None], "float8_e4m3fn"), mask=mask)
