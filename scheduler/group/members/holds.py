"""For how long a shard or a GPU that has failed must look well before the group grows back onto it."""

import math
from collections.abc import Hashable

_LONGEST_S = 600
_FORGOTTEN_AFTER_S = 1800


class Holds:
    """Growing costs every stream a pause, and so does the next loss. So each failure doubles the wait."""

    def __init__(self, first_s: float) -> None:
        self._first_s = first_s
        self._holds: dict[Hashable, tuple[float, float]] = {}
        """Each one's length, and the time of its last failure."""

    def strike(self, key: Hashable, now: float) -> None:
        hold_s, struck_at = self._holds.get(key, (0, -math.inf))
        # Even with --grow-after 0, one that keeps failing must not be tried in a loop.
        longer_s = min(max(2 * hold_s, 1), _LONGEST_S) if now - struck_at < _FORGOTTEN_AFTER_S else 0
        self._holds[key] = max(longer_s, self._first_s), now

    def clear(self, key: Hashable) -> None:
        self._holds.pop(key, None)

    def left_s(self, key: Hashable, well_since: float, now: float) -> float:
        hold_s, struck_at = self._holds.get(key, (0, -math.inf))
        return max(max(well_since, struck_at) + hold_s - now, 0)
