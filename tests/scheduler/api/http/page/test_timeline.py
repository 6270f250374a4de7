"""The timeline in /status, where a real run seldom takes it."""

from phalanx.scheduler.group import notes
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.telemetry.status import _describe_timeline

FENCE = "1", notes.Fenced(epoch=4)
REPORT = "3", notes.Gone(epoch=4, fault=Fault(Cause.EXITED, 1, "gone"))
BLAME = {"cause": "exited", "rank": 1, "detail": "gone"}


def test_a_fault_is_listed_during_its_teardown_and_then_takes_the_final_blame():
    entry = {"time": "1", "event": "fault", "epoch": 3}
    during = _describe_timeline([FENCE], Fault(Cause.STUCK, None, "no step"))
    assert during == [{**entry, "cause": "stuck", "rank": None, "detail": "no step"}]
    drain = {"time": "2", "event": "drain", "epoch": 4}
    after = _describe_timeline([FENCE, ("2", notes.Draining(epoch=4, open_requests=0)), REPORT], None)
    assert after == [{**entry, **BLAME}, {**drain, "event": "draining"}]


def test_neither_a_normal_stop_nor_a_fault_whose_start_is_forgotten_is_listed():
    assert _describe_timeline([FENCE, ("3", notes.Gone(epoch=4, fault=None))], None) == []
    assert _describe_timeline([REPORT], None) == []
