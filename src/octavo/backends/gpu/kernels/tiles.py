"""The tile of `matmul.py`: its sizes, warps and stages, from the card, the matrix and the height that `pairs.py` chose.

A low tile waits on memory, so it is deep, and wide only if the card still gets a program for each unit. A high one
waits on arithmetic, so it is as large as registers allow. For 16-bit and FP8 operands, the sizes follow those that
vLLM's contributors measured as best for their own kernel of experts. None of ours has been timed on a card.

A tile's height changes with the batch, and its other sizes with it. That changes no bit, as long as:

- every tile takes the same instruction, so it has at least 64 outputs, which Hopper's needs;
- `block_k` stays the same wherever sums are cut at its edges: for FP8 operands, and for a narrow matrix.
"""

from dataclasses import dataclass

import torch

from octavo.backends.gpu.kernels.pairs import SMALL_BLOCK_M, Pairs
from octavo.backends.gpu.kernels.weights import FP8_GROUP, NARROWING, Weights
from octavo.backends.gpu.runtime.cards import KIB, Target

_ROOMY_BYTES = 160 * KIB
_SPARE_BYTES = 8 * KIB
_LEAST_PROGRAMS = 128
"""About one for each unit of a large card."""
_THIN = 512
"""A matrix with a shorter side would leave much of a deep or very wide tile empty."""


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def choose_tile(target: Target, weights: Weights, operand: torch.dtype, pairs: Pairs) -> Tile:
    """`operand` is the type of the activations as they are multiplied."""
    if operand == torch.float32:  # No matrix instruction keeps all its bits.
        return Tile(min(pairs.block_m, 64), 32 if weights.N <= 32 else 64, 32, 4, 2)
    if operand.itemsize == 1:
        return _fp8_tile(target, weights, pairs)
    if weights.format.kind == "plain":
        return _plain_tile(target, weights, pairs)
    return _dequantising_tile(target, weights, pairs)


def is_narrow(weights: Weights, pairs: Pairs) -> bool:
    """Such as a router. Its few outputs cost little, and an error in one changes an expert, so they stay float32."""
    return pairs.order is None and weights.members * weights.N * NARROWING <= weights.K


def _plain_tile(target: Target, weights: Weights, pairs: Pairs) -> Tile:
    block_m = pairs.block_m
    is_thin = min(weights.N, weights.K) < _THIN
    if block_m <= 32:
        is_deep = not is_thin and not is_narrow(weights, pairs)
        block_k = 128 if is_deep and (target.is_amd or target.shared_bytes >= _ROOMY_BYTES) else 64
        block_n = 128 if _fills_card(weights, pairs, 128) and not target.is_amd else 64
    else:
        takes_256 = (target.capability, block_m) in ((80, 64), (90, 128))  # Where vLLM's tables have it.
        block_k = 64
        block_n = 256 if takes_256 and not is_thin and _fills_card(weights, pairs, 256) else 128
    warps = 8 if block_m * block_n >= (64 if target.is_amd else 128) * 128 else 4
    if (block_m, block_n, block_k) == (32, 128, 128) and not target.holds_a_buffer:
        warps = 8  # Its operands pass through registers, and four warps' would spill.
    stages = _count_stages(target, weights, 2 * block_k * (block_m + block_n), warps)
    return Tile(block_m, block_n, block_k, warps, stages)


def _fp8_tile(target: Target, weights: Weights, pairs: Pairs) -> Tile:
    """It holds two sets of sums, the group's and the total, so it is half as high as a plain one can be."""
    block_m = min(pairs.block_m, 64)
    block_n = 128 if block_m == 64 or _fills_card(weights, pairs, 128) else 64
    return Tile(block_m, block_n, FP8_GROUP, 4, _count_stages(target, weights, FP8_GROUP * (block_m + block_n), 4))


def _fills_card(weights: Weights, pairs: Pairs, block_n: int) -> bool:
    """With the fewest rows that take this height, so that one binary serves it. The lowest may hold a single row."""
    members = pairs.per_row if pairs.block_m == SMALL_BLOCK_M else weights.members
    return members * weights.N >= _LEAST_PROGRAMS * block_n


def _count_stages(target: Target, weights: Weights, stage_bytes: int, warps: int) -> int:
    """Four, or three where K is short or that lets two programs share a unit. AMD's pipeline has two."""
    if target.is_amd:
        return 2
    buffers = (target.shared_bytes - _SPARE_BYTES) // stage_bytes
    most = 3 if weights.K < _THIN else 4
    if not target.holds_a_buffer:  # One stage is in registers.
        return min(most, buffers + 1)
    lets_two_share = buffers // 2 == 3 and warps == 4  # Eight warps take all of a unit's registers.
    return min(3 if lets_two_share else most, buffers)


def _dequantising_tile(target: Target, weights: Weights, pairs: Pairs) -> Tile:
    kind = weights.format.kind
    is_roomy = target.shared_bytes >= _ROOMY_BYTES
    is_direct = kind == "int4"  # The codes go from memory to the instruction.
    block_m = min(pairs.block_m, 64) if is_direct and not is_roomy else pairs.block_m
    block_k = 128 if is_direct or is_roomy else 64
    is_small = block_m <= 32
    if not is_narrow(weights, pairs):
        if is_direct and block_m == SMALL_BLOCK_M and weights.K % 256 == 0:
            block_k = 256
        elif (kind == "fp4" and not is_small) or (kind == "integer" and block_m > SMALL_BLOCK_M):
            block_k = 64  # Their float32 values would spill.
    block_n = 64 if is_small else 128
    stage_bytes = block_k * (2 * block_m + block_n)
    dequantised_bytes = 0 if is_direct else 2 * block_k * block_n
    # Small tiles wait on memory, so they keep more loads in flight.
    max_stages = 2 if target.is_amd else 6 if is_small and block_k < 256 else 4
    stages = min((target.shared_bytes - dequantised_bytes - _SPARE_BYTES) // stage_bytes, max_stages)
    warps = 8 if block_m >= (64 if kind == "integer" else 128) else 4  # Integers' planes take more registers.
    return Tile(block_m, block_n, block_k, warps, max(stages, 2))
