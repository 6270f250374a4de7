"""Finds the request that crashes the shards, since replaying it would repeat the crash for ever."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.request import Request

STRIKES_TO_ISOLATE = 2
STRIKES_TO_CONVICT = 4
"""The request must also have run alone for its last two strikes, so that a bystander of other faults is not failed."""
TOKENS_TO_CLEAR = 16
"""One token proves little: it comes from the prefill that follows each recovery, and the crash may be in a decode."""
BAN_S = 600
_FAILURES_TO_PROBE = 2


@dataclass
class _Record:
    strikes: int = 0
    strikes_alone: int = 0
    """The strikes in a row that it got while it ran alone."""
    tokens: int = 0
    """The tokens that it has produced since its last strike."""

    @property
    def is_suspect(self) -> bool:
        """A suspect runs alone for 2 tokens, doubled at each further strike. The count is low because others wait."""
        return self.strikes >= STRIKES_TO_ISOLATE and self.tokens < 2 ** (self.strikes - 1)


class Verdict(NamedTuple):
    guilty: Sequence | None = None
    is_search: bool = False
    """Whether the failure is a step in the search for a guilty request."""


class Quarantine:
    """A sequence gets a strike for each failure that it was in flight for, and that a request could have caused."""

    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}
        self._struck_at = 0.0
        self._failures = 0
        """How many groups have failed while running requests, since a group was last seen to work."""
        self._banned_until: dict[bytes, float] = {}
        self._cancelled: dict[bytes, tuple[_Record, float]] = {}
        """The records of requests that left, and until when a retry inherits them."""

    @property
    def has_strikes(self) -> bool:
        return bool(self._records)

    @property
    def wants_probe(self) -> bool:
        """Whether a group must run a probe before anything else.

        So no request gets the strikes that convict it unless the same group has just run a harmless one. Failures count
        too, because clients that give up early leave no request with two strikes.
        """
        if self._failures >= _FAILURES_TO_PROBE:
            return True
        return bool(self._records) and any(record.strikes >= STRIKES_TO_ISOLATE for record in self._records.values())

    def on_group_worked(self) -> None:
        self._failures = 0

    def on_probe_failed(self) -> None:
        """The shards are at fault, so no strike so far says anything about a request."""
        self._records.clear()
        self._cancelled.clear()
        self._failures = _FAILURES_TO_PROBE

    def next_suspect(self, fits: Callable[[Sequence], bool]) -> Sequence | None:
        """The sequence that must run alone before anything else runs."""
        suspects = (sequence for sequence, record in self._records.items() if record.is_suspect and fits(sequence))
        return min(suspects, key=lambda sequence: sequence.number, default=None)

    def strike(self, in_flight: Collection[Sequence], was_alone: bool, now: float) -> Verdict:
        guilty, is_search, self._struck_at = None, False, now
        self._cancelled = {key: kept for key, kept in self._cancelled.items() if kept[1] > now}
        self._failures += bool(in_flight)
        left = [sequence for sequence in in_flight if sequence.finished]
        for sequence in left:
            self.arrive(sequence)
        for sequence in in_flight:
            record = self._records.setdefault(sequence, _Record())
            record.strikes, record.tokens = record.strikes + 1, 0
            record.strikes_alone = record.strikes_alone + 1 if was_alone else 0
            is_search |= record.is_suspect if was_alone else record.strikes == STRIKES_TO_ISOLATE
            if record.strikes >= STRIKES_TO_CONVICT and record.strikes_alone >= 2:
                guilty = sequence
                self._banned_until = {key: until for key, until in self._banned_until.items() if until > now}
                self._banned_until[sequence.request.fingerprint] = now + BAN_S
        for sequence in left:
            self.leave(sequence)
        return Verdict(guilty, is_search)

    def on_token(self, sequence: Sequence) -> None:
        if record := self._records.get(sequence):
            record.tokens += 1
            if record.tokens >= TOKENS_TO_CLEAR:
                self.clear(sequence)

    def clear(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def leave(self, sequence: Sequence) -> None:
        """A client whose deadline is shorter than four teardowns must not start each retry with a clean record."""
        if record := self._records.pop(sequence, None):
            record.tokens = 0
            self._cancelled[sequence.request.fingerprint] = record, self._struck_at + BAN_S

    def arrive(self, sequence: Sequence) -> None:
        if self._cancelled:
            record, until = self._cancelled.pop(sequence.request.fingerprint, (_Record(), 0))
            if until > sequence.arrived_at:
                self._records[sequence] = record
            elif sequence.arrived_at > self._struck_at + BAN_S:
                self._cancelled.clear()

    def is_banned(self, request: Request, now: float) -> bool:
        """A client that retries a guilty request must not cost four more teardowns."""
        return self._banned_until.get(request.fingerprint, 0) > now
