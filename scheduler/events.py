"""What the lifecycle is told, and what it asks for. A shard is named by its index among the configured ones."""

from dataclasses import dataclass, field
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.faults import Cause, Fault
from phalanx.scheduler.model import Model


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


@dataclass(frozen=True)
class Stop:
    """SIGTERM or SIGINT."""


@dataclass(frozen=True)
class CannotStart:
    """The model's config or tokenizer cannot be had."""

    detail: str


Event = Tick | ModelFound | Heartbeat | Lost | Stop | CannotStart


@dataclass(frozen=True)
class Connect:
    """Opens a link, and starts the shard if it is ours. A remote one is tried until it answers."""

    shard: int
    epoch: pb.Epoch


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
class Note:
    """A line for the timeline and the log."""

    event: str
    message: str
    level: str = "info"
    fields: dict[str, Any] = field(default_factory=dict)
    epoch: int = 0


@dataclass(frozen=True)
class Report:
    """Asks for the error line and the crash report of a teardown."""

    fault: Fault
    outcome: str
    details: dict[str, Any]


@dataclass(frozen=True)
class Exit:
    code: int


Action = Connect | Disconnect | Send | SetReady | Note | Report | Exit
