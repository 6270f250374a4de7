"""The dispatcher in a simulated fleet. Each check is run again with a planted bug, to show that it can fail."""

import pytest

from phalanx.gateway.routing import balance, dispatcher, events, prefixes, suspects
from phalanx.gateway.routing.dispatcher import Dispatcher
from tests.simulation.fleet import replica, scenarios
from tests.simulation.fleet.world import SimulatedFleet

FEW = [16] * 3
CONVICTABLE = [replica.CRASHES_SCHEDULER, replica.CRASHES_WORKER, replica.CRASHES_IN_DECODE]


def drop_actions(monkeypatch, kind):
    take = Dispatcher._take_actions
    monkeypatch.setattr(Dispatcher, "_take_actions", lambda self: [a for a in take(self) if not isinstance(a, kind)])


@pytest.mark.slow
def test_load_follows_size_on_a_hundred_replicas():
    scenarios.check_balance(seed=0)
    scenarios.check_hot_prompt(seed=0)


@pytest.mark.slow
def test_balance_fails_if_sizes_are_ignored(monkeypatch):
    monkeypatch.setattr(balance, "_TOKENS_A_SEQUENCE", 1 << 30)
    with pytest.raises(AssertionError, match="not in proportion"):
        scenarios.check_balance(seed=0, replicas=30)


def test_a_hot_prompt_spreads_only_with_the_bound(monkeypatch):
    scenarios.check_hot_prompt(seed=0, replicas=12)
    monkeypatch.setattr(balance, "load_bound", lambda capacity, usage: 1e9)
    with pytest.raises(AssertionError, match="overloaded"):
        scenarios.check_hot_prompt(seed=0, replicas=12)


@pytest.mark.parametrize("gateways", [1, 2])
def test_chats_hit_as_on_one_large_replica(gateways):
    scenarios.check_chats(0, FEW, gateways, chats=30)


@pytest.mark.slow
def test_chats_hit_as_on_one_large_replica_on_a_hundred():
    scenarios.check_chats(0, [16] * 100, gateways=4, chats=400)


@pytest.mark.slow
def test_chats_fail_with_a_prefix_of_fixed_length(monkeypatch):
    key = prefixes._key
    monkeypatch.setattr(prefixes, "_key", lambda request, tokens: key(request, len(request.prompt)))
    with pytest.raises(AssertionError, match="hit rate"):
        scenarios.check_chats(0, FEW, 2, chats=30)
    monkeypatch.setattr(prefixes, "_key", lambda request, tokens: key(request, 256))
    with pytest.raises(AssertionError, match="do not spread"):
        scenarios.check_chats(0, [16] * 20, 1, chats=20, turns=2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 3))])
def test_hundreds_of_faults_among_three_replicas_fail_and_change_no_stream(seed):
    scenarios.check_faults(seed, replicas=3, gateways=2, faults=300, clients=12, interval_s=(1, 0.3)[seed % 2])


@pytest.mark.slow
def test_hundreds_of_faults_among_a_hundred_replicas_fail_and_change_no_stream():
    scenarios.check_faults(0, replicas=100, gateways=3, faults=400, clients=200, interval_s=0.05)


@pytest.mark.slow
def test_streams_fail_the_check_if_a_moved_one_is_not_withdrawn(monkeypatch):
    drop_actions(monkeypatch, events.Withdraw)
    with pytest.raises(AssertionError, match="a stream has changed"):
        scenarios.check_faults(0, replicas=3, gateways=2, faults=40, clients=12, interval_s=1)


@pytest.mark.slow
def test_bystanders_fail_the_check_if_strikes_alone_convict(monkeypatch):
    monkeypatch.setattr(suspects.Suspicion, "is_guilty", property(lambda self: self.strikes >= 4, lambda *_: None))
    with pytest.raises(AssertionError, match="QuarantinedError"):
        scenarios.check_faults(0, replicas=3, gateways=2, faults=300, clients=12, interval_s=1)


def test_a_rolling_upgrade_changes_no_stream():
    fleet = scenarios.check_upgrade(seed=0)
    assert {call.flight.version.weights_id for call in fleet.calls} == {"old", "new"}
    assert any(len(call.addresses) > 1 for call in fleet.calls)


@pytest.mark.slow
def test_an_upgrade_fails_the_check_if_a_stream_may_change_its_weights(monkeypatch):
    choose = Dispatcher._choose

    def choose_any(self, trip, now, needs_place=False):
        other = self._ready.get(scenarios.NEW_VERSION) if trip.replica else None
        return other[0] if other else choose(self, trip, now, needs_place)

    monkeypatch.setattr(Dispatcher, "_choose", choose_any)
    with pytest.raises(AssertionError, match="a stream has changed"):
        scenarios.check_upgrade(seed=0)


def test_the_streams_of_a_lost_replica_spread():
    fleet = SimulatedFleet(0, [128] * 9, gateways=3, tokens_a_step=0)
    system = fleet.words(200)
    calls = [fleet.call(system + fleet.words(30), 10) for _ in range(540)]
    fleet.run_for(1)
    next(iter(fleet.replicas.values())).kill(100)
    fleet.run_for(0.1)
    targets = [call.addresses[1] for call in calls if len(call.addresses) > 1]
    assert len(set(targets)) == 8 and max(map(targets.count, targets)) < len(targets) / 3


@pytest.mark.parametrize("poison", CONVICTABLE)
def test_a_crashing_request_leaves_one_of_three_replicas(poison):
    fleet = scenarios.check_poison(0, poison, replicas=3, gateways=2, clients=10, most_reached=2)
    assert len(fleet.crashed) <= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poison", "settings", "most_reached"),
    [
        (replica.CRASHES_SCHEDULER, {}, 3),
        (replica.CRASHES_IN_DECODE, {"patience_s": 2, "retries": 20}, 3),
        (replica.CRASHES_WORKER, {"recovery_s": 5}, 3),
    ],
)
def test_a_crashing_request_reaches_few_of_a_hundred_replicas(poison, settings, most_reached):
    fleet = scenarios.check_poison(0, poison, 100, gateways=4, clients=60, most_reached=most_reached, **settings)
    assert len(fleet.crashed) <= 8


@pytest.mark.slow
def test_a_crashing_request_reaches_five_replicas_if_none_comes_back():
    scenarios.check_poison(0, replica.CRASHES_SCHEDULER, 10, gateways=3, clients=10, most_reached=5, restart_s=1000)


@pytest.mark.slow
def test_a_request_that_progresses_between_crashes_is_confined_and_finishes():
    fleet, tries, _ = scenarios.run_poison(0, replica.CRASHES_NOW_AND_THEN, 20, gateways=2, clients=10, retries=2)
    fleet.check_streams(tries)
    assert len(set(fleet.crashed)) <= 4 < len(fleet.crashed) / 4


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["no suspects", "no notices"])
def test_a_crashing_request_fails_the_check_with_a_bug(monkeypatch, bug):
    if bug == "no suspects":
        monkeypatch.setattr(dispatcher.Suspects, "strike", lambda *_: None)
    else:
        drop_actions(monkeypatch, events.Notify)
    with pytest.raises(AssertionError, match="too many replicas"):
        scenarios.check_poison(0, replica.CRASHES_SCHEDULER, 20, 3, clients=0, most_reached=3, retries=3, patience_s=30)
