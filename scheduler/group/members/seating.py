"""Works out which shards could form a group, without changing the roster."""

from collections.abc import Callable, Collection

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.members.roster import Roster, Seats
from phalanx.scheduler.group.members.shard_view import ShardView, assign_gpus


def filled(seats: Seats) -> list[ShardView]:
    return [shard for shard in seats if shard]


class Seating:
    """The roster's possibilities at one moment. Make a new Seating for each decision."""

    def __init__(
        self,
        roster: Roster,
        epoch: pb.Epoch,
        misfit: Callable[[int, ShardView], str],
        barred_gpus: Collection[str] | None,
        now: float,
    ) -> None:
        """`misfit` says why a shard cannot have a seat. `barred_gpus` is None if shards need no GPU."""
        self._roster = roster
        self._epoch = epoch
        self._misfit = misfit
        self._barred_gpus = barred_gpus
        self._now = now

    def gpus(self, seats: Seats) -> dict[ShardView, str]:
        members = filled(seats)
        if self._barred_gpus is None:
            return dict.fromkeys(members, "")
        # A standby that loaded ahead still has its weights on its GPU.
        taken = {shard.gpu for shard in self._roster.standbys if shard not in seats}
        busy = {member.gpu for member in self._roster.members}
        return dict(zip(members, assign_gpus(members, {*self._barred_gpus, *taken}, busy), strict=True))

    def problem(self, seats: Seats, seat: int, shard: ShardView) -> str:
        """Why a shard whose worker has started cannot have `seat` beside the other `seats`, or ""."""
        lacks_gpu = self._barred_gpus is not None and not self.gpus([*seats[:seat], shard, *seats[seat + 1 :]])[shard]
        return "it has no GPU that is free and works" if lacks_gpu else self._misfit(seat, shard)

    def hold_left_s(self, shard: ShardView) -> float:
        return self._roster.holds.left_s(shard, shard.well_since, self._now)

    def spares(self, seats: Seats, seat: int) -> list[ShardView]:
        """The standbys that could take the seat, the best first."""
        vacancy = self._roster.vacancies.get(seat)
        found = [
            shard
            for shard in self._roster.standbys
            if shard.is_up and not shard.is_leaving and shard.beat.worker.epoch == self._epoch
            if shard not in seats and not self.problem(seats, seat, shard)
        ]
        return sorted(found, key=lambda shard: (self.hold_left_s(shard), not (vacancy and vacancy.holder is shard)))

    def relief(self, seats: Seats, seat: int) -> ShardView | None:
        """A standby for the seat of a slow shard. That shard's own GPU would be no quicker under another worker."""
        busy = {member.gpu for member in self._roster.members if member.gpu}
        for spare in self.spares(seats, seat):
            if not self.hold_left_s(spare) and self.gpus([*seats[:seat], spare, *seats[seat + 1 :]])[spare] not in busy:
                return spare
        return None

    def without_leavers(self, fewest: int, grows: bool) -> Seats:
        """The best next group. Members that are leaving stay only if the group would be too small without them."""
        present = self._roster.seats
        seats = [None if shard and shard.is_leaving else shard for shard in present]
        # A leaver's place is filled even by a shard that is still under a hold, since that costs no further pause.
        for seat in sorted(range(len(seats)), key=lambda seat: not present[seat]):
            spare = None if seats[seat] else next(iter(self.spares(seats, seat)), None)
            if spare and (present[seat] or (grows and not self.hold_left_s(spare))):
                seats[seat] = spare
        for seat, shard in enumerate(present):
            if len(filled(seats)) < fewest and not seats[seat]:
                seats[seat] = shard
        return seats
