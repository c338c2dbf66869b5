"""Hyper-connections: a residual made of several streams, which lie side by side in each row.

A sublayer reads a weighted sum of the streams. Its output is added to each of them, while they mix with one another.
All the weights depend on the token, through one row of logits:

    [streams]             reading   sigmoid + eps
    [streams]             writing   2 sigmoid
    [streams, streams]    mixing    a softmax over each row + eps, made nearly doubly stochastic by Sinkhorn's method
"""

from dataclasses import dataclass
from typing import Protocol

from octavo.backends.base import Array, Vector

MAX_STREAMS = 64


@dataclass(frozen=True)
class StreamGates:
    """How logits become weights. Gates that only `collapse` need just the first part of `scale` and of `base`."""

    num_streams: int
    scale: Vector
    """One factor for each of the three parts."""
    base: Vector
    """Then added, logit by logit."""
    eps: float
    sinkhorn_rounds: int
    """Each divides the rows and then the columns by their sums + eps. In the first, the softmax stands for the rows."""


class StreamOps(Protocol):
    def spread(self, x: Array, num_streams: int) -> Array:
        """[rows, width] to [rows, streams * width]: every stream starts as a copy."""

    def collapse(self, streams: Array, logits: Array, gates: StreamGates) -> Array:
        """[rows, width]: the sum over i, in order, of reading[i] * stream i."""

    def merge(self, streams: Array, update: Array, logits: Array, gates: StreamGates) -> Array:
        """Stream j becomes writing[j] * update, plus the sum over i, in order, of mixing[i, j] * stream i."""
