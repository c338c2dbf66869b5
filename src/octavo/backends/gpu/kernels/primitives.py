"""Device functions that several kernels share: masked loads, and conversions to and from narrow types."""

import triton
import triton.language as tl


@triton.jit
def load_columns(
    plane: tl.tensor, rows: tl.tensor, is_row: tl.tensor, stride: tl.tensor, step: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[rows, COLUMNS] from column `step * COLUMNS` on, with zeros past the rows' ends. `rows` are int64."""
    columns = step * COLUMNS + tl.arange(0, COLUMNS)
    mask = is_row[:, None] & (columns < stride)[None, :]
    return tl.load(plane + rows[:, None] * stride + columns[None, :], mask=mask, other=0.0)


@triton.jit
def load_joined(
    first: tl.tensor,
    second: tl.tensor,
    row_indices: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    FIRST_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """In float32, from one or two arrays that have WIDTH columns between them, and then zeros."""
    in_first = is_row & (columns < FIRST_WIDTH)
    values = tl.load(first + row_indices * FIRST_WIDTH + columns, mask=in_first, other=0).to(tl.float32)
    if second is not None:
        places = row_indices * (WIDTH - FIRST_WIDTH) + columns - FIRST_WIDTH
        mask = (columns >= FIRST_WIDTH) & (columns < WIDTH)
        values = tl.where(mask, tl.load(second + places, mask=is_row & mask, other=0).to(tl.float32), values)
    return values


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    """Byte b stands for 2 ** (b - 127)."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def without_nan(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, values, float("-inf"))


# Quantising and dequantising, as `portable/attention.py` specifies it for the cache. FORMAT is the `name` of a numpy
# type. FP8 is kept as bytes and rounded with integer arithmetic, so every card writes the same codes.


@triton.jit
def saturate(values: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """NaN becomes finite too, so a weight of 0 masks whatever a narrow cache holds."""
    return tl.where(values < largest, tl.where(values > -largest, values, -largest), largest)


@triton.jit
def encode(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From float32: saturating, to nearest, and ties to even."""
    if FORMAT == "float16":
        codes = saturate(values, 65504.0).to(tl.float16)
    elif FORMAT == "bfloat16":
        codes = values.to(tl.bfloat16)
    elif FORMAT == "float8_e4m3fn":
        codes = _round_to_fp8(saturate(values, 448.0), 3, 7)
    elif FORMAT == "float8_e5m2":
        codes = _round_to_fp8(saturate(values, 57344.0), 2, 15)
    elif FORMAT == "int8":
        codes = (saturate(values, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # 1.5 * 2**23 rounds it.
    else:
        codes = values
    return codes


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Exactly: 8-bit codes to float16. Wider formats stay as they are."""
    if FORMAT == "float8_e4m3fn":
        if HAS_FP8:
            values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # Under float16's exponent, whose bias is larger by 8, the bits stand for a 256th of the value.
            bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
            values = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    elif FORMAT == "float8_e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif FORMAT == "int8":
        values = codes.to(tl.float16)
    else:
        values = codes
    return values


@triton.jit
def absmax_scales(values: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """[rows, columns] to [rows]: the scale that takes a row's largest magnitude to `largest`."""
    peaks = tl.maximum(tl.max(tl.abs(values), 1), 2.0**-24)
    return tl.div_rn(peaks, tl.full(peaks.shape, largest, tl.float32))


@triton.jit
def _round_to_fp8(values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    dropped: tl.constexpr = 23 - MANTISSA
    bits = tl.abs(values).to(tl.int32, bitcast=True)
    normal = (bits - ((127 - BIAS) << 23) + (1 << dropped) // 2 - 1 + (bits >> dropped & 1)) >> dropped
    # Adding a number whose last place is a subnormal's step rounds to that step.
    subnormal = (tl.abs(values) + 1.0 * (1 << (24 - BIAS - MANTISSA))).to(tl.int32, bitcast=True) & 0xFF
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(bits < (128 - BIAS) << 23, subnormal, normal) | signs).to(tl.uint8)
