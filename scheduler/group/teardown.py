"""The end of one epoch: abort, collect, kill, and who was to blame."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.faults import SYMPTOMS, Cause, Fault
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.watchdog import find_laggard

_PAST_WAITING_FOR = (Cause.EXITED, Cause.DISCONNECTED, Cause.FROZEN, Cause.UNREACHABLE, Cause.REFUSED)
_ALWAYS_REPLACED = (Cause.TIMED_OUT, Cause.FROZEN, Cause.DEVICE_ERROR, Cause.WRONG_RESULT)


class Teardown:
    """Every cause takes the same steps. `fault` is None in a normal stop, and in a planned change that goes well."""

    def __init__(
        self,
        config: RecoveryConfig,
        roster: Roster,
        fault: Fault | None,
        old: pb.Epoch,
        new: pb.Epoch,
        repeated: bool,
        timeout_s: float,
        is_change: bool = False,
    ) -> None:
        self.fault = fault
        self.is_change = is_change
        self.done = False
        self.ranks: list[dict[str, Any]] = [
            {
                "rank": rank,
                **member.describe(),
                "phase": member.phase,
                "collectives": member.beat.worker.collectives,
                "finished_step": member.beat.worker.finished_step,
                "versions": dict(member.beat.worker.machine.versions),
            }
            for rank, member in enumerate(roster.members)
        ]
        """For the crash report: each rank's state when the epoch ended, and then what became of the rank."""
        self._config = config
        self._roster = roster
        self._epochs = [old, new]
        self._epoch = new
        self._repeated = repeated
        self._timeout_s = timeout_s
        self._laggard = find_laggard(roster.members)
        self._deadline = 0.0
        self._doomed: list[ShardView] | None = None

    def abort(self, now: float) -> Iterator[Action]:
        """Tells all shards at once, because one rank's abort may wait for another's."""
        self._deadline = now + self._timeout_s
        yield notes.Aborting()
        for shard in self._roster.shards:
            if shard.connected:
                yield Send(shard.index, pb.ControlRequest(epoch=self._epoch, abort=pb.Abort()))

    def advance(self, now: float, hurry: bool) -> Iterator[Action]:
        for described, member in zip(self.ranks, self._roster.members, strict=True):
            described["stacks"] = member.beat.stacks or described.get("stacks")
        if self._doomed is None:
            yield from self._collect(now, hurry)
        if self._doomed is not None:
            dying = [shard for shard in self._doomed if shard.connected and not (shard.beat.exit or shard.has_worker)]
            if hurry or now >= self._deadline or all(shard.lost for shard in dying):
                for shard in dying:
                    yield from self._roster.drop(shard)
                self.done = True

    def _collect(self, now: float, hurry: bool) -> Iterator[Action]:
        members = self._roster.members
        faults = [m.fault(rank, self._epochs, self._config, now) for rank, m in enumerate(members)]
        if self.is_change and not self.fault:
            # A rank that found its slice too large is the reason for this change, and not a new fault.
            news = [fault for fault, m in zip(faults, members, strict=True) if fault and not m.beat.stopping]
            self.fault = next((fault for fault in news if fault.cause not in (Cause.MISCONFIGURED, *SYMPTOMS)), None)
        if self.fault and self.fault.cause in SYMPTOMS:
            self.fault = next((fault for fault in faults if fault and self._explains(fault, self.fault)), self.fault)
        gone = [rank for rank, fault in enumerate(faults) if self._is_gone(members[rank], fault)]
        silent = [rank for rank, member in enumerate(members) if rank not in gone and not self._confirms(member)]
        if silent and now < self._deadline and not hurry:
            return

        if self.is_change and not self.fault and silent and not hurry:
            self.fault = Fault(Cause.STUCK, None, f"it did not leave its group within {self._timeout_s:g} s")
        self._blame(silent)
        doomed = sorted({*gone, *silent, *self._distrusted()})
        confirmed = [rank for rank in range(len(members)) if rank not in gone and rank not in silent]
        yield notes.Collected(ranks=confirmed)
        unasked = not self.fault and not hurry and silent
        yield notes.Killing(level="warning" if unasked else "debug", ranks=doomed)
        for rank, described in enumerate(self.ranks):
            described |= {"confirmed": rank in confirmed, "replaced": rank in doomed}
            if rank in doomed or (self.fault and self.fault.rank == rank):
                members[rank].trouble = cause.detail if (cause := faults[rank] or self.fault) else ""
        self._doomed = [members[rank] for rank in doomed]
        self._deadline = now + self._timeout_s
        for shard in self._doomed:
            shard.written_off, shard.retry_at = shard.beat.worker_id, 0
            yield from self._roster.remove_worker(shard, self._epoch, now)

    def _explains(self, fault: Fault, symptom: Fault) -> bool:
        """A rank that was waiting for the laggard did not cause the stall, even if its own abort then kills it."""
        was_waiting = symptom.cause == Cause.STUCK and self._laggard not in (None, fault.rank)
        return fault.cause not in SYMPTOMS and not was_waiting

    @staticmethod
    def _is_gone(member: ShardView, fault: Fault | None) -> bool:
        return fault is not None and (fault.cause in _PAST_WAITING_FOR or bool(member.beat.exit or member.lost))

    def _confirms(self, member: ShardView) -> bool:
        """A shard whose worker has yet to start was never in the group."""
        if not member.has_worker or member.state == "starting":
            return True
        return member.is_in(pb.PHASE_IDLE, self._epoch) and not member.beat.worker.HasField("failure")

    def _blame(self, silent: list[int]) -> None:
        """One stuck rank stalls the group. Blames the only rank that cannot abort, or else the rank furthest behind."""
        if self.fault and self.fault.cause == Cause.PEER_LOST:
            detail = f"rank {self.fault.rank} lost a peer ({self.fault.detail}), and no rank is known to have failed"
            self.fault = replace(self.fault, rank=None, detail=detail)
        elif self.fault and self.fault.rank is None and self.fault.cause in (Cause.STUCK, Cause.TIMED_OUT):
            self.fault = replace(self.fault, rank=silent[0] if len(silent) == 1 else self._laggard)

    def _distrusted(self) -> list[int]:
        """A rank that confirmed is still replaced if it hangs in a load, computes wrongly or keeps failing."""
        if not (fault := self.fault) or fault.rank is None:
            return []
        return [fault.rank, *fault.other_ranks] if fault.cause in _ALWAYS_REPLACED or self._repeated else []
