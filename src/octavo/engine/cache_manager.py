"""Which blocks each sequence holds, in every cache group, and which of them others may reuse.

Prefixes are shared in spans of the largest block size, which every group's block size divides. A sequence can resume
at the end of a span if each group still has the blocks that the next position reads: all of them for a full history,
the last few for a window.

A block is published when the chunk that completes its span is planned, before it has run. That is safe because a
planned chunk is never withdrawn, plans run in order, and a step's writes land before its reads. What drafts
write is not published until they are accepted; a rejected draft's place is simply written again.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

from octavo.core.cache_layout import CacheGroup, CacheLayout
from octavo.core.memory import peak_blocks
from octavo.core.plan import StateRoute
from octavo.core.sequence import SequenceRequest
from octavo.engine.block_keys import KeyChain
from octavo.engine.block_pool import BlockPool

if TYPE_CHECKING:
    from octavo.engine.tiers import Tiers


class Lease:
    """One sequence's share of the cache."""

    __slots__ = ("chain", "first_held", "published", "quiet_until", "state_route", "tables")

    def __init__(self, chain: KeyChain | None, num_groups: int) -> None:
        self.chain = chain
        """None if the sequence shares nothing."""
        self.tables: list[list[int]] = [[] for _ in range(num_groups)]
        """Plans in flight refer to these lists, so they are appended to or replaced, and never edited."""
        self.first_held = [0] * num_groups
        """Earlier entries of each table have left the window, and mean nothing."""
        self.published = 0
        """The end of the last span that it has published or reused."""
        self.quiet_until = 0
        """A chunk that ends here or before takes, completes and leaves behind no block."""
        self.state_route: StateRoute | None = None
        """For the chunk that was last prepared, if the model has recurrent states (see snapshots.py)."""

    def blocks(self) -> Iterator[int]:
        """Tails first: the order in which they are best evicted, since a tail is useless without its head."""
        for table, first in zip(self.tables, self.first_held, strict=True):
            yield from reversed(table[first:])


class CacheManager:
    def __init__(self, layout: CacheLayout, *, max_chunk: int, prefix_caching: bool, key_lookahead: int = 0) -> None:
        self.pool = BlockPool(layout.num_blocks, grow_before_evicting=prefix_caching)
        self.pools: list[BlockPool] = [self.pool]
        """With that of the slots, if there are any."""
        self.tiers: Tiers | None = None
        self.prefix_caching = prefix_caching
        self._groups = layout.groups
        self._span = layout.largest_block_size
        self._max_chunk = max_chunk
        self._key_lookahead = key_lookahead

    def new_lease(self, request: SequenceRequest, token_ids: list[int]) -> Lease:
        """An empty lease for a sequence whose tokens, now and later, are in `token_ids`."""
        namespace = {"salt": request.cache_salt, "adapter": request.adapter.digest if request.adapter else None}
        if not self.prefix_caching:
            if request.family_id is None:
                return Lease(None, len(self._groups))
            namespace["family"] = str(request.family_id)
        chain = KeyChain(token_ids, self._span, namespace, self._key_lookahead, request.tile_spans)
        return Lease(chain, len(self._groups))

    @property
    def span(self) -> int:
        return self._span

    def find_prefix(self, lease: Lease, limit: int, elsewhere: Container[Hashable] = ()) -> int:
        """The furthest position, up to `limit`, at which the cache and the keys `elsewhere` let the sequence resume."""
        if lease.chain is None:
            return 0
        spans = limit // self._span
        # A missing block rules out every boundary from its own span's end up to the one being tried.
        while (hole := self._find_hole(lease.chain, spans * self._span, elsewhere)) is not None:
            spans = hole // self._span
        return spans * self._span

    def list_missing(self, lease: Lease, position: int, limit: int) -> list[tuple[Hashable, bool]]:
        """The keys that the cache lacks between two positions, in order, each with whether all later ones need it."""
        missing: list[tuple[Hashable, bool]] = []
        for start in range(position, limit - self._span + 1, self._span) if lease.chain else ():
            missing += self._missing_in_span(cast(KeyChain, lease.chain), start)
        return missing

    def list_needed(self, lease: Lease, position: int) -> list[list[Hashable]]:
        """For each of `pools`, the keys that resuming at `position` takes, heads first."""
        assert lease.chain is not None
        blocks = sorted(
            (index * group.block_size, number, index)
            for number, group in enumerate(self._groups)
            for index in range(_first_read(group, position), position // group.block_size)
        )
        return [[self._key(lease.chain, number, index) for _, number, index in blocks]]

    def resume_at(self, lease: Lease, position: int) -> None:
        """Trade whatever the lease holds for the prefix that `find_prefix` found."""
        self.release(lease)
        lease.published = position
        for number, group in enumerate(self._groups):
            blocks = self._prefix_blocks(lease, number, position)
            self.pool.share(blocks)
            lease.first_held[number] = _first_read(group, position)
            lease.tables[number] = [0] * lease.first_held[number] + blocks

    def count_victims(self, lease: Lease, position: int, num_tokens: int, victims: Sequence[Lease]) -> int | None:
        """How many of `victims` must go, in order, for a sequence to get from a cached `position` to `num_tokens`.

        None if all of them are not enough.
        """
        pool, reused = self.pool, set()
        shortfall = -pool.num_free
        for number, group in enumerate(self._groups):
            prefix = self._prefix_blocks(lease, number, position)
            reused.update(prefix)
            idle = sum(pool.num_holders(block) == 0 for block in prefix)
            fresh = _blocks_to(group, num_tokens) - position // group.block_size
            shortfall += min(idle + fresh, peak_blocks(group, num_tokens, self._max_chunk))

        dropped: Counter[int] = Counter()
        for count, victim in enumerate(victims):
            if shortfall <= 0:
                return count
            for block in victim.blocks():
                dropped[block] += 1
                shortfall -= dropped[block] == pool.num_holders(block) and block not in reused
        return len(victims) if shortfall <= 0 else None

    def extend(self, lease: Lease, start: int, end: int) -> bool:
        """Prepare for a chunk, if there are blocks enough. After True, the chunk must be planned."""
        if end <= lease.quiet_until:
            return True
        if start >= lease.published + self._span:
            self.publish(lease, start)
        self._slide_windows(lease, start)
        if not self._grow(lease, end):
            return False
        if end >= lease.published + self._span:
            self.publish(lease, end)
        lease.quiet_until = min(
            lease.published + self._span - 1, *map(_quiet_until, self._groups, lease.tables, lease.first_held)
        )
        return True

    def reserve(self, lease: Lease, start: int, end: int) -> bool:
        """Let the chunk just planned from `start` write drafts up to `end`, if the free blocks suffice.

        It may reach no further than the longest chunk, which is what the pool is sure to hold of a window.
        """
        return end - start <= self._max_chunk and (end <= lease.quiet_until or self._grow(lease, end))

    def publish(self, lease: Lease, end: int) -> None:
        """Of each span that is complete at `end`, publish the blocks that are still read at the span's end."""
        chain, span = lease.chain, self._span
        if end < lease.published + span:
            return
        if chain is None:
            lease.published = end - end % span
            return
        for boundary in range(lease.published + span, min(end, chain.reach) + 1, span):
            for number, group in enumerate(self._groups):
                first = max(_first_read(group, boundary), (boundary - span) // group.block_size)
                for index in range(first, boundary // group.block_size):
                    self.pool.publish(lease.tables[number][index], self._key(chain, number, index))
            lease.published = boundary

    def release(self, lease: Lease) -> None:
        if self.tiers:
            self.tiers.forget(lease)
        self.pool.release(lease.blocks())
        lease.tables = [[] for _ in self._groups]
        lease.first_held = [0] * len(self._groups)
        lease.published = lease.quiet_until = 0

    def forget_keys(self) -> None:
        if self.tiers:
            self.tiers.forget_all()
        self.pool.forget_keys()

    def must_wait(self, lease: Lease, position: int, limit: int) -> bool:
        """Whether a sequence that would resume at `position` is to wait for a further one, which is on its way."""
        return self.tiers is not None and self.tiers.must_wait(lease, position, limit)

    # Blocks serve any boundary, and at once. Only snapshots need the next three.

    def begin_step(self) -> None:
        """The last step is planned in full."""

    def foresee(self, lease: Lease, start: int, end: int, waiting: Iterable[Lease]) -> None:
        """A prompt's chunk is about to be planned, and these sequences will come after it."""

    def move_on(self, lease: Lease, count: int) -> None:
        """The one token that was last prepared comes so much later, as drafts before it were accepted."""

    def _missing_in_span(self, chain: KeyChain, start: int) -> Iterator[tuple[Hashable, bool]]:
        for number, group in enumerate(self._groups):
            for index in range(start // group.block_size, (start + self._span) // group.block_size):
                if self.pool.find(key := self._key(chain, number, index)) is None:
                    yield key, group.window is None

    def _grow(self, lease: Lease, end: int) -> bool:
        takers: list[list[int]] = []
        for number, table in enumerate(lease.tables):
            takers += [table] * (_blocks_to(self._groups[number], end) - len(table))
        if len(takers) > self.pool.num_free:
            return False
        for table in takers:
            table.append(self.pool.allocate())
        return True

    def _slide_windows(self, lease: Lease, start: int) -> None:
        for number, group in enumerate(self._groups):
            if group.window is not None:
                first = _first_read(group, start)
                self.pool.release(lease.tables[number][lease.first_held[number] : first])
                lease.first_held[number] = first

    def _find_hole(self, chain: KeyChain, position: int, elsewhere: Container[Hashable]) -> int | None:
        """Where some block begins that resuming at `position` needs and the pool lacks."""
        for number, group in enumerate(self._groups):
            for index in range(_first_read(group, position), position // group.block_size):
                if self.pool.find(key := self._key(chain, number, index)) is None and key not in elsewhere:
                    return index * group.block_size
        return None

    def _prefix_blocks(self, lease: Lease, number: int, position: int) -> list[int]:
        group, blocks = self._groups[number], []
        for index in range(_first_read(group, position), position // group.block_size):
            assert lease.chain is not None
            block = self.pool.find(self._key(lease.chain, number, index))
            assert block is not None
            blocks.append(block)
        return blocks

    def _key(self, chain: KeyChain, number: int, index: int) -> Hashable:
        return chain.digest(index * self._groups[number].block_size // self._span), number, index


def _first_read(group: CacheGroup, position: int) -> int:
    """The index of the first block that `position`, or any later one, reads."""
    return 0 if group.window is None else max(0, position - group.window + 1) // group.block_size


def _blocks_to(group: CacheGroup, end: int) -> int:
    return -(-end // group.block_size)


def _quiet_until(group: CacheGroup, table: list[int], first_held: int) -> int:
    last_open = len(table) * group.block_size - 1
    if group.window is None:
        return last_open
    return min(last_open, (first_held + 1) * group.block_size + group.window - 1)
