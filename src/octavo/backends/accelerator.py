"""What a back end adds to the contract when its device works beside the host, in memory of its own."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from octavo.backends.base import Array, Draw, Ints
from octavo.core.cache_layout import CacheLayout


class QueuedTokens(Protocol):
    """Tokens that the device may not have drawn yet."""

    @property
    def on_device(self) -> Array:
        """For a later batch's `carried`."""

    def wait(self) -> Ints: ...


@runtime_checkable
class Accelerator(Protocol):
    takes_values: bool
    """False while it only lists its kernels, for which the weights' shapes and formats are enough."""

    def queue_sample(self, logits: Array, draws: Sequence[Draw]) -> QueuedTokens:
        """`sample`, without waiting."""

    def working_bytes(self) -> int:
        """All that the back end has taken of the device and still holds or keeps ready, beyond weights and cache."""

    def resize_cache(self, layout: CacheLayout, max_context: int) -> None:
        """Give the cache its final size, and capture steps again for it. Its contents are lost."""
