"""Resizing under seeded schedules, and planted bugs that they must catch."""

from collections import Counter

import pytest

from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache import mirror
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.members.resizer import Resizer
from tests.simulation.checks import check
from tests.simulation.resize_schedules import ResizeSchedule
from tests.simulation.shares import some_or_all, too_rare

pytestmark = pytest.mark.slow

SCHEDULES = 300

# At most half of what the seeds give.
_AT_LEAST = {
    "shrink": 80,
    "planned changes": 400,
    "planned changes that kept tokens": 300,
    "remove": 150,
    "not_drained": 5,
    "loads ahead": 300,
    "fault while LOADING": 40,
    "fault while JOINING": 15,
    "fault while TEARING_DOWN": 10,
    "does not fit": 3,
    "do not all share one mirror": 15,
    "preemptions": 70,
}


@some_or_all
def test_no_stream_changes_and_every_group_grows_back(share):
    seen = Counter()
    for seed in range(int(share * SCHEDULES)):
        schedule = ResizeSchedule(seed)
        try:
            check(schedule.play())
        except Exception as error:
            error.add_note(f"In schedule {seed}, after {schedule.world.cluster.injuries}")
            raise
        world = schedule.world
        seen += world.cluster.seen + Counter(preemptions=world.engine.batcher.preemptions)
        seen.update(f"fault while {injury.state}" for injury in world.cluster.injuries)
        for note in world.noted(notes.Note):
            seen.update([note.event, *(words for words in _AT_LEAST if " " in words and words in note.message)])
            if isinstance(note, notes.Resumed) and note.planned:
                seen.update(["planned changes", *["planned changes that kept tokens"] * bool(note.kept_tokens)])
    assert too_rare(seen, _AT_LEAST, share) == {}


def _keep_the_old_numbers_of_pages(patch):
    resize = mirror.MirroredPool.resize

    def planted(pool, size):
        old = dict(pool._page_of)
        moves = resize(pool, size)
        pool._page_of |= {block: old[block] for block in pool._page_of if block in old}
        return moves

    patch(mirror.MirroredPool, "resize", planted)


def _trust_another_machines_mirror(patch):
    why_not = Lineage._why_not
    patch(Lineage, "_why_not", lambda self, old, new: "" if len(old[1]) != len(new[1]) else why_not(self, old, new))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_keep_the_old_numbers_of_pages, "stale or garbage"),
        (_trust_another_machines_mirror, "stale or garbage"),
        (lambda patch: patch(Engine, "keep_cache", lambda *_: None), "past the cache"),
        (lambda patch: patch(mirror.MirroredPool, "is_behind", False), "computed twice"),
        (lambda patch: patch(Engine, "has_paused", property(lambda self: self.is_pausing)), "computed twice"),
        (lambda patch: patch(Batcher, "requeue_too_long", lambda self: None), "no end in sight"),
        (lambda patch: patch(Resizer, "is_too_small", lambda *_: False), "no end in sight"),
    ],
)
def test_the_simulation_catches(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(SCHEDULES):
            check(ResizeSchedule(seed).play())
