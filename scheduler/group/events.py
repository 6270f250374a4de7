"""What the lifecycle is told, and what it asks for. A shard is named by its index, which is never used again."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from phalanx.errors import PhalanxError
from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.device_limits import DeviceLimits
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.notes import Note
from phalanx.scheduler.model import Model


class Work(NamedTuple):
    """What the engine is doing. It comes with every event."""

    open_requests: int
    oldest_step: int | None
    """The number of the oldest step in flight."""
    fruitful_steps: int
    """How many steps of this epoch have delivered a token."""
    has_paused: bool = False
    """Whether `Pause` has taken full effect."""
    is_probing: bool = False
    """Whether it runs nothing but a harmless request of its own."""
    is_in_canary: bool = False
    """Whether a canary is the only step in flight."""
    weights_in_use: Collection[str] = ()
    """The ids that open requests and steps in flight name. It is filled in only while there are two."""


@dataclass(frozen=True)
class Tick:
    """Time has passed. It must come at least once a heartbeat interval."""


@dataclass(frozen=True)
class ModelFound:
    model: Model


@dataclass(frozen=True)
class Heartbeat:
    shard: int
    address: str
    response: pb.ControlResponse


@dataclass(frozen=True)
class Lost:
    """A link has ended, and will say nothing more."""

    shard: int
    cause: Cause
    detail: str
    is_replaced: bool = False
    """Whether another scheduler has taken the shard over."""


@dataclass(frozen=True)
class Stop:
    """SIGTERM or SIGINT."""


@dataclass(frozen=True)
class CannotStart:
    """The model's config or tokenizer cannot be had."""

    detail: str


@dataclass(frozen=True)
class Blamed:
    """The answer to `Blame`."""

    guilty_id: str | None
    is_search: bool
    """Whether the failure is a step in the search for a guilty request."""


@dataclass(frozen=True)
class AddShard:
    """If it is known already, it is no longer drained or held out."""

    address: str


@dataclass(frozen=True)
class DrainShard:
    address: str


@dataclass(frozen=True)
class CanaryRan:
    """Each rank's answer. No later step has counted yet."""

    digests: list[bytes]
    times_s: list[float]
    weights: int = 0
    """The number of the set that it ran on."""


@dataclass(frozen=True)
class UpdateWeights:
    model: Model
    """The served model, with the new files."""


SleepMode = Literal["wait", "keep", "abort"]
"""What becomes of open requests: they finish first, pause until the server wakes, or end with an error."""

WAKE_TAGS = frozenset({"weights", "kv_cache"})


@dataclass(frozen=True)
class FallAsleep:
    level: int = 1
    mode: SleepMode = "wait"


@dataclass(frozen=True)
class WakeUp:
    """Only for a server that is asleep."""


Order = UpdateWeights | FallAsleep | WakeUp
"""Each gets one `Answer`, unless the server exits first. No other may be given before that."""
Event = Tick | ModelFound | Heartbeat | Lost | Stop | CannotStart | Blamed | AddShard | DrainShard | CanaryRan | Order


class MirrorPlan(NamedTuple):
    pages: int = 0
    """0 if the group has no KV mirror."""
    block_bytes: int = 0
    """On an average rank."""
    kept_epoch: int = 0
    """The epoch whose KV cache the group carries on, or 0 if it starts with an empty one."""
    state_pages: int = 0
    state_bytes: int = 0
    """On an average rank. Both are 0 for a model with no recurrent layers."""


@dataclass(frozen=True)
class OpenEpoch:
    """Lets the engine send steps to a new group."""

    epoch: pb.Epoch
    num_blocks: int
    limits: DeviceLimits
    lacks_graphs: bool
    rope_switch: RopeSwitch | None
    mirror: MirrorPlan
    ranks: int
    num_states: int
    store_identity: bytes = b""


@dataclass(frozen=True)
class UseWeights:
    """The server's sets of weights have changed. The engine and the driver both act on it."""

    numbers: Mapping[str, int]
    """The sets that steps may name, by id. The newest comes first."""
    lacks_graphs: bool = False


@dataclass(frozen=True)
class Recall:
    """A rank may have computed wrongly, so what this replica has written to the KV store must not be used."""


@dataclass(frozen=True)
class RunCanary:
    """Has the engine make its next step a canary. `CanaryRan` is the answer."""


@dataclass(frozen=True)
class Pause:
    """Has the engine finish its steps in flight, and bring the mirror up to date."""


@dataclass(frozen=True)
class Fence:
    """Has the engine drop its steps in flight, and send no more."""


@dataclass(frozen=True)
class Blame:
    """Holds a fault against the requests in the steps that the fence dropped."""

    cause: str


@dataclass(frozen=True)
class Refuse:
    """Gives every new request this error. With no reason, they are taken."""

    reason: str


@dataclass(frozen=True)
class FailRequests:
    reason: str
    arrived_before: float = math.inf
    weights_id: str = ""
    """If it is given, only the requests on these weights fail."""


@dataclass(frozen=True)
class Connect:
    """Opens a link, and starts the shard if it is ours. A remote one is tried until it answers."""

    shard: int
    epoch: pb.Epoch
    address: str


@dataclass(frozen=True)
class Disconnect:
    """Drops a link, and kills the shard if it is ours. No event of that link follows."""

    shard: int


@dataclass(frozen=True)
class Send:
    shard: int
    request: pb.ControlRequest


@dataclass(frozen=True)
class SetReady:
    ready: bool


@dataclass(frozen=True)
class Report:
    """Asks for the error line and the crash report of a teardown."""

    fault: Fault
    outcome: str
    details: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """Ends an `Order`."""

    result: str | PhalanxError
    """After an update, the id of the weights."""


@dataclass(frozen=True)
class Exit:
    code: int


EngineAction = OpenEpoch | Recall | RunCanary | Pause | Fence | Blame | Refuse | FailRequests
IoAction = Connect | Disconnect | Send | SetReady | Note | Report | UseWeights | Answer | Exit
Action = EngineAction | IoAction
