"""How kernels find, write and read the entries of latent attention. `LatentCoding` says what an entry holds.

A block's part has the bodies of its entries, and then their scales, so that bodies stay aligned for wide loads.
Places are in bytes from the start of the pool.
"""

from typing import Any

import triton
import triton.language as tl

from octavo.backends.cache_formats import FP8, LARGEST, CacheDtype
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.cache import GpuCache, page_offsets
from octavo.backends.gpu.cache_codes import decode, encode, run_scales, saturate
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.widening import power_of_two
from octavo.backends.latent import Entries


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
    coding, width, is_coded = entries.coding, entries.width, dtype.itemsize == 1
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
    """Entries are multiplied as float16, unless the activations or the cache are float32."""
    is_exact = 4 in (gpu.dtype.itemsize, dtype.itemsize)
    return coding_arguments(entries, dtype) | {"HAS_FP8": dtype == FP8 and gpu.target.has_fp8, "EXACT": is_exact}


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
    parts, slots = page_offsets(table, indices // PER_BLOCK, is_wanted, page_bytes) + offset, indices % PER_BLOCK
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
        halves = pool.to(tl.pointer_type(tl.float16)) + body // 2 + (BODY // 2 - WIDTH)
        tl.store(halves + columns, encode(values, "float16"), mask=(columns >= CODED) & (columns < WIDTH))
    if CODED > 0:
        runs = tl.reshape(tl.where(columns < CODED, saturate(values, 65504.0), 0), DIM // GROUP, GROUP)
        scales, groups = run_scales(runs, LARGEST), tl.arange(0, DIM // GROUP)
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
    EXACT: tl.constexpr,
) -> tl.tensor:
    """[entries, COLUMNS] values from column FIRST on, a multiple of COLUMNS. What is not wanted or not there is 0."""
    COUNT: tl.constexpr = bodies.shape[0]
    columns, wanted = (FIRST + tl.arange(0, COLUMNS))[None, :], is_wanted[:, None]
    floats, half_starts = pool.to(tl.pointer_type(tl.float32)), bodies // 2
    if BODY % 16 == 0:  # Triton 3.3 forgets this in a division, and would load value by value.
        half_starts = tl.multiple_of(half_starts, 8)
    halves = pool.to(tl.pointer_type(tl.float16)) + (half_starts + (BODY // 2 - WIDTH))[:, None]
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
        values = as_operand(decode(codes, FORMAT, HAS_FP8).to(tl.float32) * scales, EXACT)
        if (CODED < WIDTH) & (CODED < FIRST + COLUMNS):
            # The rotated values are few. They are read once, and repeated so that each lands on its own column.
            RUN: tl.constexpr = 64 if (COLUMNS >= 64) & (WIDTH - CODED <= 64) & (CODED % 64 == 0) else COLUMNS
            own = ((CODED if RUN < COLUMNS else FIRST) + tl.arange(0, RUN))[None, :]
            rotated = tl.load(halves + own, mask=wanted & (own >= CODED) & (own < WIDTH), other=0)
            rotated = tl.broadcast_to(rotated[:, None, :], COUNT, COLUMNS // RUN, RUN).reshape(COUNT, COLUMNS)
            values = tl.where((columns >= CODED) & (columns < WIDTH), rotated.to(values.dtype), values)
    if EXACT:
        values = values.to(tl.float32)
    return values


@triton.jit
def as_operand(values: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return encode(values.to(tl.float32), "float32" if EXACT else "float16")
