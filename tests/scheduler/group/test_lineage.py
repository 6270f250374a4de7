"""What a recovery keeps, and in which order streams resume. These run in the simulation."""

import pytest

from phalanx.scheduler.group import notes
from tests.simulation.model import alone, make_request
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World


def _streaming(prompt_lens, network=None, **flags):
    world = World(network=network, **{"standby": 1, "max_num_batched_tokens": 64} | flags).serve()
    calls = [world.submit(make_request(n, [n + 1] * size, max_tokens=200)) for n, size in enumerate(prompt_lens)]
    return world.run_until(lambda: all(len(call.tokens) > 20 for call in calls)), calls


def _noted(world, kind):
    return [note for _, note in world.log if isinstance(note, kind)]


def _recover(world, kind="kill", rank=1):
    before = len(_noted(world, notes.Resumed))
    world.hosts[world.lifecycle.roster.members[rank].index].inject(kind)
    world.run_until(lambda: len(_noted(world, notes.Resumed)) > before)
    return _noted(world, notes.Resumed)[-1]


def _finish(world, calls):
    world.run_until(lambda: all(call.end for call in calls))
    assert [call.tokens for call in calls] == [alone(call.request) for call in calls]


@pytest.mark.parametrize("kind", ["kill", "kill_service", "freeze_worker", "freeze_shard", "exception"])
def test_nothing_is_computed_twice_and_the_phases_add_up_to_the_pause(kind):
    world, calls = _streaming([100, 30])
    resumed = _recover(world, kind)
    assert (resumed.streams, resumed.recomputed_tokens) == (2, 0)
    assert resumed.kept_tokens > 170
    assert list(resumed.phases_s) == list(notes.PHASES)
    assert (resumed.phases_s["detect"] > 1) == kind.startswith("freeze")
    assert resumed.pause_s == pytest.approx(
        resumed.phases_s["detect"] + world.clock.now - world.times("fence")[0], 0.02
    )
    _finish(world, calls)


def test_a_rank_that_threw_restores_nothing():
    world, calls = _streaming([100])
    _recover(world, "exception")
    _finish(world, calls)
    assert not world.cluster.seen["restores"]


@pytest.mark.parametrize(("prompt_len", "running"), [(60, [4]), (500, [1, 2, 3, 4])])
def test_each_stream_runs_once_its_own_blocks_are_back(prompt_len, running):
    # A step restores 1 GiB on each rank, which is 32 of these blocks.
    world, calls = _streaming([prompt_len] * 4)
    _recover(world)
    sizes = [len(batch) for (epoch, _), batch in world.cluster.batches.items() if epoch == 2 and batch]
    assert sizes[: len(running)] == running
    _finish(world, calls)


def test_what_is_prefilled_again_holds_up_no_stream_that_was_kept():
    # The mirror is full when the older request takes its blocks.
    world, (first,) = _streaming([500], kv_mirror_memory_bytes=40 * PAGE_BYTES)
    older = world.submit(make_request("older", [7] * 600, max_tokens=200))
    world.run_until(lambda: len(older.tokens) > 2)
    world.engine.batcher.places.rank(first.sequence, is_extra=False)
    world.engine.batcher.tenants[""].running.reverse()
    resumed = _recover(world)
    assert resumed.kept_tokens > 400 < resumed.recomputed_tokens
    steps = [{c.sequence: c.stop - c.start for c in b} for (at, _), b in world.cluster.batches.items() if at == 2 and b]
    assert list(steps[0]) == [first.sequence]
    assert all(first.sequence in step and step.get(older.sequence, 0) <= 16 for step in steps)
    _finish(world, [first, older])


def test_completions_that_share_a_lost_prompt_compute_it_once():
    world = World(standby=1, kv_mirror_memory_bytes=2 * PAGE_BYTES, max_num_batched_tokens=64).serve()
    calls = [world.submit(make_request(n, [5] * 320, seed=n, max_tokens=40)) for n in range(8)]
    world.run_until(lambda: all(len(call.tokens) > 2 for call in calls))
    _recover(world)
    assert sum(batch.tokens for (epoch, _), batch in world.cluster.batches.items() if epoch == 2) < 2 * 320
    _finish(world, calls)


@pytest.mark.parametrize(("second", "is_kept"), [("exception", False), ("kill", True)])
def test_a_crash_straight_after_a_restore_starts_from_nothing_but_an_outside_kill_does_not(second, is_kept):
    world, calls = _streaming([100])
    _recover(world)
    assert bool(_recover(world, second).kept_tokens) == is_kept
    assert ["straight after" in note.message for note in _noted(world, notes.CacheLost)] == [True] * (not is_kept)
    world.run_for(1)
    assert _recover(world, "exception").kept_tokens
    _finish(world, calls)


def test_a_rank_on_another_machine_starts_from_nothing():
    world, calls = _streaming([100], {"remote": True})
    resumed = _recover(world)
    assert resumed.kept_tokens == 0 < resumed.recomputed_tokens
    assert "rank 1 has another mirror" in _noted(world, notes.CacheLost)[0].message
    _finish(world, calls)


@pytest.mark.parametrize(("size", "warnings"), [(0, 0), (PAGE_BYTES - 1, 1)])
def test_without_room_there_is_no_mirror(size, warnings):
    world, calls = _streaming([100], kv_mirror_memory_bytes=size)
    assert _recover(world).kept_tokens == 0
    assert ["--kv-mirror-memory-bytes" in note.message for note in _noted(world, notes.Misfit)] == [True] * warnings
    _finish(world, calls)
