"""What /status says."""

from collections.abc import Iterable
from typing import Any

from phalanx import __version__
from phalanx.scheduler.crash_report import timestamp
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.faults import Fault


def describe(driver: Driver) -> dict[str, Any]:
    lifecycle, engine = driver.lifecycle, driver.engine
    fault, placement, pool = lifecycle.last_fault, lifecycle.placement, engine.batcher.pool
    return {
        "state": lifecycle.summary,
        "epoch": lifecycle.epoch.number,
        "run_id": lifecycle.epoch.run_id,
        "time": timestamp(),
        "model": driver.config.model,
        "version": __version__,
        "device": placement and placement.device,
        "dtype": placement and placement.dtype,
        "fallbacks": dict(lifecycle.fallbacks.reasons),
        "shards": [
            {"rank": rank, **member.describe(), "kernels": member.beat.worker.kernels or None}
            for rank, member in enumerate(lifecycle.roster.members)
        ],
        "standbys": [standby.describe() for standby in lifecycle.roster.standbys],
        "requests": {"running": len(engine.batcher.running), "waiting": len(engine.batcher.waiting)},
        "kv_blocks": {"used": pool.size - pool.free, "total": pool.size},
        "generated_tokens": engine.generated_tokens,
        "preemptions": engine.batcher.preemptions,
        "last_fault": fault and _describe_fault(fault),
        "timeline": _describe_timeline(driver.journal.timeline, lifecycle.open_fault),
    }


def _describe_fault(fault: Fault) -> dict[str, Any]:
    return {"cause": fault.cause, "rank": fault.rank, "detail": fault.detail}


def _describe_timeline(notes: Iterable[dict[str, Any]], open_fault: Fault | None) -> list[dict[str, Any]]:
    """A fault is dated by its fence and blamed by its report, since a teardown may find a better cause."""
    timeline: list[dict[str, Any]] = []
    fence: dict[str, Any] | None = None

    def add(note: dict[str, Any], event: str, **fields: object) -> None:
        timeline.append({"time": note["time"], "event": event, "epoch": note["epoch"], **fields})

    for note in notes:
        match note["event"]:
            case "serve":
                add(note, "recovered" if "open_requests" in note else "serving", after_s=note["after_s"])
            case "fence":
                fence = {**note, "epoch": note["epoch"] - 1}
            case "report" if fence and "fault" in note:
                add(fence, "fault", **note["fault"])
            case "promote":
                add(note, "standby_promoted", rank=note["rank"])
            case "standby_lost":
                add(note, "standby_lost")
            case "fallback":
                add(note, "fallback", path=note["path"], detail=note["reason"])
            case "drain":
                add(note, "draining")
    if fence and open_fault:
        add(fence, "fault", **_describe_fault(open_fault))
    return sorted(timeline, key=lambda entry: entry["time"])
