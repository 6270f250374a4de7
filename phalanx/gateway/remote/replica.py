"""What a gateway knows of one replica."""

import asyncio
import itertools
from dataclasses import dataclass, field

from phalanx.errors import UnavailableError
from phalanx.gateway.remote.replica_link import ReplicaLink
from phalanx.gateway.remote.replica_streams import ReplicaStreams
from phalanx.gateway.routing.changes import ChangeSubject, Stock
from phalanx.protos import fleet_pb2 as pb

_CHANGEABLE = (pb.STATE_READY, pb.STATE_RECOVERING, pb.STATE_SLEEPING)


@dataclass(eq=False)
class LinkedReplica:
    address: str
    link: ReplicaLink
    streams: ReplicaStreams
    task: asyncio.Future[None]
    answer_by: float
    """When to log that it has never answered."""
    told: pb.Status = field(default_factory=pb.Status)
    holdings: pb.Holdings = field(default_factory=pb.Holdings)
    """Both are the last that it sent on the present link."""
    status: pb.Status = field(default_factory=pb.Status)
    offers: pb.Holdings = field(default_factory=pb.Holdings)
    """Both are what calls go by. One that is down, starting or catching up keeps the last identity that it had."""
    stamps: dict[ChangeSubject, int] | None = None
    """Of the changes in its record. None if it shows no record, since it lacks this gateway's admin key."""
    under_way: dict[ChangeSubject, int] = field(default_factory=dict)
    """The stamps of the changes that it is making on time."""
    asked: set[ChangeSubject] = field(default_factory=set)
    """What this gateway is changing on it, on time. Another replica may be done before this one has said so."""
    lacking: list[ChangeSubject] = field(default_factory=list)
    """Those whose latest change is not in its record."""
    missed: list[ChangeSubject] = field(default_factory=list)
    """Those of `lacking` in which it differs from the fleet. It takes no new calls while it has any."""
    kept_since: dict[str, float] = field(default_factory=dict)
    """The older weights and adapters that it keeps for this gateway. Those released since have the time infinity."""
    problem: str = ""
    """The last that was logged."""
    describe_after: float = 0
    _questions: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    _answers: dict[int, asyncio.Future[bool]] = field(default_factory=dict)

    @property
    def stock(self) -> Stock | None:
        """None unless it can be changed."""
        told, identity = self.told, self.told.identity
        if told.state not in _CHANGEABLE or not told.HasField("identity"):
            return None
        return Stock(
            (tuple(identity.served_names), identity.text_id),
            identity.first_weights_id,
            identity.weights_id,
            {adapter.name: adapter.digest for adapter in self.holdings.adapters},
            told.state == pb.STATE_SLEEPING,
            self.stamps or {},
            {*self.under_way, *self.asked},
        )

    def on_record(self, record: pb.Record) -> None:
        self.stamps = {ChangeSubject.of(each): each.stamp for each in record.made}
        self.under_way = {ChangeSubject.of(each): each.stamp for each in record.under_way}

    async def refresh(self) -> Stock:
        """Waits for a status that the replica made after this call began."""
        if self.told.state:
            self._answers[question := next(self._questions)] = answer = asyncio.Future[bool]()
            self.link.uploads.ask(question)
            if await answer and (stock := self.stock):
                return stock
        raise UnavailableError("The replica has stopped, or its link has ended.")

    def on_answer(self, question: int) -> None:
        """It answers the earlier questions too."""
        for number in [number for number in self._answers if number <= question]:
            if not (answer := self._answers.pop(number)).done():
                answer.set_result(bool(self.told.state))

    def on_loss(self) -> None:
        self.told, self.holdings, self.status.state = pb.Status(), pb.Holdings(), pb.STATE_UNSPECIFIED
        self.stamps, self.under_way, self.lacking = None, {}, []
        self.missed, self.kept_since, self.describe_after = [], {}, 0
        self.on_answer(max(self._answers, default=0))
