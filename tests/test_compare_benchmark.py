"""How benchmarks.compare gives out turns, and what it makes of them."""

import asyncio
from collections import defaultdict

import pytest

from benchmarks.comparison import report, turns
from benchmarks.comparison.limits import Limits
from benchmarks.comparison.workloads import PREFILL
from phalanx.bench.callers import Trace


def engine(name, seconds, order):
    async def run(prompts, output_len, temperature):
        if len(prompts[0].split()) == 1024:
            order.append(name)
        return [Trace(0, [seconds], 1024, output_len)]

    return run


@pytest.mark.parametrize(("deadline", "rounds"), [(None, 3), (0, 1)])
def test_turns_alternate_and_a_slow_peer_stops_early(monkeypatch, deadline, rounds):
    monkeypatch.setattr(turns, "measure_limits", lambda: Limits(1, 1))
    slow, _, fast = report.PEERS
    order, rates = [], defaultdict(dict)
    running = {name: engine(name, seconds, order) for name, seconds in (("Phalanx", 1), (slow, 3), (fast, 2))}
    asyncio.run(turns.take_turns([turns.Contest(running, PREFILL)], 3, deadline, rates))
    assert order == ["Phalanx", slow, fast, fast, "Phalanx", "Phalanx", fast][: 1 + 2 * rounds]
    assert rates[fast][PREFILL] == [512] * rounds


def test_a_ratio_pairs_the_turns_of_a_round():
    # The machine slows down in the middle of the second round. A ratio of medians would be 2.
    rates = {report.TWO_SHARDS: {PREFILL: [200, 200, 100]}, report.USUAL: {PREFILL: [200, 100, 100]}}
    tables = report.tables({"rates": {"model": rates}, "limits": Limits(1, 1)._asdict()})
    assert f"| {PREFILL}, 2 shards over 1 | 1.00 (1.00 to 2.00 in 3) |" in tables


def test_a_peer_that_ran_apart_is_compared_with_the_turns_beside_it():
    speeds = {"Phalanx": 300, report.PEERS[2]: 150, report.BESIDE_LLAMA: 150, report.PEERS[1]: 100}
    rates = {name: {PREFILL: [speed]} for name, speed in speeds.items()}
    tables = report.tables({"rates": {"model": rates}, "limits": Limits(1, 1)._asdict()})
    assert f"| {PREFILL}, over the best peer | 1.50 (1 round) |" in tables
