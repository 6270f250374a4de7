"""New weights and sleep. The simulated ranks check that each step and each cached slot has its request's weights."""

import random
from collections import Counter

import pytest

from phalanx.errors import ConfigError, PhalanxError, UnavailableError
from phalanx.scheduler.group import events, notes
from tests.simulation.cluster import TRAPS
from tests.simulation.drafter import Talent
from tests.simulation.model import alone, make_request, random_request
from tests.simulation.shares import some_or_all, too_rare
from tests.simulation.weight_sets import DAMAGED
from tests.simulation.world import World

SCHEDULES = 120


def _serving(room_for_sets=2, network=None, seed=0, **flags):
    world = World(seed, network, **flags)
    for host in world.hosts:
        host.room_for_sets = room_for_sets
        host.machine.gpus.extend(["gpu0", "gpu1"] if flags.get("device") == "cuda" else [])
    return world.serve()


def _stream(world, max_tokens=60):
    """Every call has the same prompt, so only their weights keep their blocks apart."""
    weights_id = world.lifecycle.placement.weights_id
    call = world.submit(make_request(len(world.calls), range(40), weights_id=weights_id, max_tokens=max_tokens))
    world.run_for(0.1)
    return call


def _finish(world, *calls):
    world.run_until(lambda: all(call.end for call in calls))
    assert [call.tokens for call in calls] == [alone(call.request) for call in calls]


def _in_memory(world):
    return [sorted(host.service.worker.sets.in_memory.values()) for host in world.members]


def test_old_and_new_streams_run_together_in_one_epoch():
    old = _stream(world := _serving(), 200)
    assert world.ask(world.new_weights("second")) == "second"
    _finish(world, _stream(world, 8))
    assert (old.end, _in_memory(world)) == (None, [["second", "weights"]] * 2)
    assert world.ask(world.new_weights("third")) == "third"
    assert old.tokens == alone(old.request), "a further update must wait for the oldest stream"
    assert _in_memory(world.run_for(1)) == [["third"]] * 2
    assert (world.lifecycle.epoch.number, world.reports) == (1, [])
    assert "have been replaced" in str(world.submit(old.request).end)


def test_a_recovery_loads_both_sets_after_their_folders_are_gone():
    world = _serving(standby=1, network={"remote": True}).run_for(3)
    world.ask(world.new_weights("second"))
    old = _stream(world, 200)
    world.ask(world.new_weights("third"))
    world.cluster.folders.clear()
    new = _stream(world)
    world.hosts[1].inject("lose_node")
    _finish(world, old, new)
    assert (len(world.reports), world.members) == (1, [world.hosts[0], world.hosts[2]])


def test_a_planned_change_is_refused_while_a_stream_needs_files_that_were_overwritten():
    world = _serving(min_shards=1, network={"remote": True})
    world.ask(world.new_weights("second"))
    old = _stream(world, 200)
    world.cluster.overwritten.add("/saved/0")
    world.ask(world.new_weights("third"))
    assert not world.drain(world.hosts[1])
    _finish(world, old)
    assert "files have changed" in world.noted(notes.NotDrained)[0].message
    assert not world.run_for(1).drain(world.hosts[1])
    world.run_until(lambda: world.ready and _in_memory(world) == [["third"]])


def test_a_bad_checkpoint_is_refused_and_the_same_one_changes_nothing():
    call = _stream(world := _serving())
    refusal = world.ask(world.new_weights(DAMAGED))
    assert isinstance(refusal, ConfigError) and "/saved/0 is damaged" in str(refusal)
    assert world.ask(world.new_weights("weights")) == "weights"
    _finish(world, call)
    assert (_in_memory(world), world.lifecycle.epoch.number) == ([["weights"]] * 2, 1)


def test_shards_that_find_different_files_refuse_the_update():
    world = _serving(network={"remote": True})
    order = world.new_weights("second")
    world.hosts[1].memory.pins[order.model.pin_key] = "stale"
    assert "second on rank 0; stale on rank 1" in str(world.ask(order))
    assert _in_memory(world.run_for(1)) == [["weights"]] * 2


@pytest.mark.parametrize(("kind", "answer"), [("kill", "failed 3 times"), ("hang", "made no progress")])
def test_files_that_crash_or_hang_the_shards_cost_no_stream(kind, answer):
    call = _stream(world := _serving(max_restarts=1, start_timeout_s=5), 200)
    world.hosts[0].defects["stage"] = kind
    assert answer in str(world.ask(world.new_weights("second")))
    _finish(world, call)


def test_a_lease_keeps_the_older_set_but_not_for_ever():
    world = _serving(recovery_timeout_s=10)
    world.lifecycle.weights.current.leases += 1
    world.ask(world.new_weights("second"))
    assert _in_memory(world.run_for(9)) == [["second", "weights"]] * 2
    assert _in_memory(world.run_for(2)) == [["second"]] * 2


def test_new_calls_cannot_keep_the_older_set_from_an_update_for_ever():
    _stream(world := _serving(recovery_timeout_s=1), 400)
    world.ask(world.new_weights("second"))
    offered = world.run_for(2).lifecycle.updater.offered
    assert [each.id for each in offered(world.clock.now)] == ["second", "weights"]
    world.on_event(world.new_weights("third"))
    assert [each.id for each in offered(world.clock.now)] == ["second"]


@pytest.mark.parametrize("loads", [True, False])
def test_without_room_new_calls_wait_for_the_open_ones(loads):
    old, answers = _stream(world := _serving(room_for_sets=1)), []
    world.cluster.unloadable.update([] if loads else ["second"])
    world.on_answer = answers.append
    world.on_event(world.new_weights("second"))
    new = _stream(world.run_until(lambda: world.noted(notes.NoRoomToStage)))
    _finish(world, old)
    assert (new.tokens, new.end, answers) == ([], None, [])
    world.run_until(lambda: new.end and answers)
    if loads:
        assert (answers, new.tokens) == (["second"], alone(new.request))
    else:
        assert "cannot be loaded" in str(answers[0]) and isinstance(new.end, UnavailableError)
    _finish(world, _stream(world))
    assert (_in_memory(world), world.reports) == ([["second" if loads else "weights"]] * 2, [])


@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
def test_a_sleep_frees_every_rank_and_has_no_deadline(mode):
    call = _stream(world := _serving(recovery_timeout_s=5, start_timeout_s=5, standby=1))
    assert world.ask(events.FallAsleep(mode=mode)) == ""
    assert (world.ready, _in_memory(world)) == (False, [[], []])
    assert "asleep" in str(_stream(world).end)
    world.hosts[1].inject("kill")
    assert world.run_for(30).lifecycle.summary == "sleeping"
    assert (world.ask(events.WakeUp()), world.ready, world.reports) == ("", True, [])
    if mode == "abort":
        assert "put to sleep" in str(call.end)
    else:
        assert (call.end is None) == (mode == "keep")
        _finish(world, call)
    assert not world.noted(notes.Resumed), "a sleep was timed as a fault's pause"


def test_a_sleep_ends_the_workers_that_have_used_a_gpu():
    world = _serving(device="cuda")
    world.ask(events.FallAsleep())
    assert not any(host.service.worker.alive and host.service.worker.has_used_gpu for host in world.hosts)
    assert world.ask(events.WakeUp()) == ""
    assert ([member.gpu for member in world.lifecycle.roster.members], world.reports) == (["gpu0", "gpu1"], [])


def test_a_wake_that_fails_leaves_the_server_asleep_with_its_streams():
    call = _stream(world := _serving(max_restarts=1))
    world.ask(events.FallAsleep(mode="keep"))
    world.hosts[1].room_for_sets = 0
    assert "sleeps on: rank 1: There is no room" in str(world.ask(events.WakeUp()))
    world.hosts[1].room_for_sets, world.hosts[1].defects["load"] = 2, "kill"
    assert "sleeps on" in str(world.ask(events.WakeUp()))
    assert (world.lifecycle.summary, _in_memory(world)) == ("sleeping", [[], []])
    world.hosts[1].defects.clear()
    assert world.ask(events.WakeUp()) == ""
    _finish(world, call)


def test_a_wake_that_fails_does_not_cost_the_prediction_head():
    world = World(0).use_drafter(Talent(blocks=2), "mtp")
    for host in world.hosts:
        host.max_blocks = 1000
    world.serve().ask(events.FallAsleep())
    world.hosts[1].blocks_by_size = {2: 0}
    assert "sleeps on" in str(world.ask(events.WakeUp()))
    world.hosts[1].blocks_by_size = {}
    assert world.ask(events.WakeUp()) == ""
    assert world.lifecycle.placement.limits.has_drafter


def test_a_copy_of_overwritten_files_lets_the_server_wake():
    (world := _serving()).ask(world.new_weights("second"))
    call = _stream(world)
    world.ask(events.FallAsleep(mode="keep"))
    world.cluster.overwritten.add("/saved/0")
    assert "sleeps on" in str(world.ask(events.WakeUp()))
    assert world.ask(world.new_weights("second")) == "second"
    assert world.ask(events.WakeUp()) == ""
    _finish(world, call)


def test_a_sleep_that_is_repeated_fails_until_the_memory_is_free():
    world = _serving(start_timeout_s=5)
    world.hosts[1].defects["sleep"] = "hang"
    for _ in range(2):
        assert "has not given back its memory" in str(world.ask(events.FallAsleep()))
        assert not world.lifecycle.sleeper.has_freed_all
    world.hosts[1].defects.clear()
    world.hosts[1].inject("kill")
    assert (world.ask(events.FallAsleep()), _in_memory(world)) == ("", [[], []])
    assert world.ask(events.WakeUp()) == ""


@pytest.mark.parametrize(("room_for_sets", "keeps_old"), [(2, True), (1, True), (2, False)])
def test_an_update_while_asleep_takes_effect_on_waking(room_for_sets, keeps_old):
    old = _stream(world := _serving(room_for_sets))
    world.ask(events.FallAsleep(mode="keep"))
    assert (world.ask(world.new_weights("second")), _in_memory(world)) == ("second", [[], []])
    assert "still use older weights" in str(world.ask(world.new_weights("third")))
    world.cluster.unloadable.update([] if keeps_old else ["weights"])
    assert world.ask(events.WakeUp()) == ""
    _finish(world, _stream(world), *[old] * keeps_old)
    assert keeps_old or "could not be loaded again" in str(old.end)


def test_a_sleeping_server_stops_at_once():
    call = _stream(world := _serving(drain_timeout_s=60))
    world.ask(events.FallAsleep(mode="keep"))
    world.signal()
    assert world.run_until(limit_s=2).exit_code == 0
    assert isinstance(call.end, UnavailableError)


def _train(seed):
    """A trainer's loop, with streams and faults at any moment. Returns what it saw."""
    rng, seen = random.Random(seed), Counter()
    network = {"remote": rng.random() < 0.5, "one_machine": True, "on_break": rng.choice(("raise", "garbage", "block"))}
    flags = {"standby": rng.choice((0, 1)), "min_shards": rng.choice((1, 2)), "step_timeout_s": 2, "start_timeout_s": 6}
    world = _serving(rng.choice((1, 2, 2)), network, seed, max_model_len=128, check_interval_s=1, **flags)
    expected, crashes = "weights", [rng.choice(TRAPS)]

    def strike():
        kind = crashes.pop() if crashes and rng.random() < 0.2 else rng.choice(("kill", "kill", "freeze_shard"))
        seen[f"fault while {world.lifecycle.summary}"] += 1
        seen["fault while staging"] += world.lifecycle.weights.incoming is not None
        rng.choice(world.hosts).inject(kind, 3)

    def arrive():
        if world.ready:
            weights_id = world.lifecycle.placement.weights_id
            world.submit(random_request(rng, len(world.calls), 128, 40, rng.random() < 0.2, weights_id=weights_id))

    def ask(order):
        for _ in range(2):
            world.clock.after(rng.random() * 0.4, arrive)
        if rng.random() < 0.4:
            world.clock.after(rng.random() ** 2 * 0.5, strike)
        return world.ask(order)

    for _ in range(3):
        arrive()
        if sleeps := rng.random() < 0.5:
            assert ask(events.FallAsleep(mode=rng.choice(("wait", "keep")))) == ""
        answer = ask(world.new_weights(wanted := rng.choice(("weights", "a", "b", "c", DAMAGED))))
        if isinstance(answer, PhalanxError):
            assert wanted == DAMAGED or "still use older" in str(answer), answer
        else:
            assert answer == wanted
            expected = answer
            seen["two sets"] += len(world.lifecycle.weights.loaded) == 2 and bool(world.engine.sequences)
        world.cluster.folders[f"/saved/{len(world.cluster.folders) - 1}"] = None
        while sleeps and ask(events.WakeUp()):
            seen["failed wakes"] += 1
    world.run_for(0.5).run_until(lambda: world.ready and all(call.end for call in world.calls))
    _finish(world, *world.calls)
    world.run_until(lambda: world.ready and _in_memory(world) == [[expected]] * len(world.members))
    return seen + Counter(note.event for note in world.noted(notes.Note))


@pytest.mark.slow
@some_or_all
def test_no_stream_is_lost_or_changed_in_a_trainers_loop(share):
    seen = Counter()
    for seed in range(int(share * SCHEDULES)):
        try:
            seen += _train(seed)
        except Exception as error:
            error.add_note(f"In schedule {seed}")
            raise
    at_least = {"two sets": 20, "update_waits": 10, "fault while staging": 20, "fault while sleeping": 20}
    assert too_rare(seen, at_least | {"fault while waking": 10}, share) == {}
