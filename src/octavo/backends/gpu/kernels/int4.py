"""4-bit integers in the order that matrix instructions take them, converted two at a time.

Each 128 inputs are 32 halfwords, and nibble q of halfword i is input 32 q + i. So one shift and one mask of the
halfwords give a quarter of the inputs, each already in the thread and the half of a register that multiplies it.
Nothing is shuffled, or goes through shared memory a second time.

A code becomes the low bits of a float whose last place is 1. Less that float and 8, it is exact, and one fused
multiply-add applies the scale and the offset, which are rounded to the activations' type.
"""

import torch
import triton
import triton.language as tl

UNIT = tl.constexpr(128)
QUARTER = tl.constexpr(32)


def repack(codes: torch.Tensor) -> torch.Tensor:
    """[N, K] bytes to [N, K / 4] halfwords."""
    quarters = codes.view(len(codes), -1, 4, QUARTER.value)
    halves = [quarters[:, :, low] | quarters[:, :, low + 1] << 4 for low in (0, 2)]
    return torch.stack(halves, dim=-1).flatten(1).view(torch.int16)


def assembly(dtype: torch.dtype) -> str:
    """PTX for two weights: $1 has their halfwords, $2 and $3 the shift, $4 their scales and $5 their offsets."""
    kind, base, one, bias = (
        ("bf16", 0x4300, 0x3F80, 0xC308) if dtype == torch.bfloat16 else ("f16", 0x6400, 0x3C00, 0xE408)
    )
    return f"""{{
        .reg .b32 pair, one, bias;
        mov.b32 one, {one * 0x10001:#x};
        mov.b32 bias, {bias * 0x10001:#x};
        shr.b32 pair, $1, $2;
        lop3.b32 pair, pair, 0xf000f, {base * 0x10001:#x}, 0xea;
        fma.rn.{kind}x2 pair, pair, one, bias;
        fma.rn.{kind}x2 $0, pair, $4, $5;
    }}"""


@triton.jit
def dequantise_quarter(
    halfwords: tl.tensor, quarter: tl.constexpr, scales: tl.tensor, offsets: tl.tensor, ASSEMBLY: tl.constexpr
) -> tl.tensor:
    """(code - 8) * scale + offset, for [rows, QUARTER] halfwords. The result has the type of the [rows, 1] scales."""
    if ASSEMBLY is None:
        centred = (halfwords.to(tl.int32) >> 4 * quarter & 15).to(tl.float32) - 8
        weights = (centred * scales.to(tl.float32) + offsets.to(tl.float32)).to(scales.dtype)
    else:
        operands = [halfwords, tl.full([], 4 * quarter, tl.int32), scales, offsets]
        weights = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r,r", operands, scales.dtype, is_pure=True, pack=2)
    return weights


@triton.jit
def load_codes(
    codes: tl.tensor, rows: tl.tensor, is_row: tl.tensor, stride: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """[rows, columns] codes, one by one."""
    places = columns // UNIT * QUARTER + columns % QUARTER
    mask = is_row[:, None] & (places < stride)[None, :]
    halfwords = tl.load(codes + rows[:, None] * stride + places[None, :], mask=mask, other=0)
    return halfwords.to(tl.int32) >> (columns % UNIT // QUARTER * 4)[None, :] & 15
