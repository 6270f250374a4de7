import pytest

from phalanx.errors import QuarantinedError
from phalanx.scheduler.engine.quarantine import BAN_S, TOKENS_TO_CLEAR, Quarantine
from phalanx.scheduler.engine.sequence import Sequence
from tests.simulation.cluster import Poison
from tests.simulation.model import alone, make_request
from tests.simulation.world import World


def _sequence(number, arrived_at=0, **sampling):
    return Sequence(make_request(number, **sampling), number, arrived_at)


def _poisoned(**flags):
    world = World(**flags).serve()
    world.cluster.poisons[666] = Poison("exception", rank=1, length=1)
    return world


def test_two_failures_make_suspects_which_run_oldest_first():
    quarantine, older, younger = Quarantine(), _sequence(1), _sequence(2)
    quarantine.strike([younger, older], False, 0)
    assert quarantine.next_suspect(bool) is None
    quarantine.strike([younger, older], False, 0)
    assert quarantine.next_suspect(bool) is older
    quarantine.clear(older)
    assert quarantine.next_suspect(bool) is younger


@pytest.mark.parametrize(("tokens", "is_convicted"), [(1, True), (TOKENS_TO_CLEAR - 1, True), (TOKENS_TO_CLEAR, False)])
def test_only_sustained_progress_clears_the_record(tokens, is_convicted):
    quarantine, sequence = Quarantine(), _sequence(1)
    for _ in range(3):
        assert quarantine.strike([sequence], True, 0).guilty is None
    for _ in range(tokens):
        quarantine.on_token(sequence)
    assert (quarantine.strike([sequence], True, 0).guilty is sequence) == is_convicted


def test_strikes_in_company_convict_nobody():
    quarantine, pair = Quarantine(), [_sequence(1), _sequence(2)]
    assert [quarantine.strike(pair, False, 0).guilty for _ in range(9)] == [None] * 9


@pytest.mark.parametrize("period", [1, 2, 5, 12])
def test_a_request_that_crashes_some_tokens_after_each_recovery_is_found(period):
    world = World().serve()
    neighbour = world.submit(make_request("neighbour", max_tokens=200))
    guilty = world.submit(make_request("guilty", seed=666, max_tokens=500))
    while not guilty.end and world.exit_code is None:
        faults = len(world.reports)
        world.cluster.poisons[666] = Poison("exception", 1, guilty.sequence.length + period)
        world.run_until(lambda faults=faults: len(world.reports) > faults)
    assert isinstance(guilty.end, QuarantinedError) and len(world.reports) <= 7
    assert world.run_until(lambda: neighbour.end).exit_code is None
    assert neighbour.tokens == alone(neighbour.request)


@pytest.mark.parametrize("kind", ["exception", "hang"])
def test_shards_that_run_a_probe_and_fail_every_request_back_off_and_then_give_up(kind):
    world = World().serve()
    for seed in range(20):
        world.cluster.poisons[seed] = Poison(kind, 1, 0, only_in_decode=True)
        call = world.submit(make_request(seed, seed=seed, max_tokens=100))
        world.run_until(lambda call=call: call.end)
    assert (world.exit_code, len(world.reports)) == (3, 8 * 4)
    assert world.times("load")[-1] - world.times("report")[-2] >= 8


def test_a_ban_covers_the_same_prompt_and_settings_for_a_time():
    quarantine, guilty = Quarantine(), _sequence(1)
    assert [quarantine.strike([guilty], True, 5).guilty for _ in range(4)] == [None, None, None, guilty]
    assert quarantine.is_banned(make_request("retry"), 4 + BAN_S)
    assert not quarantine.is_banned(make_request("retry"), 6 + BAN_S)
    assert not quarantine.is_banned(make_request("other", prompt=[9]), 6)
    assert not quarantine.is_banned(make_request("other", top_k=3), 6)


@pytest.mark.parametrize(("arrived_at", "seed", "inherits"), [(1, 0, True), (1, 1, False), (BAN_S + 1, 0, False)])
def test_only_a_prompt_retry_inherits_strikes(arrived_at, seed, inherits):
    quarantine, first, second = Quarantine(), _sequence(1), _sequence(2, arrived_at, seed=seed)
    for _ in range(2):
        quarantine.strike([first], True, 0)
    quarantine.leave(first)
    quarantine.arrive(second)
    assert quarantine.next_suspect(bool) is (second if inherits else None)


def test_a_retry_of_a_guilty_request_costs_no_teardown():
    world = _poisoned()
    call = world.submit(make_request("guilty", seed=666))
    world.run_until(lambda: call.end).serve()
    assert "rank 1: Boom" in str(call.end)
    assert isinstance(world.submit(make_request("retry", seed=666)).end, QuarantinedError)


def test_a_ban_tells_no_other_tenant_what_was_sent():
    quarantine, guilty = Quarantine(), _sequence(1, tenant="a")
    for _ in range(4):
        quarantine.strike([guilty], True, 0)
    assert [quarantine.is_banned(make_request("retry", tenant=name), 1) for name in ("a", "b", "")] == [
        True,
        False,
        False,
    ]


def test_a_client_that_gives_up_and_retries_cannot_crash_the_group_for_ever():
    world = _poisoned()
    for attempt in range(4):
        call = world.serve().submit(make_request(attempt, seed=666))
        world.run_until(lambda attempt=attempt: len(world.reports) > attempt)
        world.cancel(call)
    assert isinstance(call.end, QuarantinedError)


@pytest.mark.parametrize("pause_s", [0, 9])
def test_nor_can_one_that_gives_up_before_each_hang_is_found(pause_s):
    world = World().serve()
    world.cluster.poisons[666] = Poison("hang", rank=1, length=1)
    while not (call := world.submit(make_request("retry", seed=666))).end:
        assert len(world.reports) < 8 and world.exit_code is None
        world.run_for(4).cancel(call)
        world.run_for(pause_s)
    assert isinstance(call.end, QuarantinedError) and world.run_for(60).exit_code is None
