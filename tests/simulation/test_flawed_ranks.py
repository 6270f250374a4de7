"""A rank that loads and joins, and then crashes or hangs in the scheduler's steps, whichever requests they have."""

import random
from array import array
from collections import Counter

import pytest

from phalanx.errors import QuarantinedError, UnavailableError
from phalanx.scheduler.engine.quarantine import Quarantine
from phalanx.scheduler.group.restarts import Restarts
from tests.simulation.cluster import Flaw, Poison
from tests.simulation.model import alone, make_request
from tests.simulation.world import World

STEPS = {
    "every step": lambda step: True,
    "decodes": lambda step: max(array("i", step.query_lens)) == 1,
    "a new block": lambda step: max(array("i", step.context_lens)) > 16,
    "the third step": lambda step: step.step >= 3,
    "the twelfth step": lambda step: step.step >= 12,
}


def play(seed):
    """With the default timeouts, under which a hang lasts as long as a group takes to prove itself."""
    rng = random.Random(seed)
    size, standby, max_restarts = rng.choice((1, 2, 3)), rng.randrange(2), rng.choice((2, 5))
    network = {"remote": rng.random() < 0.5, "on_break": rng.choice(("raise", "garbage", "block"))}
    world = World(seed, network, tensor_parallel_size=size, standby=standby, max_restarts=max_restarts).serve()
    world.run_for(2)
    rank, kind = rng.randrange(size), rng.choice(("hang", "hang", "kill", "exception", "device_error"))
    world.members[rank].flaw = Flaw(kind, STEPS[rng.choice(list(STEPS))])
    for number in range(rng.choice((1, 1, 3, 20))):
        world.submit(make_request(number, [number] * 17, seed=number, max_tokens=100 if number == 0 else 12))
    world.run_until(lambda: all(call.end for call in world.calls) or len(world.reports) > 12, limit_s=400)

    assert not any(isinstance(call.end, QuarantinedError) for call in world.calls), "an innocent request was failed"
    assert len(world.reports) <= max_restarts + 3, "the restart budget was not kept"
    assert {report.fault.rank for report in world.reports} == {rank}
    if world.exit_code is None:
        assert standby and all(call.tokens == alone(call.request) for call in world.calls)
        return "replaced"
    assert world.exit_code == 3 and not standby and "--max-restarts" in world.reports[-1].outcome
    assert all(isinstance(call.end, UnavailableError) or call.tokens == alone(call.request) for call in world.calls)
    return "exited"


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 100), marks=pytest.mark.slow)], ids=str)
def test_the_rank_is_replaced_or_the_server_exits_and_no_request_is_convicted(seeds):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[play(seed)] += 1
        except Exception as error:
            error.add_note(f"In schedule {seed}")
            raise
    assert min(outcomes["replaced"], outcomes["exited"]) >= len(seeds) / 5


def test_clients_that_are_few_and_impatient_do_not_keep_a_hung_rank_in_service():
    world = World().serve()
    world.members[1].flaw = Flaw("hang", STEPS["every step"])
    for number in range(3):
        if world.run_for(30).exit_code is None:
            call = world.submit(make_request(number, [number]))
            world.run_for(5).cancel(call)
    assert world.run_until().exit_code == 3


def test_a_guilty_request_is_still_found_after_a_flawed_rank_is_cured():
    world = World().serve()
    world.members[0].flaw = Flaw("exception", STEPS["every step"])
    world.cluster.poisons[666] = Poison("exception", rank=1, length=1)
    innocent, guilty = world.submit(make_request("innocent")), world.submit(make_request("guilty", seed=666))
    world.run_until(lambda: len(world.reports) == 4).members[0].flaw = None
    world.run_until(lambda: innocent.end and guilty.end)
    assert innocent.tokens == alone(innocent.request) and isinstance(guilty.end, QuarantinedError)


def _never_probe(patch):
    patch(Quarantine, "wants_probe", False)


def _take_a_hang_for_time_well_spent(patch):
    served = Restarts.served
    patch(Restarts, "served", lambda self, duration_s, steps: served(self, duration_s + 11, steps))


@pytest.mark.parametrize(
    ("plant", "symptom"), [(_never_probe, "an innocent request"), (_take_a_hang_for_time_well_spent, "budget")]
)
def test_the_schedules_catch(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(80):
            play(seed)
