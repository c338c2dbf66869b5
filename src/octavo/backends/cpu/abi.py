"""The structures of kernels/octavo.h, field for field."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

PANEL = 32
GROUP = 256
MAX_HEAD_DIM = 512
CACHE_SPARE_BYTES = 64
NO_WINDOW = 2**31 - 1


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FIXED16 = 3
    FIXED12 = 4
    FP8 = 5
    FP4 = 6


FLOAT_FORMATS = {"float32": Format.FLOAT32, "float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16}


def address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = _of(c_void_p, "data count") + _of(c_int32, "width stride")


class Matrix(Structure):
    _fields_ = (
        _of(c_void_p, "data bias adapters")
        + _of(c_int32, "format outputs inputs gated adapter_slots scale_inputs")
        + _of(c_float, "limit")
    )


class Adapter(Structure):
    _fields_ = _of(c_void_p, "shrink expand")


class Batch(Structure):
    _fields_ = _of(c_void_p, "token_ids positions row_starts block_tables output_rows adapter_slots") + _of(
        c_int32, "tokens sequences table_width outputs"
    )


class LayerCache(Structure):
    _fields_ = (
        _of(c_void_p, "data") + _of(c_int64, "page_bytes") + _of(c_int32, "format group block_size kv_heads head_dim")
    )


class PackArguments(Structure):
    _fields_ = _of(Matrix, "matrix") + _of(c_void_p, "rows scale_rows") + _of(c_int32, "source_format block_inputs")


class LinearArguments(Structure):
    _fields_ = _of(Rows, "x out residual routes slots") + _of(c_void_p, "matrices") + _of(c_int32, "matrix_count uses")


class CombineArguments(Structure):
    _fields_ = _of(Rows, "x out residual routes") + _of(c_int32, "first_column") + _of(c_float, "factor")


class SlotsArguments(Structure):
    _fields_ = _of(Rows, "out") + _of(c_void_p, "batch")


class EmbedArguments(Structure):
    _fields_ = _of(Rows, "out") + _of(Matrix, "table") + _of(c_void_p, "batch")


class NormArguments(Structure):
    _fields_ = _of(Rows, "x out") + _of(c_void_p, "weight") + _of(c_int32, "size") + _of(c_float, "eps")


class SelectArguments(Structure):
    _fields_ = _of(Rows, "x out") + _of(c_void_p, "batch")


class RotationArguments(Structure):
    _fields_ = _of(Rows, "out") + _of(c_void_p, "batch inverse_frequencies") + _of(c_float, "magnitude")


class AttentionArguments(Structure):
    _fields_ = (
        _of(Rows, "qkv rotations out")
        + _of(LayerCache, "cache")
        + _of(c_void_p, "batch query_norm key_norm")
        + _of(c_int32, "heads window")
        + _of(c_float, "scale norm_eps")
    )


class LogitEdits(Structure):
    _fields_ = _of(c_void_p, "allowed token_ids bias repetition penalty") + _of(c_int32, "allowed_count count")


class Draw(Structure):
    _fields_ = (
        _of(c_int32, "row position top_k")
        + _of(c_float, "temperature top_p min_p")
        + _of(c_uint64, "seed")
        + _of(c_void_p, "edits")
    )


class SampleArguments(Structure):
    _fields_ = _of(Rows, "logits") + _of(c_void_p, "draws token_ids") + _of(c_int32, "count keep_processed")


class ScoreArguments(Structure):
    _fields_ = (
        _of(Rows, "logits")
        + _of(c_void_p, "rows token_ids values top_values ranks top_token_ids")
        + _of(c_int32, "count top_count normalise")
    )


class Call(Structure):
    _fields_ = _of(c_void_p, "op arguments")
