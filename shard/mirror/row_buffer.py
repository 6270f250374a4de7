"""Rows in host memory, each with the checksum that follows it in the mirror.

A row's *digest* depends only on its bytes. Its checksum also depends on its shape, head and place, so a row that is
whole but in the wrong place fails too.
"""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from phalanx.shard.cache.spec import CHECKSUM_BYTES, BlockShape


class RowBuffer:
    """Views a buffer as rows [heads, places] of one shape. Views are kept, since making one costs as much as a hash."""

    def __init__(self, data: memoryview, shape: BlockShape, number: int) -> None:
        """`number` is the shape's index in its plan."""
        self.heads, self.row_bytes = shape.held_heads, shape.row_bytes
        self.parts: list[memoryview] = []
        """Each row and then its checksum, as far as `reach` has been called for."""
        self._data, self._rows = data, list[memoryview]()
        self._checksums = memoryview(bytearray(len(data) // shape.row_bytes * CHECKSUM_BYTES)).cast("Q")
        self._tags = [1 << 63 | number << 56 | head << 40 for head in shape.held_heads]

    def reach(self, slots: int) -> int:
        """Makes the views for that many slots, and returns the number of their rows."""
        count, size = slots * len(self._tags), self.row_bytes
        for index in range(len(self._rows), count):
            self._rows.append(row := self._data[index * size : (index + 1) * size])
            self.parts += row, self._checksums[index : index + 1]
        return count

    def digests(self, slots: int) -> list[int]:
        return list(map(xxh3_64_intdigest, self._rows[: self.reach(slots)]))

    def seal(self, places: Sequence[int]) -> list[int]:
        """Sets the checksums of rows that go to these places. Returns the rows' digests."""
        # A decode's rows take less time than the calls around them, so this makes few.
        checksums, rows = self._checksums, self._rows
        digests: list[int] = []
        if len(rows) < len(places) * len(self._tags):
            self.reach(len(places))
        for tag in self._tags:
            for place in places:
                row = len(digests)
                digests.append(digest := xxh3_64_intdigest(rows[row]))
                checksums[row] = digest ^ (tag + place)
        return digests

    def check(self, places: Sequence[int]) -> tuple[list[int], set[int]]:
        """For rows that were read from these places: their digests, and the indices of the places that fail."""
        digests = self.digests(len(places))
        tags = np.array(self._tags, np.uint64)[:, None] + np.array(places, np.uint64)
        found = np.frombuffer(self._checksums, np.uint64, len(digests)) ^ np.array(digests, np.uint64)
        return digests, set((found.reshape(tags.shape) != tags).nonzero()[1].tolist())
