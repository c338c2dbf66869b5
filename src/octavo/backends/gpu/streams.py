"""Hyper-connections. `StreamOps` documents the methods.

A row's weights are few, so each program works them out again for its own columns, and no kernel waits for another.
"""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.device import Gpu
from octavo.backends.streams import StreamGates

_TILE_VALUES = 4096


class GpuStreams:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def spread(self, x: torch.Tensor, num_streams: int) -> torch.Tensor:
        return x.repeat(1, num_streams)

    def collapse(self, streams: torch.Tensor, logits: torch.Tensor, gates: StreamGates) -> torch.Tensor:
        rows, width = len(streams), streams.shape[1] // gates.num_streams
        out, columns = self._gpu.empty(rows, width), _TILE_VALUES // 4
        arrays = streams.contiguous(), logits, gates.scale, gates.base, out
        numbers = logits.stride(0), width, float(gates.eps)
        self._gpu.launch(_collapse, (rows, triton.cdiv(width, columns)), *arrays, *numbers, gates.num_streams, columns)
        return out

    def merge(
        self, streams: torch.Tensor, update: torch.Tensor, logits: torch.Tensor, gates: StreamGates
    ) -> torch.Tensor:
        (rows, width), side = update.shape, triton.next_power_of_2(gates.num_streams)
        out, columns = self._gpu.empty(*streams.shape), _TILE_VALUES // side
        arrays = streams.contiguous(), update.contiguous(), logits, gates.scale, gates.base, out
        numbers = logits.stride(0), width, float(gates.eps), gates.sinkhorn_rounds
        sizes = {"STREAMS": gates.num_streams, "SIDE": side, "COLUMNS": columns}
        self._gpu.launch(_merge, (rows, triton.cdiv(width, columns)), *arrays, *numbers, **sizes)
        return out


@triton.jit
def _logits(logits: tl.tensor, base: tl.tensor, factor: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    own = tl.load(logits + places, mask=mask, other=0).to(tl.float32)
    return own * factor + tl.load(base + places, mask=mask, other=0)


@triton.jit(do_not_specialize=["logit_stride"])
def _collapse(
    streams: tl.tensor,
    logits: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    logit_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for stream in tl.static_range(STREAMS):
        logit = tl.load(logits + row * logit_stride + stream).to(tl.float32) * tl.load(scale) + tl.load(base + stream)
        values = tl.load(streams + (row * STREAMS + stream) * width + columns, mask=columns < width)
        total += (tl.sigmoid(logit) + eps) * values.to(tl.float32)
    tl.store(out + row * width + columns, total, mask=columns < width)


@triton.jit(do_not_specialize=["logit_stride", "rounds"])
def _merge(
    streams: tl.tensor,
    update: tl.tensor,
    logits: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    logit_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    rounds: tl.tensor,
    STREAMS: tl.constexpr,
    SIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    logits += row * logit_stride
    sources, targets = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)
    is_target = targets < STREAMS
    is_pair = (sources < STREAMS) & is_target[None, :]
    square = _logits(logits, base, tl.load(scale + 2), (2 + sources) * STREAMS + targets[None, :], is_pair)
    mixing = _sinkhorn(tl.where(is_target[None, :], square, float("-inf")), is_pair, eps, rounds)
    writing = 2 * tl.sigmoid(_logits(logits, base, tl.load(scale + 1), STREAMS + targets, is_target))

    total = writing[:, None] * tl.load(update + row * width + columns, mask=columns < width).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(streams + (row * STREAMS + stream) * width + columns, mask=columns < width)
        total += tl.sum(tl.where(sources == stream, mixing, 0), 0)[:, None] * values.to(tl.float32)
    tl.store(
        out + (row * STREAMS + targets[:, None]) * width + columns, total, mask=is_target[:, None] & (columns < width)
    )


@triton.jit
def _sinkhorn(logits: tl.tensor, is_pair: tl.tensor, eps: tl.tensor, rounds: tl.tensor) -> tl.tensor:
    square = tl.exp(logits - tl.max(logits, 1)[:, None])
    square = tl.where(is_pair, square / tl.sum(square, 1)[:, None] + eps, 0)
    for turn in range(rounds):
        if turn > 0:
            square = tl.where(is_pair, square / (tl.sum(square, 1)[:, None] + eps), 0)
        square = tl.where(is_pair, square / (tl.sum(square, 0)[None, :] + eps), 0)
    return square
