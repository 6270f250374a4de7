"""Logs what each rank is doing while a group forms."""

from collections.abc import Iterable, Mapping
from typing import Any

from phalanx.host.logs import log

_PROGRESS_EVERY_S = 1
_REMINDER_EVERY_S = 15


class ProgressLog:
    def __init__(self) -> None:
        self._logged: dict[int, tuple[dict[str, Any], float]] = {}

    def update(self, state: str, ranks: Iterable[Mapping[str, Any]], now: float) -> None:
        if state not in ("starting", "recovering"):
            self._logged.clear()
            return
        for rank, described in enumerate(ranks):
            new = {name: value for name, value in described.items() if value}
            old, logged_at = self._logged.get(rank, ({}, 0))
            wait_s = _REMINDER_EVERY_S if new == old else _PROGRESS_EVERY_S if new["state"] == old.get("state") else 0
            if now - logged_at >= wait_s:
                self._logged[rank] = new, now
                fields = {name: value for name, value in new.items() if name != "state"}
                log.info(f"Rank {rank} is {new['state']}", **fields)
