"""The ways in which a group ends."""

import enum
from dataclasses import dataclass
from typing import Any


class Cause(enum.StrEnum):
    EXITED = "exited"
    """The worker process ended."""
    DISCONNECTED = "disconnected"
    """The shard's streams broke."""
    FROZEN = "frozen"
    """The shard's service answers, and its worker shows no life."""
    UNREACHABLE = "unreachable"
    """Heartbeats stopped: the network is cut, or the whole shard is frozen."""
    PARTITIONED = "partitioned"
    """Two shards that the scheduler hears cannot reach each other."""
    STUCK = "stuck"
    TIMED_OUT = "timed_out"
    """Starting, loading or joining made no progress."""
    EXCEPTION = "exception"
    DEVICE_ERROR = "device_error"
    PEER_LOST = "peer_lost"
    REFUSED = "refused"
    """The shard has another scheduler, or another version."""
    MISCONFIGURED = "misconfigured"
    """The flags or the model do not fit the shards."""
    DAMAGED_WEIGHTS = "damaged_weights"
    DAMAGED_CACHE = "damaged_cache"
    DAMAGED_MIRROR = "damaged_mirror"
    """Each of these three no longer matches its checksums. A damaged page of the mirror ends no group."""
    WRONG_RESULT = "wrong_result"
    """A rank's canary differs from the first one."""
    SLOW = "slow"
    """A rank has become several times slower than its peers. That ends a group only by a planned change."""


SYMPTOMS = frozenset({Cause.PEER_LOST, Cause.PARTITIONED, Cause.STUCK})
"""What one rank's fault looks like from the others. A fault found in the teardown that explains it takes the blame."""

LASTING = frozenset({Cause.TIMED_OUT, Cause.EXCEPTION, Cause.DEVICE_ERROR, Cause.REFUSED, Cause.MISCONFIGURED})
"""What a second try would not cure, if the group has never served."""

CORRUPTING = frozenset({Cause.DAMAGED_WEIGHTS, Cause.DAMAGED_CACHE, Cause.WRONG_RESULT})
"""What may have given wrong results before it was found, and so spoiled the KV cache of every rank."""

_REQUEST_MAY_CAUSE = frozenset({Cause.EXITED, Cause.FROZEN, Cause.STUCK, Cause.EXCEPTION, Cause.DEVICE_ERROR})


@dataclass(frozen=True)
class Fault:
    cause: Cause
    rank: int | None
    """None when no one rank is known to be at fault."""
    detail: str
    traceback: str = ""
    signalled: bool = False
    """Whether another process killed or stopped the worker, which says nothing about what it was running."""
    other_ranks: tuple[int, ...] = ()
    """The ranks besides `rank` whose results were wrong in the same canary."""

    @property
    def request_may_cause(self) -> bool:
        return self.cause in _REQUEST_MAY_CAUSE and not self.signalled

    @property
    def summary(self) -> dict[str, Any]:
        return {"cause": self.cause, "rank": self.rank, "detail": self.detail}

    def __str__(self) -> str:
        return self.detail if self.rank is None else f"rank {self.rank}: {self.detail}"
