"""Takes an update from its request to its answer, and tells each shard which sets of weights to have.

The ranks stage the new set while they serve. Once all have it, steps may name it, so the epoch goes on.
"""

import itertools
from collections.abc import Hashable, Iterator

from phalanx.errors import ConfigError, PhalanxError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Answer, FailRequests, Send, UseWeights
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.weights.sets import WeightVersion
from phalanx.scheduler.model import Model

_MOST_CRASHES = 3
_STANDBY_WAIT_S = 2
"""The caller may delete the folder once it has its answer, so standbys get this long to pin the files."""

_Wanted = tuple[tuple[WeightVersion, str, bool], ...]
"""Each set that a shard should have, with its id and whether only its files are needed."""


class Updater:
    def __init__(self, config: RecoveryConfig, roster: Roster, formation: Formation) -> None:
        self.is_reloading = False
        """Whether the group that is forming is a planned change for other weights, and nothing has gone wrong."""
        self._config = config
        self._roster = roster
        self._formation = formation
        self._sets = formation.weights
        self._waiting: Model | None = None
        """An update that waits for the older set to be freed."""
        self._began_at: float | None = None
        """None unless an update awaits its answer."""
        self._switched_at = self._moved_at = 0.0
        self._progress: object = None
        self._crashes = 0
        self._numbers = itertools.count(1)
        self._sent: dict[ShardView, tuple[Hashable, int]] = {}
        """For each shard, what its last Stage was for, and that Stage's number."""

    @property
    def state(self) -> str | None:
        """What an update is doing, as /status gives it."""
        if self._sets.incoming:
            return "staging"
        if self._waiting or self._sets.current not in self._sets.loaded:
            return "waiting" if self._began_at is not None else None
        return "loading" if self._sets.is_on_trial else None

    def offered(self, now: float) -> list[WeightVersion]:
        """The sets that a new call may name. Such calls must not hold up an update for ever by naming the older."""
        sets = self._sets
        is_in_the_way = self._waiting or sets.current not in sets.loaded
        is_overdue = is_in_the_way and now - self._switched_at > self._config.recovery_timeout_s
        return [sets.current] if is_overdue else sets.usable

    def begin(self, model: Model, now: float) -> None:
        self._waiting, self._began_at, self._crashes = model, now, 0

    def use_weights(self, lacks_graphs: bool = False) -> UseWeights:
        numbers = {version.id: version.number for version in self._sets.loaded}
        return UseWeights(numbers, lacks_graphs)

    def advance(self, model: Model, epoch: pb.Epoch, is_asleep: bool, now: float) -> Iterator[Action]:
        """While the group serves, or sleeps."""
        sets = self._sets
        if sets.incoming:
            yield from self._judge(epoch, is_asleep, now)
        if freed := sets.drop_older():
            self._formation.canaries.forget(freed.number)
            yield self.use_weights()
            yield notes.WeightsFreed(weights_id=freed.id)
        if self._waiting and not sets.older:
            sets.receive(self._waiting)
            self._waiting = self._progress = None
            yield self.use_weights()
        elif self._waiting and is_asleep:
            problem = (
                "Requests that were paused by the sleep still use older weights; wake the server and let them end."
            )
            yield from self.refuse(ConfigError(problem))
        if sets.has_changed:
            yield from self._tell_shards(model, epoch, is_asleep)
        if self._began_at is not None and not (self._waiting or sets.incoming or sets.is_on_trial):
            unpinned = (each for each in self._roster.standbys if each.is_up and not self._answer(each, epoch, True))
            if now - self._switched_at > _STANDBY_WAIT_S or not any(unpinned):
                yield notes.Updated(weights_id=sets.current.id, after_s=round(now - self._began_at, 2))
                self._began_at = None
                yield Answer(sets.current.id)

    def served(self) -> Iterator[Action]:
        """Before the epoch opens."""
        self.is_reloading = False
        if lost := self._sets.served():
            reason = f"The weights {lost.id}, which this request began on, could not be loaded again."
            yield notes.Misfit(message=f"The weights {lost.id} could not be loaded again, so their requests fail")
            yield FailRequests(reason, weights_id=lost.id)
        yield self.use_weights()

    def is_suspect(self, fault: Fault) -> bool:
        """Whether the new weights may have ended the group. A kill from outside says nothing about them."""
        is_at_work = self._sets.incoming or (self._sets.is_on_trial and self._sets.current in self._sets.loaded)
        return bool(is_at_work and (fault.request_may_cause or fault.cause == Cause.TIMED_OUT))

    def on_fault(self, fault: Fault) -> Iterator[Action]:
        self.is_reloading = False
        self._crashes += self.is_suspect(fault)
        if self.is_suspect(fault) and self._crashes >= _MOST_CRASHES:
            yield from self.refuse(ConfigError(f"The shards failed {self._crashes} times as they loaded it: {fault}"))

    def give_up_waiting(self) -> Iterator[Action]:
        """A recovery has outlasted its timeout."""
        if self._waiting or self._sets.incoming:
            yield from self.refuse(UnavailableError("The shards did not recover from a fault in time."))

    def refuse(self, error: PhalanxError) -> Iterator[Action]:
        """Ends the update, and leaves the server with the weights that it had before."""
        sets = self._sets
        if sets.is_on_trial:
            reason = f"The new weights could not be loaded, and the server has gone back to the old ones. {error}"
            yield FailRequests(reason, weights_id=sets.current.id)
            sets.switch_back()
            self._formation.name_current_weights()
        self._waiting = sets.incoming = self._began_at = None
        yield self.use_weights()
        yield notes.UpdateRefused(reason=str(error))
        yield Answer(type(error)(f"The weights were not updated. {error}"))

    def _judge(self, epoch: pb.Epoch, is_asleep: bool, now: float) -> Iterator[Action]:
        # A sleeping group may have lost a shard. That shard's files are checked when it loads.
        judges = {rank: member for rank, member in enumerate(self._roster.members) if member.connected}
        answers = {
            rank: answer for rank, member in judges.items() if (answer := self._answer(member, epoch, is_asleep))
        }
        progress = epoch.number, len(answers), [member.beat.worker.staging_progress for member in judges.values()]
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
        problem = next((answer.problem for answer in answers.values() if answer.problem), "")
        found = {answer.weights_id for answer in answers.values()}
        if not problem and len(found) > 1:
            holders = "; ".join(f"{answer.weights_id} on rank {rank}" for rank, answer in answers.items())
            problem = f"The shards found different weights: {holders}. Give all the same files."
        if problem:
            yield from self.refuse(ConfigError(problem))
        elif answers and len(answers) == len(judges):
            yield from self._switch(found.pop(), list(answers.values()), is_asleep, now)
        elif now - self._moved_at > (limit_s := self._config.start_timeout_s):
            yield from self.refuse(
                UnavailableError(f"Reading them made no progress for {limit_s:g} s (--start-timeout).")
            )

    def _switch(self, weights_id: str, answers: list[pb.Staged], is_asleep: bool, now: float) -> Iterator[Action]:
        sets, self._switched_at = self._sets, now
        is_loaded = not (is_asleep or any(answer.lacks_room for answer in answers))
        if weights_id == sets.current.id and is_asleep:
            # Waking reads the files, and the earlier ones may have been overwritten.
            self._formation.canaries.forget(sets.current.number)
            sets.take_files()
        elif weights_id == sets.current.id:
            sets.incoming = None
        else:
            sets.switch(weights_id, is_loaded, is_asleep, now)
            self._formation.name_current_weights()
        if sets.is_on_trial:
            yield notes.NoRoomToStage()
        yield self.use_weights(is_loaded and any(answer.lacks_graphs for answer in answers))

    def _wanted(self, shard: ShardView, is_asleep: bool) -> _Wanted:
        sets = self._sets
        if shard not in self._roster.members:
            return tuple((version, version.id, True) for version in sets.all if version.id)
        in_memory = [] if is_asleep else [*sets.loaded, sets.incoming]
        return tuple((version, version.id, version not in in_memory) for version in sets.all)

    def _purpose(self, shard: ShardView, epoch: pb.Epoch, is_asleep: bool) -> Hashable:
        return shard.worker_since, epoch.number, self._wanted(shard, is_asleep)

    def _answer(self, shard: ShardView, epoch: pb.Epoch, is_asleep: bool) -> pb.Staged | None:
        """Its answer about the sets that it should have now."""
        (purpose, number), staged = self._sent.get(shard, (None, 0)), shard.beat.worker.staged
        return staged if purpose == self._purpose(shard, epoch, is_asleep) and staged.number == number else None

    def _tell_shards(self, model: Model, epoch: pb.Epoch, is_asleep: bool) -> Iterator[Action]:
        self._sent = {shard: sent for shard, sent in self._sent.items() if shard in self._roster.shards}
        for shard in self._roster.shards:
            purpose, (before, _) = self._purpose(shard, epoch, is_asleep), self._sent.get(shard, (None, 0))
            if purpose == before or not shard.is_up or shard.beat.worker.epoch != epoch:
                continue
            stage = pb.Stage(number=next(self._numbers))
            for version, _, is_files_only in self._wanted(shard, is_asleep):
                stage.sets.append(self._formation.describe(model, version, is_files_only))
            self._sent[shard] = purpose, stage.number
            yield Send(shard.index, pb.ControlRequest(epoch=epoch, stage=stage))
