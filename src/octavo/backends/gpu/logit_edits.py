"""Applies `LogitEdits` to float32 logits in place."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from octavo.backends.base import Draw, LogitEdits
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.staging import send

_TILE = 2048


def edit_logits(gpu: Gpu, logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    count, edited = logits.shape[1], [(draw.row, draw.edits) for draw in draws if draw.edits]
    masks = {row: _bits(edits, count) for row, edits in edited if edits.mask is not None or edits.allowed is not None}
    if masks:
        rows, bits = send(gpu, np.array(list(masks), np.int32)), send(gpu, np.stack(list(masks.values())))
        gpu.launch(_mask, (len(masks), triton.cdiv(count, _TILE)), logits, rows, bits, count, TILE=_TILE)
    if num_changes := sum(len(edits.token_ids) for _, edits in edited):
        places = send(gpu, np.concatenate([row * count + edits.token_ids.astype(np.int64) for row, edits in edited]))
        terms = np.concatenate([np.stack([edits.bias, edits.repetition, edits.penalty], 1) for _, edits in edited])
        grid = (triton.cdiv(num_changes, _TILE),)
        gpu.launch(_penalise, grid, logits, places, send(gpu, terms), num_changes, TILE=_TILE)


def _bits(edits: LogitEdits, count: int) -> NDArray[np.uint8]:
    """The tokens that both the mask and the list allow."""
    num_bytes = -(-count // 8)
    bits = np.full(num_bytes, 255, np.uint8) if edits.mask is None else np.frombuffer(edits.mask, np.uint8, num_bytes)
    if edits.allowed is None:
        return bits
    allowed = np.zeros(count, bool)
    allowed[edits.allowed] = True
    return bits & np.packbits(allowed, bitorder="little")


@triton.jit(do_not_specialize=["count"])
def _mask(logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    index, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    octets = tl.load(bits + index * tl.cdiv(count, 8) + tokens // 8, mask=tokens < count, other=255).to(tl.int32)
    row = tl.load(rows + index).to(tl.int64)
    tl.store(logits + row * count + tokens, -float("inf"), mask=(octets >> tokens % 8 & 1) == 0)


@triton.jit(do_not_specialize=["num_changes"])
def _penalise(
    logits: tl.tensor, places: tl.tensor, terms: tl.tensor, num_changes: tl.tensor, TILE: tl.constexpr
) -> None:
    changes = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = changes < num_changes
    targets = logits + tl.load(places + changes, mask=inside, other=0)
    values = tl.load(targets, mask=inside, other=0) + tl.load(terms + 3 * changes, mask=inside, other=0)
    repetition = tl.load(terms + 3 * changes + 1, mask=inside, other=1)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    tl.store(targets, values - tl.load(terms + 3 * changes + 2, mask=inside, other=0), mask=inside)
