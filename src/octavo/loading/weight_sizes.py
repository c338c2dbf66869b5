"""An upper bound on the memory that a model's weights take on a back end."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from octavo.checkpoint.formats import (
    FLOAT32,
    RUN_UNIT,
    Format,
    IntegerFormat,
    Packing,
    RunFormat,
)
from octavo.checkpoint.slices import FormatOf
from octavo.checkpoint.text_names import is_of_a_tower
from octavo.loading.inventory import Inventory, Product
from octavo.loading.weight_map import adapter_targets

# A back end pads a matrix to whole tiles.
TILE_OUTPUTS = 64
TILE_INPUTS = 4
INTEGER_TILE_INPUTS = 32
INPUTS_PER_SCALE = 256
"""A back end may keep a scale for each row and each run of this many inputs, in plain and in packed matrices."""
LEVEL_BYTES = 16


def matrix_bytes_by_format(
    inventory: Inventory,
    format_of: FormatOf,
    conversion: np.dtype[Any] | None,
    bfloat16_bits: int,
    *,
    tower: bool = False,
) -> Counter[str]:
    """Of the text model, or else of its `tower`."""
    sizes: Counter[str] = Counter()
    for product in _separated(inventory, format_of):
        if is_of_a_tower(product.members[0][0].tensor) != tower:
            continue
        count = len(product.members)
        kind = product.formats(format_of, conversion)[0]
        row_bytes = _row_bytes(product.inputs, kind)
        if kind.name == "bfloat16" and not product.in_bulk:
            row_bytes -= _round_up(product.inputs, TILE_INPUTS) * (16 - bfloat16_bits) // 8
        if kind.name in ("bfloat16", "float16") and bfloat16_bits < 16:  # In fixed point, each input may have a scale.
            sizes[kind.name] += count * _round_up(product.inputs, TILE_OUTPUTS) * FLOAT32.itemsize
        sizes[kind.name] += count * _round_up(product.outputs, TILE_OUTPUTS) * row_bytes
        if isinstance(kind, IntegerFormat) and kind.input_order:
            sizes[kind.name] += count * product.inputs * np.dtype(np.int32).itemsize
    return sizes


def vector_bytes(inventory: Inventory) -> int:
    return sum(_round_up(size, TILE_OUTPUTS) for size in inventory.vector_sizes) * FLOAT32.itemsize


def adapter_slot_bytes(inventory: Inventory, format_of: FormatOf, lora_rank: int) -> int:
    """The most that one adapter can take: two float32 factors for each matrix that it may change."""
    targets = adapter_targets(inventory)
    total = 0
    for product in _separated(inventory, format_of):
        if (parts := product.members[0])[0].module in targets:
            inner = lora_rank * len(parts)
            a_bytes = _round_up(inner, TILE_OUTPUTS) * _row_bytes(product.inputs, FLOAT32)
            b_bytes = _round_up(product.outputs, TILE_OUTPUTS) * _row_bytes(inner, FLOAT32)
            total += len(product.members) * (a_bytes + b_bytes)
    return total


def _separated(inventory: Inventory, format_of: FormatOf) -> Iterator[Product]:
    return (product for listed in inventory.products for product in listed.separated(format_of))


def _row_bytes(inputs: int, kind: Format) -> int:
    if isinstance(kind, IntegerFormat):
        step_bits = 4 if kind.bits == 2 else 8
        runs = sum(_run_bytes(values, inputs, kind.run, step_bits) for values in (kind.scales, kind.offsets) if values)
        return _round_up(inputs, INTEGER_TILE_INPUTS) * kind.bits // 8 + runs + LEVEL_BYTES * kind.has_levels
    if isinstance(kind, Packing):
        scales = _ceil_div(inputs, math.gcd(kind.block[1], INPUTS_PER_SCALE))
        if kind.name == "fp8":
            return _round_up(inputs, TILE_INPUTS) + scales * FLOAT32.itemsize
        row_scales = _ceil_div(inputs, INPUTS_PER_SCALE) * FLOAT32.itemsize if kind.name == "nvfp4" else 0
        return _round_up(inputs, RUN_UNIT) // 2 + _round_up(scales, 2) + row_scales
    return (_round_up(inputs, TILE_INPUTS) + _ceil_div(inputs, INPUTS_PER_SCALE)) * kind.itemsize


def _run_bytes(values: RunFormat, inputs: int, run: int, step_bits: int) -> int:
    """Of a row's scales or offsets."""
    runs = _ceil_div(inputs, INPUTS_PER_SCALE if run >= inputs else math.gcd(run, INPUTS_PER_SCALE))
    bases = _ceil_div(inputs, values.base_inputs) if values.base_inputs else runs
    steps = 2 * max(_ceil_div(runs * step_bits, 16), _ceil_div(inputs, INPUTS_PER_SCALE))  # Bytes are kept in pairs.
    return bases * values.dtype.itemsize + steps * values.has_steps


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _ceil_div(number, multiple) * multiple
