"""How ranks exchange activations: the transport that an executor supplies, and the ops of `Backend.ranks` over it."""

from typing import Any, Protocol, TypeAlias

from octavo.backends.base import Array, DeviceBatch

Buffer: TypeAlias = Any
"""Contiguous, writable float32 values, at least one: a numpy array, or a torch tensor on the rank's device."""


class Collectives(Protocol):
    """One rank's end. All ranks of a stage make the same calls in the same order, with buffers of the same shape.

    A buffer may be reused as soon as the call returns, or on a GPU by later work in the current stream.
    """

    @property
    def size(self) -> int:
        """The ranks in this rank's stage."""

    def sum(self, buffer: Buffer) -> None:
        """Replace each value with ((rank 0's + rank 1's) + rank 2's) + ..., whatever the buffer's size."""

    def gather(self, part: Buffer, out: Buffer) -> None:
        """On every rank of the stage, fill `out`, which is [size, *part.shape], with each rank's part."""

    def send(self, buffer: Buffer) -> None:
        """To the rank with the same tensor index in the next stage. It need not wait to be received."""

    def receive(self, buffer: Buffer) -> None:
        """Fill the buffer with the oldest one that the previous stage has sent."""


class RankOps(Protocol):
    """These may be captured like any other op. With no rows they exchange nothing."""

    def sum(self, x: Array, collectives: Collectives) -> Array:
        """The sum of the ranks' x, in rank order. `x` is used up."""

    def gather(self, x: Array, width: int, collectives: Collectives) -> Array:
        """[rows, width]: the ranks' x side by side. Each has ceil(width / ranks) columns, or the last one fewer."""

    def send(self, x: Array, collectives: Collectives) -> None:
        """Pass [tokens, width] on to the next stage."""

    def receive(self, width: int, batch: DeviceBatch, collectives: Collectives) -> Array:
        """The previous stage's [tokens, width]."""
