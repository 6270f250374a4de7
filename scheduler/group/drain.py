"""The timetable of a normal stop."""

from phalanx.scheduler.config import Config


class Drain:
    """After the first signal, requests are still taken for a delay, and then have a time to finish."""

    def __init__(self, config: Config) -> None:
        self.hurry = False
        """A second signal has come: wait for nothing."""
        self._config = config
        self._began_at: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._began_at is not None

    def signal(self, now: float) -> None:
        if self.has_begun:
            self.hurry = True
        else:
            self._began_at = now

    def refuses_requests(self, now: float) -> bool:
        return self.hurry or self._has_lasted(self._config.recovery.drain_delay_s, now)

    def is_over(self, open_requests: bool, now: float) -> bool:
        timeout_s = self._config.recovery.drain_timeout_s if open_requests else 0
        return self.hurry or self._has_lasted(self._config.recovery.drain_delay_s + timeout_s, now)

    def _has_lasted(self, duration_s: float, now: float) -> bool:
        return self._began_at is not None and now - self._began_at >= duration_s
