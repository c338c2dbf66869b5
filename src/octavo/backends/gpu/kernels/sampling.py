"""Sampling and logprobs, as `Draw` and `Scores` specify them. One program takes a row of logits, and nothing is sorted.

The winner of an exponential race is the token drawn, which is the Gumbel-max trick without its second logarithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from octavo.backends.base import Draw, Floats, Ints, LogitEdits, Scores
from octavo.backends.gpu.runtime.batch import Download, send
from octavo.backends.gpu.runtime.device import Gpu

# Passes over one row of [vocab_size] float32 logits, in which NaN counts as -inf

_WARPS = 16
_TILE = tl.constexpr(8192)
_SEARCH_TILE = tl.constexpr(2048)


@triton.jit
def _load_logits(logits: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    values = tl.load(logits + tokens, mask=tokens < vocab_size, other=-float("inf"))
    return tl.where(values == values, values, -float("inf"))


@triton.jit
def _has_nan(logits: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    found = tl.zeros([_TILE], tl.int32)
    for start in range(0, vocab_size, _TILE):
        tokens = start + tl.arange(0, _TILE)
        values = tl.load(logits + tokens, mask=tokens < vocab_size, other=0.0)
        found |= (values != values).to(tl.int32)
    return tl.max(found) > 0


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(values == peak, 1.0, tl.exp((values - peak) / temperature))


@triton.jit
def _first_best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 0x7FFFFFFF))


@triton.jit
def _argmax(logits: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the first token that has it."""
    peaks = tl.full([_TILE], -float("inf"), tl.float32)
    holders = tl.arange(0, _TILE)
    for start in range(0, vocab_size, _TILE):
        tokens = start + tl.arange(0, _TILE)
        values = _load_logits(logits, tokens, vocab_size)
        higher = tl.maximum(peaks, values)
        holders = tl.where(values > peaks, tokens, holders)
        peaks = higher
    peak, token = _first_best(peaks, holders)
    return peak, token


@triton.jit
def _total_weight(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    least_logit: tl.tensor,
    least_weight: tl.tensor,
) -> tl.tensor:
    totals = tl.zeros([_TILE], tl.float32)
    for start in range(0, vocab_size, _TILE):
        values = _load_logits(logits, start + tl.arange(0, _TILE), vocab_size)
        weights = _weigh(values, peak, temperature)
        totals += tl.where((values >= least_logit) & (weights >= least_weight), weights, 0.0)
    return tl.sum(totals)


@triton.jit
def _threshold(
    logits: tl.tensor, vocab_size: tl.tensor, wanted: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The cut of top-p: the largest logit that, with all above it, holds `wanted` weight.

    With no `peak` each token weighs 1, which gives the cut of top-k. It is a radix search, four bits a pass.
    """
    place = tl.full([], -(2**31), tl.int32)
    for digit in range(8):
        step = tl.full([], 1 << 28, tl.int32) >> 4 * digit
        cuts = _float_at(place + tl.arange(0, 16) * step)[:, None]
        held = tl.zeros([16, _SEARCH_TILE], tl.float32)
        for start in range(0, vocab_size, _SEARCH_TILE):
            values = _load_logits(logits, start + tl.arange(0, _SEARCH_TILE), vocab_size)[None, :]
            if peak is None:
                held += tl.where(values >= cuts, 1.0, 0.0)
            else:
                held += tl.where(values >= cuts, _weigh(values, peak, temperature), 0.0)
        place += tl.max(tl.where(tl.sum(held, 1) >= wanted, tl.arange(0, 16), 0)) * step
    return _float_at(place)


@triton.jit
def _float_at(places: tl.tensor) -> tl.tensor:
    """The floats that int32 keys stand for, in the same order. Keys below -inf's would be NaN, and give -inf."""
    places = tl.maximum(places, -0x7F800001)
    return tl.where(places < 0, places ^ 0x7FFFFFFF, places).to(tl.float32, bitcast=True)


# Sampling

_RACE_TILE = tl.constexpr(2048)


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
    vocab_size = logits.shape[1]
    token_ids = gpu.empty(len(numbers), dtype=torch.int32)
    arrays = logits, send(gpu, numbers.view(np.int64)), send(gpu, filters), token_ids
    gpu.launch(_sample, (len(numbers),), *arrays, vocab_size, int(keep_processed), num_warps=_WARPS)
    return token_ids


@triton.jit(do_not_specialize=["keep_processed"])
def _sample(
    logits: tl.tensor,
    numbers: tl.tensor,
    filters: tl.tensor,
    token_ids: tl.tensor,
    vocab_size: tl.tensor,
    keep_processed: tl.tensor,
) -> None:
    """logits [rows, vocab_size] to token_ids [draws]. Grid: (draws,).

    numbers [draws, 4] has the row, top_k, seed and position, and filters [draws, 3] the temperature, top_p and min_p.
    """
    numbers += 4 * tl.program_id(0)
    filters += 3 * tl.program_id(0)
    logits += tl.load(numbers) * vocab_size
    top_k = tl.load(numbers + 1)
    temperature = tl.load(filters)
    top_p = tl.load(filters + 1)
    min_p = tl.load(filters + 2)
    peak, token_id = _argmax(logits, vocab_size)
    token_id = tl.where(_has_nan(logits, vocab_size), -1, token_id)
    if (token_id >= 0) & (temperature > 0) & (tl.abs(peak) < float("inf")):
        least = tl.full([], -3.4028234663852886e38, tl.float32)
        if (top_k > 0) & (top_k < vocab_size):
            least = tl.maximum(least, _threshold(logits, vocab_size, top_k.to(tl.float32), None, None))
        if top_p < 1:
            nucleus = tl.maximum(top_p * _total_weight(logits, vocab_size, peak, temperature, least, min_p), 1e-30)
            least = tl.maximum(least, _threshold(logits, vocab_size, nucleus, peak, temperature))
        key = _mix(_mix(tl.load(numbers + 2).to(tl.uint64)) + tl.load(numbers + 3).to(tl.uint64))
        speeds = tl.full([_RACE_TILE], -1, tl.float32)
        winners = tl.arange(0, _RACE_TILE)
        for start in range(0, vocab_size, _RACE_TILE):
            tokens = start + tl.arange(0, _RACE_TILE)
            values = _load_logits(logits, tokens, vocab_size)
            weights = _weigh(values, peak, temperature)
            is_kept = (values >= least) & (weights >= min_p)
            speed = tl.where(is_kept, weights / _exponential_noise(key, tokens), -1.0)
            faster = tl.maximum(speeds, speed)
            winners = tl.where(speed > speeds, tokens, winners)
            speeds = faster
            if keep_processed:
                scaled = tl.div_rn(values, tl.zeros_like(values) + temperature)
                tl.store(logits + tokens, tl.where(is_kept, scaled, -float("inf")), mask=tokens < vocab_size)
        _, token_id = _first_best(speeds, winners)
    elif keep_processed:
        for first in range(0, vocab_size, _TILE):
            run = first + tl.arange(0, _TILE)
            tl.store(logits + run, _load_logits(logits, run, vocab_size), mask=run < vocab_size)
    tl.store(token_ids + tl.program_id(0), token_id)


@triton.jit
def _exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """-log1p(-u) to float32's precision, for any u: most cards are slow in float64."""
    steps = (_mix(key + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15) >> 11).to(tl.int64)
    u = (steps.to(tl.float32) + 0.5) * 2.0**-53
    rest = ((2**53 - 1 - steps).to(tl.float32) + 0.5) * 2.0**-53
    # `rest` is 1 - u, rounded. The factor u / (1 - rest) corrects the logarithm for that rounding.
    return tl.where(rest == 1, u, -tl.log(rest) * u / (1 - rest))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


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

_SCORE_TILE = tl.constexpr(2048)


def score(gpu: Gpu, logits: torch.Tensor, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
    return queue_score(gpu, logits, rows, send(gpu, token_ids), count, normalise=normalise).wait()


def queue_score(
    gpu: Gpu, logits: torch.Tensor, rows: Ints, token_ids: torch.Tensor, count: int, *, normalise: bool
) -> "PendingScores":
    """`score`, without waiting, for tokens on the device. Token -1, which a failed draw gives, is read as 0."""
    logits = logits.float().contiguous()
    floats = gpu.empty(len(rows), 3 + count, dtype=torch.float32)
    ints = gpu.empty(len(rows), 1 + count, dtype=torch.int32)
    asked = torch.stack([send(gpu, rows), token_ids.clamp(min=0)], dim=1)
    gpu.launch(_score, (len(rows),), logits, asked, floats, ints, logits.shape[1], count, num_warps=_WARPS)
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


@triton.jit(do_not_specialize=["num_best"])
def _score(
    logits: tl.tensor, asked: tl.tensor, floats: tl.tensor, ints: tl.tensor, vocab_size: tl.tensor, num_best: tl.tensor
) -> None:
    """logits [rows, vocab_size] and asked [n, 2], each a row and a token, to `floats` and `ints`. Grid: (n,).

    floats [n, 3 + num_best] gets the peak, the total weight, the token's logit and the best logits. ints
    [n, 1 + num_best] gets the token's rank and the best tokens, in the order of their ids.
    """
    index = tl.program_id(0).to(tl.int64)
    logits += tl.load(asked + 2 * index).to(tl.int64) * vocab_size
    floats += index * (3 + num_best)
    ints += index * (1 + num_best)
    own = _load_logits(logits, tl.load(asked + 2 * index + 1), vocab_size)
    peak, _ = _argmax(logits, vocab_size)
    tl.store(floats, peak)
    tl.store(floats + 1, _total_weight(logits, vocab_size, peak, 1.0, -3.4028234663852886e38, 0.0))
    tl.store(floats + 2, tl.where(_has_nan(logits, vocab_size), float("nan"), own))
    tl.store(ints, 1 + _count_above(logits, vocab_size, own))
    if num_best > 0:
        least = _threshold(logits, vocab_size, num_best.to(tl.float32), None, None)
        ties_left = num_best - _count_above(logits, vocab_size, least)
        num_found = tl.full([], 0, tl.int32)
        for start in range(0, vocab_size, _SCORE_TILE):
            tokens = start + tl.arange(0, _SCORE_TILE)
            values = _load_logits(logits, tokens, vocab_size)
            ties = (values == least).to(tl.int32)
            is_best = (values > least) | ((values == least) & (tl.cumsum(ties, 0) <= ties_left))
            places = num_found + tl.cumsum(is_best.to(tl.int32), 0)
            tl.store(floats + 2 + places, values, mask=is_best)
            tl.store(ints + places, tokens, mask=is_best)
            ties_left -= tl.sum(ties)
            num_found = tl.max(places)


@triton.jit
def _count_above(logits: tl.tensor, vocab_size: tl.tensor, bound: tl.tensor) -> tl.tensor:
    above = tl.zeros([_SCORE_TILE], tl.int32)
    for start in range(0, vocab_size, _SCORE_TILE):
        above += (_load_logits(logits, start + tl.arange(0, _SCORE_TILE), vocab_size) > bound).to(tl.int32)
    return tl.sum(above)
