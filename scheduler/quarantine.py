"""Finds the request that crashes the shards, since replaying it would repeat the crash for ever."""

import hashlib
from array import array
from collections.abc import Iterable

from phalanx.scheduler.request import Request
from phalanx.scheduler.sequence import Sequence

STRIKES_TO_ISOLATE = 2
STRIKES_TO_CONVICT = 4
"""So the last two are its alone, and an unlucky neighbour of two or three unrelated faults is not failed."""
BAN_S = 600


def _fingerprint(request: Request) -> bytes:
    return hashlib.blake2b(array("i", request.prompt).tobytes() + repr(request.sampling).encode()).digest()


class Quarantine:
    """A sequence gets a strike for each failure that it was in flight for. A new token clears it."""

    def __init__(self) -> None:
        self._strikes: dict[Sequence, int] = {}
        self._struck_at = 0.0
        self._banned_until: dict[bytes, float] = {}
        self._cancelled: dict[bytes, tuple[int, float]] = {}
        """The strikes of requests that left, and until when a retry inherits them."""

    @property
    def has_strikes(self) -> bool:
        return bool(self._strikes)

    def next_suspect(self) -> Sequence | None:
        """The sequence that must run alone before anything else runs."""
        suspects = (sequence for sequence, strikes in self._strikes.items() if strikes >= STRIKES_TO_ISOLATE)
        return min(suspects, key=lambda sequence: sequence.number, default=None)

    def strike(self, in_flight: Iterable[Sequence], now: float) -> Sequence | None:
        """Returns the sequence that is now taken to be guilty, if any."""
        guilty, self._struck_at = None, now
        self._cancelled = {key: kept for key, kept in self._cancelled.items() if kept[1] > now}
        for sequence in in_flight:
            self._strikes[sequence] = self._strikes.get(sequence, 0) + 1
            if self._strikes[sequence] >= STRIKES_TO_CONVICT:
                guilty = sequence
                self._banned_until = {key: until for key, until in self._banned_until.items() if until > now}
                self._banned_until[_fingerprint(sequence.request)] = now + BAN_S
        return guilty

    def clear(self, sequence: Sequence) -> None:
        self._strikes.pop(sequence, None)

    def leave(self, sequence: Sequence) -> None:
        """A client whose deadline is shorter than four teardowns must not start each retry with a clean record."""
        if strikes := self._strikes.pop(sequence, 0):
            self._cancelled[_fingerprint(sequence.request)] = strikes, self._struck_at + BAN_S

    def arrive(self, sequence: Sequence) -> None:
        if self._cancelled:
            strikes, until = self._cancelled.pop(_fingerprint(sequence.request), (0, 0))
            if until > sequence.arrived_at:
                self._strikes[sequence] = strikes
            elif sequence.arrived_at > self._struck_at + BAN_S:
                self._cancelled.clear()

    def is_banned(self, request: Request, now: float) -> bool:
        """A client that retries a guilty request must not cost four more teardowns."""
        return bool(self._banned_until) and self._banned_until.get(_fingerprint(request), 0) > now
