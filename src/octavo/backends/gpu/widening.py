"""How kernels read a tile of `Weights`, and the embedding, which does nothing else."""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.cache_codes import decode
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.weights import Weights

_TOKENS, _DEPTH = 4, 256


def take_rows(gpu: Gpu, table: Weights, token_ids: torch.Tensor, first_token: int, dtype: torch.dtype) -> torch.Tensor:
    """The coded values, with no rotation or reordering undone. Tokens that the table lacks get zeros."""
    out = gpu.empty(len(token_ids), table.inputs, dtype=dtype)
    grid = triton.cdiv(len(out), _TOKENS), triton.cdiv(table.inputs, _DEPTH)
    arguments = token_ids, out, len(out), first_token, table.outputs
    gpu.launch(_embed, grid, *arguments, **table.arguments(), TOKENS=_TOKENS, DEPTH=_DEPTH)
    return out


@triton.jit
def load_columns(
    plane: tl.tensor, rows: tl.tensor, is_row: tl.tensor, stride: tl.tensor, step: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Run `step` of the columns of some int64 rows, with zeros past their ends."""
    columns = step * COLUMNS + tl.arange(0, COLUMNS)
    mask = is_row[:, None] & (columns < stride)[None, :]
    return tl.load(plane + rows[:, None] * stride + columns[None, :], mask=mask, other=0.0)


@triton.jit
def load_weights(
    rows: tl.tensor,
    is_row: tl.tensor,
    step: tl.tensor,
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
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    BASE_RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] values from input `step * DEPTH` on: plain ones as stored, others in float32. Padding is finite."""
    if BITS == 8:
        values = load_columns(codes, rows, is_row, code_stride, step, DEPTH)
    else:
        values = _unpack(load_columns(codes, rows, is_row, code_stride, step, DEPTH // 2), 4)
    if high_bits is not None:
        high = load_columns(high_bits, rows, is_row, high_stride, step, DEPTH * (BITS - 4) // 8)
        values |= _unpack(high, BITS - 4) << 4

    if KIND == "fp8":
        if values.dtype == tl.uint8:
            values = decode(values, "float8_e4m3fn", False)
        values = values.to(tl.float32)
    elif KIND == "fp4":
        # At the low end of a float16's exponent the bits stand for 2 ** -14 of the value, subnormals too.
        bits = (values.to(tl.uint16) & 8) << 12 | (values.to(tl.uint16) & 7) << 9
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif KIND == "integer":
        # The code becomes the low bits of 2 ** 23: a conversion instruction would run at an eighth of the rate.
        values = (values.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)

    if KIND != "plain":
        values *= _run_values(scales, scale_steps, rows, is_row, step, inputs, RUN, BASE_RUN, DEPTH)
    if offsets is not None:
        values += _run_values(offsets, offset_steps, rows, is_row, step, inputs, RUN, BASE_RUN, DEPTH)
    return values


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    """Byte b stands for 2 ** (b - 127)."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _unpack(packed: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    codes = tl.interleave(packed & 15, packed >> 4)
    if BITS <= 2:
        codes = tl.interleave(codes & 3, codes >> 2)
    if BITS == 1:
        codes = tl.interleave(codes & 1, codes >> 1)
    return codes


@triton.jit
def _run_values(
    bases: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    step: tl.tensor,
    inputs: tl.tensor,
    RUN: tl.constexpr,
    BASE_RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Each weight's scale or offset, read once for each span of inputs that no run's end can cut."""
    SPAN: tl.constexpr = DEPTH if RUN % DEPTH == 0 else RUN & -RUN
    firsts = (step * DEPTH + tl.arange(0, DEPTH // SPAN) * SPAN)[None, :]
    mask = is_row[:, None] & (firsts < inputs)
    places = rows[:, None] * ((inputs - 1) // RUN + 1) + firsts // RUN
    if steps is not None:
        values = tl.load(
            bases + rows[:, None] * ((inputs - 1) // BASE_RUN + 1) + firsts // BASE_RUN, mask=mask, other=0
        )
        values = values.to(tl.float32) * tl.load(steps + places, mask=mask, other=0).to(tl.float32)
    elif bases.dtype.element_ty == tl.uint8:
        values = power_of_two(tl.load(bases + places, mask=mask, other=0))
    else:
        values = tl.load(bases + places, mask=mask, other=0).to(tl.float32)
    if SPAN < DEPTH:
        values = tl.broadcast_to(values[:, :, None], rows.shape[0], DEPTH // SPAN, SPAN).reshape(rows.shape[0], DEPTH)
    return values


@triton.jit(do_not_specialize=["num_tokens", "first_token", "all_rows"])
def _embed(
    token_ids: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    first_token: tl.tensor,
    all_rows: tl.tensor,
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
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    BASE_RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tokens, step = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = tl.load(token_ids + tokens, mask=tokens < num_tokens, other=0).to(tl.int64) - first_token
    values = load_weights(
        rows, (rows >= 0) & (rows < all_rows), step, codes, high_bits, scales, scale_steps, offsets, offset_steps,
        code_stride, high_stride, inputs, zero, KIND, BITS, RUN, BASE_RUN, DEPTH,
    )  # fmt: skip
    columns = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
    tl.store(out + tokens[:, None] * inputs + columns, values, mask=(tokens < num_tokens)[:, None] & (columns < inputs))
