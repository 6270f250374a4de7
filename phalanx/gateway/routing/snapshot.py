"""The fleet at one moment, as one gateway sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from phalanx.gateway.routing.events import ReplicaState, Vitals

ROUTES = ("hashed", "remembered", "spilled")
"""Why a prompt went where it did: its prefix's hash, an earlier prompt's replica, or the load of the first choice."""


@dataclass(frozen=True)
class ReplicaSnapshot:
    address: str
    state: ReplicaState
    state_age_s: float
    reason: str
    """Why it is down; otherwise empty."""
    is_listed: bool
    """False for a replica that discovery has dropped, and that still has streams."""
    vitals: Vitals
    """Its last heartbeat. A replica that is down keeps its version there, and has no load."""
    streams: int
    """This gateway's completions on it."""
    capacity: int
    """How many completions it is taken to run at once, which is its weight in routing."""


@dataclass(frozen=True)
class FleetSnapshot:
    replicas: Sequence[ReplicaSnapshot]
    waiting: int
    """The completions that are on no replica."""
    suspects: int
    """The open prompts that may be what crashes replicas."""
    routes: Mapping[str, int]
    """How many prompts have been placed for each reason in ROUTES."""

    @property
    def ready(self) -> bool:
        return any(replica.state is ReplicaState.READY and replica.is_listed for replica in self.replicas)
