"""`TokenCounts`: what each seat's sequence has said so far, and the penalties that follow from it."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends.accelerator import Penalties
from octavo.backends.base import Ints
from octavo.backends.gpu.kernels.sampling import widen
from octavo.backends.gpu.runtime.batch import send
from octavo.backends.gpu.runtime.device import Gpu

_TILE = 4096


class GpuTokenCounts:
    def __init__(self, gpu: Gpu, num_seats: int, vocab_size: int) -> None:
        self._gpu = gpu
        self._vocab_size = vocab_size
        self._counts = gpu.empty(num_seats, vocab_size, dtype=torch.int32)
        """Twice a token's count in the output, plus 1 if the prompt has it."""

    def reset(self, seat: int, prompt_token_ids: Sequence[int]) -> None:
        row = self._counts[seat].zero_()
        if len(prompt_token_ids):
            row.index_fill_(0, send(self._gpu, np.array(prompt_token_ids, np.int64)), 1)

    def add(self, seats: Ints, token_ids: Ints) -> None:
        places = send(self._gpu, seats.astype(np.int64) * self._vocab_size + token_ids)
        self._gpu.launch(_count, (triton.cdiv(len(seats), _TILE),), self._counts, places, len(seats), BLOCK=_TILE)

    def penalise(self, logits: torch.Tensor, penalties: Penalties) -> None:
        gpu = self._gpu
        assert logits.shape[1] == self._vocab_size
        widen(logits)
        rows = np.concatenate([penalties.rows, penalties.strengths.view(np.int32)], axis=1)
        # One copy takes both. The drafts follow the rows, so that no array is ever empty.
        numbers = send(gpu, np.concatenate([rows.reshape(-1), penalties.drafts]))
        carried = numbers if penalties.carried is None else penalties.carried
        grid = len(rows), -(-self._vocab_size // _TILE)
        gpu.launch(_apply_counts, grid, logits, self._counts, numbers, carried, self._vocab_size, BLOCK=_TILE)


@triton.jit(do_not_specialize=["num_places"])
def _count(counts: tl.tensor, places: tl.tensor, num_places: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Adds an output token at each of places [num_places] in the flattened counts, which may repeat. Grid: (tiles,)."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = indices < num_places
    targets = counts + tl.load(places + indices, mask=inside, other=0)
    tl.atomic_add(targets, tl.full([BLOCK], 2, tl.int32), mask=inside, sem="relaxed")


@triton.jit
def _apply_counts(
    logits: tl.tensor,
    counts: tl.tensor,
    numbers: tl.tensor,
    carried: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Edits logits [rows, vocab_size] by counts [seats, vocab_size]. Grid: (penalised rows, token tiles).

    `numbers` has eight for each program's row, its `Penalties.rows` and the bits of its strengths, and then the drafts.
    Only the logits of tokens that have occurred are read or written.
    """
    own = numbers + 8 * tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < vocab_size
    counts += tl.load(own + 1).to(tl.int64) * vocab_size + tokens
    place = tl.load(own + 2)
    is_carried = tokens == tl.load(carried + place, mask=place >= 0, other=-1)
    found = tl.load(counts, mask=inside, other=0) + tl.where(is_carried, 2, 0)
    tl.store(counts, found, mask=is_carried)  # A seat with a carried token has no other row.
    for index in range(tl.load(own + 3), tl.load(own + 4)):
        found += tl.where(tokens == tl.load(numbers + 8 * tl.num_programs(0) + index), 2, 0)

    repetition = tl.load(own + 5).to(tl.float32, bitcast=True)
    frequency = tl.load(own + 6).to(tl.float32, bitcast=True)
    presence = tl.load(own + 7).to(tl.float32, bitcast=True)
    targets = logits + tl.load(own).to(tl.int64) * vocab_size + tokens
    values = tl.load(targets, mask=found > 0, other=0.0)
    values = tl.where(values > 0, tl.div_rn(values, tl.zeros_like(values) + repetition), values * repetition)
    penalty = tl.where(found > 1, (found >> 1).to(tl.float32) * frequency + presence, 0.0)
    tl.store(targets, values - penalty, mask=found > 0)
