"""Replicas that share a KV store under seeded schedules, and a planted bug for each of its hazards."""

from collections import Counter
from dataclasses import asdict

import pytest

from phalanx.scheduler.engine.cache import mirror
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.group import lifecycle
from phalanx.shard.mirror.mirror import Mirror
from tests.simulation.checks import check
from tests.simulation.states import shorten_intervals
from tests.simulation.store import Store, StoreSchedule

pytestmark = pytest.mark.slow


def _play(fleets):
    seen = Counter()
    for fleet in fleets:
        store, calls = Store(fleet), []
        for replica in range(3):
            schedule = StoreSchedule(fleet, replica, store, calls)
            world = (schedule.with_states() if fleet % 3 == 2 else schedule).world
            if fleet % 4 == 1:
                world.cluster.layout = "shapes" if world.cluster.windows[1:] else "latents"
            try:
                check(schedule.play())
                _check_pages(world)
            except Exception as error:
                error.add_note(f"In replica {replica} of fleet {fleet}, after {world.cluster.injuries}")
                raise
            calls += world.calls
            seen += Counter(asdict(world.engine.store.counts) if world.engine.store else {})
        seen += store.seen
    return seen


def _check_pages(world):
    pages, pool = world.engine.pages, world.engine.batcher.mirror
    if pool:
        found = sorted([*pages._free, *pages._set_aside, *pool._page_of.values()])
        assert found == list(range(pages._never_used)), "a page has leaked, or has two owners"


# At most half of what the seeds give.
_AT_LEAST = {"fetched blocks": 1}


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    shorten_intervals(monkeypatch.setattr)


def test_a_store_that_is_slow_full_gone_or_lying_changes_no_token():
    seen = _play(range(60))
    print(seen)
    assert {name: seen[name] for name, least in _AT_LEAST.items() if seen[name] < least} == {}


class _NeverLent(set):
    def __contains__(self, page):
        return False


def _overwrite_lent_pages(patch):
    init = Pages.__init__
    patch(Pages, "__init__", lambda pages: init(pages) or setattr(pages, "lent", _NeverLent()))


def _forget_loans_at_a_fault(patch):
    bar = Pages.bar
    patch(Pages, "bar", lambda pages, *args: pages.lent.clear() or bar(pages, *args))


def _trust_a_ranks_old_block(patch):
    before = Mirror.before
    patch(Mirror, "before", lambda self, step: step.ClearField("fetched_blocks") or before(self, step))


def _forget_the_steps_in_flight(name):
    def plant(patch):
        method = getattr(mirror.MirroredPool, name)

        def planted(pool, *args):
            unconfirmed, pool._unconfirmed = pool._unconfirmed, ()
            result = method(pool, *args)
            pool._unconfirmed = unconfirmed
            return result

        patch(mirror.MirroredPool, name, planted)

    return plant


PLANTS = {
    "a step writes a page that is being read out": _overwrite_lent_pages,
    "a frozen worker finishes its job": _forget_loans_at_a_fault,
    "a fetched block has a number that a rank has used": _trust_a_ranks_old_block,
    "a block is written before the mirror has it": _forget_the_steps_in_flight("unconfirmed_blocks"),
    "a fetch takes a page that a step still uses": _forget_the_steps_in_flight("take_pages"),
    "other kernels computed the page": lambda patch: patch(lifecycle, "store_identity", lambda members: b"any"),
}


@pytest.mark.parametrize("hazard", PLANTS)
def test_the_simulation_catches_a_bug_where(hazard, monkeypatch):
    PLANTS[hazard](monkeypatch.setattr)
    with pytest.raises(AssertionError, match="stale or garbage") as caught:
        _play(range(150))
    print(hazard, caught.value.__notes__[0][:30])
