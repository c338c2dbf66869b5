"""The structures of kernels/octavo.h, name for name. A test holds each to the compiler's `sizeof` and `offsetof`."""

from ctypes import Structure, c_float, c_int8, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from octavo.backends import cache_formats as cache

PANEL = 32
GROUP = 256
MAX_HEAD_DIM = 512
MAX_TAPS = 32
MAILBOX_BYTES = 13 << 20
CACHE_SPARE_BYTES = 64
NO_WINDOW = 2**31 - 1


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FIXED16 = 3
    FIXED12 = 4
    SPLIT16 = 5
    FP8 = 6
    E8M0 = 7
    BFLOAT16_QUADS = 8
    INT2 = 9
    INT3 = 10
    INT4 = 11
    INT5 = 12
    INT6 = 13
    INT8 = 14
    LUT4 = 15
    SMALL_LUT4 = 16


FLOAT_FORMATS: dict[type, Format] = {
    np.float32: Format.FLOAT32,
    np.float16: Format.FLOAT16,
    ml_dtypes.bfloat16: Format.BFLOAT16,
}
CACHE_FORMATS = (cache.FLOAT32, cache.FLOAT16, cache.FP8, cache.FP8_E5M2, cache.INT16, cache.INT8)
"""In the order of `CacheFormat`, in kernels/octavo.h."""


def address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def row_addresses(array: NDArray[Any]) -> NDArray[np.int64]:
    assert array.shape[1] == 1 or array.strides[1] == array.itemsize, "rows are contiguous"
    return array.ctypes.data + array.strides[0] * np.arange(len(array), dtype=np.int64)


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Neighbouring fields of one type, as C declares them."""
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = fields(c_void_p, "data count") + fields(c_int32, "width stride")


class RunLayout(Structure):
    _fields_ = fields(c_int32, "format has_steps base_inputs step_format")


class Activation(Structure):
    _fields_ = fields(c_int32, "function") + fields(c_float, "alpha limit up_offset")


class Matrix(Structure):
    _fields_ = (
        fields(c_void_p, "data bias adapters input_scales")
        + fields(c_int32, "format N K gated adapter_slots scale_inputs")
        + fields(Activation, "activation")
        + fields(c_void_p, "input_order")
        + fields(RunLayout, "scales offsets")
        + fields(c_int32, "zero rotation activation_bytes")
        + fields(c_int8 * 32, "levels")
    )


class Adapter(Structure):
    _fields_ = fields(c_void_p, "shrink expand")


class Batch(Structure):
    _fields_ = (
        fields(c_void_p, "token_ids positions row_starts block_tables output_rows adapter_slots token_type_ids")
        + fields(c_void_p, "sources num_pending saves pending_slots pending_indices")
        + fields(c_void_p, "rope_offsets lookahead picture_rows embeddings")
        + fields(c_int32, "tokens sequences table_width outputs pictured embedding_width")
    )


class LayerCache(Structure):
    _fields_ = (
        fields(c_void_p, "data")
        + fields(c_int64, "page_bytes")
        + fields(c_int32, "format group block_size kv_heads head_dim head_bytes")
    )


class RunSource(Structure):
    _fields_ = fields(c_void_p, "bases steps")


class PackArguments(Structure):
    _fields_ = (
        fields(Matrix, "matrix")
        + fields(c_void_p, "rows scale_rows")
        + fields(c_int32, "source_format block_inputs")
        + fields(RunSource, "scales offsets")
    )


class InputScalesArguments(Structure):
    _fields_ = fields(c_void_p, "rows scales") + fields(c_int32, "format N K")


class LinearArguments(Structure):
    _fields_ = (
        fields(Rows, "x out residual routes slots")
        + fields(c_void_p, "matrices")
        + fields(c_int32, "matrix_count uses first_matrix")
    )


class CombineArguments(Structure):
    _fields_ = (
        fields(Rows, "x out residual routes")
        + fields(c_int32, "first_column")
        + fields(c_float, "factor")
        + fields(c_int32, "first_expert end_expert")
    )


class ScaleColumnsArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_void_p, "factors") + fields(c_int32, "size")


class SlotsArguments(Structure):
    _fields_ = fields(Rows, "out") + fields(c_void_p, "batch")


class EmbedArguments(Structure):
    _fields_ = (
        fields(Rows, "out") + fields(Matrix, "table") + fields(c_void_p, "batch") + fields(c_int32, "first_token")
    )


class NormArguments(Structure):
    _fields_ = (
        fields(Rows, "x out residual") + fields(c_void_p, "weight") + fields(c_int32, "size") + fields(c_float, "eps")
    )


class MeanSquaresArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_int32, "first second")


class MultiplyArguments(Structure):
    _fields_ = fields(Rows, "x y out")


class ActivateArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(Activation, "activation")


class ClipArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_void_p, "low high")


class PlacePicturesArguments(Structure):
    _fields_ = fields(Rows, "x") + fields(c_void_p, "batch") + fields(c_int32, "first_column add")


class PositionScaleArguments(Structure):
    _fields_ = (
        fields(Rows, "x") + fields(c_void_p, "batch") + fields(c_int32, "columns period") + fields(c_float, "beta")
    )


class SoftCapArguments(Structure):
    _fields_ = fields(Rows, "x") + fields(c_float, "cap")


class AddEmbeddingArguments(Structure):
    _fields_ = (
        fields(Rows, "x out") + fields(c_void_p, "table batch") + fields(c_int32, "by_token_type offset table_rows")
    )


class SelectArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_void_p, "batch")


class CosSinArguments(Structure):
    _fields_ = fields(Rows, "out") + fields(c_void_p, "batch inverse_frequencies axes") + fields(c_float, "magnitude")


class AttentionArguments(Structure):
    _fields_ = (
        fields(Rows, "qkv cos_sin out mean_squares")
        + fields(LayerCache, "cache")
        + fields(c_void_p, "batch query_norm key_norm sinks equalisers")
        + fields(c_int32, "heads window adjacent_pairs normalises_values output_gate shares_state looks_ahead")
        + fields(c_float, "scale norm_eps soft_cap")
    )


class EncoderAttentionArguments(Structure):
    _fields_ = (
        fields(Rows, "qkv cos_sin out")
        + fields(c_void_p, "batch query_norm key_norm bias_table buckets")
        + fields(c_int32, "heads kv_heads head_dim reach bias_reach bias_stride exact first_query_row query_rows")
        + fields(c_float, "scale norm_eps")
    )


class LogitEdits(Structure):
    _fields_ = fields(c_void_p, "mask allowed token_ids bias repetition penalty") + fields(
        c_int32, "allowed_count count"
    )


class Draw(Structure):
    _fields_ = (
        fields(c_int32, "row position top_k")
        + fields(c_float, "temperature top_p min_p")
        + fields(c_uint64, "seed")
        + fields(c_void_p, "edits")
    )


class SampleArguments(Structure):
    _fields_ = fields(Rows, "logits") + fields(c_void_p, "draws token_ids") + fields(c_int32, "count keep_processed")


class ScoreArguments(Structure):
    _fields_ = (
        fields(Rows, "logits")
        + fields(c_void_p, "rows token_ids values top_values token_ranks top_token_ids")
        + fields(c_int32, "count top_count normalise")
    )


class MeanRowsArguments(Structure):
    _fields_ = fields(Rows, "x") + fields(c_void_p, "runs means") + fields(c_int32, "count")


class Call(Structure):
    _fields_ = fields(c_void_p, "op arguments")


class ExchangeArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_void_p, "mailboxes") + fields(c_int32, "rank ranks")


class QuantiseArguments(Structure):
    _fields_ = fields(c_void_p, "weights divisors codes scales") + fields(c_int32, "N K num_divisors zero run rotation")


class RouteArguments(Structure):
    _fields_ = (
        fields(Rows, "logits expert_ids out")
        + fields(c_void_p, "bias expert_scales")
        + fields(c_int32, "scoring top_k groups top_groups normalise")
        + fields(c_float, "eps scaling")
    )


class GateArguments(Structure):
    _fields_ = fields(Rows, "x logit residual out")


class ExpandArguments(Structure):
    _fields_ = fields(Rows, "x out")


class HyperConnectionGates(Structure):
    _fields_ = (
        fields(Rows, "logits")
        + fields(c_void_p, "scale base")
        + fields(c_int32, "hc_mult sinkhorn_rounds")
        + fields(c_float, "eps")
    )


class CollapseArguments(Structure):
    _fields_ = fields(Rows, "residuals out") + fields(HyperConnectionGates, "gates")


class MergeArguments(Structure):
    _fields_ = fields(Rows, "residuals update out") + fields(HyperConnectionGates, "gates")


class Entries(Structure):
    _fields_ = (
        fields(c_void_p, "data")
        + fields(c_int64, "page_bytes")
        + fields(c_int32, "format group block_entries width tokens_per_entry window")
        + fields(c_int32, "entry_bytes rotated byte_scales")
    )


class Rotation(Structure):
    _fields_ = fields(c_int32, "head_dim first_column pairs adjacent inverse")


class SliceHeadsArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_int32, "head_dim start stop")


class LayerNormArguments(Structure):
    _fields_ = fields(Rows, "x out") + fields(c_void_p, "weight bias") + fields(c_float, "eps")


class RotateArguments(Structure):
    _fields_ = fields(Rows, "x cos_sin out") + fields(Rotation, "rotation")


class StoreArguments(Structure):
    _fields_ = fields(Rows * 2, "parts") + fields(Entries, "entries") + fields(c_void_p, "batch")


class CompressArguments(Structure):
    _fields_ = (
        fields(Rows, "x")
        + fields(Entries, "carry entries")
        + fields(c_void_p, "batch gate_bias norm inverse_frequencies")
        + fields(Rotation, "rotation")
        + fields(c_float, "norm_eps magnitude")
    )


class IndexerArguments(Structure):
    _fields_ = fields(Rows, "queries weights out") + fields(Entries, "keys") + fields(c_void_p, "batch")


class LatentArguments(Structure):
    _fields_ = (
        fields(Rows * 2, "queries")
        + fields(Rows, "selection out")
        + fields(Entries, "window history")
        + fields(c_void_p, "batch sinks")
        + fields(c_int32, "heads value_dim")
        + fields(c_float, "scale")
    )


class Slots(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "slot_bytes") + fields(c_int32, "state_values row_values")


class ConvolveArguments(Structure):
    _fields_ = (
        fields(Rows, "x out") + fields(Slots, "slots") + fields(c_void_p, "batch weight bias") + fields(c_int32, "taps")
    )


class ScanArguments(Structure):
    _fields_ = (
        fields(Rows, "x gates out")
        + fields(Slots, "slots")
        + fields(c_void_p, "batch a_log dt_bias skip")
        + fields(c_int32, "heads key_heads key_dim value_dim first_query first_key first_value")
        + fields(c_float, "eps dt_low dt_high")
    )


class PendingArguments(Structure):
    _fields_ = fields(Rows, "x gates") + fields(Slots, "slots") + fields(c_void_p, "batch")


class GatedNormArguments(Structure):
    _fields_ = (
        fields(Rows, "x gates out")
        + fields(c_void_p, "weight")
        + fields(c_int32, "size weight_size gate_first")
        + fields(c_float, "eps")
    )
