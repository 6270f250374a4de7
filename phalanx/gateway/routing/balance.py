"""A gateway's view of a replica's load, and rendezvous hashing with a bound on that load."""

import hashlib
import math
from collections.abc import Sequence

from phalanx.gateway.routing.events import ReplicaState, Vitals

_TOKENS_A_SEQUENCE = 1024
"""A KV cache is taken to hold one sequence for each so many of its tokens."""
_MARGIN = 0.25
_BITS = (1 << 64) - 1


class ReplicaView:
    def __init__(self, address: str, now: float) -> None:
        self.address = address
        self.vitals = Vitals(ReplicaState.DOWN)
        self.since = now
        """When its state last changed."""
        self.reason = "it has not answered yet"
        self.is_listed = True
        self.capacity = 1
        self.own = self.others = 0
        """The completions that it has from this gateway now, and from all other callers at its last heartbeat."""
        self._seed = int.from_bytes(hashlib.sha256(address.encode()).digest()[:8], "little")

    @property
    def load(self) -> int:
        return self.own + self.others

    @property
    def takes_work(self) -> bool:
        return self.is_listed and self.vitals.state is ReplicaState.READY

    def update(self, vitals: Vitals, own: int) -> None:
        self.vitals, self.own, self.others = vitals, own, max(vitals.running + vitals.waiting - own, 0)
        if vitals.state is ReplicaState.READY:
            # An encoder has no KV cache.
            room = vitals.total_tokens // _TOKENS_A_SEQUENCE if vitals.total_tokens else vitals.max_seqs
            self.capacity = max(min(vitals.max_seqs, room), 1)

    def score(self, key: int) -> float:
        """A replica has the highest score for a share of all keys that is in proportion to its capacity."""
        mixed = (key ^ self._seed) * 0x9E3779B97F4A7C15 & _BITS
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _BITS
        return self.capacity / -math.log(((mixed >> 12) + 0.5) / (1 << 52))


def load_bound(capacity: int, usage: float) -> float:
    """The load at which a replica is passed over. `usage` is the whole fleet's load as a share of its capacity.

    The margin covers the chance swings of a small load, so that those do not take a chat from its cache. But no prompt
    is sent to queue on a full replica while the fleet has places free.
    """
    share = usage * capacity
    bound = share + max(_MARGIN * share, 2 * math.sqrt(share)) + 1
    return min(bound, capacity) if usage < 1 else bound


def choose_replica(replicas: Sequence[ReplicaView], key: int, remembered: str) -> tuple[ReplicaView, str]:
    """Returns the replica, and which of snapshot.ROUTES led there."""
    usage = sum([each.own + each.others for each in replicas]) / sum([each.capacity for each in replicas])

    def has_room(replica: ReplicaView) -> bool:
        return replica.load < load_bound(replica.capacity, usage)

    last = next((each for each in replicas if each.address == remembered), None) if remembered else None
    if last and has_room(last):
        return last, "remembered"
    ranked = sorted(replicas, key=lambda each: each.score(key), reverse=True)
    # Some replica is at or below the fleet's usage, so one always has room.
    chosen = next(filter(has_room, ranked))
    return chosen, "hashed" if chosen is ranked[0] and not last else "spilled"
