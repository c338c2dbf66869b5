"""What follows a product's sums: adapters, the bias, and the gate or the residual.

The product's kernel ends with `conclude` where it can. Sums that were split, or are torch's, or lack their adapters, go
through a kernel of their own.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.adapters import expand, slots_of
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.pairs import LOW_TILE, PAIR_NUMBERS, Pairs, find_tile, or_unread
from octavo.backends.gpu.rows import gated
from octavo.backends.gpu.weights import Weights

_WIDTH = 128


def conclusion(gpu: Gpu, weights: Weights, out: torch.Tensor, residual: torch.Tensor | None) -> dict[str, Any]:
    """The keywords of a kernel that calls `conclude`. Flags are not constants, so one binary serves all products."""
    return {
        "out": out,
        "outputs": weights.outputs,
        "out_width": weights.outputs // (1 + weights.is_gated),
        "bias": or_unread(gpu, weights.planes.get("bias"), torch.float32),
        "has_bias": "bias" in weights.planes,
        "residual": out if residual is None else residual.contiguous(),
        "has_residual": residual is not None,
        "is_gated": weights.is_gated,
        "limit": math.inf if weights.limit is None else float(weights.limit),
    }


def finish(gpu: Gpu, sums: torch.Tensor, pairs: Pairs, ending: dict[str, Any], expansion: dict[str, Any]) -> None:
    """`sums` is [splits, pairs, outputs]. The dicts come from `conclusion` and from `shrink`."""
    grid = pairs.num_tiles(LOW_TILE), triton.cdiv(sums.shape[2], _WIDTH)
    keywords = pairs.arguments(gpu) | ending | expansion
    gpu.launch(_finish, grid, sums, len(sums), **keywords, HEIGHT=LOW_TILE, WIDTH=_WIDTH, num_stages=1)


@triton.jit
def conclude(
    total: tl.tensor,
    member: tl.tensor,
    pairs: tl.tensor,
    column_tile: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    out_width: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    is_gated: tl.tensor,
    limit: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = pairs.to(tl.int64)[:, None], (column_tile * WIDTH + tl.arange(0, WIDTH))[None, :]
    total += tl.load(bias + member * outputs + columns, mask=has_bias & (columns < outputs), other=0)
    if is_gated:
        gate, up = tl.split(tl.reshape(total, HEIGHT, WIDTH // 2, 2))
        halves = (column_tile * (WIDTH // 2) + tl.arange(0, WIDTH // 2))[None, :]
        tl.store(out + rows * out_width + halves, gated(gate, up, limit), mask=(rows >= 0) & (halves < out_width))
    else:
        places, mask = rows * outputs + columns, (rows >= 0) & (columns < outputs)
        earlier = tl.load(residual + places, mask=has_residual & mask, other=0).to(tl.float32)
        tl.store(out + places, total + earlier, mask=mask)


@triton.jit(do_not_specialize=["splits", "num_slots", "shrunk_splits", *PAIR_NUMBERS])
def _finish(
    sums: tl.tensor,
    splits: tl.tensor,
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
    slots: tl.tensor,
    ranks: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    num_slots: tl.tensor,
    room: tl.tensor,
    shrunk_splits: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    member, pairs = find_tile(
        tl.program_id(0), order, tile_members, is_sorted, num_rows, per_row, sorted_height, HEIGHT
    )
    if member < 0:
        return
    column_tile, num_pairs = tl.program_id(1), num_rows.to(tl.int64) * per_row
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)
    mask = (pairs >= 0)[:, None] & (columns < outputs)[None, :]
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for split in range(splits):
        places = (split * num_pairs + pairs)[:, None] * outputs + columns[None, :]
        total += tl.load(sums + places, mask=mask, other=0).to(tl.float32)
    if slots is not None:
        total = expand(
            total, member, pairs, slots_of(pairs, slots, per_row), columns, num_pairs, outputs,
            ranks, shrunk, b, num_slots, room, shrunk_splits,
        )  # fmt: skip
    conclude(
        total, member, pairs, column_tile,
        out, outputs, out_width, bias, has_bias, residual, has_residual, is_gated, limit, HEIGHT, WIDTH,
    )  # fmt: skip
