"""What follows a product's sums: LoRA's expand, the bias, the activation and the residual.

`matmul.py` fuses it, except after split-K or torch's product and with LoRA, where it is a kernel of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.kernels.activations import activate, activation_arguments, gate
from octavo.backends.gpu.kernels.lora import expand, slots_of
from octavo.backends.gpu.kernels.pairs import PAIR_NUMBERS, SMALL_BLOCK_M, Pairs, find_tile, or_placeholder
from octavo.backends.gpu.kernels.weights import Weights
from octavo.backends.gpu.runtime.device import Gpu

_BLOCK_N = 128


def epilogue_arguments(gpu: Gpu, weights: Weights, out: torch.Tensor, residual: torch.Tensor | None) -> dict[str, Any]:
    """The keywords for `apply_epilogue`. Flags are not constants, so one binary serves all products."""
    return {
        "out": out,
        "N": weights.N,
        "out_width": weights.N // (1 + weights.is_gated),
        "bias": or_placeholder(gpu, weights.planes.get("bias"), torch.float32),
        "has_bias": "bias" in weights.planes,
        "residual": out if residual is None else residual.contiguous(),
        "has_residual": residual is not None,
        "is_gated": weights.is_gated,
    } | activation_arguments(weights.activation)


def run_epilogue(
    gpu: Gpu, sums: torch.Tensor, pairs: Pairs, epilogue: dict[str, Any], expansion: dict[str, Any]
) -> None:
    grid = pairs.num_tiles(SMALL_BLOCK_M), triton.cdiv(sums.shape[2], _BLOCK_N)
    keywords = pairs.arguments(gpu) | epilogue | expansion | {"BLOCK_M": SMALL_BLOCK_M, "BLOCK_N": _BLOCK_N}
    gpu.launch(_epilogue, grid, sums, len(sums), **keywords, num_stages=1)


@triton.jit(do_not_specialize=["split_k", "num_slots", "shrunk_splits", "function", *PAIR_NUMBERS])
def _epilogue(
    sums: tl.tensor,
    split_k: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    is_sorted: tl.tensor,
    num_rows: tl.tensor,
    per_row: tl.tensor,
    sorted_block_m: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    out_width: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    is_gated: tl.tensor,
    function: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    slots: tl.tensor,
    lora_ranks: tl.tensor,
    shrunk: tl.tensor,
    lora_b: tl.tensor,
    num_slots: tl.tensor,
    lora_capacity: tl.tensor,
    shrunk_splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sums [split_k, M, N], added in order, to out [M, out_width]. Grid: (M tiles, N tiles)."""
    member, pairs = find_tile(
        tl.program_id(0), order, tile_members, is_sorted, num_rows, per_row, sorted_block_m, BLOCK_M
    )
    if member < 0:
        return
    n_tile = tl.program_id(1)
    M = num_rows.to(tl.int64) * per_row
    columns = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (pairs >= 0)[:, None] & (columns < N)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for split in range(split_k):
        places = (split * M + pairs)[:, None] * N + columns[None, :]
        acc += tl.load(sums + places, mask=mask, other=0).to(tl.float32)
    if slots is not None:
        acc = expand(
            acc, member, pairs, slots_of(pairs, slots, per_row), columns, M, N,
            lora_ranks, shrunk, lora_b, num_slots, lora_capacity, shrunk_splits,
        )  # fmt: skip
    apply_epilogue(
        acc, member, pairs, n_tile,
        out, N, out_width, bias, has_bias, residual, has_residual,
        is_gated, function, alpha, limit, up_offset, BLOCK_M, BLOCK_N,
    )  # fmt: skip


@triton.jit
def apply_epilogue(
    acc: tl.tensor,
    member: tl.tensor,
    pairs: tl.tensor,
    n_tile: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    out_width: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    is_gated: tl.tensor,
    function: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds bias [members, N] to a [BLOCK_M, BLOCK_N] tile, activates it, adds residual [M, N], and stores it."""
    rows = pairs.to(tl.int64)[:, None]
    columns = (n_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    acc += tl.load(bias + member * N + columns, mask=has_bias & (columns < N), other=0)
    if is_gated:
        gates, ups = tl.split(tl.reshape(acc, BLOCK_M, BLOCK_N // 2, 2))
        halves = (n_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2))[None, :]
        gated = gate(gates, ups, function, alpha, limit, up_offset)
        tl.store(out + rows * out_width + halves, gated, mask=(rows >= 0) & (halves < out_width))
    else:
        places = rows * N + columns
        mask = (rows >= 0) & (columns < N)
        added = tl.load(residual + places, mask=has_residual & mask, other=0).to(tl.float32)
        tl.store(out + places, activate(acc, function, alpha) + added, mask=mask)
