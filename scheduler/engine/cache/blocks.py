"""The blocks of the KV cache, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain


class BlockPool:
    """Blocks are reference-counted. A cached block that nobody holds keeps its contents while others are free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._never_used = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The cached blocks that nobody holds, the least recently used first."""
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._never_used < self.size:
            block = self._never_used
            self._never_used += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, block: int) -> None:
        """Holds a block that `find` gave. It must not be written to."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def unpublish(self, block: int) -> None:
        if key := self._key_of.pop(block, None):
            del self._block_of[key]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def evict(self, block: int) -> None:
        """Forgets a cached block whose contents are bad."""
        self.unpublish(block)

    def restore(self, blocks: Iterable[int]) -> None:
        """Has the next step bring these blocks back from the mirror, if the pool has one."""

    def set_shape(self, blocks: Iterable[int], shape: int) -> None:
        """Says that blocks which were just allocated have a shape other than 0. Only a mirror needs to know."""

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def in_use(self) -> set[int]:
        """The blocks that are held or cached."""
        return self._holders.keys() | self._key_of.keys()

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that the prefix cache evicts the end of a sequence before its start.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def resize(self, size: int) -> dict[int, int]:
        """Evicts cached blocks until the rest fit, which the held ones must. Returns the new number of each."""
        while len(self._holders) + len(self._idle) > size:
            self.unpublish(next(iter(self._idle)))
        moves = {block: number for number, block in enumerate(chain(self._holders, self._idle))}
        self.size, self._never_used, self._blank = size, len(moves), []
        self._holders = {moves[block]: count for block, count in self._holders.items()}
        self._idle = OrderedDict.fromkeys(map(moves.__getitem__, self._idle))
        self._key_of = {moves[block]: key for block, key in self._key_of.items()}
        self._block_of = {key: block for block, key in self._key_of.items()}
        return moves
