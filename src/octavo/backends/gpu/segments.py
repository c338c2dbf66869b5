"""The segments into which attention cuts a context, and how their softmaxes are joined.

Segments sit at absolute positions: sixteen of `UNIT` tokens, and then eight for each doubling of the context. Each gets
a softmax of its own, and they are folded in order. So one program may walk them all, as in a long prompt, or many may
share them, as in decoding, and the bits are the same. Scores are in units of log 2.
"""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu

UNIT = tl.constexpr(256)
NO_PEAK = tl.constexpr(-1e30)
"""The peak of no scores. It is finite, so that two of them have a difference."""
_HEADS = 8


def count_segments(context: int) -> int:
    units = (context - 1) // UNIT.value
    doublings = max(units.bit_length() - 4, 0)
    return int(8 * doublings + (units >> doublings) + 1)


def merge_segments(
    gpu: Gpu,
    sums: torch.Tensor,
    weights: torch.Tensor,
    sinks: torch.Tensor | None,
    positions: torch.Tensor,
    window: int,
    out: torch.Tensor,
) -> None:
    """Fold [rows, heads, segments, head_dim] sums, with their [rows, heads, segments, 2] peaks and totals."""
    num_rows, num_heads, num_segments, head_dim = sums.shape
    arguments = (sums, weights, sinks, positions, out, num_heads, num_segments, window)
    sizes = {"HEAD_DIM": head_dim, "DIM": triton.next_power_of_2(head_dim), "HEADS": _HEADS}
    gpu.launch(_merge_segments, (num_rows, triton.cdiv(num_heads, _HEADS)), *arguments, **sizes)


@triton.jit
def segment_of(position: tl.tensor) -> tl.tensor:
    units = position // UNIT
    doublings = tl.maximum((units.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127 - 3, 0)
    return 8 * doublings + (units >> doublings)


@triton.jit
def segment_start(segment: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(segment // 8 - 1, 0)
    return ((segment - 8 * doublings) << doublings) * UNIT


@triton.jit
def start_softmax(sinks: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak, total and sum before any key: a sink's, if there is one."""
    if sinks is None:
        peak, total = tl.full(heads.shape, NO_PEAK, tl.float32), tl.zeros(heads.shape, tl.float32)
    else:
        peak, total = tl.load(sinks + heads) * 1.4426950408889634, tl.full(heads.shape, 1, tl.float32)
    return peak, total, tl.zeros([heads.shape[0], DIM], tl.float32)


@triton.jit
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A segment in which a row sees nothing leaves that row exactly as it was."""
    both = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - both), tl.exp2(next_peak - both)
    return both, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]


@triton.jit(do_not_specialize=["num_heads", "num_segments", "window"])
def _merge_segments(
    segment_sums: tl.tensor,
    segment_weights: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_heads: tl.tensor,
    num_segments: tl.tensor,
    window: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    if position >= 0:
        heads = tl.minimum(tl.program_id(1) * HEADS + tl.arange(0, HEADS), num_heads - 1)
        pairs, dims = tl.program_id(0).to(tl.int64) * num_heads + heads, tl.arange(0, DIM)[None, :]
        peak, total, sums = start_softmax(sinks, heads, DIM)
        first = segment_of(tl.maximum(position - window + 1, 0))
        for segment in tl.range(first, segment_of(position) + 1, num_stages=4):
            at = pairs * num_segments + segment
            next_peak, next_total = tl.load(segment_weights + 2 * at), tl.load(segment_weights + 2 * at + 1)
            next_sums = tl.load(segment_sums + at[:, None] * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0)
            peak, total, sums = fold(peak, total, sums, next_peak, next_total, next_sums)
        tl.store(out + pairs[:, None] * HEAD_DIM + dims, sums / total[:, None], mask=dims < HEAD_DIM)
