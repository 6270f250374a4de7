"""Ranks that compute wrongly, and damage to weights, caches and mirrors, alone and together with other faults."""

import random
from collections import Counter

import pytest

from phalanx.errors import UnavailableError
from phalanx.scheduler.engine import engine
from phalanx.scheduler.engine.quarantine import Quarantine
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.faults import CORRUPTING, Cause
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.lineage import Lineage
from tests.simulation.checks import check
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.model import alone, make_request, random_request
from tests.simulation.world import World

INTERVAL_S = 0.5


def _world(seed=0, network=None, gpus=0, **flags):
    world = World(seed, network, **{"check_interval_s": INTERVAL_S, "device": "cuda" if gpus else "auto"} | flags)
    for host in world.hosts:
        host.machine.gpus.extend(f"gpu{index}" for index in range(gpus))
    world.cluster.tainted_steps = set()
    return world


def _gpus(world):
    return [member.gpu for member in world.lifecycle.roster.members]


def _blamed(world):
    return [(report.fault.cause, report.fault.rank) for report in world.reports]


def _serves_rightly(world):
    before, call = len(world.wrong_tokens_at), world.submit(make_request("after", [7] * 20))
    world.run_until(lambda: call.end)
    return call.tokens == alone(call.request) and len(world.wrong_tokens_at) == before


def play(seed):
    rng = random.Random(seed)
    network = {"remote": rng.random() < 0.5, "one_machine": True, "lateness_s": 0.02, "lag": rng.choice((0, 2))}
    network["on_break"] = rng.choice(("raise", "garbage", "block"))
    size, kind = rng.choice((1, 2, 2, 3)), rng.choice(sorted(CORRUPTING))
    world = _world(seed, network, tensor_parallel_size=size, standby=rng.randrange(2), max_num_batched_tokens=48)
    world.serve().run_for(0.5)
    for number in range(3):
        world.submit(random_request(rng, number, 128, max_tokens=50, grammars=True))
    world.run_for(rng.uniform(0, 0.3))
    rank, injured_at = rng.randrange(size), world.clock.now
    (victim := world.members[rank]).inject(kind.value)
    worker = victim.service.worker
    # A wrong worker or a damaged cache that is lost before any check leaves nothing to find. Held weights stay.
    others = [host for host in world.members if host is not victim or kind == Cause.DAMAGED_WEIGHTS]
    if has_company := bool(others) and rng.random() < 0.5:
        world.clock.after(rng.uniform(0, 0.6), rng.choice(others).inject, rng.choice(("kill", "freeze_worker")), 3)
    world.run_until(lambda: world.noted(notes.CacheLost), limit_s=15)
    found_at = world.times("cache_lost")[0]
    for number in range(3, 5):
        world.submit(random_request(rng, number, 128, max_tokens=8))
    world.run_until(lambda: all(call.end for call in world.calls))
    world.run_for(2 * INTERVAL_S).serve()

    assert all(call.tokens == alone(call.request) for call in world.calls if call.sequence)
    assert all(time < found_at for time in world.wrong_tokens_at), "a wrong token was delivered after the verdict"
    assert [each for each in _blamed(world) if each[0] in CORRUPTING] in ([(kind, rank)], [] if has_company else None)
    was_reloaded = bool(world.cluster.seen["distrusted weights"])
    assert was_reloaded == (kind != Cause.DAMAGED_CACHE), "weights in doubt were kept, or sound ones were not"
    if not has_company:
        assert world.times("fence")[0] - injured_at < INTERVAL_S + 0.4
        assert worker.alive == (kind != Cause.WRONG_RESULT)
    return Counter({kind: 1, "wrong tokens": bool(world.wrong_tokens_at), "with another fault": len(world.reports) > 1})


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 100), marks=pytest.mark.slow)], ids=str)
def test_a_silent_fault_is_found_in_time_and_nothing_wrong_outlives_the_verdict(seeds, monkeypatch):
    monkeypatch.setattr(Quarantine, "strike", lambda *_: pytest.fail("a request got a strike"))
    seen = Counter()
    for seed in seeds:
        try:
            seen += play(seed)
        except Exception as error:
            error.add_note(f"In schedule {seed}")
            raise
    assert len(seen) == 5 and min(seen.values()) >= len(seeds) / 12


def _keep_the_cache(patch):
    join = Lineage.join

    def planted(self, *args):
        if self._distrust:
            yield notes.CacheLost(message="")
        self._distrust = ""
        yield from join(self, *args)

    patch(Lineage, "join", planted)


def _trust_the_weights(patch):
    patch(Formation, "distrust_weights", lambda *_: None)


@pytest.mark.parametrize(("plant", "symptom"), [(_keep_the_cache, "a wrong token"), (_trust_the_weights, "weights")])
def test_the_schedules_catch(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(60):
            play(seed)


class DamagedMirrorSchedule(MirrorSchedule):
    """Before each fault, some of the pages that the mirror has are damaged."""

    def _strike(self, faults_left):
        memory = self._rng.choice(self.world.members).memory
        if self.world.ready:
            memory.damaged.update(page for page in sorted(memory.shapes) if self._rng.random() < 0.2)
            memory.damaged_states.update(page for _, page in sorted(memory.states) if self._rng.random() < 0.05)
        return super()._strike(faults_left)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=str)
def test_no_token_comes_from_a_damaged_page_and_no_group_ends_for_one(seeds):
    found = 0
    for seed in seeds:
        schedule = DamagedMirrorSchedule(seed)
        schedule.world.cluster.tainted_steps = set()
        try:
            check((schedule.with_states() if seed % 2 else schedule).play())
            assert not schedule.world.wrong_tokens_at, "a token came from a damaged page"
        except Exception as error:
            error.add_note(f"In schedule {seed}")
            raise
        found += bool(schedule.world.noted(notes.MirrorDamaged))
    assert found >= len(seeds) / 6


def test_the_schedules_catch_a_damaged_page_that_is_used(monkeypatch):
    monkeypatch.setattr(engine, "find_spoiled", lambda *_: None)
    with pytest.raises(AssertionError, match="came from a damaged page"):
        test_no_token_comes_from_a_damaged_page_and_no_group_ends_for_one(range(20))


def test_canaries_between_pipelined_steps_change_no_token():
    for seed in range(6):
        rng, world = (
            random.Random(seed),
            _world(seed, {"lag": seed % 3}, check_interval_s=0.01, heartbeat_timeout_s=0.5),
        )
        world.cluster.is_hybrid = seed >= 3
        world.serve()
        calls = [world.submit(random_request(rng, n, 128, max_tokens=40, grammars=n == 0)) for n in range(5)]
        world.run_until(lambda calls=calls: all(call.end for call in calls))
        assert [call.tokens for call in calls] == [alone(call.request) for call in calls]
        assert world.lifecycle.canaries_passed > 2 and not world.reports


def test_an_idle_group_is_checked_unless_the_interval_is_0():
    assert World().serve().run_for(61).lifecycle.canaries_passed == 5
    assert not World(check_interval_s=0).serve().run_for(61).cluster.seen["canaries"]


def test_replacements_that_are_all_wrong_deliver_nothing_and_end_the_server():
    world = _world(standby=1, max_restarts=3).serve()
    call = world.submit(make_request("open", max_tokens=500))
    world.run_for(1).members[1].inject("kill")
    world.hosts[1].is_wrong = world.hosts[2].is_wrong = True
    assert world.run_until().exit_code == 3 and not world.wrong_tokens_at
    assert _blamed(world) == [(Cause.EXITED, 1), *[(Cause.WRONG_RESULT, 1)] * 3]
    assert isinstance(call.end, UnavailableError) and "the device or the record is wrong" in str(call.end)


def test_a_rank_that_goes_wrong_again_and_again_ends_the_server_though_it_works_in_between():
    world = _world(max_restarts=2)
    for count in range(1, 4):
        assert _serves_rightly(world.serve())
        world.run_for(11).members[0].inject("wrong_result")
        world.run_until(lambda count=count: len(world.reports) == count)
    assert world.exit_code == 3 and "3 faults of rank 0" in world.reports[-1].outcome


def test_ranks_that_go_wrong_together_are_replaced_together():
    world = _world(tensor_parallel_size=3).serve().run_for(1)
    for rank in (0, 2):
        world.members[rank].inject("wrong_result")
    world.run_for(5)
    (report,) = world.reports
    assert [shard["replaced"] for shard in report.details["shards"]] == [True, False, True]
    assert world.cluster.seen["distrusted weights"] == 2 and _serves_rightly(world)


@pytest.mark.parametrize(("gpus", "left"), [(3, ["gpu0", "gpu2"]), (2, ["gpu0"])])
def test_a_gpu_that_is_wrong_twice_is_not_used_again(gpus, left):
    world = _world(gpus=gpus, min_shards=1, check_interval_s=5).serve().run_for(1)
    world.cluster.wrong_gpus.add("gpu1")
    world.run_for(90)
    assert (_gpus(world), _blamed(world)) == (left, [(Cause.WRONG_RESULT, 1)] * 2)
    assert _serves_rightly(world)


def test_two_gpus_outvote_the_one_that_made_a_wrong_record():
    world = _world(gpus=4)
    world.cluster.wrong_gpus.add("gpu1")
    world.serve().run_for(1).members[1].inject("kill")
    world.cluster.broken_gpus.add("gpu1")
    world.lifecycle.resizer.bar_gpu(1, world.clock.now)
    world.run_for(15)
    assert "theirs is the new record" in world.reports[-1].fault.detail
    assert _gpus(world) == ["gpu0", "gpu3"] and _serves_rightly(world)


def test_a_record_that_was_made_with_damaged_weights_is_made_again():
    world = _world(check_interval_s=5)
    world.hosts[1].memory.damaged_weights.add((1, 2))
    world.hosts[1].is_wrong = True
    world.run_until(lambda: world.reports).hosts[1].is_wrong = False
    assert _serves_rightly(world.run_for(10)) and _blamed(world) == [(Cause.DAMAGED_WEIGHTS, 1)]


def test_another_kind_of_card_gets_a_record_of_its_own():
    world = _world(gpus=3, min_shards=1)
    for host in world.hosts:
        host.machine.gpu_names.update({"gpu0": "A100", "gpu1": "A100", "gpu2": "H100"})
    world.serve().run_for(1).members[1].inject("kill")
    world.cluster.broken_gpus.add("gpu1")
    world.run_for(10)
    assert _gpus(world) == ["gpu0", "gpu2"] and Cause.WRONG_RESULT not in dict(_blamed(world))
