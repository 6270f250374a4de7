import itertools
import json

import pytest

from phalanx.errors import InvalidRequestError, NotFiniteError, OverloadedError, QuarantinedError, UnavailableError
from phalanx.gateway.routing import events
from phalanx.gateway.routing.dispatcher import REPLACED_S, RETRY_S, WAKING_S, Dispatcher
from phalanx.gateway.routing.events import Assign, Flight, Hold, ModelVersion, Reject, ReplicaState, Vitals, Withdraw
from phalanx.gateway.routing.suspects import CONFINED_S, Suspicion
from phalanx.scheduler.engine.quarantine import BAN_S
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling

OLD, NEW = ModelVersion(("model",), "old"), ModelVersion(("model",), "new")
READY = Vitals(ReplicaState.READY, OLD, "avx2", max_model_len=100, max_seqs=4, total_tokens=1 << 20)
RECOVERING, DRAINING = (READY._replace(state=state) for state in (ReplicaState.RECOVERING, ReplicaState.DRAINING))
PROMPTS = itertools.count()


def dispatcher_of(addresses, max_queued=100):
    dispatcher = Dispatcher(max_queued, recovery_timeout_s=300, move_after_s=2)
    dispatcher.on_listed(addresses, 0)
    for address in addresses:
        dispatcher.on_vitals(address, READY, 0)
    return dispatcher


def new_flight(tenant="", completions=1, version=OLD):
    request = new_request("id", [next(PROMPTS)], Sampling(), Limits(100, 1 << 20, frozenset()), tenant=tenant)
    return Flight(request, version, completions)


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def start(dispatcher, now=0, tokens=10):
    """Returns a flight that has given some tokens, and its replica."""
    ((flight, address),) = dispatcher.on_submit(new_flight(), now)
    dispatcher.on_accepted(flight)
    flight.tokens = tokens
    return flight, address


def test_the_load_of_other_gateways_counts():
    dispatcher = dispatcher_of("ab")
    dispatcher.on_vitals("a", READY._replace(running=4), 0)
    assert [start(dispatcher)[1] for _ in range(4)] == list("bbbb")


def test_a_short_recovery_keeps_its_streams_and_a_long_one_loses_them():
    dispatcher = dispatcher_of("ab")
    flight, address = start(dispatcher)
    actions = dispatcher.on_vitals(address, RECOVERING, 1) + dispatcher.on_tick(2.9)
    assert not only(Withdraw, actions)
    withdrawn, moved, assigned = dispatcher.on_tick(3)
    assert withdrawn == Withdraw(flight, address) and assigned.address != address
    assert moved == events.StreamMoved("id", address, "recovering", 1, 10)
    assert dispatcher.on_resumed(flight, 3.5) == [events.StreamResumed("id", assigned.address, 0.5)]


def test_a_draining_replica_keeps_what_no_other_has_a_place_for():
    dispatcher = dispatcher_of("a")
    flights = [start(dispatcher)[0] for _ in range(3)]
    dispatcher.on_listed("abc", 0)
    dispatcher.on_vitals("b", READY._replace(running=2), 0)
    dispatcher.on_vitals("c", READY._replace(version=NEW), 0)
    assert only(Assign, dispatcher.on_vitals("a", DRAINING, 1)) == [Assign(flight, "b") for flight in flights[:2]]
    dispatcher.on_end(flights[0], 2, finished=True)
    assert only(Assign, dispatcher.on_tick(2)) == [Assign(flights[2], "b")]


def test_a_removed_replica_is_dismissed_once_it_is_empty():
    dispatcher = dispatcher_of("a")
    flight, _ = start(dispatcher)
    assert not dispatcher.on_listed([], 1)
    assert only(Hold, dispatcher.on_submit(new_flight(), 1))
    dispatcher.on_end(flight, 2, finished=True)
    assert dispatcher.on_tick(2) == [events.Dismiss("a")]
    assert not dispatcher.snapshot(2).replicas


def test_a_stream_moves_to_its_own_arithmetic_and_to_a_context_that_holds_it():
    for _ in range(8):
        dispatcher = dispatcher_of("a")
        flight, _ = start(dispatcher)
        dispatcher.on_listed("abcd", 0)
        dispatcher.on_vitals("b", READY._replace(arithmetic="neon"), 0)
        dispatcher.on_vitals("c", READY._replace(max_model_len=50), 0)
        dispatcher.on_vitals("d", READY, 0)
        assert only(Assign, dispatcher.on_lost("a", "gone", 1)) == [Assign(flight, "d")]
        flight.tokens += 10
        assert only(Assign, dispatcher.on_lost("d", "gone", 2)) == [Assign(flight, "b")]


def test_a_full_fleet_refuses_a_new_call_and_keeps_a_moved_one():
    dispatcher, full = dispatcher_of("abc"), OverloadedError("full")
    moved, address = start(dispatcher)
    dispatcher.on_lost(address, "gone", 1)
    ((new, first),) = dispatcher.on_submit(new_flight(), 1)
    ((_, second),) = dispatcher.on_failure(new, full, 1)
    assert first != second and dispatcher.on_failure(new, full, 1) == [Reject(new, full)]
    assert only(Assign, dispatcher.on_failure(moved, full, 1))
    assert dispatcher.on_failure(moved, full, 1) == [Hold(moved)]
    assert not dispatcher.on_tick(1.5) and only(Assign, dispatcher.on_tick(1 + RETRY_S))
    for _ in range(2):
        dispatcher.on_failure(moved, full, 300.5)
    assert only(Reject, dispatcher.on_tick(301))


@pytest.mark.parametrize("error", [InvalidRequestError("wrong"), NotFiniteError("NaN")])
def test_a_request_that_is_wrong_is_not_tried_elsewhere(error):
    dispatcher = dispatcher_of("ab")
    flight, _ = start(dispatcher, tokens=0)
    assert dispatcher.on_failure(flight, error, 1) == [Reject(flight, error)]


def test_tenants_share_the_queue_and_take_turns_after_the_streams_that_had_begun():
    dispatcher = dispatcher_of("a", max_queued=5)
    begun, _ = start(dispatcher)
    dispatcher.on_lost("a", "gone", 1)
    flights = [new_flight(tenant) for tenant in "xxxxxy"]
    answers = [dispatcher.on_submit(flight, 1)[0] for flight in flights]
    assert [type(answer) for answer in answers] == [Hold] * 4 + [Reject, Hold]
    assert isinstance(answers[4].error, OverloadedError) and dispatcher.snapshot(1).waiting == 6
    order = [action.flight for action in only(Assign, dispatcher.on_vitals("a", READY, 2))]
    assert order == [begun, flights[0], flights[5], *flights[1:4]]


def test_the_first_replica_back_does_not_get_the_whole_queue():
    dispatcher = dispatcher_of("abc")
    for address in "abc":
        dispatcher.on_lost(address, "gone", 1)
    for _ in range(20):
        dispatcher.on_submit(new_flight(), 1)
    assert len(only(Assign, dispatcher.on_vitals("a", READY, 2))) == 4
    assert len(only(Assign, dispatcher.on_vitals("b", READY, 3))) == 4
    assert len(only(Assign, dispatcher.on_tick(2 + WAKING_S))) == 12


def test_waiting_ends_with_the_recovery_timeout():
    dispatcher = dispatcher_of("a")
    flight, _ = start(dispatcher)
    assert only(Hold, dispatcher.on_lost("a", "gone", 1)) and not dispatcher.on_tick(300)
    expired, rejected = dispatcher.on_tick(301)
    assert expired == events.WaitExpired("id", 300) and rejected.flight is flight
    (refused,) = dispatcher.on_submit(new_flight(), 302)
    assert all("--recovery-timeout" in str(action.error) for action in (rejected, refused))


def test_a_stream_does_not_wait_long_for_weights_that_have_been_replaced():
    dispatcher = dispatcher_of("a")
    start(dispatcher)
    dispatcher.on_lost("a", "gone", 0)
    assert not only(Assign, dispatcher.on_vitals("a", READY._replace(version=None), 1))
    assert not only(Assign, dispatcher.on_vitals("a", READY._replace(version=NEW), 2))
    (rejected,) = only(Reject, dispatcher.on_tick(REPLACED_S))
    assert isinstance(rejected.error, UnavailableError) and "replaced" in str(rejected.error)


def test_a_replicas_verdict_holds_on_every_gateway_for_a_while():
    dispatcher, other = dispatcher_of("ab"), dispatcher_of("ab")
    flight, _ = start(dispatcher)
    other.on_notice(only(events.Notify, dispatcher.on_failure(flight, QuarantinedError(), 1))[0].notice, 1)
    for each in dispatcher, other:
        (rejected,) = each.on_submit(Flight(flight.request, OLD), 2)
        assert isinstance(rejected.error, QuarantinedError)
        each.on_tick(1 + BAN_S)
        assert only(Assign, each.on_submit(Flight(flight.request, OLD), 1 + BAN_S))


@pytest.mark.parametrize("changes", [{"fingerprint": 3}, {"strikes": 1e999}, {"strikes": 1 << 70}, {"victims": None}])
def test_a_damaged_notice_is_ignored(changes):
    dispatcher, flight = dispatcher_of("ab"), new_flight()
    told = json.loads(Suspicion(flight.request.fingerprint, strikes=2, in_a_row=2).notice())
    for notice in json.dumps(told | changes).encode(), b"\xff", b"[]":
        dispatcher.on_notice(notice, 1)
    assert only(Assign, dispatcher.on_submit(flight, 1))
    dispatcher.on_notice(json.dumps(told).encode(), 1)
    assert only(Hold, dispatcher.on_submit(Flight(flight.request, OLD), 1))


@pytest.mark.parametrize("blameless", [False, True])
def test_a_stream_that_two_replicas_died_with_waits_before_it_gets_the_last(blameless):
    dispatcher = dispatcher_of("abc")
    _, address = start(dispatcher)
    ((_, address),) = only(Assign, dispatcher.on_lost(address, "gone", 1, blameless))
    assert bool(only(Assign, dispatcher.on_lost(address, "gone", 1, blameless))) == blameless
    if not blameless:
        assert not dispatcher.on_tick(CONFINED_S) and dispatcher.snapshot(CONFINED_S).suspects == 1
        assert only(Assign, dispatcher.on_tick(1 + CONFINED_S))


def test_a_stream_that_progresses_is_never_failed_or_held_however_often_its_replica_is_killed():
    dispatcher = dispatcher_of("ab")
    flight, address = start(dispatcher)
    for now in range(200):
        actions = dispatcher.on_lost(address, "gone", now) + dispatcher.on_vitals(address, READY, now)
        ((_, address),) = only(Assign, actions)
        dispatcher.on_accepted(flight)
        flight.tokens += 4


def test_no_wait_expires_while_the_fleet_sleeps_and_new_prompts_are_refused():
    dispatcher = dispatcher_of("ab")
    flight, address = start(dispatcher)
    for each in "ab":
        dispatcher.on_vitals(each, READY._replace(state=ReplicaState.SLEEPING), 1)
    assert only(Hold, dispatcher.on_lost(address, "killed", 2))
    assert not dispatcher.on_tick(1000)
    (refusal,) = dispatcher.on_submit(new_flight(), 1000)
    assert "asleep" in str(refusal.error)
    other = "ab".replace(address, "")
    assert only(Assign, dispatcher.on_vitals(other, READY, 1001)) == [Assign(flight, other)]
