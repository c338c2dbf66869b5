"""Completes a batch on the device: the blocks that its tables have gained, and the tokens that the last step drew."""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.runtime.device import Gpu

_TILE = 1024


def patch(
    gpu: Gpu, pairs: torch.Tensor, num_blocks: int, tables: torch.Tensor, token_ids: torch.Tensor, drawn: torch.Tensor
) -> None:
    """pairs [2, n] has `num_blocks` places in `tables` with their blocks, and then rows with places in `drawn`."""
    num_pairs = pairs.shape[1]
    gpu.launch(_patch, (-(-num_pairs // _TILE),), pairs, tables, token_ids, drawn, num_blocks, num_pairs, BLOCK=_TILE)


@triton.jit(do_not_specialize=["num_blocks", "num_pairs"])
def _patch(
    pairs: tl.tensor,
    tables: tl.tensor,
    token_ids: tl.tensor,
    drawn: tl.tensor,
    num_blocks: tl.tensor,
    num_pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tiles of pairs,)."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = indices < num_pairs
    targets = tl.load(pairs + indices, mask=inside, other=0)
    values = tl.load(pairs + num_pairs + indices, mask=inside, other=0)
    tl.store(tables + targets, values, mask=indices < num_blocks)
    is_token = inside & (indices >= num_blocks)
    # A draw that gave no token is -1. Its sequence has ended, so any token will do.
    tl.store(token_ids + targets, tl.maximum(tl.load(drawn + values, mask=is_token, other=0), 0), mask=is_token)
