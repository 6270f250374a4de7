"""Thousands of seeded schedules. To look into one: `check(Schedule(seed).play())`, then read `world.log`."""

from collections import Counter

from phalanx.errors import QuarantinedError
from tests.simulation.checks import check
from tests.simulation.schedules import Schedule
from tests.simulation.shares import some_or_all, too_rare

SCHEDULES = 4000

# At most half of what the seeds give, so that a schedule which stops reaching something fails the test.
_AT_LEAST = {
    "budget spent": 200,
    "cause device_error": 400,
    "cause disconnected": 100,
    "cause exception": 600,
    "cause exited": 900,
    "cause frozen": 90,
    "cause partitioned": 30,
    "cause stuck": 200,
    "cause timed_out": 60,
    "cause unreachable": 100,
    "convictions": 200,
    "crashes in decode alone": 100,
    "five outside kills in a row": 100,
    "late masks": 500,
    "drains cut short": 20,
    "exit 0": 1000,
    "exit 1": 100,
    "exit 3": 300,
    "fault cut": 100,
    "fault device_error": 500,
    "fault exception": 800,
    "fault freeze_shard": 100,
    "fault freeze_worker": 100,
    "fault hang": 200,
    "fault kill": 1000,
    "fault kill_service": 100,
    "fault lost_result": 90,
    "fault partition": 70,
    "fault while GATHERING": 100,
    "fault while JOINING": 500,
    "fault while LOADING": 600,
    "fault while SERVING": 2000,
    "fault while TEARING_DOWN": 100,
    "garbage results": 600,
    "promotions": 400,
    "recoveries": 1000,
    "runs": 200,
    "runs in flight at a fault": 10,
    "second signals": 30,
    "stale results": 2000,
    "standbys lost": 40,
    "streams carried over a recovery": 1000,
}


def _coverage(schedule):
    world = schedule.world
    seen = Counter(
        {
            "recoveries": max(0, len(world.times("serve")) - 1),
            "promotions": len(world.times("promote")),
            "standbys lost": len(world.times("standby_lost")),
            "drains cut short": len(world.times("cut")),
            "second signals": int(schedule.signals > 1),
            "late masks": world.late_masks,
            "runs": sum(batch.steps > 1 for batch in world.cluster.batches.values()),
            "runs in flight at a fault": sum(map(_had_a_run, world.reports)),
            "crashes in decode alone": sum(poison.only_in_decode for poison in world.cluster.poisons.values()),
            "five outside kills in a row": int(schedule.plot == "kills" and len(world.reports) == 5),
            "garbage results": world.cluster.garbage_results,
            "stale results": world.cluster.stale_results,
            "convictions": sum(isinstance(call.end, QuarantinedError) for call in world.calls),
            "streams carried over a recovery": sum(_was_carried_over(call, world) for call in world.calls),
            f"exit {world.exit_code}": 1,
        }
    )
    seen.update(f"cause {report.fault.cause}" for report in world.reports)
    seen.update("budget spent" for report in world.reports if "--max-restarts" in report.outcome)
    seen.update(f"fault {injury.kind}" for injury in world.cluster.injuries)
    seen.update(f"fault while {injury.state}" for injury in world.cluster.injuries)
    return seen


def _had_a_run(report):
    return any(step["steps"] > 1 for step in report.details["steps_in_flight"])


def _was_carried_over(call, world):
    finished = call.end in ("stop", "length")
    return finished and any(call.sequence.arrived_at < time < call.ended_at for time in world.times("fence"))


@some_or_all
def test_every_schedule_keeps_the_rules(share):
    seen = Counter()
    for seed in range(int(share * SCHEDULES)):
        schedule = Schedule(seed)
        try:
            check(schedule.play())
        except Exception as error:
            error.add_note(f"In schedule {seed} ({schedule.plot}), after {schedule.world.cluster.injuries}")
            raise
        seen += _coverage(schedule)
    assert too_rare(seen, _AT_LEAST, share) == {}


def test_a_seed_always_plays_the_same():
    assert Schedule(4).play().world.log == Schedule(4).play().world.log
