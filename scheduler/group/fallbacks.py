"""The kernels and graphs that failed a shard's self-check, which the whole group then does without."""

from collections.abc import Iterator, Sequence

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.choices import is_candidate
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.notes import FellBack

_CRASHES = ("SIGSEGV", "SIGILL", "SIGBUS", "SIGFPE", "SIGABRT")
"""Signals that a process brings on itself. SIGKILL says nothing about what it was running."""


class Fallbacks:
    """They last as long as the scheduler, so no recovery repeats a check or takes a path that failed one."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """For each path that is avoided, why."""
        self._proven_graphs: set[str] = set()
        self._checking: list[str] = []

    @property
    def kernels(self) -> dict[str, str]:
        """The avoided paths that are not graphs. A rank must know these before it loads."""
        return {path: reason for path, reason in self.reasons.items() if not path.startswith("graphs:")}

    @property
    def graphs(self) -> pb.GraphChecks:
        return pb.GraphChecks(avoided=sorted(self.reasons.keys() - self.kernels), proven=sorted(self._proven_graphs))

    def hear(self, status: pb.WorkerStatus, rank: int) -> Iterator[FellBack]:
        for path, reason in sorted(status.failed_checks.items()):
            yield from self._add(path, f"on rank {rank}, {reason}")

    def fence(self, statuses: Sequence[pb.WorkerStatus]) -> None:
        """Keeps what the ranks are about to forget."""
        self._checking = [status.checking for status in statuses]
        self._proven_graphs.update(size for status in statuses for size in status.proven_graphs)

    def doubt_graphs(self) -> None:
        """Those of a group of a new size record other kernels."""
        self._proven_graphs.clear()

    def suspect(self, fault: Fault) -> str:
        """The path whose check ended the last group with this fault, if there is one that is still in use."""
        crashed = fault.cause == Cause.EXITED and fault.detail.endswith(_CRASHES)
        if not (crashed or fault.cause in (Cause.DEVICE_ERROR, Cause.STUCK, Cause.TIMED_OUT)):
            return ""
        paths = self._checking if fault.rank is None else [self._checking[fault.rank]]
        return next((path for path in paths if path and not is_candidate(path) and path not in self.reasons), "")

    def blame(self, fault: Fault) -> Iterator[FellBack]:
        if path := self.suspect(fault):
            yield from self._add(path, f"its check ended the group ({fault})")

    def _add(self, path: str, reason: str) -> Iterator[FellBack]:
        if path not in self.reasons:
            self.reasons[path] = reason
            message = f"The self-check failed for {path}, so every shard takes a slower, safe path in its place"
            yield FellBack(message=message, path=path, reason=reason)
