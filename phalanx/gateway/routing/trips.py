"""The dispatcher's state for a flight, and the queue of those that are on no replica."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from phalanx.gateway.routing.balance import ReplicaView
from phalanx.gateway.routing.events import Flight
from phalanx.gateway.routing.prefixes import PrefixRoute
from phalanx.gateway.routing.suspects import TOKENS_OF_PROGRESS, Suspicion


@dataclass(eq=False, slots=True)
class Trip:
    flight: Flight
    route: PrefixRoute
    suspicion: Suspicion | None = None
    replica: ReplicaView | None = None
    counted: int = 0
    """The completions that its replica's load, or the queue, has for it."""
    stay_began_at: float = 0
    tokens_before: int = 0
    """Both are as of its arrival on its replica, or that replica's last crash."""
    arithmetic: str = ""
    """Of the replica that gave it its first token."""
    is_owed: bool = False
    """Its caller has been told that it will run, so a full fleet can no longer refuse it."""
    refused_by: set[str] = field(default_factory=set)
    retry_at: float = 0
    waiting_since: float | None = None
    """When it first had to wait, since a replica last accepted it."""
    moved_at: float | None = None
    """When it left a replica, if it has had no token since."""

    @property
    def is_suspect(self) -> bool:
        return self.suspicion is not None and self.suspicion.is_suspect

    @property
    def has_progressed(self) -> bool:
        return self.flight.tokens - self.tokens_before >= TOKENS_OF_PROGRESS * max(self.flight.completions, 1)


class WaitingTrips:
    def __init__(self) -> None:
        self.by_tenant = Counter[str]()
        """Completions."""
        self._trips: dict[Trip, None] = {}

    def __bool__(self) -> bool:
        return bool(self._trips)

    def __contains__(self, trip: Trip) -> bool:
        return trip in self._trips

    def __iter__(self) -> Iterator[Trip]:
        return iter(self._trips)

    def add(self, trip: Trip) -> None:
        self._trips[trip], trip.counted = None, trip.flight.completions
        self.by_tenant[trip.flight.request.shared.tenant] += trip.counted

    def discard(self, trip: Trip) -> None:
        if trip in self._trips:
            del self._trips[trip]
            self.by_tenant[tenant := trip.flight.request.shared.tenant] -= trip.counted
            if not self.by_tenant[tenant]:
                del self.by_tenant[tenant]


def in_fair_order(trips: list[Trip]) -> list[Trip]:
    """Streams that have begun go first. Within each kind, tenants take turns, and each keeps its own order."""
    taken, ranks = Counter[tuple[str, bool]](), {}
    for trip in trips:
        line = trip.flight.request.shared.tenant, not trip.flight.tokens
        ranks[trip] = line[1], taken[line]
        taken[line] += trip.flight.completions
    return sorted(trips, key=ranks.__getitem__)
