"""A model with recurrent layers under the seeded schedules, and a planted bug for each hazard of its states."""

from collections import Counter

import pytest

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.sequence_states import SequenceStates, _Use
from phalanx.scheduler.engine.cache.state_mirror import MirroredStatePool
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.group import notes
from tests.simulation.checks import check
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.resize_schedules import ResizeSchedule
from tests.simulation.schedules import Schedule
from tests.simulation.states import shorten_intervals

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    shorten_intervals(monkeypatch.setattr)


def _play(kind, seeds):
    seen = Counter()
    for seed in seeds:
        schedule = kind(seed).with_states()
        world = schedule.world
        try:
            check(schedule.play())
        except Exception as error:
            error.add_note(f"In schedule {seed}, after {world.cluster.injuries}")
            raise
        seen += world.cluster.seen + Counter(preemptions=world.engine.batcher.preemptions)
        seen.update({"guesses": world.engine.speculator.acceptance.guessed, "late masks": world.late_masks})
        seen.update({"probe steps": world.probe_steps, "shrinks": len(world.times("shrink"))})
        for note in world.noted(notes.Resumed):
            seen[f"{'changes' if note.planned else 'recoveries'} that kept tokens"] += bool(note.kept_tokens)
    return seen


# At most half of what the seeds give.
@pytest.mark.parametrize(
    ("kind", "seeds", "at_least"),
    [
        (Schedule, 110, {"probe steps": 150, "late masks": 30, "restored states": 15}),
        (MirrorSchedule, 100, {"restored states": 200, "guesses": 100, "steps not copied": 80, "preemptions": 15}),
        (ResizeSchedule, 45, {"changes that kept tokens": 35, "shrinks": 10}),
    ],
)
def test_no_step_reads_a_state_that_is_stale_or_garbage(kind, seeds, at_least):
    seen = _play(kind, range(seeds))
    assert {name: seen[name] for name, least in at_least.items() if seen[name] < least} == {}


def _keep_the_state_of_the_last_guess(patch):
    settle = SequenceStates.settle

    def planted(self, position, guessed_from=None):
        if guessed_from:
            last = max(self._at)
            self._at[position], self._at[last] = self._at[last], self._at[position]
        return settle(self, position, guessed_from)

    patch(SequenceStates, "settle", planted)


def _save_the_state_of_a_rejected_guess(patch):
    settle = SequenceStates.settle

    def planted(self, position, guessed_from=None):
        for passed in (passed for passed in list(self._at) if passed > position and passed % BLOCK_SIZE == 0):
            if guessed_from:
                self._at[passed] = self._save(self._at[passed], passed, _Use.MARK)
        return settle(self, position, guessed_from)

    patch(SequenceStates, "settle", planted)


def _advance_in_place_before_a_mask(patch):
    def planted(self, sequence):
        Sequence.take_back(sequence)
        if sequence.cache:
            held = sequence.cache.states._at
            held[sequence.scheduled] = held.pop(max(held))

    patch(Batcher, "take_back", planted)


def _trust_the_saves_in_flight(patch):
    rewind = MirroredStatePool.rewind

    def planted(self, epoch):
        while self._unconfirmed:
            _, saved, saved.page = self._unconfirmed.pop()
        rewind(self, epoch)

    patch(MirroredStatePool, "rewind", planted)


def _changing_results(change):
    def plant(patch):
        confirm = MirroredStatePool.confirm

        def planted(pool, number, results):
            for result in results:
                change(result)
            confirm(pool, number, results)

        patch(MirroredStatePool, "confirm", planted)

    return plant


def _trust_the_states_on_the_ranks(patch):
    rewind = MirroredStatePool.rewind

    def planted(self, epoch):
        resident, self._resident = self._resident, {}
        rewind(self, epoch)
        self._resident = resident

    patch(MirroredStatePool, "rewind", planted)
    patch(MirroredStatePool, "resize", lambda *_: None)


_STALE = "state (that )?is stale or garbage"
PLANTS = {
    "a guess is rejected": (MirrorSchedule, _keep_the_state_of_the_last_guess, _STALE),
    "a rejected guess ends a block": (MirrorSchedule, _save_the_state_of_a_rejected_guess, _STALE),
    "a mask is late": (MirrorSchedule, _advance_in_place_before_a_mask, _STALE),
    "a save is not confirmed": (MirrorSchedule, _trust_the_saves_in_flight, _STALE),
    "a copy lags its step": (MirrorSchedule, _changing_results(lambda r: setattr(r, "mirrored_step", r.step)), _STALE),
    "a step was not copied": (MirrorSchedule, _changing_results(lambda r: r.ClearField("unmirrored_steps")), _STALE),
    "a frozen worker wakes": (MirrorSchedule, _changing_results(lambda r: r.ClearField("stragglers")), _STALE),
    "a rank has lost its states": (MirrorSchedule, _trust_the_states_on_the_ranks, _STALE),
    "the group shrinks": (
        ResizeSchedule,
        lambda patch: patch(MirroredStatePool, "resize", lambda *_: None),
        "past the cache",
    ),
    "a change is planned": (
        ResizeSchedule,
        lambda patch: patch(Batcher, "save_states", lambda _: None),
        "computed twice",
    ),
}


@pytest.mark.parametrize("hazard", PLANTS)
def test_the_simulation_catches_a_bug_where(hazard, monkeypatch):
    kind, plant, symptom = PLANTS[hazard]
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        # The rarest hazard first shows at seed 107.
        _play(kind, range(100, 600))
