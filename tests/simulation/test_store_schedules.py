"""Replicas that share a KV store under seeded schedules, and a planted bug for each of its hazards."""

from collections import Counter
from dataclasses import asdict

import pytest

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.engine.cache import mirror
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.group import lifecycle
from phalanx.shard.mirror.mirror import Mirror
from tests.simulation.checks import check
from tests.simulation.model import alone, make_request
from tests.simulation.states import shorten_intervals
from tests.simulation.store import FLAGS, Store, StoreSchedule
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World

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
_AT_LEAST = {"fetched blocks": 60, "fetched states": 10, "rejected_values": 5, "skipped_fetches": 3, "errors": 3}


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    shorten_intervals(monkeypatch.setattr)


@pytest.mark.parametrize("fleets", [range(9), pytest.param(range(9, 200), marks=pytest.mark.large)])
def test_a_store_that_is_slow_full_gone_or_lying_changes_no_token(fleets):
    seen = _play(fleets)
    assert {name: seen[name] for name, least in _AT_LEAST.items() if seen[name] < least} == {}


def _small_replica(store, network=None, **flags):
    flags = {"num_gpu_blocks_override": 4, "max_model_len": 64, "tensor_parallel_size": 1} | flags
    return World(0, network, **FLAGS, kv_store_timeout_s=5, **flags).use_store(store).serve().run_for(0.1)


def _run(world, token, max_tokens=1):
    """A request that takes all of a small replica's blocks."""
    call = world.submit(make_request(token, [token] * 50, max_tokens=max_tokens))
    world.run_until(lambda: call.end)
    assert call.tokens == alone(call.request)
    return call.sequence.cached_tokens


def _write_slowly():
    world = _small_replica(store := Store())
    store.entry_s = 0.5
    for token in 1, 2:
        _run(world, token)
    world.run_for(1)
    assert _run(_small_replica(store), 1) == BLOCK_SIZE


def _freeze_in_a_write():
    world = _small_replica(store := Store(), {"remote": True, "one_machine": True}, standby=1)
    store.entry_s = 0.5
    _run(world, 1)
    world.run_for(0.1).members[0].inject("freeze_shard", 10)
    store.mood = "gone"
    world.run_until(lambda: world.reports).serve()
    _run(world, 2)
    world.run_until(lambda: world.clock.now > 10)
    store.mood = "well"
    world.run_for(2)
    assert _run(_small_replica(store), 1) == BLOCK_SIZE


def _fetch_behind_a_late_copy():
    _run(first := _small_replica(store := Store()), 1)
    first.run_for(1)
    world = _small_replica(store, kv_mirror_memory_bytes=4 * PAGE_BYTES)
    world.cluster.step_s = 0.2
    call = world.submit(make_request("cancelled", [2] * 15))
    world.run_until(lambda: len(call.tokens) == 1)
    # Its step in flight writes its pages later than a fetch would.
    world.cancel(call)
    assert _run(world, 1) >= BLOCK_SIZE


@pytest.mark.parametrize("play", [_write_slowly, _freeze_in_a_write, _fetch_behind_a_late_copy])
def test_jobs_and_steps_never_share_a_page(play):
    play()


def _some_fleets():
    _play(range(9))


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


def _overlook_the_kernels(patch):
    patch(lifecycle, "store_identity", lambda members: b"any")


PLANTS = {
    "a step writes a page that is being read out": (_overwrite_lent_pages, _write_slowly),
    "a frozen worker finishes its job": (_forget_loans_at_a_fault, _freeze_in_a_write),
    "a fetched block has a number that a rank has used": (_trust_a_ranks_old_block, _some_fleets),
    "a block is written before the mirror has it": (_forget_the_steps_in_flight("unconfirmed_blocks"), _some_fleets),
    "a fetch takes a page that a step still uses": (
        _forget_the_steps_in_flight("take_pages"),
        _fetch_behind_a_late_copy,
    ),
    "other kernels computed the page": (_overlook_the_kernels, _some_fleets),
}


@pytest.mark.parametrize("hazard", PLANTS)
def test_the_simulation_catches_a_bug_where(hazard, monkeypatch):
    plant, play = PLANTS[hazard]
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="stale or garbage"):
        play()
