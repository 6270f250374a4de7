"""Times the pause that a fault gives open streams, phase by phase. Like the core, it has no clock of its own."""

from collections.abc import Iterable

from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.group import notes

_BEGINS = {notes.Fenced: "abort", notes.Gone: "start", notes.Loading: "load", notes.Joining: "join"}


class Stopwatch:
    """One recovery, from the last step that counted until every stream that was open has had its next token.

    If a group fails while it forms, the phases of the next attempt are added to the same ones.
    """

    def __init__(self, stalled_at: float, streams: Iterable[Sequence]) -> None:
        self.paused = set(streams)
        self.epoch = 0
        """The one that has opened, if any."""
        self._seconds = dict.fromkeys(notes.PHASES, 0.0)
        self._phase, self._since = "detect", stalled_at
        self._streams = len(self.paused)
        self._is_planned = False
        self._kept = self._recomputed = 0
        self._restore_s: dict[int, float] = {}

    def on_note(self, note: notes.Note, now: float) -> None:
        self._is_planned |= isinstance(note, notes.Changed)
        if phase := _BEGINS.get(type(note)):
            self._begin(phase, now)

    def on_open(self, epoch: int, kept_tokens: int, recomputed_tokens: int, now: float) -> None:
        self.epoch, self._kept, self._recomputed = epoch, kept_tokens, recomputed_tokens
        self._begin("first_step", now)

    def on_restore(self, rank: int, seconds: float) -> None:
        self._restore_s[rank] = self._restore_s.get(rank, 0) + seconds

    def is_over(self, served: Iterable[Sequence]) -> bool:
        """`served` have just had a token."""
        if self.epoch:
            self.paused = {sequence for sequence in self.paused.difference(served) if not sequence.finished}
        return bool(self.epoch and not self.paused)

    def stop(self, now: float) -> notes.Resumed:
        self._begin("", now)
        seconds = self._seconds
        # Restores are parts of steps. The slowest rank's are what the others waited for.
        seconds["restore"] = min(max(self._restore_s.values(), default=0), seconds["first_step"])
        seconds["first_step"] -= seconds["restore"]
        return notes.Resumed(
            message="The group ended before every stream had resumed" if self.paused else "Every stream has resumed",
            epoch=self.epoch,
            streams=self._streams,
            pause_s=round(sum(seconds.values()), 3),
            phases_s={phase: round(spent, 3) for phase, spent in seconds.items()},
            kept_tokens=self._kept,
            recomputed_tokens=self._recomputed,
            planned=self._is_planned,
        )

    def _begin(self, phase: str, now: float) -> None:
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
