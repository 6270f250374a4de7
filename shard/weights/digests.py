"""Digests every byte of a checkpoint's tensors, in pieces, on threads beside the load.

The digests go into the pin's table, which all workers of a machine share. Each worker digests the pieces that it reads,
and at the end those that nobody has. So the first group divides the work, and a later load proves that its slice has
the original bytes without reading the rest.

XXH3 finds any accidental change. It is no defence against someone who crafts a file to collide.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import xxhash

from phalanx.formats import hub
from phalanx.host.pins import Pin
from phalanx.shard.weights.formats import ChangedError, Stored

LEAST_PIECE_BYTES = 1 << 16
_MOST_PIECE_BYTES = 1 << 18
"""Less than a rank's share of one expert in a stacked tensor, or each rank would digest its neighbours' shares too."""
_PIECES_OF_A_TENSOR = 16
"""Within those limits. The usual shard counts then cut a tensor between two pieces."""
_TASK_BYTES = 1 << 23
_THREADED_BYTES = 1 << 20
"""Handing a smaller read to a thread costs more than digesting it."""
_DIGEST_BYTES = 16
_DIGESTS_AT = 1 << 26
"""The table starts with a byte for each entry, which is set after its digest has been written past this offset."""


@dataclass(frozen=True)
class _Pieces:
    """Those of one tensor."""

    name: str
    stored: Stored
    size: int
    entries: range

    def bounds(self, entry: int) -> tuple[int, int]:
        start = (entry - self.entries.start) * self.size
        return start, min(start + self.size, self.stored.span_bytes)


class Digests:
    def __init__(self, tensors: Mapping[str, Stored], pin: Pin, threads: int) -> None:
        self._pin = pin
        self._pieces: dict[str, _Pieces] = {}
        # Entry 0 is for the names, types and shapes, which decide what the other entries stand for.
        count, layouts = 1, []
        for name, stored in sorted(tensors.items()):
            size = min(max(-(-stored.span_bytes // _PIECES_OF_A_TENSOR), LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
            entries = range(count, count := count - (-stored.span_bytes // size))
            self._pieces[name] = _Pieces(name, stored, size, entries)
            layouts.append(f"{name} {stored.description}\n".encode(errors="backslashreplace"))
        self._is_taken = bytearray(count)
        self._pool = ThreadPoolExecutor(threads, "digest")
        self._tasks: list[Future[None]] = []
        self._of_last_read: list[Future[None]] = []
        if not self._agrees(0, digest_of(layouts)):
            raise ChangedError("the files have been written to, and list other tensors")

    def cover(self, name: str, span: memoryview, start: int, stop: int) -> None:
        """Has these bytes of a tensor's span digested, and compared with the table if it has them.

        `span` is the mapping that the load reads, so that the two share page faults and the processor's cache.
        """
        pieces = self._pieces[name]
        runs = list(self._take(pieces, pieces.entries[start // pieces.size : -(-stop // pieces.size)]))
        if stop - start >= _THREADED_BYTES:
            # Each task keeps its mapping's pages in the process, so they may not fall far behind.
            self._wait(self._of_last_read)
            self._of_last_read = [self._pool.submit(self._digest, pieces, run, span) for run in runs]
        else:
            for run in runs:
                self._digest(pieces, run, span)

    def cover_all(self) -> None:
        for pieces in self._pieces.values():
            self._tasks += (self._pool.submit(self._digest, pieces, run) for run in self._take(pieces, pieces.entries))

    def finish(self, progress: hub.Progress) -> bytes:
        """The digest of the whole checkpoint, however its tensors are spread over files."""
        self._wait(self._of_last_read)
        # From the end, since ranks that are still loading work from the start.
        for pieces in reversed(self._pieces.values()):
            if not all(self._known(pieces.entries)):
                self._tasks += (self._pool.submit(self._fill, pieces, r) for r in self._take(pieces, pieces.entries))
        for done, task in enumerate(self._tasks):
            task.result()
            progress(done + 1, len(self._tasks))
        return digest_of([os.pread(self._pin.table_fd, len(self._is_taken) * _DIGEST_BYTES, _DIGESTS_AT)])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @staticmethod
    def _wait(tasks: list[Future[None]]) -> None:
        while tasks:
            tasks.pop().result()

    def _take(self, pieces: _Pieces, entries: range) -> Iterator[range]:
        """Short runs of those entries that this worker has not begun yet."""
        at = entries.start
        while (start := self._is_taken.find(0, at, entries.stop)) >= 0:
            limit = min(start + _TASK_BYTES // pieces.size, entries.stop)
            at = taken if (taken := self._is_taken.find(1, start, limit)) >= 0 else limit
            self._is_taken[start:at] = b"\1" * (at - start)
            yield range(start, at)

    def _fill(self, pieces: _Pieces, entries: range) -> None:
        # Another rank may have got there since the task was made.
        if not all(self._known(entries)):
            self._digest(pieces, entries)

    def _digest(self, pieces: _Pieces, entries: range, span: memoryview | None = None) -> None:
        stored = pieces.stored
        found = b"".join(
            digest_of(stored.read(start, stop) if span is None else [span[start:stop]])
            for start, stop in map(pieces.bounds, entries)
        )
        if not self._agrees(entries.start, found):
            raise ChangedError(f"{stored.file.path} has been written to, and has other values of {pieces.name}")

    def _known(self, entries: range) -> bytes:
        return os.pread(self._pin.table_fd, len(entries), entries.start).ljust(len(entries), b"\0")

    def _agrees(self, first: int, found: bytes) -> bool:
        """Compares the digests with those that the table has, and adds them if it lacks any."""
        table, count = self._pin.table_fd, len(found) // _DIGEST_BYTES
        known = self._known(range(first, first + count))
        listed = os.pread(table, len(found), offset := _DIGESTS_AT + first * _DIGEST_BYTES)
        if all(known):
            return listed == found
        places = (slice(index * _DIGEST_BYTES, (index + 1) * _DIGEST_BYTES) for index in range(count) if known[index])
        if any(listed[place] != found[place] for place in places):
            return False
        os.pwrite(table, found, offset)
        os.pwrite(table, b"\1" * count, first)
        return True


def digest_of(parts: Iterable[bytes | memoryview]) -> bytes:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.digest()
