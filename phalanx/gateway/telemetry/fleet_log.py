"""What the fleet has been through, as one gateway saw it: for the log, the timeline, metrics and traces."""

import time
from collections import deque
from typing import Any

from phalanx.gateway.routing import events
from phalanx.gateway.routing.events import MoveCause, ReplicaState
from phalanx.host.logs import log
from phalanx.scheduler.telemetry.counters import RECOVERY_S, Histogram
from phalanx.scheduler.telemetry.crash_report import timestamp
from phalanx.scheduler.telemetry.group_log import Incident

_BURST_S = 10
"""Notes of one kind share an entry and a log line for this long, since a lost replica can have a thousand streams."""
_LONGEST_ID = 128
_IN_SERVICE = (ReplicaState.READY, ReplicaState.RECOVERING, ReplicaState.SLEEPING)

Entry = dict[str, Any]


class FleetLog:
    """Every tenant reads the timeline, so only the log names requests."""

    def __init__(self) -> None:
        self.timeline: deque[Entry] = deque(maxlen=200)
        self.incidents: deque[Incident] = deque(maxlen=100)
        self.moves = dict.fromkeys(MoveCause, 0)
        """In completions."""
        self.pause_s = Histogram(RECOVERY_S)
        self.losses = self.bans = self.expired_waits = 0
        self._ready: set[str] = set()
        self._bursts: dict[tuple[str, ...], tuple[float, Entry]] = {}

    def note(self, note: events.FleetNote | events.Dismiss) -> None:
        match note:
            case events.Dismiss(address):
                log.info("A replica is no longer listed", replica=address, lifecycle="replica_removed")
                self._add("replica_removed", replica=address)
                self._set_ready(address, False)
            case events.ReplicaChanged():
                self._on_change(note)
            case events.StreamMoved():
                self._on_move(note)
            case events.StreamResumed(request_id, address, pause_s):
                self.pause_s.observe(pause_s)
                entry = self._burst("resumed", count=0, pause_s=0.0)
                entry.update(count=entry["count"] + 1, pause_s=max(entry["pause_s"], round(pause_s, 3)))
                log.debug("A stream has resumed", request_id=request_id[:_LONGEST_ID], replica=address, pause_s=pause_s)
            case events.RequestBanned(request_id, addresses):
                self.bans += 1
                self._burst("banned", count=0)["count"] += 1
                fields = {"guilty_request": request_id[:_LONGEST_ID], "replicas": list(addresses)}
                log.error("A request crashes replicas, and is refused", **fields, lifecycle="ban")
            case events.WaitExpired(_, waited_s):
                self.expired_waits += 1
                (entry := self._burst("wait_expired", count=0))["count"] += 1
                if entry["count"] == 1:
                    log.error(
                        "Requests are failing for lack of a replica", waited_s=round(waited_s), lifecycle="expire"
                    )

    def _on_change(self, note: events.ReplicaChanged) -> None:
        address = note.address
        is_loss = note.state is ReplicaState.DOWN and note.before in _IN_SERVICE
        fields = {"replica": address, "streams": note.streams} | ({"reason": note.reason} if note.reason else {})
        if is_loss:
            self.losses += 1
            self.incidents.append(Incident("replica_lost", time.monotonic(), {"replica": address}))
            log.warning("A replica is lost", **fields, lifecycle="replica_lost")
        else:
            log.info(f"A replica is {note.state}", **fields, lifecycle=f"replica_{note.state}")
        self._add("replica_lost" if is_loss else f"replica_{note.state}", **fields)
        self._set_ready(address, note.state is ReplicaState.READY)

    def _set_ready(self, address: str, is_ready: bool) -> None:
        had_any = bool(self._ready)
        if is_ready:
            self._ready.add(address)
        else:
            self._ready.discard(address)
            # The streams that move next belong after this entry.
            self._bursts.pop(("resumed",), None)
            for cause in MoveCause:
                self._bursts.pop(("moved", address, cause), None)
        if had_any != bool(self._ready):
            self._add("serving" if self._ready else "no_replica")

    def _on_move(self, note: events.StreamMoved) -> None:
        self.moves[note.cause] += note.completions
        fields = {"replica": note.address, "reason": note.cause.value}
        entry = self._burst("moved", note.address, note.cause, streams=0, **fields)
        if not entry["streams"]:
            log.info("Moving streams off a replica", **fields, lifecycle="move")
        entry["streams"] += note.completions
        log.debug("Moving a stream", request_id=note.request_id[:_LONGEST_ID], **fields, tokens=note.tokens)

    def _burst(self, event: str, *key: str, **fields: Any) -> Entry:
        """The recent entry for this event and key, or a new one with these fields."""
        now = time.monotonic()
        began_at, entry = self._bursts.get((event, *key), (0, {}))
        if not entry or now - began_at > _BURST_S:
            self._bursts = {name: burst for name, burst in self._bursts.items() if now - burst[0] <= _BURST_S}
            self._bursts[event, *key] = now, (entry := self._add(event, **fields))
        return entry

    def _add(self, event: str, **fields: Any) -> Entry:
        self.timeline.append(entry := {"time": timestamp(), "event": event, **fields})
        return entry
