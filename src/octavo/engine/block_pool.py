"""The pool of blocks: who holds each, and what it is known to contain. Taking or releasing one takes constant time.

A block that nobody holds is blank (used before, nothing worth keeping), idle (it has a key, and can be found again)
or untouched. Untouched blocks cost nothing, here or on the device, and are handed out in ascending order.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Journal:
    """What has happened to a pool's blocks since its reader last cleared it."""

    allocated: list[int] = field(default_factory=list)
    used: list[int] = field(default_factory=list)
    """Those that were published, or became idle."""

    def clear(self) -> None:
        self.allocated.clear()
        self.used.clear()


class BlockPool:
    def __init__(self, num_blocks: int, *, grow_before_evicting: bool) -> None:
        """Blank blocks always go first; `grow_before_evicting` puts untouched ones before idle ones."""
        self.num_blocks = num_blocks
        self.num_free = num_blocks
        self.journal: Journal | None = None
        self._grow_before_evicting = grow_before_evicting
        self._holders: list[int] = []
        """For each block touched so far."""
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The least recently released comes first."""
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    def num_holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def key_of(self, block: int) -> Hashable | None:
        return self._key_of.get(block)

    def note_use(self, block: int) -> None:
        if self.journal is not None and block in self._key_of:
            self.journal.used.append(block)

    def allocate(self) -> int:
        assert self.num_free > 0
        can_grow = len(self._holders) < self.num_blocks
        if self._blank:
            block = self._blank.pop()
        elif can_grow and (self._grow_before_evicting or not self._idle):
            block = len(self._holders)
            self._holders.append(0)
        else:
            block = self._next_evicted()
            del self._idle[block]
            del self._block_of[self._key_of.pop(block)]
        if self.journal is not None:
            self.journal.allocated.append(block)
        self._holders[block] = 1
        self.num_free -= 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Hold blocks that `find` returned."""
        for block in blocks:
            if self._holders[block] == 0:
                del self._idle[block]
                self.num_free -= 1
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Those that become idle will be evicted in the order given."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self.num_free += 1
                if block in self._key_of:
                    self._idle[block] = None
                    self.note_use(block)
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        """Give a held block its key. An older copy loses it, being the likelier to be evicted."""
        if (older := self._block_of.get(key)) is not None:
            self.forget(older)
        self._block_of[key] = block
        self._key_of[block] = key
        self.note_use(block)

    def forget(self, block: int) -> None:
        """Take a block's key away."""
        del self._block_of[self._key_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)

    def forget_keys(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _next_evicted(self) -> int:
        return next(iter(self._idle))
