"""The ops of latent, sparse and compressed attention, reached as `Backend.latent`.

In these layers all heads read the same cached vectors, called entries. A layer first writes the step's entries with
`store` or `compress`, and then `select` and `attend` read only the cache. No op changes the rows that it is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from octavo.backends.base import Array, Cache, DeviceBatch, Rope, Stack, Vector
from octavo.backends.cache_formats import UNROTATED, LatentCoding


@dataclass(frozen=True)
class Entries:
    """A cache state that holds one vector for each token, or for each finished group of tokens."""

    state: int
    """Its index in `CacheLayout.places`. It must be declared with the sizes below."""
    width: int
    """Values in an entry."""
    tokens_per_entry: int = 1
    window: int | None = None
    """Only for entries of one token."""
    coding: LatentCoding = UNROTATED
    """How the values are stored in the back end's `cache_dtype`."""

    def visible(self, position: int) -> range:
        """The entries that the token at `position` may read, its own included."""
        end = (position + 1) // self.tokens_per_entry
        return range(0 if self.window is None else max(end - self.window, 0), end)


@dataclass(frozen=True)
class Rotation:
    """Rope on a run of columns in each head, two for each of the rope's frequencies."""

    rope: Rope
    head_dim: int
    first_column: int
    adjacent: bool
    """Whether columns 2i and 2i + 1 of the run form pair i, or else columns i of its two halves."""


@dataclass(frozen=True)
class Compressor:
    """Pools each group of `entries.tokens_per_entry` tokens into one entry.

    A token brings `entries.width` values and as many gates. Each channel of the entry is a mean of the group's values,
    weighted by the softmax of their gates. With `overlap` a token brings twice as many: the second half of its values
    and of its gates serves its own group, and the first half joins the next group's softmax.
    """

    entries: Entries
    carry: int
    """The index of the state that keeps values and gates until they are pooled. `carry_size` gives its sizes."""
    overlap: bool
    gate_bias: Vector
    """[tokens_per_entry, gates], flattened: added to the gates by a token's place in its group."""
    norm: Vector
    norm_eps: float
    rotation: Rotation
    """Applied after the RMS norm, at the group's first position."""


def carry_size(width: int, tokens_per_entry: int, *, overlap: bool) -> tuple[int, int]:
    """A compressor's carry: its values a token, float32 whatever the cache's type, and its window."""
    groups = 1 + overlap
    return 2 * groups * width, groups * tokens_per_entry


@dataclass(frozen=True)
class LatentAttention:
    """One softmax for each head, over the visible entries of `window` and `history`, and the head's sink.

    An entry is a key, and its first `value_dim` values are also the value. At least one of the two states has an entry
    for each token, so that no token finds nothing to read.
    """

    num_heads: int
    value_dim: int
    scale: float
    window: Entries | None = None
    history: Entries | None = None
    """As wide as `window` and coded like it, if there are both."""
    sinks: Vector | None = None
    """[heads]: a logit, not scaled, that takes weight and has no value."""


class LatentOps(Protocol):
    def slice_heads(self, x: Array, head_dim: int, start: int, stop: int) -> Array:
        """Columns `start` to `stop` - 1 of each head: [rows, heads * head_dim] to [rows, heads * (stop - start)]."""

    def rotate(self, x: Array, rotation: Rotation, batch: DeviceBatch, *, inverse: bool = False) -> Array:
        """Apply rope to each head of [tokens, heads * head_dim] at its token's position, or with `inverse` undo it."""

    def store(self, parts: Sequence[Array], entries: Entries, cache: Cache, batch: DeviceBatch) -> None:
        """Write each token's entry: its rows of one or two `parts`, side by side."""

    def compress(self, x: Array, compressor: Compressor, cache: Cache, batch: DeviceBatch) -> None:
        """Carry each token's row of values and then gates, and write the entry of every group that it finishes."""

    def select(
        self, queries: Array, weights: Array, keys: Entries, count: int, cache: Cache, batch: DeviceBatch
    ) -> Array:
        """Pick the best `count` visible keys by the sum over heads of weight * relu(query . key).

        `queries` is [tokens, heads * keys.width], `weights` [tokens, heads], and `keys` has no window. NaN counts as
        -inf, and ties go to the earlier key. Returns [tokens, count] rising indices, then zeros if too few are visible.
        """

    def attend(
        self,
        queries: Sequence[Array],
        layer: LatentAttention,
        cache: Cache,
        batch: DeviceBatch,
        selection: Array | None = None,
    ) -> Array:
        """[tokens, heads * value_dim]. A head's query is its columns in each of one or two arrays, side by side.

        A `selection`, made from keys with the history's `tokens_per_entry`, limits the history to those entries.
        """


@runtime_checkable
class ExpandsLatents(Protocol):
    """A back end that has a faster way for some batches to do all of `Ops.attend_absorbed`, with other rounding."""

    def attend_expanded(
        self,
        unrotated: Array,
        rotated: Array,
        to_latent: Stack,
        from_latent: Stack,
        layer: LatentAttention,
        cache: Cache,
        batch: DeviceBatch,
        *,
        slots: Array | None = None,
    ) -> Array | None:
        """None, with nothing done, for any other batch."""
