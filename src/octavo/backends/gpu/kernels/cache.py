"""The pool of cache pages, and how kernels find, write and read what each kind of attention keeps there."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.backends.base import AttentionLayer
from octavo.backends.cache_formats import FP8, INT8, LARGEST, CacheDtype
from octavo.backends.gpu.kernels.primitives import absmax_scales, decode, encode, power_of_two, saturate
from octavo.backends.gpu.runtime.batch import GpuBatch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries
from octavo.core.cache_layout import CacheLayout


@dataclass(frozen=True)
class StatePages:
    """One layer's state in one step. The op that owns the state decides how a block's part is laid out."""

    values: torch.Tensor
    """Flat, beginning at the state's part of block 0."""
    page_stride: int
    """In values."""
    block_size: int
    """In tokens."""
    table_starts: torch.Tensor
    block_tables: torch.Tensor


@dataclass
class GpuCache:
    pool: torch.Tensor
    """Flat bytes. It is replaced once, when a profiling run has shown how large it may be."""
    layout: CacheLayout

    def pages(self, state: int, dtype: torch.dtype, batch: GpuBatch) -> StatePages:
        place = self.layout.places[state]
        return StatePages(
            values=self.pool[place.offset_bytes :].view(dtype),
            page_stride=self.layout.page_bytes // dtype.itemsize,
            block_size=self.layout.groups[place.group].block_size,
            table_starts=batch.table_starts[place.group],
            block_tables=batch.block_tables,
        )


@triton.jit
def page_offsets(table: tl.tensor, places: tl.tensor, is_wanted: tl.tensor, page_stride: tl.tensor) -> tl.tensor:
    """Where the blocks at `places` of one sequence's table begin. Places out of reach may hold anything: mask them."""
    return tl.load(table + places, mask=is_wanted, other=0).to(tl.int64) * page_stride


def type_name(dtype: torch.dtype) -> str:
    """As numpy and a kernel's FORMAT have it."""
    return str(dtype).removeprefix("torch.")


def storage_type(dtype: CacheDtype) -> torch.dtype:
    """The type of the tensor through which kernels see a cache of this format."""
    return torch.uint8 if dtype.name.startswith("float8") else getattr(torch, dtype.name)


# Grouped-query attention. A block has [kv_heads, 2, tokens, width] codes, so that a head's keys lie together, and then
# its values. An int8 block ends with [kv_heads, 2, tokens] float32 scales.

_SMALLEST_TILE = 16


def page_arguments(layer: AttentionLayer, cache: GpuCache, dtype: CacheDtype, batch: GpuBatch) -> dict[str, Any]:
    """The keywords that the writing and the reading kernel share."""
    pages = cache.pages(layer.state, storage_type(dtype), batch)
    width = layer.head_dim
    scales = None
    if dtype == INT8:
        width += -width % 4
        scales = pages.values[2 * layer.num_kv_heads * pages.block_size * width :].view(torch.float32)
    return {
        "codes": pages.values,
        "scales": scales,
        "page_stride": pages.page_stride,
        "positions": batch.positions,
        "table_starts": pages.table_starts,
        "block_tables": pages.block_tables,
        "BLOCK": pages.block_size,
        "WIDTH": width,
        "HEAD_DIM": layer.head_dim,
        "DIM": max(triton.next_power_of_2(layer.head_dim), _SMALLEST_TILE),
        "FORMAT": dtype.name,
    }


@triton.jit
def key_offsets(
    table: tl.tensor,
    positions: tl.tensor,
    is_wanted: tl.tensor,
    kv_head: tl.tensor,
    page_stride: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of each position's key and of its scale. The value lies BLOCK * WIDTH codes and BLOCK scales on."""
    pages = page_offsets(table, positions // BLOCK, is_wanted, page_stride)
    slots = 2 * kv_head * BLOCK + positions % BLOCK
    return pages + slots * WIDTH, pages // 4 + slots


# Latent attention. `LatentCoding` says what an entry holds. A block's part has the bodies of its entries, and then
# their scales, so that bodies stay aligned for wide loads. Places are in bytes from the start of the pool.


def pool_arguments(cache: GpuCache, batch: GpuBatch) -> dict[str, Any]:
    tables = {"positions": batch.positions, "block_tables": batch.block_tables}
    return tables | {"pool": cache.pool, "page_bytes": cache.layout.page_bytes}


def state_arguments(entries: Entries | None, cache: GpuCache, batch: GpuBatch, prefix: str = "") -> dict[str, Any]:
    """Where a state lies. A kernel that takes two tells them apart by a prefix."""
    values: list[Any] = [None] * 3
    if entries is not None:
        place = cache.layout.places[entries.state]
        block_size = cache.layout.groups[place.group].block_size
        values = [batch.table_starts[place.group], place.offset_bytes, block_size // entries.tokens_per_entry]
    return dict(zip([f"{prefix}table_starts", f"{prefix}offset", f"{prefix.upper()}PER_BLOCK"], values, strict=True))


def coding_arguments(entries: Entries, dtype: CacheDtype) -> dict[str, Any]:
    """CODED values have 8-bit codes, and a scale for each GROUP. The others are floats that end the BODY."""
    coding = entries.coding
    width = entries.width
    is_coded = dtype.itemsize == 1
    size = coding.entry_bytes(dtype, width)
    body = coding.offsets(width)[1] if is_coded else size
    return {
        "FORMAT": dtype.name,
        "WIDTH": width,
        "CODED": width - coding.rotated if is_coded else 0,
        "GROUP": coding.group if is_coded else None,
        "BYTE_SCALES": is_coded and coding.byte_scales,
        "BODY": body,
        "SCALES": size - body,
    }


def reading_arguments(gpu: Gpu, entries: Entries, dtype: CacheDtype) -> dict[str, Any]:
    """Entries are multiplied in the activations' type, unless the cache is float32."""
    operand = "float32" if dtype.itemsize == 4 else type_name(gpu.dtype)
    return coding_arguments(entries, dtype) | {"HAS_FP8": dtype == FP8 and gpu.target.has_fp8, "OPERAND": operand}


def writing_arguments(entries: Entries, dtype: CacheDtype) -> dict[str, Any]:
    padded = max(triton.next_power_of_2(entries.width), entries.coding.group)
    return coding_arguments(entries, dtype) | {"LARGEST": LARGEST.get(dtype), "DIM": padded}


@triton.jit
def locate(
    indices: tl.tensor,
    is_wanted: tl.tensor,
    table: tl.tensor,
    offset: tl.tensor,
    page_bytes: tl.tensor,
    PER_BLOCK: tl.constexpr,
    BODY: tl.constexpr,
    SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of some entries' bodies, and of their scales."""
    parts = page_offsets(table, indices // PER_BLOCK, is_wanted, page_bytes) + offset
    slots = indices % PER_BLOCK
    return parts + slots * BODY, parts + PER_BLOCK * BODY + slots * SCALES


@triton.jit
def write_entry(
    values: tl.tensor,
    pool: tl.tensor,
    body: tl.tensor,
    scales_place: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    BODY: tl.constexpr,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One entry, from [DIM] float32 values."""
    columns = tl.arange(0, DIM)
    if FORMAT == "float32":
        tl.store(pool.to(tl.pointer_type(tl.float32)) + body // 4 + columns, values, mask=columns < WIDTH)
    else:
        halves = _as_halves(pool, FORMAT) + body // 2 + (BODY // 2 - WIDTH)
        rounded = encode(values, "bfloat16" if FORMAT == "bfloat16" else "float16")
        tl.store(halves + columns, rounded, mask=(columns >= CODED) & (columns < WIDTH))
    if CODED > 0:
        runs = tl.reshape(tl.where(columns < CODED, saturate(values, 65504.0), 0), DIM // GROUP, GROUP)
        scales = absmax_scales(runs, LARGEST)
        groups = tl.arange(0, DIM // GROUP)
        if BYTE_SCALES:
            exponents = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
            scales = power_of_two(exponents)
            tl.store(pool + scales_place + groups, exponents.to(tl.uint8), mask=groups * GROUP < CODED)
        else:
            floats = pool.to(tl.pointer_type(tl.float32)) + scales_place // 4
            tl.store(floats + groups, scales, mask=groups * GROUP < CODED)
        codes = encode(tl.div_rn(runs, tl.broadcast_to(scales[:, None], DIM // GROUP, GROUP)), FORMAT)
        tl.store(pool + body + columns, tl.reshape(codes, DIM).to(tl.uint8, bitcast=True), mask=columns < CODED)


@triton.jit
def read_entries(
    pool: tl.tensor,
    bodies: tl.tensor,
    scale_places: tl.tensor,
    is_wanted: tl.tensor,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    BODY: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """[entries, COLUMNS] values from column FIRST on, a multiple of COLUMNS. What is not wanted or not there is 0."""
    COUNT: tl.constexpr = bodies.shape[0]
    columns = (FIRST + tl.arange(0, COLUMNS))[None, :]
    wanted = is_wanted[:, None]
    floats = pool.to(tl.pointer_type(tl.float32))
    half_starts = bodies // 2
    if BODY % 16 == 0:  # Triton 3.3 loses the alignment in a division, and would load value by value.
        half_starts = tl.multiple_of(half_starts, 8)
    halves = _as_halves(pool, FORMAT) + (half_starts + (BODY // 2 - WIDTH))[:, None]
    if FORMAT == "float32":
        values = tl.load(floats + (bodies // 4)[:, None] + columns, mask=wanted & (columns < WIDTH), other=0)
    elif FIRST >= CODED:
        values = tl.load(halves + columns, mask=wanted & (columns < WIDTH), other=0)
    else:
        codes = tl.load(pool + bodies[:, None] + columns, mask=wanted & (columns < CODED), other=0)
        if FORMAT == "int8":
            codes = codes.to(tl.int8, bitcast=True)
        SPAN: tl.constexpr = GROUP if GROUP < COLUMNS else COLUMNS
        firsts = (FIRST + tl.arange(0, COLUMNS // SPAN) * SPAN)[None, :]
        has_scale = wanted & (firsts < CODED)
        if BYTE_SCALES:
            scales = power_of_two(tl.load(pool + scale_places[:, None] + firsts // GROUP, mask=has_scale, other=0))
        else:
            scales = tl.load(floats + (scale_places // 4)[:, None] + firsts // GROUP, mask=has_scale, other=0)
        scales = tl.broadcast_to(scales[:, :, None], COUNT, COLUMNS // SPAN, SPAN).reshape(COUNT, COLUMNS)
        values = as_operand(decode(codes, FORMAT, HAS_FP8).to(tl.float32) * scales, OPERAND)
        if (CODED < WIDTH) & (CODED < FIRST + COLUMNS):
            # The rotated values are few. They are read once, and repeated so that each lands on its own column.
            RUN: tl.constexpr = 64 if (COLUMNS >= 64) & (WIDTH - CODED <= 64) & (CODED % 64 == 0) else COLUMNS
            own = ((CODED if RUN < COLUMNS else FIRST) + tl.arange(0, RUN))[None, :]
            rotated = tl.load(halves + own, mask=wanted & (own >= CODED) & (own < WIDTH), other=0)
            rotated = tl.broadcast_to(rotated[:, None, :], COUNT, COLUMNS // RUN, RUN).reshape(COUNT, COLUMNS)
            values = tl.where((columns >= CODED) & (columns < WIDTH), as_operand(rotated, OPERAND), values)
    return as_operand(values, OPERAND)


@triton.jit
def _as_halves(pool: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return pool.to(tl.pointer_type(tl.bfloat16 if FORMAT == "bfloat16" else tl.float16))


@triton.jit
def as_operand(values: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if OPERAND == "float32":
        values = values.to(tl.float32)
    elif values.dtype != (tl.float16 if OPERAND == "float16" else tl.bfloat16):
        values = encode(values.to(tl.float32), OPERAND)
    return values
