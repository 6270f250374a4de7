"""What the dispatcher is told about prompts and replicas, and the actions and notes that it answers with."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.errors import PhalanxError
from phalanx.scheduler.request import Request


class ModelVersion(NamedTuple):
    """What a replica serves. A prompt runs only on replicas of the version that it began with."""

    names: tuple[str, ...]
    weights_id: str
    adapter: str = ""
    """Its digest."""


class ReplicaState(enum.StrEnum):
    DOWN = "down"
    """The gateway has no link to the replica."""
    STARTING = "starting"
    READY = "ready"
    RECOVERING = "recovering"
    DRAINING = "draining"
    SLEEPING = "sleeping"


class Vitals(NamedTuple):
    """A replica's heartbeat."""

    state: ReplicaState
    version: ModelVersion | None = None
    """None until the gateway can serve the replica's model."""
    arithmetic: str = ""
    max_model_len: int = 0
    max_seqs: int = 0
    running: int = 0
    waiting: int = 0
    """Both count the completions of all callers, this gateway included."""
    used_tokens: int = 0
    total_tokens: int = 0
    """Both are of the KV cache."""
    shards: int = 0
    faults: int = 0
    crashes: int = 0
    """Those of the faults that a request could have caused."""
    phalanx_version: str = ""
    older_weights_ids: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    """The digests of all that it can apply."""
    is_catching_up: bool = False

    @property
    def versions(self) -> list[ModelVersion]:
        """All that a prompt can run on there."""
        if not (current := self.version):
            return []
        weights_ids, adapters = (current.weights_id, *self.older_weights_ids), dict.fromkeys(("", *self.adapters))
        return [ModelVersion(current.names, weights_id, adapter) for weights_id in weights_ids for adapter in adapters]


@dataclass(eq=False, slots=True)
class Flight:
    """A prompt and its completions, which are placed and moved together.

    The caller keeps the two counts up to date. The dispatcher reads them when it needs them, so a token is no event.
    """

    request: Request
    """Any one of the completions."""
    version: ModelVersion
    completions: int = 1
    """How many are open."""
    tokens: int = 0
    """How many tokens have come so far, for all the completions together."""

    @property
    def positions(self) -> int:
        """The context that it needs. Pooling adds no token."""
        return self.request.max_len - (self.request.task is not None)


class MoveCause(enum.StrEnum):
    LOST = "lost"
    RECOVERING = "recovering"
    DRAINING = "draining"
    REMOVED = "removed"
    REFUSED = "refused"
    """The replica was full, or gave the prompt up."""


class Assign(NamedTuple):
    """Submit the open completions to a replica, each with its tokens so far."""

    flight: Flight
    address: str


class Withdraw(NamedTuple):
    """Cancel the completions on a replica, and drop whatever it still sends for them."""

    flight: Flight
    address: str


class Hold(NamedTuple):
    """The flight has begun to wait in the gateway."""

    flight: Flight


class Reject(NamedTuple):
    """End the flight with an error. It is on no replica, and the dispatcher has forgotten it."""

    flight: Flight
    error: PhalanxError


class Dismiss(NamedTuple):
    """Close the link to a replica that is no longer listed, and has no flight left."""

    address: str


class Notify(NamedTuple):
    """Have a replica pass a notice on to the other gateways, for their `on_notice`."""

    address: str
    notice: bytes


class ReplicaChanged(NamedTuple):
    address: str
    before: ReplicaState
    state: ReplicaState
    reason: str
    streams: int
    """The completions that this gateway had on it."""


class StreamMoved(NamedTuple):
    """A flight has left a replica."""

    request_id: str
    address: str
    cause: MoveCause
    completions: int
    tokens: int


class StreamResumed(NamedTuple):
    """A flight that was moved has its first new token."""

    request_id: str
    address: str
    pause_s: float
    """Since it left the other replica."""


class RequestBanned(NamedTuple):
    request_id: str
    addresses: tuple[str, ...]
    """The replicas that failed while they had it."""


class WaitExpired(NamedTuple):
    request_id: str
    waited_s: float


FleetNote = ReplicaChanged | StreamMoved | StreamResumed | RequestBanned | WaitExpired
"""For the log and the metrics."""
FleetAction = Assign | Withdraw | Hold | Reject | Dismiss | Notify | FleetNote
