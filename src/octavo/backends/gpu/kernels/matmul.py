"""The product with weights, dense, grouped or routed: out[M, N] = epilogue(x[M, K] @ W[N, K].T).

`multiply` runs, in order: LoRA's shrink; what `inputs.py` does to x; torch's product, plain or scaled, or `_matmul`;
and the epilogue, with LoRA's expand. `weights.py` says how W is stored, and `tiles.py` how it is cut.

W may be a stack of matrices, called members: a layer's experts, heads or groups. Each of the M rows of the result is a
pair of a token's row and a member. A tile takes BLOCK_M pairs that share a member, so one kernel serves all products.

The kernel computes W @ x.T, and not its transpose. Matrix instructions want many rows in their first operand, take it
from registers, and accept a narrow second one. So dequantised weights need no trip through shared memory, a small batch
wastes little, and every tile uses the same instruction over K in the same order: BLOCK_M changes no bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.kernels import int4
from octavo.backends.gpu.kernels.epilogue import apply_epilogue, epilogue_arguments, run_epilogue
from octavo.backends.gpu.kernels.inputs import hadamard, reorder, to_fp8
from octavo.backends.gpu.kernels.lora import Lora, run_shrink
from octavo.backends.gpu.kernels.pairs import PAIR_NUMBERS, SMALL_BLOCK_M, Pairs, find_tile, or_placeholder
from octavo.backends.gpu.kernels.primitives import load_columns
from octavo.backends.gpu.kernels.tiles import Tile, choose_tile, is_narrow
from octavo.backends.gpu.kernels.weights import FP8_GROUP, WHOLE_ROW, Weights, dequantise_tile, group_values
from octavo.backends.gpu.runtime.device import Gpu

_GROUP_M = tl.constexpr(8)
"""Programs that run together cover this many tiles along M, so that both operands stay in the L2 cache."""


def multiply(
    gpu: Gpu,
    x: torch.Tensor,
    weights: Weights,
    pairs: Pairs,
    residual: torch.Tensor | None = None,
    lora: Lora | None = None,
) -> torch.Tensor:
    """[rows or M, K] to [M, N], or to [M, N / 2] if gated. Pairs that no tile has stay unwritten."""
    is_float32 = weights.codes.dtype == torch.float32
    dtype = torch.float32 if is_float32 or is_narrow(weights, pairs) else gpu.dtype
    out = gpu.empty(len(pairs), weights.N // (1 + weights.is_gated), dtype=dtype)
    if not len(pairs):
        return out
    x = x.contiguous() if is_float32 else x.to(gpu.dtype).contiguous()
    is_bare = lora is None and weights.activation is None and "bias" not in weights.planes
    is_for_mm = weights.format.kind == "plain" and _is_for_torch(gpu, weights, pairs)
    if is_for_mm and is_bare and residual is None:
        return torch.mm(x.to(dtype), weights.codes.T, out=out)
    if is_for_mm and is_bare and residual is not None and residual.dtype == dtype:
        return torch.addmm(residual, x.to(dtype), weights.codes.T, out=out)
    epilogue = epilogue_arguments(gpu, weights, out, residual)
    expansion = run_shrink(gpu, x, pairs, lora)
    if _is_for_scaled_product(gpu, weights, pairs):
        x, row_scales = to_fp8(gpu, x, weights.K)
        codes, scales = weights.codes.view(torch.float8_e4m3fn), weights.planes["scales"].view(1, -1)
        product = torch._scaled_mm(x, codes.T, row_scales, scales, out_dtype=gpu.dtype)
        if is_bare and residual is None:
            return product
        run_epilogue(gpu, product[None], pairs, epilogue, expansion)
        return out
    if is_for_mm:
        run_epilogue(gpu, torch.mm(x.to(dtype), weights.codes.T)[None], pairs, epilogue, expansion)
        return out

    if weights.input_order is not None:
        x = reorder(gpu, x, weights.input_order, pairs)
    x = hadamard(gpu, x, weights.format.rotation)
    x_scales = None
    if _is_for_fp8_instructions(gpu, weights):
        x, x_scales = to_fp8(gpu, x)
    tile = choose_tile(gpu.target, weights, torch.float32 if is_float32 else x.dtype, pairs)
    split_k = _choose_split_k(gpu, weights, pairs, tile)
    if split_k == 1 and lora is None:
        _run_matmul(gpu, x, x_scales, weights, pairs, tile, epilogue, None)
    else:
        sums = gpu.empty(split_k, len(pairs), weights.N, dtype=torch.float32)
        unused = epilogue_arguments(gpu, weights, gpu.empty(1), None)
        _run_matmul(gpu, x, x_scales, weights, pairs, tile, unused, sums)
        run_epilogue(gpu, sums, pairs, epilogue, expansion)
    return out


# Choosing kernels

_BUSY_PROGRAMS = 256
_K_PER_SPLIT = 512
_MAX_SPLIT_K = 16


def _choose_split_k(gpu: Gpu, weights: Weights, pairs: Pairs, tile: Tile) -> int:
    """Too few tiles leave the card idle, so several programs share a tile's K. That changes the order of the sum."""
    most = max(min(weights.K // _K_PER_SPLIT, _MAX_SPLIT_K), 1)
    if is_narrow(weights, pairs):
        return most
    if gpu.batch_invariant or pairs.order is not None:
        return 1
    programs: int = pairs.num_tiles(tile.block_m) * triton.cdiv(weights.N, tile.block_n)
    return max(min(_BUSY_PROGRAMS // programs, most), 1)


def _is_for_torch(gpu: Gpu, weights: Weights, pairs: Pairs) -> bool:
    is_dense = pairs.order is None and weights.members == 1 and not is_narrow(weights, pairs)
    return is_dense and not gpu.batch_invariant


def _is_for_scaled_product(gpu: Gpu, weights: Weights, pairs: Pairs) -> bool:
    """The card's own FP8 product, with a scale for each row of both sides, as torch 2.7 has it.

    With few rows the weights' bytes set the time, and `_matmul` splits K and saves the epilogue's launch.
    """
    is_by_row = weights.format.is_native and weights.format.group_size == WHOLE_ROW
    is_offered = gpu.target.capability in (89, 90) and gpu.dtype == torch.bfloat16
    fits = weights.N % 16 == 0 and weights.K % 16 == 0 and pairs.block_m > SMALL_BLOCK_M
    return is_by_row and is_offered and fits and _is_for_torch(gpu, weights, pairs)


def _is_for_fp8_instructions(gpu: Gpu, weights: Weights) -> bool:
    """They need the activations in FP8 too, which is what such checkpoints are made for."""
    return weights.format.is_native and weights.format.group_size % FP8_GROUP == 0 and gpu.dtype != torch.float32


# The product


def _run_matmul(
    gpu: Gpu,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weights: Weights,
    pairs: Pairs,
    tile: Tile,
    epilogue: dict[str, Any],
    sums: torch.Tensor | None,
) -> None:
    """Ends with the epilogue, unless there are `sums` to fill."""
    m_tiles = pairs.num_tiles(tile.block_m)
    grid = m_tiles * triton.cdiv(weights.N, tile.block_n), 1 if sums is None else len(sums)
    keywords = weights.arguments() | pairs.arguments(gpu) | epilogue
    keywords |= {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "BLOCK_K": tile.block_k, "STAGES": tile.stages}
    keywords |= {"num_warps": tile.warps, "num_stages": tile.stages}
    is_int4 = weights.format.kind == "int4"
    has_ptx = not gpu.target.is_amd and gpu.device.type != "cpu"
    keywords["ASSEMBLY"] = int4.assembly(gpu.dtype) if is_int4 and has_ptx else None
    keywords["IN_WORDS"] = is_int4 and weights.has_paired_halves
    if gpu.target.is_amd:
        keywords["matrix_instr_nonkdim"] = 16  # Or BLOCK_M would choose among instructions.
    raw = or_placeholder(gpu, sums, torch.float32), sums is not None
    gpu.launch(_matmul, grid, x, x_scales, len(pairs) // len(x), m_tiles, *raw, **keywords)


@triton.jit(do_not_specialize=["pairs_per_x", "m_tiles", "function", *PAIR_NUMBERS])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    pairs_per_x: tl.tensor,
    m_tiles: tl.tensor,
    sums: tl.tensor,
    wants_sums: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_steps: tl.tensor,
    offsets: tl.tensor,
    offset_steps: tl.tensor,
    code_stride: tl.tensor,
    high_stride: tl.tensor,
    K: tl.tensor,
    zero: tl.constexpr,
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
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> None:
    """x [M / pairs_per_x, K] and codes [members * N, code_stride] to `out`, or to float32 sums [split_k, M, N].

    An FP8 x has x_scales [M / pairs_per_x, K / BLOCK_K]. Grid: (M tiles * N tiles, split_k).
    """
    m_tile, n_tile = _in_grouped_order(tl.program_id(0), m_tiles, tl.num_programs(0) // m_tiles)
    member, pairs = find_tile(m_tile, order, tile_members, is_sorted, num_rows, per_row, sorted_block_m, BLOCK_M)
    if member < 0:
        return
    columns = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = member.to(tl.int64) * N + columns
    is_row = columns < N
    x_rows = (pairs // pairs_per_x).to(tl.int64)
    is_pair = pairs >= 0
    split = tl.program_id(1)
    split_k = tl.num_programs(1)
    k_tiles = (K + (BLOCK_K - 1)) // BLOCK_K

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    # Given `num_stages`, the loop prefetches the scales as well as the operands.
    for k_tile in tl.range(split * k_tiles // split_k, (split + 1) * k_tiles // split_k, num_stages=STAGES):
        if KIND == "int4":
            acc = _add_int4_tile(
                acc, x, tl.maximum(x_rows, 0), member.to(tl.int64) * N + tl.minimum(columns, N - 1), k_tile, codes,
                scales, scale_steps, offsets, offset_steps, code_stride, K, zero,
                GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K, ASSEMBLY, IN_WORDS,
            )  # fmt: skip
        elif x_scales is not None:
            values = tl.trans(load_columns(x, x_rows, is_pair, K, k_tile, BLOCK_K))
            # FP8 instructions keep few bits of a running sum, so each tile of K starts from zero.
            block = tl.dot(load_columns(codes, rows, is_row, code_stride, k_tile, BLOCK_K), values)
            w_scale = tl.load(
                scales + rows * ((K - 1) // GROUP_SIZE + 1) + k_tile * BLOCK_K // GROUP_SIZE, mask=is_row, other=0
            )
            x_scale = tl.load(x_scales + x_rows * k_tiles + k_tile, mask=is_pair, other=0)
            acc = tl.fma(block, w_scale[:, None] * x_scale[None, :], acc)
        else:
            values = tl.trans(load_columns(x, x_rows, is_pair, K, k_tile, BLOCK_K))
            weights = dequantise_tile(
                rows, is_row, k_tile, codes, high_bits, levels, scales, scale_steps, offsets, offset_steps,
                code_stride, high_stride, K, zero, KIND, BITS, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K,
            )  # fmt: skip
            operand = weights if KIND == "plain" else weights.to(values.dtype)
            acc = tl.dot(operand, values.to(operand.dtype), acc, input_precision="ieee")

    # Found again, since keeping them through the loop would spill registers.
    _, pairs = find_tile(m_tile, order, tile_members, is_sorted, num_rows, per_row, sorted_block_m, BLOCK_M)
    PARTS: tl.constexpr = 4 if BLOCK_M * BLOCK_N > 128 * 128 else 1  # So would finishing the largest tile all at once.
    for part in tl.static_range(PARTS):
        own_acc, own_pairs = acc, pairs
        if PARTS > 1:
            own_acc, own_pairs = _quarter(acc, part), tl.reshape(_quarter(pairs[None, :], part), BLOCK_M // 4)
        if wants_sums:
            places = (split.to(tl.int64) * num_rows * per_row + own_pairs)[None, :] * N + columns[:, None]
            tl.store(sums + places, own_acc, mask=(own_pairs >= 0)[None, :] & is_row[:, None])
        else:
            apply_epilogue(
                tl.trans(own_acc), member, own_pairs, n_tile,
                out, N, out_width, bias, has_bias, residual, has_residual,
                is_gated, function, alpha, limit, up_offset, BLOCK_M // PARTS, BLOCK_N,
            )  # fmt: skip


@triton.jit
def _quarter(tile: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """One quarter of the columns. Each thread holds some sums of every quarter, so none of them moves."""
    quarters = tl.permute(tl.reshape(tile, tile.shape[0], 2, 2, tile.shape[1] // 4), 0, 3, 2, 1)
    first, second = tl.split(quarters)
    even, odd = tl.split(first if index < 2 else second)
    return even if index % 2 == 0 else odd


@triton.jit
def _add_int4_tile(
    acc: tl.tensor,
    x: tl.tensor,
    x_rows: tl.tensor,
    rows: tl.tensor,
    k_tile: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_steps: tl.tensor,
    offsets: tl.tensor,
    offset_steps: tl.tensor,
    code_stride: tl.tensor,
    K: tl.tensor,
    zero: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """A quarter of a unit at a time (see `int4.py`). Padding repeats a real row, so no load needs a mask."""
    lanes = tl.arange(0, int4.QUARTER)[None, :]
    dtype: tl.constexpr = x.dtype.element_ty
    for quarter in tl.static_range(BLOCK_K // int4.QUARTER):
        if quarter % 4 == 0:
            halfwords = tl.load(codes + rows[:, None] * code_stride + (k_tile * (BLOCK_K // 4) + 8 * quarter) + lanes)
        if quarter * int4.QUARTER % GROUP_SIZE == 0:
            exact = _int4_values(
                scales, scale_steps, rows, k_tile, quarter, K, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K, IN_WORDS
            )
            scale, offset = exact.to(dtype), tl.zeros([], dtype)
            if offsets is not None:
                own = _int4_values(
                    offsets, offset_steps, rows, k_tile, quarter, K, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K, IN_WORDS
                )
                offset = (exact * (8 - zero) + own).to(dtype)
        weights = int4.dequantise_quarter(halfwords, quarter % 4, scale, offset, ASSEMBLY)
        values = tl.load(x + x_rows[:, None] * K + (k_tile * BLOCK_K + quarter * int4.QUARTER) + lanes)
        acc = tl.dot(weights, tl.trans(values), acc)
    return acc


@triton.jit
def _int4_values(
    bases: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    k_tile: tl.tensor,
    quarter: tl.constexpr,
    K: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """[rows, 1]: the scales or offsets of one quarter of a unit, counted from the tile's start.

    Triton prefetches nothing under 32 bits, so 16-bit ones come in pairs. Only if a constant picks the half do they
    go straight to the threads that need them.
    """
    if IN_WORDS:
        word = k_tile * BLOCK_K // (2 * GROUP_SIZE) + quarter * 32 // (2 * GROUP_SIZE)
        words = tl.load(bases.to(tl.pointer_type(tl.int32)) + rows[:, None] * (K // (2 * GROUP_SIZE)) + word)
        if BLOCK_K % (2 * GROUP_SIZE) == 0:
            words >>= quarter * 32 // GROUP_SIZE % 2 * 16
        else:
            words >>= k_tile * BLOCK_K // GROUP_SIZE % 2 * 16
        values = words.to(tl.int16).to(bases.dtype.element_ty, bitcast=True).to(tl.float32)
    else:
        step = k_tile * (BLOCK_K // int4.QUARTER) + quarter
        values = group_values(bases, steps, rows, None, step, K, 4, GROUP_SIZE, BASE_GROUP_SIZE, 32, 32)
    return values


@triton.jit
def _in_grouped_order(program: tl.tensor, m_tiles: tl.tensor, n_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A program's tile along M and along N. Consecutive programs go down `_GROUP_M` tiles of M, and then along N."""
    first_tile = program // (_GROUP_M * n_tiles) * _GROUP_M
    place = program % (_GROUP_M * n_tiles)
    group_m = tl.minimum(m_tiles - first_tile, _GROUP_M)
    return first_tile + place % group_m, place // group_m
