"""Tells the kernel's SIGKILL for lack of memory, which a request can cause, from anyone else's."""

import re
import time
from pathlib import Path

_COUNTERS = Path("/proc/vmstat")
_LONGEST_DEATH_S = 10
"""A large process takes seconds to free its memory, and its exit is known only then."""


class OomWatch:
    """The kernel counts such kills for the whole machine, containers included. A sandbox may have no count."""

    def __init__(self) -> None:
        self._kills = _count_kills()
        self._last_kill_at = -float("inf")

    def look(self) -> None:
        """Call it often: a kill is dated by the look that finds it."""
        if (kills := _count_kills()) != self._kills:
            self._kills, self._last_kill_at = kills, time.monotonic()

    def has_just_killed(self) -> bool:
        self.look()
        return time.monotonic() - self._last_kill_at < _LONGEST_DEATH_S


def _count_kills() -> int:
    try:
        found = re.search(rb"^oom_kill (\d+)", _COUNTERS.read_bytes(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
