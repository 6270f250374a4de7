import pytest

from phalanx.errors import QuarantinedError
from phalanx.scheduler.quarantine import BAN_S, Quarantine
from phalanx.scheduler.sequence import Sequence
from tests.simulation.cluster import Poison
from tests.simulation.model import make_request
from tests.simulation.world import World


def _sequence(number, arrived_at=0, **sampling):
    return Sequence(make_request(number, **sampling), number, arrived_at)


def _poisoned(**flags):
    world = World(**flags).serve()
    world.cluster.poisons[666] = Poison("exception", rank=1, length=1)
    return world


def test_two_failures_make_suspects_which_run_oldest_first():
    quarantine, older, younger = Quarantine(), _sequence(1), _sequence(2)
    quarantine.strike([younger, older], 0)
    assert quarantine.next_suspect() is None
    quarantine.strike([younger, older], 0)
    assert quarantine.next_suspect() is older
    quarantine.clear(older)
    assert quarantine.next_suspect() is younger


def test_a_token_clears_the_record():
    quarantine, unlucky = Quarantine(), _sequence(1)
    for _ in range(3):
        assert [quarantine.strike([unlucky], 0) for _ in range(3)] == [None] * 3
        quarantine.clear(unlucky)


def test_a_ban_covers_the_same_prompt_and_settings_for_a_time():
    quarantine, guilty = Quarantine(), _sequence(1)
    assert [quarantine.strike([guilty], 5) for _ in range(4)] == [None, None, None, guilty]
    assert quarantine.is_banned(make_request("retry"), 4 + BAN_S)
    assert not quarantine.is_banned(make_request("retry"), 6 + BAN_S)
    assert not quarantine.is_banned(make_request("other", prompt=[9]), 6)
    assert not quarantine.is_banned(make_request("other", top_k=3), 6)


@pytest.mark.parametrize(("arrived_at", "seed", "inherits"), [(1, 0, True), (1, 1, False), (BAN_S + 1, 0, False)])
def test_only_a_prompt_retry_inherits_strikes(arrived_at, seed, inherits):
    quarantine, first, second = Quarantine(), _sequence(1), _sequence(2, arrived_at, seed=seed)
    for _ in range(2):
        quarantine.strike([first], 0)
    quarantine.leave(first)
    quarantine.arrive(second)
    assert quarantine.next_suspect() is (second if inherits else None)


def test_a_retry_of_a_guilty_request_costs_no_teardown():
    world = _poisoned()
    call = world.submit(make_request("guilty", seed=666))
    world.run_until(lambda: call.end).serve()
    assert "rank 1: Boom" in str(call.end)
    assert isinstance(world.submit(make_request("retry", seed=666)).end, QuarantinedError)


def test_a_client_that_gives_up_and_retries_cannot_crash_the_group_for_ever():
    world = _poisoned()
    for attempt in range(4):
        call = world.serve().submit(make_request(attempt, seed=666))
        world.run_until(lambda attempt=attempt: len(world.reports) > attempt)
        world.cancel(call)
    assert isinstance(call.end, QuarantinedError)
