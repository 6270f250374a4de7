"""What the group has been through: for the log, crash reports, metrics and traces."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from phalanx.logs import log
from phalanx.scheduler import events
from phalanx.scheduler.crash_report import CrashReports, timestamp
from phalanx.scheduler.faults import Cause
from phalanx.scheduler.stats import Stats


class Incident(NamedTuple):
    """A fault or a recovery, for the traces of the requests that were open."""

    name: str
    at: float
    details: dict[str, Any]


class Journal:
    def __init__(self, crash_reports: CrashReports, stats: Stats) -> None:
        self.addresses: dict[str, str] = {}
        """Where the APIs listen, for the log."""
        self.timeline: deque[dict[str, Any]] = deque(maxlen=200)
        self.incidents: deque[Incident] = deque(maxlen=100)
        self._crash_reports = crash_reports
        self._stats = stats
        self._has_served = False

    def note(self, note: events.Note) -> None:
        event, fields, epoch = note.event, note.fields, note.epoch
        self.timeline.append({"time": timestamp(), "event": event, "epoch": epoch, **fields})
        addresses = self.addresses if event == "serve" else {}
        getattr(log, note.level)(note.message, **addresses, **fields, epoch=epoch, lifecycle=event)
        if event == "serve" and self._has_served:
            self._stats.recovery_s.observe(after_s := fields["after_s"])
            self.incidents.append(Incident("recovery", time.monotonic(), {"epoch": epoch, "after_s": after_s}))
        self._has_served |= event == "serve"

    def report(self, report: events.Report, decode: Callable[[list[int]], str]) -> None:
        fault, epoch = report.fault, report.details["epoch"]
        self._stats.faults[fault.cause] += 1
        rank = {} if fault.rank is None else {"rank": fault.rank}
        self.incidents.append(Incident("fault", time.monotonic(), {"epoch": epoch, "cause": fault.cause.value, **rank}))
        if fault.cause == Cause.MISCONFIGURED and not self._has_served:
            log.error(str(fault))
            return
        path = self._crash_reports.write(report, list(self.timeline), decode)
        extras = {"guilty_request": report.details["guilty_request"], "exception": fault.traceback}
        log.error(
            f"{'The group failed' if self._has_served else 'The group could not start'}: {fault}",
            cause=fault.cause.value,
            rank=fault.rank,
            phase=None if fault.rank is None else report.details["shards"][fault.rank]["phase"],
            epoch=epoch,
            outcome=report.outcome,
            crash_report=str(path),
            **{name: value for name, value in extras.items() if value},
        )
