"""The blocks that one sequence holds, in every cache group."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, count

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.cache_groups import CacheGroup, CacheGroups, blocks_for
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys


class _Table:
    """A sequence's block table in one group. The sequence holds the blocks from index `first` on.

    The entries before `first` name blocks that a window has passed, and that other sequences may now be using.
    """

    __slots__ = ("blocks", "first", "group", "key_suffix")

    def __init__(self, group: CacheGroup, number: int) -> None:
        self.group, self.first, self.blocks = group, 0, array("i")
        self.key_suffix = bytes([number])

    def hold_only(self, first: int, held: Iterable[int]) -> None:
        self.first, self.blocks = first, array("i", bytes(4 * first)) + array("i", held)


class SequenceCache:
    """It lasts from a sequence's admission until its blocks are released. A preempted sequence gets a new one.

    A group with a sliding window takes blocks only one step ahead, and gives back those that the window has passed.
    """

    def __init__(self, pool: BlockPool, groups: CacheGroups, keys: PrefixKeys) -> None:
        self.room = 0
        """The number of positions that every group has blocks for."""
        self.is_restored = True
        """False while a rank may have some of these blocks only in the mirror."""
        self._pool, self._keys, self._step_tokens = pool, keys, groups.step_tokens
        self._tables = [_Table(group, number) for number, group in enumerate(groups.groups)]
        self.published = 0
        """How many blocks of each group have been offered to the prefix cache."""

    def blocks(self, start: int = 0) -> list[int]:
        """The held blocks of all groups, from the block with this index on."""
        return list(chain.from_iterable(table.blocks[max(start, table.first) :] for table in self._tables))

    def reached_from(self, position: int) -> Iterator[int]:
        """The blocks that a step from this position could read, also if a window has passed them since."""
        for table in self._tables:
            yield from table.blocks[table.group.first_needed(position) :]

    def entries(self, start: int, stop: int) -> "array[int]":
        """Entries start:stop of the groups' tables, interleaved as a step carries them."""
        if len(self._tables) == 1:
            return self._tables[0].blocks[start:stop]
        return array("i", chain.from_iterable(zip(*(table.blocks[start:stop] for table in self._tables), strict=True)))

    def writes(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Each block that has some of these positions, with the offset of the first one in it."""
        for table in self._tables:
            for index in range(start // BLOCK_SIZE, blocks_for(stop)):
                yield table.blocks[index], max(start - index * BLOCK_SIZE, 0)

    def find_prefix(self, most_tokens: int) -> int:
        """Looks up the longest prefix that every group can resume from, and returns its length. `admit` holds it."""
        length, find, key = most_tokens // BLOCK_SIZE, self._pool.find, self._keys.key
        for table in (table for table in self._tables if not table.group.window):
            del table.blocks[:]
            for index in range(length):
                if (block := find(key(index) + table.key_suffix)) is None:
                    break
                table.blocks.append(block)
            length = len(table.blocks)
        while (shorter := self._find_windows(length)) < length:
            length = shorter
        for table in self._tables:
            del table.blocks[length:]
        self.published = length
        return length * BLOCK_SIZE

    def blocks_to_admit(self, scheduled: int, length: int) -> int:
        """The free blocks that `admit` would use up. A cached block that nobody holds counts as free."""
        found = self.blocks()
        return self.blocks_to_grow(scheduled, length) + len(found) - sum(map(self._pool.is_held, found))

    def admit(self, scheduled: int, length: int) -> None:
        for block in (found := self.blocks()):
            self._pool.share(block)
        self.is_restored = not found
        self.grow(scheduled, length)

    def blocks_to_grow(self, scheduled: int, length: int) -> int:
        return sum([self._lacking(table, scheduled, length) for table in self._tables])

    def grow(self, scheduled: int, length: int) -> None:
        """Takes blocks for `length` tokens. A group with a window takes only what a step from `scheduled` can fill."""
        for table in self._tables:
            table.blocks.extend(new := [self._pool.allocate() for _ in range(self._lacking(table, scheduled, length))])
            if table.group.shape:
                self._pool.set_shape(new, table.group.shape)
        self.room = min([len(table.blocks) for table in self._tables]) * BLOCK_SIZE

    def publish(self, position: int) -> None:
        """Offers the full blocks before this position to the prefix cache."""
        full = position // BLOCK_SIZE
        for table in self._tables:
            for index in range(max(self.published, table.first), full):
                self._pool.publish(table.blocks[index], self._keys.key(index) + table.key_suffix)
        self.published = full

    def slide(self, position: int) -> None:
        """Frees the blocks that no window needs from this position on. A published block stays in the prefix cache."""
        for table in self._tables:
            if (first := table.group.first_needed(position)) > table.first:
                self._pool.release(table.blocks[table.first : first])
                table.first = first

    def restore(self) -> None:
        if not self.is_restored:
            self._pool.restore(self.blocks())
            self.is_restored = True

    def rewind(self, position: int, sound: Mapping[int, int]) -> int:
        """After a fault, returns the latest position up to this one from which every group can resume.

        `sound` has each block that the mirror does not have whole, with the number of its slots that it does have.
        """
        for table in self._tables:
            unsound = compress(count(table.first), map(sound.__contains__, table.blocks[table.first :]))
            if (index := next(unsound, None)) is not None:
                position = min(position, index * BLOCK_SIZE + sound[table.blocks[index]])
        if any(table.first > table.group.first_needed(position) for table in self._tables):
            position = 0
        self.published, self.is_restored = min(self.published, position // BLOCK_SIZE), False
        return position

    def renumber(self, moves: Mapping[int, int]) -> None:
        for table in self._tables:
            table.hold_only(table.first, map(moves.__getitem__, table.blocks[table.first :]))

    def release(self) -> None:
        # The pool evicts the end of this list first, so in order of position all groups lose the same suffix.
        tables = self._tables
        held = [place for table in tables for place in enumerate(table.blocks[table.first :], table.first)]
        self._pool.release([block for _, block in (sorted(held) if len(tables) > 1 else held)])

    def _lacking(self, table: _Table, scheduled: int, length: int) -> int:
        stop = min(length, scheduled + self._step_tokens) if table.group.window else length
        return max(blocks_for(stop) - len(table.blocks), 0)

    def _find_windows(self, length: int) -> int:
        """Looks up each window that ends after `length` blocks. If one lacks a block, returns that block's index."""
        found = []
        for table in (table for table in self._tables if table.group.window):
            found.append((table, first := table.group.first_needed(length * BLOCK_SIZE), blocks := list[int]()))
            for index in range(first, length):
                if (block := self._pool.find(self._keys.key(index) + table.key_suffix)) is None:
                    return index
                blocks.append(block)
        for table, first, blocks in found:
            table.hold_only(first, blocks)
        return length


def evict_prefix(pool: BlockPool, groups: CacheGroups, keys: PrefixKeys, length: int, first: int = 0) -> None:
    """Drops the cached blocks of a sequence's first `length` tokens, from index `first` on. Holders keep theirs."""
    for index in range(first, length // BLOCK_SIZE):
        for number in range(len(groups)):
            if (block := pool.find(keys.key(index) + bytes([number]))) is not None:
                pool.evict(block)
