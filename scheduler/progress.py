"""Logs what each rank is doing while a group forms."""

from typing import Any

from phalanx.logs import log
from phalanx.scheduler.lifecycle import Lifecycle

_PROGRESS_EVERY_S = 1
_REMINDER_EVERY_S = 15


class ProgressLog:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._logged: dict[int, tuple[dict[str, Any], float]] = {}

    def update(self, now: float) -> None:
        if self._lifecycle.summary not in ("starting", "recovering"):
            self._logged.clear()
            return
        for rank, member in enumerate(self._lifecycle.roster.members):
            new = {name: value for name, value in member.describe().items() if value}
            old, logged_at = self._logged.get(rank, ({}, 0))
            wait_s = _REMINDER_EVERY_S if new == old else _PROGRESS_EVERY_S if new["state"] == old.get("state") else 0
            if now - logged_at >= wait_s:
                self._logged[rank] = new, now
                fields = {name: value for name, value in new.items() if name != "state"}
                log.info(f"Rank {rank} is {new['state']}", **fields)
