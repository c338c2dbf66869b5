"""Matrices on the device, [N, K] each: how they are stored, and how a kernel dequantises them.

Quantised ones stay packed. A stack's members follow each other as the rows of one matrix. A gated matrix's rows
alternate, the gate's first, so that one tile of sums holds both halves of its outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends.base import Activation, HostMatrix, HostTensor, IntegerTensor, QuantisedTensor
from octavo.backends.gpu.kernels import int4
from octavo.backends.gpu.kernels.primitives import decode, load_columns, power_of_two
from octavo.backends.gpu.runtime.device import Gpu

WHOLE_ROW = 2**30
"""The group size of a scale that serves a whole row, however long."""
FP8_GROUP = 128
"""The inputs that share a scale where activations are rounded to FP8 too."""
NARROWING = 16
"""A matrix is narrow if it has this many inputs for each output."""

_BASE_GROUP_SIZE = 256
_THIN = 64
_GROUP_PLANES = ("scales", "scale_steps", "offsets", "offset_steps")
_NEEDS_TWO_SPANS = tl.constexpr(triton.__version__.startswith("3.3."))
"""That version cannot compile a product of unpacked codes whose tile has one scale for each row."""


@dataclass(frozen=True)
class WeightFormat:
    """How values are coded. `IntegerTensor` explains the fields; its `run` is the group size."""

    kind: Literal["plain", "fp8", "fp4", "integer", "int4"]
    """The last is integers in the layout of `int4.py`."""
    bits: int = 8
    group_size: int = WHOLE_ROW
    base_group_size: int = WHOLE_ROW
    """The inputs that share a base, where there are steps."""
    zero: int = 0
    rotation: int = 1
    is_native: bool = False
    """Whether the codes are the card's own FP8."""


@dataclass(frozen=True)
class Weights:
    format: WeightFormat
    K: int
    planes: dict[str, torch.Tensor] = field(repr=False)
    """Each has a row for each row of weights.

    `codes` holds the values, or their low 4 or 2 bits, and `high_bits` the rest, each from the low end of a byte on.
    `_GROUP_PLANES` have a column for each group. They are row-major too, so that one cache line serves several tiles
    of K: Triton does not prefetch loads so small. There may be a `bias`, and `levels`, as four words a row.
    """
    input_order: torch.Tensor | None = None
    """[members, K]"""
    members: int = 1
    is_gated: bool = False
    activation: Activation | None = None

    @property
    def codes(self) -> torch.Tensor:
        return self.planes["codes"]

    @property
    def N(self) -> int:
        """Of one member, before any gating."""
        return len(self.codes) // self.members

    @property
    def num_bytes(self) -> int:
        order_bytes = 0 if self.input_order is None else self.input_order.nbytes
        return order_bytes + sum(plane.nbytes for plane in self.planes.values())

    @property
    def has_paired_halves(self) -> bool:
        """Whether a row's scales and offsets are plain 16-bit floats that fill whole words."""
        planes = {name: self.planes[name] for name in _GROUP_PLANES if name in self.planes}
        is_plain = all(plane.dtype.itemsize == 2 and "steps" not in name for name, plane in planes.items())
        return is_plain and self.K % (2 * self.format.group_size) == 0

    def arguments(self) -> dict[str, Any]:
        """The keywords of a kernel that calls `dequantise_tile`."""
        high_bits = self.planes.get("high_bits")
        return {name: self.planes.get(name) for name in ("high_bits", "levels", *_GROUP_PLANES)} | {
            "codes": self.codes.view(torch.float8_e4m3fn) if self.format.is_native else self.codes,
            "code_stride": self.codes.shape[1],
            "high_stride": None if high_bits is None else high_bits.shape[1],
            "K": self.K,
            "zero": float(self.format.zero),
            "KIND": self.format.kind,
            "BITS": self.format.bits,
            "GROUP_SIZE": self.format.group_size,
            "BASE_GROUP_SIZE": self.format.base_group_size,
        }


# Uploading


def upload(
    gpu: Gpu, parts: Sequence[HostMatrix], bias: HostTensor | None, *, is_gated: bool, activation: Activation | None
) -> Weights:
    """The parts, one under another. A gated matrix has two."""
    orders: list[Any] = [part.input_order if isinstance(part, IntegerTensor) else None for part in parts]
    assert all(np.array_equal(order, orders[0]) for order in orders), "the parts of a matrix share their input order"
    N = sum(part.shape[0] for part in parts)
    K = parts[0].shape[1]
    # float32 stays only where it costs little, which is where it matters: routers, hyper-connections and tables of ids.
    is_thin = min(N, K) <= _THIN or N * NARROWING <= K
    form, planes = _join([_upload_part(gpu, part, keep_float32=is_thin) for part in parts], K)
    if bias is not None:
        planes["bias"] = gpu.tensor(bias, torch.float32)
    if is_gated:
        planes = {name: alternate_halves(plane) for name, plane in planes.items()}
    order = None if orders[0] is None else gpu.tensor(orders[0][None], torch.int32)
    return Weights(form, K, _contiguous(planes), order, is_gated=is_gated, activation=activation)


def stack(members: Sequence[Weights]) -> Weights:
    assert len({(one.N, one.K, one.is_gated, one.activation) for one in members}) == 1, "members are alike"
    form, planes = _join([(one.format, one.planes) for one in members], members[0].K)
    orders = None
    if any(one.input_order is not None for one in members):
        unchanged = torch.arange(members[0].K, dtype=torch.int32, device=members[0].codes.device)[None]
        orders = torch.cat([unchanged if one.input_order is None else one.input_order for one in members])
    return replace(members[0], format=form, planes=_contiguous(planes), input_order=orders, members=len(members))


def alternate_halves(rows: torch.Tensor) -> torch.Tensor:
    return torch.stack(rows.chunk(2), dim=1).flatten(0, 1)


Part = tuple[WeightFormat, dict[str, torch.Tensor]]


def _upload_part(gpu: Gpu, part: HostMatrix, *, keep_float32: bool) -> Part:
    if isinstance(part, QuantisedTensor):
        return _upload_floats(gpu, part)
    if isinstance(part, IntegerTensor):
        return _upload_integers(gpu, part)
    dtype = torch.float32 if keep_float32 and part.dtype == np.float32 else gpu.dtype
    return WeightFormat("plain"), {"codes": gpu.tensor(part, dtype)}


def _upload_floats(gpu: Gpu, part: QuantisedTensor) -> Part:
    N, K = part.shape
    height, width = part.block
    group_size = width if width < K else WHOLE_ROW
    codes = gpu.tensor(part.codes)
    if part.kind != "fp8":
        narrow = gpu.tensor(part.narrow_scales.view(np.uint8))
        planes = {"codes": codes, "scales": narrow}
        if part.row_scales is not None:
            planes |= {"scales": gpu.tensor(part.row_scales), "scale_steps": narrow}
        return WeightFormat("fp4", 4, group_size), planes
    scales = gpu.tensor(part.scales)
    if height > 1:
        scales = scales[torch.arange(N, device=gpu.device) // height]
    return WeightFormat("fp8", 8, group_size, is_native=gpu.target.has_fp8), {"codes": codes, "scales": scales}


def _upload_integers(gpu: Gpu, part: IntegerTensor) -> Part:
    codes = gpu.tensor(part.codes)
    low_bits = 1 << part.bits.bit_length() - 1
    group_size = part.run if part.run < part.shape[1] else WHOLE_ROW
    is_repacked = _takes_int4_layout(gpu, part, group_size)
    if is_repacked:
        planes = {"codes": int4.repack(codes)}
    else:
        planes = {"codes": codes if part.bits == 8 else _pack(codes & 2**low_bits - 1, low_bits)}
    if part.bits > low_bits:
        planes["high_bits"] = _pack(codes >> low_bits, part.bits - low_bits)
    if part.levels is not None:
        planes["levels"] = gpu.tensor(np.ascontiguousarray(part.levels).view(np.int32))
    values = {"scale": part.scales} | ({} if part.offsets is None else {"offset": part.offsets})
    stepped = [one for one in values.values() if one.steps is not None]
    sharing = _BASE_GROUP_SIZE // group_size if _BASE_GROUP_SIZE % group_size == 0 else 1
    sharing = sharing if stepped and all(one.shared_bases(sharing) is not None for one in stepped) else 1
    for name, one in values.items():
        planes[f"{name}s"] = gpu.tensor(one.base if one.steps is None else one.base[:, ::sharing])
        if one.steps is not None:
            steps = gpu.tensor(one.steps)
            planes[f"{name}_steps"] = _pack(steps, 4) if part.bits == 2 else steps
    sizes = part.bits, group_size, group_size * sharing, part.zero, part.rotation
    return WeightFormat("int4" if is_repacked else "integer", *sizes), planes


def _takes_int4_layout(gpu: Gpu, part: IntegerTensor, group_size: int) -> bool:
    is_even = part.bits == 4 and part.levels is None and (part.zero == 8 or part.offsets is not None)
    is_whole = part.shape[1] % int4.UNIT.value == 0 and (group_size in (32, 64) or group_size % int4.UNIT.value == 0)
    return is_even and is_whole and gpu.dtype.itemsize == 2


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (8 // bits)))
    while bits < 8:
        codes = codes[:, 0::2] | codes[:, 1::2] << bits
        bits *= 2
    return codes


def _join(parts: Sequence[Part], K: int) -> Part:
    if len({form.base_group_size for form, _ in parts}) > 1:
        parts = [_with_a_base_per_group(*part, K) for part in parts]
    form, first = parts[0]
    assert all(other == form and planes.keys() == first.keys() for other, planes in parts), "parts are stored alike"
    if len(parts) == 1:
        return form, dict(first)
    return form, {name: torch.cat([planes[name] for _, planes in parts]) for name in first}


def _with_a_base_per_group(form: WeightFormat, planes: dict[str, torch.Tensor], K: int) -> Part:
    copies = form.base_group_size // form.group_size
    repeated = {
        f"{name}s": planes[f"{name}s"].repeat_interleave(copies, dim=1)[:, : triton.cdiv(K, form.group_size)]
        for name in ("scale", "offset")
        if f"{name}_steps" in planes
    }
    return replace(form, base_group_size=form.group_size), planes | repeated


def _contiguous(planes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: plane.contiguous() for name, plane in planes.items()}


# Dequantising, and the embedding, which does nothing else

_EMBED_TOKENS = 4
_EMBED_BLOCK_K = 256


def embed(gpu: Gpu, table: Weights, token_ids: torch.Tensor, first_token: int, dtype: torch.dtype) -> torch.Tensor:
    """The coded values, with no rotation or reordering undone. Tokens that the table lacks get zeros."""
    out = gpu.empty(len(token_ids), table.K, dtype=dtype)
    grid = triton.cdiv(len(out), _EMBED_TOKENS), triton.cdiv(table.K, _EMBED_BLOCK_K)
    arguments = token_ids, out, len(out), first_token, table.N
    gpu.launch(_embed, grid, *arguments, **table.arguments(), TOKENS=_EMBED_TOKENS, BLOCK_K=_EMBED_BLOCK_K)
    return out


@triton.jit
def dequantise_tile(
    rows: tl.tensor,
    is_row: tl.tensor,
    k_tile: tl.tensor,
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
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K] weights of one tile of K: plain ones as stored, others in float32. Padding is finite."""
    LOW_BITS: tl.constexpr = 4 if BITS >= 4 else 2
    if KIND == "int4":
        values = int4.load_codes(codes, rows, is_row, code_stride, k_tile * BLOCK_K + tl.arange(0, BLOCK_K))
    elif BITS == 8:
        values = load_columns(codes, rows, is_row, code_stride, k_tile, BLOCK_K)
    else:
        values = _unpack(load_columns(codes, rows, is_row, code_stride, k_tile, BLOCK_K * LOW_BITS // 8), LOW_BITS)
    if high_bits is not None:
        high = load_columns(high_bits, rows, is_row, high_stride, k_tile, BLOCK_K * (BITS - LOW_BITS) // 8)
        values |= _unpack(high, BITS - LOW_BITS) << LOW_BITS

    if KIND == "fp8":
        if values.dtype == tl.uint8:
            values = decode(values, "float8_e4m3fn", False)
        values = values.to(tl.float32)
    elif KIND == "fp4":
        # At the low end of a float16's exponent the bits stand for 2 ** -14 of the value, subnormals too.
        bits = (values.to(tl.uint16) & 8) << 12 | (values.to(tl.uint16) & 7) << 9
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif levels is not None:
        values = _look_up(levels, rows, is_row, values)
    elif KIND != "plain":
        # The code becomes the low bits of 2 ** 23: a conversion instruction would run at an eighth of the rate.
        values = (values.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)

    LONGEST_SPAN: tl.constexpr = BLOCK_K // 2 if _NEEDS_TWO_SPANS and BITS < 8 else BLOCK_K
    if KIND != "plain":
        values *= group_values(
            scales, scale_steps, rows, is_row, k_tile, K, BITS, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K, LONGEST_SPAN
        )
    if offsets is not None:
        values += group_values(
            offsets, offset_steps, rows, is_row, k_tile, K, BITS, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K, LONGEST_SPAN
        )
    return values


@triton.jit
def _unpack(packed: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[rows, bytes] to [rows, bytes * 8 / BITS] codes, the low bits of each byte first."""
    codes = tl.interleave(packed & 15, packed >> 4)
    if BITS <= 2:
        codes = tl.interleave(codes & 3, codes >> 2)
    if BITS == 1:
        codes = tl.interleave(codes & 1, codes >> 1)
    return codes


@triton.jit
def _look_up(levels: tl.tensor, rows: tl.tensor, is_row: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Each code's level in float32. A row's 16 bytes stay in registers, as a gather would go through the cache."""
    words = tl.load(levels + rows[:, None] * 4 + tl.arange(0, 4)[None, :], mask=is_row[:, None], other=0)
    even, odd = tl.split(words.reshape(rows.shape[0], 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    is_odd = (codes & 4) != 0
    low, high = tl.where(is_odd, second, first), tl.where(is_odd, fourth, third)
    level = tl.where(codes >= 8, high, low) >> (codes.to(tl.int32) & 3) * 8 & 255
    return (level ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0  # As for other codes, 128 higher.


@triton.jit
def group_values(
    bases: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    k_tile: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LONGEST_SPAN: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K]: each weight's scale or offset, loaded once for each SPAN of inputs, which lies in one group.

    Without `is_row`, all are there.
    """
    SPAN: tl.constexpr = LONGEST_SPAN if GROUP_SIZE % LONGEST_SPAN == 0 else GROUP_SIZE & -GROUP_SIZE
    firsts = (k_tile * BLOCK_K + tl.arange(0, BLOCK_K // SPAN) * SPAN)[None, :]
    mask = True if is_row is None else is_row[:, None] & (firsts < K)
    places = rows[:, None] * ((K - 1) // GROUP_SIZE + 1) + firsts // GROUP_SIZE
    if steps is not None:
        values = tl.load(
            bases + rows[:, None] * ((K - 1) // BASE_GROUP_SIZE + 1) + firsts // BASE_GROUP_SIZE, mask=mask, other=0
        )
        if BITS == 2:
            pairs = steps + rows[:, None] * ((K - 1) // (2 * GROUP_SIZE) + 1) + firsts // (2 * GROUP_SIZE)
            factors = tl.load(pairs, mask=mask, other=0).to(tl.int32) >> firsts // GROUP_SIZE % 2 * 4 & 15
        elif steps.dtype.element_ty == tl.uint8:
            factors = decode(tl.load(steps + places, mask=mask, other=0), "float8_e4m3fn", False)
        else:
            factors = tl.load(steps + places, mask=mask, other=0)
        values = values.to(tl.float32) * factors.to(tl.float32)
    elif bases.dtype.element_ty == tl.uint8:
        values = power_of_two(tl.load(bases + places, mask=mask, other=0))
    else:
        values = tl.load(bases + places, mask=mask, other=0).to(tl.float32)
    if SPAN < BLOCK_K:
        values = tl.broadcast_to(values[:, :, None], rows.shape[0], BLOCK_K // SPAN, SPAN)
        values = values.reshape(rows.shape[0], BLOCK_K)
    return values


@triton.jit(do_not_specialize=["num_tokens", "first_token", "N"])
def _embed(
    token_ids: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    first_token: tl.tensor,
    N: tl.tensor,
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
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BASE_GROUP_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """token_ids [tokens] and a table [N, K] to out [tokens, K]. Grid: (token tiles, K tiles)."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    k_tile = tl.program_id(1)
    rows = tl.load(token_ids + tokens, mask=tokens < num_tokens, other=0).to(tl.int64) - first_token
    values = dequantise_tile(
        rows, (rows >= 0) & (rows < N), k_tile, codes, high_bits, levels, scales, scale_steps, offsets, offset_steps,
        code_stride, high_stride, K, zero, KIND, BITS, GROUP_SIZE, BASE_GROUP_SIZE, BLOCK_K,
    )  # fmt: skip
    columns = (k_tile * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    tl.store(out + tokens[:, None] * K + columns, values, mask=(tokens < num_tokens)[:, None] & (columns < K))
