"""Logs what each rank is doing while a group forms, and which ranks are missing."""

from collections.abc import Iterable, Mapping
from typing import Any

from phalanx.host.logs import log
from phalanx.scheduler.group.members.shard_view import Missing

_PROGRESS_EVERY_S = 1
_REMINDER_EVERY_S = 15
_DEGRADED_REMINDER_EVERY_S = 300


class ProgressLog:
    def __init__(self) -> None:
        self._logged: dict[int, tuple[dict[str, Any], float]] = {}
        self._missing: dict[int, tuple[tuple[str, str], float]] = {}

    def update(self, state: str, ranks: Iterable[Mapping[str, Any]], now: float) -> None:
        if state not in ("starting", "recovering", "changing", "waking"):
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

    def update_missing(self, state: str, missing: Iterable[Missing], now: float) -> None:
        """A line when the outlook changes. One that has not changed for a while is repeated as a warning."""
        before, self._missing = self._missing, {}
        every_s = _REMINDER_EVERY_S if state == "recovering" else _DEGRADED_REMINDER_EVERY_S
        for each in missing:
            outlook = each.then, each.advice
            old, logged_at = before.get(each.rank, (None, now))
            if outlook != old or now - logged_at >= every_s:
                write, logged_at = log.warning if outlook == old else log.info, now
                write(str(each), missing_rank=each.rank, address=each.address, left_s=each.left_s)
            self._missing[each.rank] = outlook, logged_at
