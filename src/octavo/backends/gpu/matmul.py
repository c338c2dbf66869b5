"""The one kernel that multiplies by weights: dense, grouped or routed, in any form.

It computes W x^T, and not its transpose. Matrix instructions want many rows in their first operand, take it from
registers, and accept a narrow second one. So widened weights need no trip through shared memory, a small batch wastes
little, and every tile uses the same instruction over the inputs in the same order: a tile's height changes no bit.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.finishing import conclude
from octavo.backends.gpu.pairs import LOW_TILE, PAIR_NUMBERS, Pairs, find_tile, or_unread
from octavo.backends.gpu.target import KIB, Target
from octavo.backends.gpu.weights import Weights
from octavo.backends.gpu.widening import load_columns, load_weights

_BAND = tl.constexpr(8)
"""Programs that run together cover this many tiles of pairs, so that both operands stay in the L2 cache."""


@dataclass(frozen=True)
class Tile:
    height: int
    """Pairs."""
    width: int
    """Outputs."""
    depth: int
    """Inputs in a step. It follows from the weights and the card alone."""
    warps: int
    stages: int


def choose_tile(target: Target, weights: Weights, operand: torch.dtype, height: int) -> Tile:
    is_plain, is_roomy = weights.form.kind == "plain", target.shared_bytes >= 160 * KIB
    if operand == torch.float32:  # No matrix instruction keeps all its bits.
        return Tile(min(height, 64), 32 if weights.outputs <= 32 else 64, 32, 4, 2)
    if operand.itemsize == 1:  # A step's sums need registers of their own.
        height = min(height, 64)
    depth = 128 if operand.itemsize == 1 or (is_roomy and not is_plain) else 64
    width = 64 if height == LOW_TILE else 256 if is_plain and height == 128 and target.capability == 90 else 128
    stage_bytes = depth * (height * operand.itemsize + width * (2 if is_plain else 1))
    widened_bytes = 0 if is_plain or operand.itemsize == 1 else depth * width * operand.itemsize
    # Low tiles wait on memory, so they keep more loads in flight. AMD's pipeline has two stages.
    most = 2 if target.is_amd else 6 if height == LOW_TILE else 4
    stages = min((target.shared_bytes - widened_bytes - 8 * KIB) // stage_bytes, most)
    return Tile(height, width, depth, 8 if height == 128 else 4, max(stages, 2))


def matmul(
    gpu: Gpu,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weights: Weights,
    pairs: Pairs,
    tile: Tile,
    ending: dict[str, Any],
    sums: torch.Tensor | None,
) -> None:
    """Conclude as `ending` says, or else fill the float32 [splits, pairs, outputs] `sums`.

    `x` has a row for each row or for each pair. If it is FP8, `x_scales` has a scale for each of a row's steps.
    """
    num_tiles = pairs.num_tiles(tile.height)
    grid = num_tiles * triton.cdiv(weights.outputs, tile.width), 1 if sums is None else len(sums)
    keywords = weights.arguments() | pairs.arguments(gpu) | ending
    keywords |= {"HEIGHT": tile.height, "WIDTH": tile.width, "DEPTH": tile.depth, "STAGES": tile.stages}
    keywords |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if gpu.target.is_amd:
        keywords["matrix_instr_nonkdim"] = 16  # Else the tile's height would choose among instructions.
    raw = or_unread(gpu, sums, torch.float32), sums is not None
    gpu.launch(_matmul, grid, x, x_scales, len(pairs) // len(x), num_tiles, *raw, **keywords)


@triton.jit(do_not_specialize=["pairs_per_x", "num_tiles", *PAIR_NUMBERS])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    pairs_per_x: tl.tensor,
    num_tiles: tl.tensor,
    sums: tl.tensor,
    wants_sums: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    scale_steps: tl.tensor,
    offsets: tl.tensor,
    offset_steps: tl.tensor,
    code_stride: tl.tensor,
    high_stride: tl.tensor,
    inputs: tl.tensor,
    zero: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_height: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    out_width: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    is_gated: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    BASE_RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, column_tile = _in_bands(tl.program_id(0), num_tiles, tl.num_programs(0) // num_tiles)
    member, pairs = find_tile(tile, order, tile_members, is_sorted, num_rows, per_row, sorted_height, HEIGHT)
    if member < 0:
        return
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)
    rows, is_row = member.to(tl.int64) * outputs + columns, columns < outputs
    x_rows, is_pair = (pairs // pairs_per_x).to(tl.int64), pairs >= 0
    split, splits, num_steps = tl.program_id(1), tl.num_programs(1), (inputs + (DEPTH - 1)) // DEPTH

    total = tl.zeros([WIDTH, HEIGHT], tl.float32)
    # With its stages named, the loop fetches the scales ahead as well as the operands.
    for step in tl.range(split * num_steps // splits, (split + 1) * num_steps // splits, num_stages=STAGES):
        values = tl.trans(load_columns(x, x_rows, is_pair, inputs, step, DEPTH))
        if x_scales is not None:
            # FP8 instructions keep few bits of a running sum, so each step starts from zero.
            block = tl.dot(load_columns(codes, rows, is_row, code_stride, step, DEPTH), values)
            own = tl.load(scales + rows * ((inputs - 1) // RUN + 1) + step * DEPTH // RUN, mask=is_row, other=0)
            theirs = tl.load(x_scales + x_rows * num_steps + step, mask=is_pair, other=0)
            total = tl.fma(block, own[:, None] * theirs[None, :], total)
        else:
            weights = load_weights(
                rows, is_row, step, codes, high_bits, scales, scale_steps, offsets, offset_steps,
                code_stride, high_stride, inputs, zero, KIND, BITS, RUN, BASE_RUN, DEPTH,
            )  # fmt: skip
            operand = weights if KIND == "plain" else weights.to(values.dtype)
            total = tl.dot(operand, values.to(operand.dtype), total, input_precision="ieee")

    if wants_sums:
        places = (split.to(tl.int64) * num_rows * per_row + pairs)[None, :] * outputs + columns[:, None]
        tl.store(sums + places, total, mask=is_pair[None, :] & is_row[:, None])
    else:
        conclude(
            tl.trans(total), member, pairs, column_tile,
            out, outputs, out_width, bias, has_bias, residual, has_residual, is_gated, limit, HEIGHT, WIDTH,
        )  # fmt: skip


@triton.jit
def _in_bands(program: tl.tensor, num_tiles: tl.tensor, num_column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first_tile, place = program // (_BAND * num_column_tiles) * _BAND, program % (_BAND * num_column_tiles)
    height = tl.minimum(num_tiles - first_tile, _BAND)
    return first_tile + place % height, place // height
