"""The host's side of sampling and logprobs, and the edits of logits. `selection.py` has the kernels that choose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from octavo.backends.base import Draw, Floats, Ints, LogitEdits, Scores
from octavo.backends.gpu.kernels.selection import draw_tokens, score_rows
from octavo.backends.gpu.runtime.batch import Download, send
from octavo.backends.gpu.runtime.device import Gpu


def sample(gpu: Gpu, logits: torch.Tensor, draws: Sequence[Draw], *, keep_processed: bool) -> torch.Tensor:
    """[draws] int32 tokens, left on the device."""
    edit_logits(gpu, logits, [(one.row, one.edits) for one in draws if one.edits])
    numbers = np.array([(one.row, min(one.top_k, logits.shape[1]), one.seed, one.position) for one in draws], np.uint64)
    filters = np.array([(one.temperature, one.top_p, one.min_p) for one in draws], np.float32)
    return draw(gpu, logits, numbers, filters, keep_processed=keep_processed)


def widen(logits: torch.Tensor) -> None:
    """The caller's own tensor becomes float32, since it is to hold the processed values."""
    if logits.dtype != torch.float32 or not logits.is_contiguous():
        logits.data = logits.float().contiguous()


def draw(
    gpu: Gpu, logits: torch.Tensor, numbers: NDArray[np.uint64], filters: Floats, *, keep_processed: bool
) -> torch.Tensor:
    """`sample`, after the edits.

    numbers [draws, 4] has the row, top_k, seed and position, and filters [draws, 3] the temperature, top_p and min_p.
    """
    widen(logits)
    arrays = send(gpu, numbers.view(np.int64)), send(gpu, filters)
    return draw_tokens(gpu, logits, *arrays, keep_processed=keep_processed)


# `LogitEdits`, applied in place

_EDIT_TILE = 2048


def edit_logits(gpu: Gpu, logits: torch.Tensor, edited: Sequence[tuple[int, LogitEdits]]) -> None:
    """Each of these rows gets its edits."""
    widen(logits)
    vocab_size = logits.shape[1]
    masks = {
        row: _bits(edits, vocab_size) for row, edits in edited if edits.mask is not None or edits.allowed is not None
    }
    if masks:
        rows = send(gpu, np.array(list(masks), np.int32))
        bits = send(gpu, np.stack(list(masks.values())))
        num_tiles = triton.cdiv(vocab_size, _EDIT_TILE)
        gpu.launch(_mask, (len(masks), num_tiles), logits, rows, bits, vocab_size, BLOCK=_EDIT_TILE)
    if num_changes := sum(len(edits.token_ids) for _, edits in edited):
        flat_ids = [row * vocab_size + edits.token_ids.astype(np.int64) for row, edits in edited]
        places = send(gpu, np.concatenate(flat_ids))
        terms = np.concatenate([np.stack([edits.bias, edits.repetition, edits.penalty], 1) for _, edits in edited])
        grid = (triton.cdiv(num_changes, _EDIT_TILE),)
        gpu.launch(_penalise, grid, logits, places, send(gpu, terms), num_changes, BLOCK=_EDIT_TILE)


def _bits(edits: LogitEdits, vocab_size: int) -> NDArray[np.uint8]:
    """The tokens that both the mask and the list allow."""
    num_bytes = -(-vocab_size // 8)
    bits = np.full(num_bytes, 255, np.uint8) if edits.mask is None else np.frombuffer(edits.mask, np.uint8, num_bytes)
    if edits.allowed is None:
        return bits
    allowed = np.zeros(vocab_size, bool)
    allowed[edits.allowed] = True
    return bits & np.packbits(allowed, bitorder="little")


@triton.jit(do_not_specialize=["vocab_size"])
def _mask(logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Bans the tokens of logits[rows[i]] whose bit in bits [masks, vocab_size / 8] is 0. Grid: (masks, token tiles)."""
    index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < vocab_size
    octets = tl.load(bits + index * tl.cdiv(vocab_size, 8) + tokens // 8, mask=inside, other=255).to(tl.int32)
    row = tl.load(rows + index).to(tl.int64)
    tl.store(logits + row * vocab_size + tokens, -float("inf"), mask=(octets >> tokens % 8 & 1) == 0)


@triton.jit(do_not_specialize=["num_changes"])
def _penalise(
    logits: tl.tensor, places: tl.tensor, terms: tl.tensor, num_changes: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """terms [changes, 3] has the bias, repetition and penalty for the logits at places [changes]. Grid: (tiles,)."""
    changes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = changes < num_changes
    targets = logits + tl.load(places + changes, mask=inside, other=0)
    values = tl.load(targets, mask=inside, other=0) + tl.load(terms + 3 * changes, mask=inside, other=0)
    repetition = tl.load(terms + 3 * changes + 1, mask=inside, other=1)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    tl.store(targets, values - tl.load(terms + 3 * changes + 2, mask=inside, other=0), mask=inside)


# Logprobs. The device finds each row's best tokens, and the host orders those few.


def score(gpu: Gpu, logits: torch.Tensor, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
    return queue_score(gpu, logits, rows, send(gpu, token_ids), count, normalise=normalise).wait()


def queue_score(
    gpu: Gpu, logits: torch.Tensor, rows: Ints, token_ids: torch.Tensor, count: int, *, normalise: bool
) -> "PendingScores":
    """`score`, without waiting, for tokens on the device. Token -1, which a failed draw gives, is read as 0."""
    asked = torch.stack([send(gpu, rows), token_ids.clamp(min=0)], dim=1)
    floats, ints = score_rows(gpu, logits.float().contiguous(), asked, count)
    return PendingScores(Download(gpu, floats), Download(gpu, ints), normalise)


@dataclass(frozen=True)
class PendingScores:
    floats: Download
    ints: Download
    normalise: bool

    def wait(self) -> Scores:
        peaks, totals, values = np.hsplit(self.floats.wait(), [1, 2])
        token_ranks, best = np.hsplit(self.ints.wait(), [1])
        order = np.lexsort((best, -values[:, 1:]))
        if self.normalise:
            with np.errstate(all="ignore"):  # `where` keeps inf - inf out of a row whose peak is infinite.
                shifted = np.where(values == -np.inf, values, np.where(values == peaks, 0, values - peaks))
                values = shifted - np.log(np.maximum(totals, 1))
        top_token_ids, top_values = (np.take_along_axis(part, order, axis=1) for part in (best, values[:, 1:]))
        return Scores(values[:, 0], token_ranks[:, 0], top_token_ids, top_values)
