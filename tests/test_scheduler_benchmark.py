"""benchmarks/scheduler.py can drive a real scheduler. Nothing here is timed."""

import argparse

import pytest

from benchmarks import scheduler
from phalanx.net import event_loop


@pytest.mark.slow
def test_its_streams_get_tokens_over_both_apis(monkeypatch):
    cases = [scheduler.Case(api, streams=4) for api in ("gRPC", "HTTP")]
    with scheduler.serving(scheduler.Shards(are_remote=True, size=1)) as server:
        rows = event_loop.run(scheduler.measure_cases(server, cases, argparse.Namespace(duration=1, rounds=1)))
        monkeypatch.setattr(scheduler, "BURST", 50)
        calls = event_loop.run(scheduler.measure_calls(server, rounds=1))
    assert calls["calls_per_s"] > 0
    assert [row[0] for row in rows] == ["gRPC", "HTTP"]
    assert all(tokens_a_response > 0 for *_, tokens_a_response in rows)
