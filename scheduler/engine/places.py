"""Shares the batch among calls, so that one with many completions cannot hold every place while others wait."""

from collections import OrderedDict

from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.request import Shared

_SHARES = 16
_PRIORITY, _EXTRA = 1 << 62, 1 << 128


class Places:
    """A call has a right to a sixteenth of the places. Its other sequences are extras, which get only what is spare.

    When a sequence with a right ends, its call's next extra takes the right over, and queues as a new arrival would.
    """

    def __init__(self, by_priority: bool = False) -> None:
        self._by_priority = by_priority
        self.max_seqs = 0
        self._turns = 0
        self._rights: dict[Shared, int] = {}
        self._extras: dict[Shared, OrderedDict[Sequence, None]] = {}

    def arrive(self, sequence: Sequence) -> None:
        call = sequence.request.shared
        is_extra = self._rights.get(call, 0) >= max(self.max_seqs // _SHARES, 1)
        if is_extra:
            self._extras.setdefault(call, OrderedDict())[sequence] = None
        else:
            self._rights[call] = self._rights.get(call, 0) + 1
        self.rank(sequence, is_extra)

    def leave(self, sequence: Sequence) -> Sequence | None:
        """Returns the extra that inherits its right, which must then be ranked again."""
        call, heir = sequence.request.shared, None
        extras = self._extras.get(call)
        if extras and sequence.is_extra:
            del extras[sequence]
        elif extras:
            heir, _ = extras.popitem(last=False)
        elif rights := self._rights.pop(call) - 1:
            self._rights[call] = rights
        if not extras:
            self._extras.pop(call, None)
        return heir

    def rank(self, sequence: Sequence, is_extra: bool) -> None:
        """Puts a sequence last among the extras, or the non-extras, that have its request's priority."""
        self._turns += 1
        asked = sequence.request.sampling.priority * self._by_priority
        sequence.set_priority(self._turns + _PRIORITY * asked + _EXTRA * is_extra, is_extra)
