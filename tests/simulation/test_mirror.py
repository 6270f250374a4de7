"""The KV mirror under seeded schedules, and a planted bug for each of its hazards."""

import itertools
from collections import Counter

import pytest

from phalanx.scheduler.engine.cache import mirror, prefix_keys
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.cache.prefix_keys import block_key
from phalanx.scheduler.engine.cache.shaped_pool import ShapedPool
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.lineage import Lineage
from phalanx.shard.mirror.mirror import Mirror, Turn
from phalanx.shard.runner import warmup
from tests.simulation.checks import check
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.resize_schedules import ResizeSchedule
from tests.simulation.shares import some_or_all, too_rare

SCHEDULES = 500

# At most half of what the seeds give.
_AT_LEAST = {
    "restores": 300,
    "recoveries that kept everything": 150,
    "recoveries that kept a part": 50,
    "faults before every stream had resumed": 5,
    "preemptions": 50,
    "guesses": 500,
    "steps not copied": 100,
    "writes by stragglers": 10,
    "has another mirror": 10,
    "kernels have changed": 10,
}


@some_or_all
def test_no_step_reads_a_slot_that_is_stale_or_garbage(share):
    seen = Counter()
    for seed in range(int(share * SCHEDULES)):
        schedule = MirrorSchedule(seed)
        try:
            check(schedule.play())
        except Exception as error:
            error.add_note(f"In schedule {seed}, after {schedule.world.cluster.injuries}")
            raise
        seen += schedule.world.cluster.seen + Counter(preemptions=schedule.world.engine.batcher.preemptions)
        seen["guesses"] += schedule.world.engine.speculator.acceptance.guessed
        for _, note in schedule.world.log:
            if isinstance(note, notes.Resumed):
                assert note.pause_s == pytest.approx(sum(note.phases_s.values()), abs=0.005)
                seen[f"recoveries that kept {'a part' if note.recomputed_tokens else 'everything'}"] += bool(
                    note.kept_tokens
                )
                seen["faults before every stream had resumed"] += "before" in note.message
            elif isinstance(note, notes.CacheLost):
                seen.update(reason for reason in _AT_LEAST if reason in note.message)
    assert too_rare(seen, _AT_LEAST, share) == {}


def _trust_the_steps_in_flight(patch):
    patch(mirror._Unconfirmed, "writes", lambda step: iter(()))


def _leave_their_blocks_in_the_prefix_cache(patch):
    rewind = mirror.MirroredPool.rewind

    def planted(pool, epoch):
        pool.unpublish = lambda block: None
        sound = rewind(pool, epoch)
        del pool.unpublish
        return sound

    patch(mirror.MirroredPool, "rewind", planted)


def _changing_results(change):
    def plant(patch):
        confirm = mirror.MirroredPool.confirm

        def planted(pool, number, results):
            for result in results:
                change(result)
            return confirm(pool, number, results)

        patch(mirror.MirroredPool, "confirm", planted)

    return plant


def _warm_up_in_block_0(patch):
    trial_step = warmup.trial_step
    patch(warmup, "trial_step", lambda query_lens, context_lens, block: trial_step(query_lens, context_lens, 0))


def _reuse_the_pages_of_a_frozen_worker(patch):
    patch(Pages, "is_barred", lambda pages, page: False)


def _overlooking(field):
    def plant(patch):
        why_not = Lineage._why_not
        patch(
            Lineage, "_why_not", lambda self, old, new: why_not(self, old._replace(**{field: getattr(new, field)}), new)
        )

    return plant


def _share_blocks_across_rope_lengths(patch):
    # A first block follows the salt and the length, which are longer than a key.
    patch(prefix_keys, "block_key", lambda previous, tokens: block_key(previous[:16], tokens))


def _trust_the_cache_of_a_worker_that_sat_out(patch):
    carry_on = Mirror.carry_on
    patch(Mirror, "carry_on", lambda self, epoch, kept: carry_on(self, epoch, min(kept, self._epoch)))


PLANTS = {
    "an abandoned step wrote a sequence's block": _trust_the_steps_in_flight,
    "an abandoned step wrote a cached block": _leave_their_blocks_in_the_prefix_cache,
    "a copy lags its step": _changing_results(lambda result: setattr(result, "mirrored_step", result.step)),
    "a step was not copied": _changing_results(lambda result: result.ClearField("unmirrored_steps")),
    "a join warms up": _warm_up_in_block_0,
    "a frozen worker wakes": _reuse_the_pages_of_a_frozen_worker,
    "it has not left yet": _changing_results(lambda result: result.ClearField("stragglers")),
    "it comes back as a rank": _trust_the_cache_of_a_worker_that_sat_out,
    "the arithmetic changes": _overlooking("fallbacks"),
    "the machine changes": _overlooking("mirror_ids"),
    "the RoPE length changes": _share_blocks_across_rope_lengths,
}


@pytest.mark.parametrize("hazard", PLANTS)
def test_the_simulation_catches_a_bug_where(hazard, monkeypatch):
    PLANTS[hazard](monkeypatch.setattr)
    with pytest.raises(AssertionError, match="stale or garbage"):
        for seed in range(SCHEDULES):
            check(MirrorSchedule(seed).play())


def _play_layout(layout, count):
    """Takes only the schedules in which the layout matters: with two groups, or else with several ranks."""
    seen, schedules = Counter(), (kind(seed) for seed in itertools.count() for kind in (MirrorSchedule, ResizeSchedule))
    suitable = (
        each
        for each in schedules
        if each.world.config.device.tensor_parallel_size > 1 and (layout != "shapes" or each.world.cluster.windows[1:])
    )
    for schedule in itertools.islice(suitable, count):
        schedule.world.cluster.layout, schedule.world.cluster.lag = layout, 3
        check(schedule.play())
        seen += schedule.world.cluster.seen
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["latents", "shapes"])
def test_latents_and_layers_of_two_shapes_are_never_stale_or_garbage(layout):
    assert _play_layout(layout, 30)["restores"] >= 15


LAYOUT_PLANTS = {
    "a page changes shape under a late rank": ("release", mirror.MirroredPool.release),
    "blocks get new numbers": ("resize", mirror.MirroredPool.resize),
}


@pytest.mark.slow
@pytest.mark.parametrize("hazard", LAYOUT_PLANTS)
def test_the_simulation_catches_a_bug_with_two_shapes_where(hazard, monkeypatch):
    monkeypatch.setattr(ShapedPool, *LAYOUT_PLANTS[hazard])
    with pytest.raises(AssertionError, match="stale or garbage"):
        _play_layout("shapes", 30)


def test_ranks_take_turns_only_with_those_that_share_their_mirror():
    assert [Turn.of(rank, ["a", "b", "a", "a"]) for rank in range(4)] == [(0, 3), (0, 1), (1, 3), (2, 3)]
