"""What the lifecycle tells the log, /status and crash reports. A note's own fields are those of its log line."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, dataclass_transform

from phalanx.scheduler.group.faults import Cause, Fault

PHASES = ("detect", "abort", "start", "load", "join", "restore", "first_step")
"""Of the pause that a fault causes."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Frozen:
    """Each subclass is a frozen dataclass that takes only keywords."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Note(_Frozen):
    event: ClassVar[str]
    """The value of `lifecycle` in the log, and of `event` in a crash report's timeline."""
    message: str
    level: str = "debug"
    epoch: int = 0

    @property
    def details(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[len(fields(Note)) :]}


class Misfit(Note):
    """The group runs, but not as well as it could."""

    event = "placement"
    level: str = "warning"


class HeadDropped(Misfit):
    message: str = "The group does without the model's prediction head, so only a request's own text gives draft tokens"
    shards: int
    reason: str


class CacheShrunk(Misfit):
    message: str = "A replacement has less memory, so the KV cache is smaller"
    kv_blocks: int
    before: int


class StatesShrunk(Misfit):
    message: str = "A replacement has less memory, so there are fewer recurrent states"
    states: int
    before: int


class FellBack(Note):
    event = "fallback"
    level: str = "warning"
    path: str
    reason: str


class PassedOver(Note):
    """A candidate kernel failed, and the others compete without it."""

    event = "passed_over"
    level: str = "warning"
    path: str
    reason: str


class Loading(Note):
    event = "load"
    message: str = "Loading the model"


class Joining(Note):
    event = "join"
    message: str = "Joining the group"


class Serving(Note):
    """The first group is ready."""

    event = "serve"
    message: str = "Serving"
    level: str = "info"
    device: str
    dtype: str
    after_s: float
    kv_blocks: int
    kv_mirror_blocks: int


class ServingHybrid(Serving):
    """For a model with recurrent layers."""

    states: int
    kv_mirror_states: int
    max_running_requests: int


class Recovered(Note):
    event = "serve"
    message: str = "Recovered"
    level: str = "info"
    after_s: float
    open_requests: int


class Changed(Note):
    """The group of a planned change is ready."""

    event = "serve"
    message: str = "The group has changed"
    level: str = "info"
    after_s: float
    shards: int
    of: int


class Shrinking(Note):
    event = "shrink"
    message: str = "The group goes on with fewer shards"
    level: str = "warning"
    shards: int
    of: int


class Added(Note):
    event = "add"
    message: str = "A shard was added"
    level: str = "info"
    address: str


class Removed(Added):
    event = "remove"
    message: str = "A shard was drained"


class NotDrained(Note):
    event = "not_drained"
    level: str = "warning"


class CacheLost(Note):
    event = "cache_lost"
    level: str = "info"


class StoreChanged(Note):
    """The KV store has failed, works again, or has been recalled."""

    event = "kv_store"


class Resumed(Note):
    """A recovery or a planned change, as its streams saw it."""

    event = "resume"
    level: str = "info"
    streams: int
    pause_s: float
    phases_s: dict[str, float]
    kept_tokens: int
    recomputed_tokens: int
    planned: bool = False


class Promoted(Note):
    event = "promote"
    message: str = "A standby takes over"
    level: str = "info"
    rank: int
    pid: int


class StandbyLost(Note):
    event = "standby_lost"
    level: str = "warning"


class MirrorDamaged(Note):
    event = "mirror_damaged"
    message: str = "Pages of the KV mirror failed their checksums, so their tokens are prefilled again"
    level: str = "warning"
    cause: str = Cause.DAMAGED_MIRROR.value
    rank: int
    pages: int


class Slow(Note):
    event = "slow"
    level: str = "warning"
    cause: str = Cause.SLOW.value
    rank: int
    ratio: float
    """How many times its usual time it takes, against its peers."""


class NoLongerSlow(Note):
    event = "no_longer_slow"
    message: str = "A slow rank has its usual speed again"
    level: str = "info"
    rank: int


class Updated(Note):
    event = "update"
    message: str = "New requests get the new weights"
    level: str = "info"
    weights_id: str
    after_s: float


class UpdateRefused(Note):
    event = "update_refused"
    message: str = "The weights were not updated"
    level: str = "warning"
    reason: str


class NoRoomToStage(Note):
    event = "update_waits"
    message: str = "Two sets of weights do not fit, so new requests wait until the open ones have finished"
    level: str = "info"


class WeightsFreed(Note):
    event = "weights_freed"
    message: str = "No request uses the older weights, so they are freed"
    weights_id: str


class FellAsleep(Note):
    event = "sleep"
    message: str = "Asleep"
    level: str = "info"
    after_s: float


class SleepTrouble(Note):
    """The server could not wake, or a shard has kept its memory."""

    event = "sleep"
    level: str = "warning"


class Woke(Note):
    event = "serve"
    message: str = "Awake"
    level: str = "info"
    after_s: float


class Draining(Note):
    event = "drain"
    message: str = "Stopping"
    level: str = "info"
    open_requests: int


class CutShort(Note):
    event = "cut"
    message: str = "Stopping before every request has finished"
    level: str = "warning"
    open_requests: int


# The five steps of a teardown.


class Fenced(Note):
    event = "fence"
    message: str = "Ending the group"


class Aborting(Note):
    event = "abort"
    message: str = "Telling every rank to leave the group"


class Collected(Note):
    event = "collect"
    message: str = "Collected the ranks that are idle and sound"
    ranks: list[int]


class Killing(Note):
    event = "kill"
    message: str = "Killing the ranks that did not confirm"
    ranks: list[int]


class Gone(Note):
    event = "report"
    message: str = "The group is gone"
    fault: Fault | None
    """None after a normal stop or a planned change."""

    @property
    def details(self) -> dict[str, Any]:
        return {"fault": self.fault.summary} if self.fault else {}
