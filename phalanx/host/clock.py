"""Time for deadlines on other processes."""

import time
from collections.abc import Callable


class WatchClock:
    """Seconds that this process was awake to watch. It must be read more often than `longest_gap_s`.

    A longer gap means that the watcher itself was paused or starved, which is not held against the watched.
    """

    def __init__(self, longest_gap_s: float, source: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap_s = longest_gap_s
        self._source = source
        self._read_at = source()
        self._now = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, self._source()
        self._now += min(self._read_at - previous, self._longest_gap_s)
        return self._now
