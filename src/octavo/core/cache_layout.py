"""What layers keep between steps, and where it lives.

The cache is one pool of equal pages. Layers that keep their state for equally long form a group, or several if that
fills the pages better. A sequence has one block table per group, and a block holds a run of tokens for all the group's
layers in one page. Groups may put different numbers of tokens in a block, so that a wide, short-lived state and a
narrow, compressed history fill the same pages. Every kind of state is addressed by position:

    keys and values, or a latent   window=None
    a sliding window               window=its length
    compressed entries             window=None, tokens_per_entry=the ratio
    a compressor's carry           window=the tokens that an open group can still need
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerState:
    """One thing that a layer keeps. A layer may declare several."""

    entry_bytes: int
    tokens_per_entry: int = 1
    window: int | None = None
    """Position p reads positions p - window + 1 to p. None means the whole history."""


@dataclass(frozen=True)
class CacheGroup:
    """States that share a block table."""

    block_size: int
    window: int | None = None


@dataclass(frozen=True)
class StatePlace:
    """A state's part of block b of its group starts at byte `b * page_bytes + offset_bytes` of the pool."""

    group: int
    offset_bytes: int


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[StatePlace, ...]
    """One for each `LayerState`, in the order in which the model declared them."""
    page_bytes: int
    """A multiple of 64, as every offset is."""
    num_blocks: int

    @property
    def largest_block_size(self) -> int:
        return max(group.block_size for group in self.groups)
