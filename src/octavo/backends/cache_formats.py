"""How the cache stores its values, and how many bytes they take. `portable/attention.py` spells out the rounding.

A back end's `cache_dtype` names the format. Every type with less range than float32 saturates, so that no outlier
becomes infinite or NaN. In 8 bits a NaN may read back as any value. A back end orders a block's bytes as it likes,
within these sizes.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

CacheDtype: TypeAlias = np.dtype[Any]

FLOAT32, FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
"""Only the GPU kernels' own choice."""
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FP8_E5M2 = np.dtype(ml_dtypes.float8_e5m2)
INT16, INT8 = np.dtype(np.int16), np.dtype(np.int8)

CACHE_DTYPES: dict[str, CacheDtype] = {
    "float16": FLOAT16,
    "fp8": FP8,
    "fp8_e4m3": FP8,
    "fp8_ds_mla": FP8,
    "fp8_e5m2": FP8_E5M2,
    "int8": INT8,
    "int8_per_token_head": INT8,
}
"""By the values of --kv-cache-dtype. `auto` is missing, since it leaves the choice to the back end."""
LARGEST = {FLOAT16: 65504.0, FP8: 448.0, FP8_E5M2: 57344.0, INT8: 127.0}


@dataclass(frozen=True)
class HeadCoding:
    """An entry of grouped-query attention: a key and a value for each KV head.

    Floats, FP8 too, are stored as they are, with no scale. As integers, each key and each value has its codes, padded
    to whole 4-byte words, and a float32 scale. int16 is only the CPU kernels' own choice.
    """

    head_dim: int

    def stored_dtype(self, dtype: CacheDtype) -> CacheDtype:
        return dtype

    def entry_bytes(self, dtype: CacheDtype, values: int) -> int:
        if dtype.kind != "i":
            return values * dtype.itemsize
        return values // self.head_dim * (_round_up(self.head_dim * dtype.itemsize, 4) + 4)


@dataclass(frozen=True)
class LatentCoding:
    """An entry that all heads share. In 16 or 32 bits it is plain floats. In 8 it has DeepSeek's sizes, and holds:

    1. a code for each value but the rotated ones, padded to whole 4-byte words;
    2. the rotated values, as float16;
    3. a scale for each `group` of codes, of which the last may be partial.
    """

    rotated: int = 0
    """The values at the entry's end that rope has rotated."""
    byte_scales: bool = False
    """Whether a scale is a byte b, for 2^(b - 127), and the scales are padded to 8 bytes. Else it is a float32."""

    @property
    def group(self) -> int:
        return 64 if self.byte_scales else 128

    def stored_dtype(self, dtype: CacheDtype) -> CacheDtype:
        return FLOAT16 if dtype == INT16 else dtype

    def offsets(self, values: int) -> tuple[int, int]:
        """The bytes at which the rotated values and the scales of an 8-bit entry start."""
        code_bytes = _round_up(values - self.rotated, 4)
        return code_bytes, code_bytes + 2 * self.rotated

    def entry_bytes(self, dtype: CacheDtype, values: int) -> int:
        if dtype.itemsize > 1:
            return values * dtype.itemsize
        groups = -(-(values - self.rotated) // self.group)
        return self.offsets(values)[1] + (_round_up(groups, 8) if self.byte_scales else 4 * groups)


Coding: TypeAlias = HeadCoding | LatentCoding
UNROTATED = LatentCoding()


def default_cache_dtype(*, exact: bool, integer_products: bool = False) -> CacheDtype:
    """What `auto` means. A processor that multiplies int16 faster than floats keeps its keys and values so."""
    return FLOAT32 if exact else INT16 if integer_products else FLOAT16


def gpu_activation_type(dtype_flag: str, checkpoint_dtype: str | None) -> CacheDtype:
    """bfloat16, unless the flag or a float16 checkpoint says otherwise. It is what `auto` means for a GPU's cache."""
    name = ("float16" if checkpoint_dtype == "float16" else "bfloat16") if dtype_flag == "auto" else dtype_flag
    return FLOAT32 if name == "float" else np.dtype(name)


def cache_name(dtype: CacheDtype) -> str:
    return next((name for name, known in CACHE_DTYPES.items() if known == dtype), dtype.name)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
