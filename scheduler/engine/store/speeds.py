"""Whether a fetch from the KV store is quicker than a prefill, by what both have lately taken."""

import math

_DECAY = 0.8
_MEMORY_S = 30
"""A store that was found too slow is not measured any more, so what is known of it must expire."""
_FEWEST_TOKENS = 32
"""A smaller step's time says little about a prefill."""


class _Rate:
    """Seconds for each unit of work, with the most weight on recent and large samples. 0 until there is one."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    @property
    def each_s(self) -> float:
        return self._seconds / self._units if self._units else 0

    def add(self, seconds: float, units: float) -> None:
        self._seconds, self._units = _DECAY * self._seconds + seconds, _DECAY * self._units + units


class StoreSpeeds:
    def __init__(self) -> None:
        self._token, self._look, self._byte = _Rate(), _Rate(), _Rate()
        self._forget_at = math.inf
        self._last_fetch_at = 0.0

    def on_step(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS:
            self._token.add(seconds, tokens)

    def on_look(self, sent_at: float, now: float) -> None:
        self._look.add(now - sent_at, 1)
        self._forget_at = min(self._forget_at, now + _MEMORY_S)

    def on_fetch(self, size: int, sent_at: float, now: float) -> None:
        # Its wait for earlier fetches is left out, as a prefill's wait for earlier prefills is.
        seconds = min(now - sent_at - self._look.each_s, now - self._last_fetch_at)
        self._byte.add(max(seconds, 0), size)
        self._last_fetch_at, self._forget_at = now, now + _MEMORY_S

    def prefill_s(self, tokens: int) -> float | None:
        return tokens * self._token.each_s or None

    def is_quicker(self, tokens: int, size: int, trips: int, now: float) -> bool:
        """Whether `size` bytes can be fetched before `tokens` could be computed. What is not known counts for it."""
        if now >= self._forget_at:
            self._look, self._byte, self._forget_at = _Rate(), _Rate(), math.inf
        return trips * self._look.each_s + size * self._byte.each_s < (self.prefill_s(tokens) or math.inf)
