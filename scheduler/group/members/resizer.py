"""Decides who is in the next group: it promotes standbys, shrinks, grows back, and lets shards leave."""

import itertools
from collections.abc import Iterator, Mapping

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Lost, Send
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.members.roster import Roster, Seats
from phalanx.scheduler.group.members.seating import Seating, filled
from phalanx.scheduler.group.members.shard_view import Missing, ShardView, assign_gpus
from phalanx.scheduler.group.watchdog import Watchdog
from phalanx.scheduler.model import Model

_STARTING_WAIT_S = 10
"""How long a shard that wants to leave waits for a standby that is starting."""
_GPU_SEARCH_S = 60
"""A worker sees only the GPUs that existed when it started, so a standby with no GPU is restarted this often."""
_SLOW_BACKOFF_S = 60
"""A seat whose slow shard was replaced is not given away again for this long, doubled each time."""
_SLOW_FORGOTTEN_S = 86_400


class Change:
    """A planned change of members, while its newcomers load and the old group still serves."""

    def __init__(
        self, config: RecoveryConfig, roster: Roster, formation: Formation, seats: Seats, gpus: Mapping[ShardView, str]
    ) -> None:
        self.seats = seats
        self.gpus = {shard: gpu for shard, gpu in gpus.items() if shard not in roster.members}
        """The GPU of each newcomer."""
        self.is_prepared = False
        self.refusal = ""
        """Why the change cannot be made, if a shard that it needs could no longer load the weights."""
        self._config = config
        self._roster = roster
        self._formation = formation
        self._watchdog = Watchdog(config)
        self._loading: list[ShardView] = []
        self._verifying: list[ShardView] = []
        self._number = 0
        self._weights_id = ""
        self._began_at = 0.0

    def begin(self, model: Model, epoch: pb.Epoch, number: int, now: float) -> Iterator[Action]:
        members, busy = filled(self.seats), {member.gpu for member in self._roster.members if member.gpu}
        try:
            loads = self._formation.plan(model, members, self.gpus)
        except ConfigError as error:
            for shard in self.gpus:
                yield from self._roster.reject(shard, Fault(Cause.MISCONFIGURED, None, str(error)), epoch, now)
            return
        self._number, self._began_at, self._weights_id = number, now, loads[0].identity.weights_id
        for shard, load in zip(members, loads, strict=True):
            # A newcomer that takes over a leaver's GPU must wait for its memory.
            if shard in self.gpus and load.slice.gpu not in busy:
                shard.gpu, shard.slice, load.ahead = load.slice.gpu, load.slice, number
                self._loading.append(shard)
                yield Send(shard.index, pb.ControlRequest(epoch=epoch, load=load))
        if model.pin_key or self._formation.weights.has_changed:
            # Some shards load only after the old group has dropped its slices, too late to undo. So they verify now.
            present = self._roster.members if len(self._roster.members) == len(members) else []
            kept = [new for old, new in zip(present, members, strict=False) if old is new]
            self._verifying = [shard for shard in members if shard not in (*kept, *self._loading)]
            yield from self._formation.verify(model, self._verifying, epoch, number)

    def advance(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Checks the newcomers' progress. Rejecting a newcomer at this stage does not pause the serving group."""
        late = [shard for shard in self._loading if shard.beat.worker.prepared != self._number]
        faults = {}
        if late and (stall := self._watchdog.find_late_rank(epoch, pb.PHASE_LOADED, late, now)):
            faults[late[0]] = Fault(stall.cause, None, stall.detail)
        ours = self._weights_id
        for shard in self._loading:
            if shard not in late and (found := shard.beat.worker.weights_id) not in ("", ours):
                detail = f"{shard.address} has the weights {found}, and the group has {ours}; give it the same files"
                faults[shard] = Fault(Cause.MISCONFIGURED, None, detail)
        for shard, fault in faults.items():
            yield from self._roster.reject(shard, fault, epoch, now)
        for shard in self._verifying:
            if (status := shard.beat.worker).verified != self._number:
                late.append(shard)
                if now - self._began_at > self._config.start_timeout_s:
                    self.refusal = f"{shard.address} did not verify its weights within --start-timeout"
            elif status.files_problem:
                self.refusal = f"{shard.address} could not load its new slice. {status.files_problem}"
        self.is_prepared = bool(self._number) and not (late or faults or self.refusal)
        for shard in self._loading if self.is_prepared else ():
            self._formation.trust_weights(shard)


class Resizer:
    """A change is on trial until its group has served. If the change fails first, the previous group comes back."""

    def __init__(self, config: RecoveryConfig, roster: Roster, formation: Formation, may_use_gpus: bool) -> None:
        self.is_planned = False
        """Whether the group that is being formed comes from a planned change, and nothing has gone wrong since."""
        self.may_load = False
        """False while the group is about to shrink."""
        self._config = config
        self._roster = roster
        self._formation = formation
        self._may_use_gpus = may_use_gpus
        self._min_shards = config.min_shards or len(roster.seats)
        self._proven: Seats = [*roster.seats]
        """The seats of the last group that served."""
        self._has_served = False
        self._next: Seats | None = None
        """The seats of the group that will follow the teardown in progress."""
        self._change: Change | None = None
        self._numbers = itertools.count(1)
        self._too_few = 0
        self._unheard_until = 0.0
        self._broken_gpus: set[str] = set()
        self._absent_since: dict[ShardView, float] = {}
        self._leaving_since: float | None = None
        self._slow_seats: dict[int, tuple[float, float]] = {}
        """For each seat whose shard was replaced for being slow, the length of its back-off and when that began."""

    @property
    def fewest(self) -> int:
        placement = self._formation.placement
        if placement and len(set(placement.arithmetic)) > 1:
            return len(placement.arithmetic)
        return max(self._min_shards, self._too_few + 1)

    @property
    def is_prepared(self) -> bool:
        return bool(self._change and self._change.is_prepared)

    # While no group is forming

    def gather(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        roster = self._roster
        for member in roster.members:
            # A planned change is finished first, and the next change lets the stopping member go.
            if member.beat.stopping and not self.is_planned:
                yield from roster.dismiss(member, now)
        if self.is_planned and not all(member.is_up for member in roster.members):
            yield from self.undo("a shard went away in the middle of it", now)
            yield from self.reseat(epoch, now)
        if not any(shard.connected for shard in roster.shards):
            self._unheard_until = now
        if not self._formation.placement:
            roster.restore_seats()
        seating = self._seating(epoch, now, trusts_holds=False)
        # At first the shards keep the order they were given in, unless one does not answer. That wait counts from the
        # first answer, because a takeover from another scheduler delays all shards alike.
        if self._has_served or now - self._unheard_until > self._config.heartbeat_timeout_s:
            yield from self._promote(seating, now)
        absent = [shard for seat, shard in enumerate(roster.seats) if shard and self._is_absent(seating, seat, shard)]
        self._absent_since = {shard: self._absent_since.get(shard, now) for shard in absent}
        left_s = self._shrink_left_s(now)
        self.may_load = not left_s
        if left_s == 0:
            for shard in absent:
                problem = shard.is_up and seating.problem(roster.seats, roster.seats.index(shard), shard)
                shard.trouble = shard.trouble or problem or "it did not start in time"
                roster.holds.strike(shard, now)
            roster.reseat([None if shard in absent else shard for shard in roster.seats])
            self._absent_since = {}
            yield notes.Shrinking(shards=len(roster.members), of=len(roster.seats))
        for member, gpu in seating.gpus(roster.seats).items() if self._formation.placement else ():
            member.gpu = gpu or member.gpu

    def _promote(self, seating: Seating, now: float) -> Iterator[Action]:
        roster = self._roster
        for seat, member in enumerate(roster.seats):
            if not member or not (self._is_absent(seating, seat, member) if self._has_served else not member.connected):
                continue
            if standby := next(iter(seating.spares(roster.seats, seat)), None):
                standby.gpu = standby.gpu or member.gpu
                roster.reseat([standby if shard is member else shard for shard in roster.seats])
                roster.holds.strike(member, now)
                yield notes.Promoted(rank=roster.members.index(standby), pid=standby.beat.pid)

    def _is_absent(self, seating: Seating, seat: int, member: ShardView) -> bool:
        return not member.is_up or bool(seating.problem(self._roster.seats, seat, member))

    def _shrink_left_s(self, now: float) -> float | None:
        """The time until the group shrinks, or None if it need not shrink or cannot."""
        config, absent = self._config, self._absent_since
        if not absent or len(self._roster.members) - len(absent) < self.fewest:
            return None
        # In a first start, a shard may be slow only because its machine is.
        waits_s = [config.shrink_after_s if self._has_served or s.is_up else config.start_timeout_s / 2 for s in absent]
        return max(0, *(since + wait_s - now for since, wait_s in zip(absent.values(), waits_s, strict=True)))

    # While a group serves

    def served(self) -> None:
        self._proven, self._has_served, self.is_planned = [*self._roster.seats], True, False
        self._broken_gpus -= {member.gpu for member in self._roster.members}
        self._absent_since = {}
        for member in self._roster.members:
            member.trouble = "" if not member.is_drained else member.trouble
        if not self._roster.vacancies:
            self._too_few = 0

    def prepare(self, model: Model, epoch: pb.Epoch, grows: bool, now: float) -> Iterator[Action]:
        """Works towards the best group that can be had, until `is_prepared`."""
        roster, change = self._roster, self._change
        yield from self._pin_on_standbys(model, epoch)
        leavers = [member for member in roster.members if member.is_leaving]
        if not leavers:
            self._leaving_since = None
        elif self._leaving_since is None:
            self._leaving_since = now
        slow = [seat for seat, shard in enumerate(roster.seats) if shard and shard.is_slow]
        if not (leavers or roster.vacancies or change or slow):
            return
        for shard, gpu in change.gpus.items() if change else ():
            if not shard.is_up and gpu in self._broken_gpus:
                roster.holds.strike(gpu, now)
        seating = self._seating(epoch, now, trusts_holds=True)
        seats = seating.without_leavers(self.fewest, grows)
        for seat in slow if grows and self._config.replace_slow_ranks else ():
            backoff_s, began_at = self._slow_seats.get(seat, (0, 0))
            if now >= began_at + backoff_s and seats[seat] is roster.seats[seat]:
                seats[seat] = seating.relief(seats, seat) or seats[seat]
        if change and change.seats == seats:
            yield from change.advance(epoch, now)
            if change.refusal:
                yield from self._call_off(change, now)
            return
        self._change = None
        if self._awaits_standby(seats, now):
            return
        if seats != roster.seats:
            self._change = Change(self._config, roster, self._formation, seats, seating.gpus(seats))
            yield from self._change.begin(model, epoch, next(self._numbers), now)
            yield from self._change.advance(epoch, now)
            return
        yield from self.refuse_leavers("no standby can take its rank, and --min-shards allows no smaller group")
        if self._formation.placement and self._formation.placement.device == "cuda":
            for shard in roster.standbys:
                is_stale = shard.is_up and now - shard.worker_since > _GPU_SEARCH_S
                if is_stale and not assign_gpus([*roster.members, shard])[-1]:
                    yield from roster.write_off(shard, epoch, now)

    def _pin_on_standbys(self, model: Model, epoch: pb.Epoch) -> Iterator[Action]:
        for shard in self._roster.standbys if model.pin_key else ():
            if shard.is_in(pb.PHASE_IDLE, epoch) and shard.pinned_at != shard.worker_since:
                shard.pinned_at = shard.worker_since
                yield from self._formation.verify(model, [shard], epoch)

    def _call_off(self, change: Change, now: float) -> Iterator[Action]:
        """Drops a change that cannot be made. The old group has not paused, and goes on serving."""
        self._change = None
        if change.gpus:
            yield notes.Misfit(message=f"The group stays as it is: {change.refusal}")
        for shard in change.gpus:
            shard.trouble = change.refusal
            self._roster.holds.strike(shard, now)
        yield from self.refuse_leavers(change.refusal)

    def _awaits_standby(self, seats: Seats, now: float) -> bool:
        """A leaver waits for a standby that is starting, because one pause is better than two, or than a fault."""
        if self._leaving_since is None or now - self._leaving_since > _STARTING_WAIT_S:
            return False
        pairs = zip(self._roster.seats, seats, strict=True)
        is_unfilled = any(old and old.is_leaving and new in (None, old) for old, new in pairs)
        return is_unfilled and self._has_starting_standby()

    def _has_starting_standby(self) -> bool:
        return any(shard.connected and not (shard.is_up or shard.is_leaving) for shard in self._roster.standbys)

    def refuse_leavers(self, why: str) -> Iterator[Action]:
        """Cancels the members' drains. A member that was told to stop goes anyway, which counts as a fault."""
        for member in self._roster.members:
            if member.beat.stopping:
                member.lost = member.lost or Lost(member.index, Cause.DISCONNECTED, f"it was told to stop, and {why}")
            elif member.is_drained:
                yield from self._cancel_drain(member, why)

    def retire(self) -> Iterator[Action]:
        """Forgets the drained shards that no change can need again."""
        for shard in self._roster.standbys:
            if shard.is_drained and shard not in self._proven:
                yield from self._roster.remove(shard)
                yield notes.Removed(address=shard.address)

    def why_not_drain(self, shard: ShardView, epoch: pb.Epoch, now: float) -> str:
        roster, seating = self._roster, self._seating(epoch, now, trusts_holds=True)
        if shard not in roster.members or sum(not (m.is_leaving or m is shard) for m in roster.members) >= self.fewest:
            return ""
        if seating.spares(roster.seats, roster.seats.index(shard)) or self._has_starting_standby():
            return ""
        return f"No standby can take its rank, and the group needs {self.fewest}; add a shard first."

    # When a group ends

    def commit(self, now: float) -> None:
        """Makes the prepared change the next group, just before the present group is torn down."""
        assert self._change
        self._next, self.is_planned = self._change.seats, True
        for shard, gpu in self._change.gpus.items():
            shard.gpu = gpu
            self._broken_gpus.discard(gpu)
        for seat, old in enumerate(self._roster.seats):
            if old and old.is_slow and old not in self._next:
                backoff_s, began_at = self._slow_seats.get(seat, (0, 0))
                is_forgotten = now > began_at + backoff_s + _SLOW_FORGOTTEN_S
                self._slow_seats[seat] = max(0 if is_forgotten else 2 * backoff_s, _SLOW_BACKOFF_S), now
                self._roster.holds.strike(old, now)

    def is_too_small(self, fault: Fault) -> bool:
        """Whether a group that failed to form did so only because it has fewer shards than the last."""
        return fault.cause == Cause.MISCONFIGURED and len(self._roster.members) < len(filled(self._proven))

    def give_up(self, fault: Fault, now: float) -> Iterator[Action]:
        """Gives up on a group that is too small, or on a planned change that turns out not to fit."""
        if self.is_too_small(fault):
            self._too_few = size = len(self._roster.members)
            yield notes.Misfit(message=f"The model does not fit a group of {size}, so it needs more shards: {fault}")
        yield from self.undo(str(fault), now)

    def undo(self, why: str, now: float) -> Iterator[Action]:
        for shard in {*self._roster.members, *filled(self._next or [])}.difference(self._proven):
            shard.trouble = why
            self._roster.holds.strike(shard, now)
        for shard in filled(self._proven):
            if shard.is_drained:
                yield from self._cancel_drain(shard, why)
        self._next, self.is_planned = self._proven, False

    def blames_gpu(self, fault: Fault) -> bool:
        """Whether to blame the GPU for a fault during forming or a probe. No request ran, so the fault will recur."""
        causes = (Cause.DEVICE_ERROR, *[Cause.TIMED_OUT, Cause.EXCEPTION, Cause.STUCK] * self._has_served)
        can_shrink = self._min_shards < len(self._roster.seats)
        on_gpu = fault.rank is not None and self._roster.members[fault.rank].gpu
        return bool(can_shrink and on_gpu and fault.cause in causes)

    def bar_gpu(self, rank: int, now: float) -> None:
        self._broken_gpus.add(gpu := self._roster.members[rank].gpu)
        self._roster.holds.strike(gpu, now)

    def reseat(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Gives the next group its seats, once the old group is gone."""
        seats, self._next, self._change = self._next, None, None
        for shard in self._roster.reseat(seats) if seats else ():
            # The new group may need the memory that this shard's worker holds.
            if shard.is_up and not shard.beat.stopping:
                yield from self._roster.write_off(shard, epoch, now)

    def missing(self, epoch: pb.Epoch, waiting: tuple[float, str], now: float) -> list[Missing]:
        """`waiting` is what comes next for a group that cannot form, and in how many seconds."""
        roster, seating, found = self._roster, self._seating(epoch, now, trusts_holds=True), []
        for seat, member in enumerate(roster.seats):
            outlook: tuple[float | None, str] = waiting
            if not member:
                shard, address, reason = roster.vacancies[seat]
                outlook = None, f"the group goes on with {len(roster.members)} of {len(roster.seats)} shards"
                if spares := seating.spares(roster.seats, seat):
                    outlook = seating.hold_left_s(spares[0]), "the group grows back"
            elif member in self._absent_since and self._has_served:
                shard, address, reason = member, member.address, member.trouble or f"it is {member.state}"
                if (left_s := self._shrink_left_s(now)) is not None:
                    outlook = left_s, "the group goes on without it"
            else:
                continue
            problem = seating.problem(roster.seats, seat, shard) if shard.is_up and shard not in roster.members else ""
            left_s = outlook[0] and round(outlook[0], 1)
            advice = shard.advise(shard in roster.shards, problem)
            found.append(Missing(seat, address, reason.rstrip("."), left_s, outlook[1], advice))
        return found

    def problem(self, shard: ShardView) -> str:
        """Why the shard has no rank, or has kept a rank that it was asked to give up."""
        if shard in self._roster.members or not shard.is_up:
            return shard.trouble
        misfits = [self._formation.misfit(seat, shard) for seat in range(len(self._roster.seats))]
        return misfits[0] if all(misfits) else ""

    def _cancel_drain(self, shard: ShardView, why: str) -> Iterator[Action]:
        shard.is_drained, shard.trouble = False, why
        yield notes.NotDrained(message=f"{shard.address} stays in the group: {why}")

    def _seating(self, epoch: pb.Epoch, now: float, trusts_holds: bool) -> Seating:
        """A broken GPU is tried again only by a newcomer that loads ahead, where a failure pauses nothing."""
        roster, placement = self._roster, self._formation.placement
        if placement:
            on_gpu = placement.device == "cuda"
        else:
            enough = self.fewest <= sum(map(bool, assign_gpus(roster.members)))
            on_gpu = self._may_use_gpus and self.fewest < len(roster.seats) and enough
        barred = {gpu for gpu in self._broken_gpus if not trusts_holds or roster.holds.left_s(gpu, 0, now)}
        # A GPU that computes wrongly loads as well as any, so no newcomer can show that it works again.
        barred |= self._formation.canaries.barred_devices
        return Seating(roster, epoch, self._formation.misfit, barred if on_gpu else None, now)
