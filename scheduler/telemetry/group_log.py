"""What the group has been through: for the log, crash reports, metrics and traces."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from phalanx.host.logs import log
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.faults import Cause
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.crash_report import CrashReports, timestamp


class Incident(NamedTuple):
    """A fault, loud or silent, a recovery or a planned change, for the traces of the requests that were open."""

    name: str
    at: float
    details: dict[str, Any]


class GroupLog:
    def __init__(self, crash_reports: CrashReports, counters: Counters) -> None:
        self.addresses: dict[str, str] = {}
        """Where the APIs listen, for the log."""
        self.notes: deque[tuple[str, notes.Note]] = deque(maxlen=200)
        """Each with its time."""
        self.incidents: deque[Incident] = deque(maxlen=100)
        self._crash_reports = crash_reports
        self._counters = counters
        self._has_served = False

    def note(self, note: notes.Note) -> None:
        self.notes.append((timestamp(), note))
        addresses = self.addresses if isinstance(note, notes.Serving | notes.Recovered) else {}
        getattr(log, note.level)(note.message, **addresses, **note.details, epoch=note.epoch, lifecycle=note.event)
        match note:
            case notes.Serving():
                self._has_served = True
            case notes.Recovered(epoch=epoch, after_s=after_s):
                self._counters.recovery_s.observe(after_s)
                self.incidents.append(Incident("recovery", time.monotonic(), {"epoch": epoch, "after_s": after_s}))
            case notes.Changed(epoch=epoch, shards=shards):
                self._counters.planned_changes += 1
                self.incidents.append(Incident("change", time.monotonic(), {"epoch": epoch, "shards": shards}))
            case notes.Slow() | notes.MirrorDamaged():
                self._counters.silent_faults[Cause(note.cause)] += 1
                self.incidents.append(Incident(note.event, time.monotonic(), {"epoch": note.epoch, "rank": note.rank}))
            case notes.Updated() | notes.UpdateRefused():
                self._counters.updates["ok" if isinstance(note, notes.Updated) else "refused"] += 1
            case notes.Resumed(planned=False):
                self._counters.pause_s.observe(note.pause_s)
                self._counters.last_phases_s = note.phases_s
                self._counters.recovery_tokens["kept"] += note.kept_tokens
                self._counters.recovery_tokens["recomputed"] += note.recomputed_tokens

    def report(self, report: events.Report, decode: Callable[[list[int]], str]) -> None:
        fault, epoch = report.fault, report.details["epoch"]
        self._counters.faults[fault.cause] += 1
        if fault.cause in self._counters.silent_faults:
            self._counters.silent_faults[fault.cause] += 1
        rank = {} if fault.rank is None else {"rank": fault.rank}
        self.incidents.append(Incident("fault", time.monotonic(), {"epoch": epoch, "cause": fault.cause.value, **rank}))
        if fault.cause == Cause.MISCONFIGURED and not self._has_served:
            log.error(str(fault))
            return
        timeline = [{"time": at, "event": note.event, "epoch": note.epoch, **note.details} for at, note in self.notes]
        path = self._crash_reports.write(report, timeline, decode)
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
