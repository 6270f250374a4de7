"""What a gateway has yet to tell one replica."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.runtime.door import Parcel

PART_BYTES = 256 << 10


class Uploads:
    """No message is much larger than two parts, so a large prompt holds up neither small ones nor cancellations."""

    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self._small: dict[int, Parcel] = {}
        self._large: dict[int, Parcel] = {}
        """Both by the number of the Submit's first completion."""
        self._under_way: int | None = None
        self._parts = deque[memoryview]()
        self._is_abandoned = False
        self._next = pb.LinkRequest()

    def submit(self, number: int, parcel: Parcel) -> None:
        (self._large if sum(map(len, parcel)) > PART_BYTES else self._small)[number] = parcel
        self.has_news.set()

    def withdraw(self, number: int) -> None:
        """Drops what has not been sent of that Submit."""
        if number == self._under_way:
            self._under_way, self._is_abandoned = None, True
            self._parts.clear()
            self.has_news.set()
        self._small.pop(number, None)
        self._large.pop(number, None)

    def cancel(self, number: int, has_stopped: bool = False) -> None:
        (self._next.stopped if has_stopped else self._next.cancelled).append(number)
        self.has_news.set()

    def notify(self, notice: bytes) -> None:
        self._next.notices.append(notice)
        self.has_news.set()

    def release(self, weights_ids: Iterable[str], digests: Iterable[str]) -> None:
        self._next.released_weights_ids.extend(weights_ids)
        self._next.released_adapters.extend(digests)
        self.has_news.set()

    def ask(self, question: int) -> None:
        self._next.question = question
        self.has_news.set()

    def take(self) -> pb.LinkRequest:
        message, size, self._next = self._next, 0, pb.LinkRequest()
        while self._small and size < PART_BYTES:
            message.submits.append(packed := b"".join(self._small.pop(next(iter(self._small)))))
            size += len(packed)
        if self._is_abandoned:
            message.part_kind, self._is_abandoned = pb.PART_KIND_ABANDONED, False
        elif self._parts or self._large:
            if not self._parts:
                self._under_way = next(iter(self._large))
                self._parts.extend(_parts_of(self._large.pop(self._under_way)))
            message.part = bytes(self._parts.popleft())
            message.part_kind = pb.PART_KIND_MORE if self._parts else pb.PART_KIND_LAST
            self._under_way = self._under_way if self._parts else None
        if not (self._small or self._large or self._parts):
            self.has_news.clear()
        return message


def _parts_of(parcel: Parcel) -> Iterator[memoryview]:
    for whole in parcel:
        for start in range(0, len(whole), PART_BYTES):
            yield memoryview(whole)[start : start + PART_BYTES]
