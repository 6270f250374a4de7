"""What /status says."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from phalanx import __version__
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.faults import Fault
from phalanx.scheduler.telemetry import tuning
from phalanx.scheduler.telemetry.crash_report import timestamp
from phalanx.scheduler.telemetry.snapshot import GroupSnapshot, Snapshot


def describe(config: Config, snapshot: Snapshot) -> dict[str, Any]:
    group, load = snapshot.group, snapshot.load
    return {
        **describe_group(group),
        "run_id": group.run_id,
        "time": timestamp(),
        "model": config.model.name,
        "weights_id": group.placement and (group.placement.weights_id or None),
        "older_weights_ids": [*group.weights_ids[1:]],
        "update": group.update,
        "adapters": [*snapshot.adapters],
        "version": __version__,
        "device": group.placement and group.placement.device,
        "dtype": group.placement and group.placement.dtype,
        "kv_cache_dtype": group.placement and ("fp8_e4m3" if config.fp8_cache else group.placement.dtype),
        "arithmetic": group.placement and (group.placement.instruction_set or None),
        "fallbacks": group.fallbacks,
        "tuning": tuning.describe(group.choices),
        "checks": {
            "interval_s": config.recovery.check_interval_s,
            "canaries_passed": group.canaries_passed,
            "canary_age_s": None if group.canary_age_s is None else round(group.canary_age_s, 1),
        },
        "requests": {"running": load.running, "waiting": load.waiting},
        "kv_blocks": {"used": load.used_blocks, "total": load.total_blocks},
        "kv_mirror_blocks": {"used": load.mirrored_blocks, "total": load.mirror_blocks},
        "states": {"used": load.used_states, "cached": load.cached_states, "total": load.total_states},
        "kv_mirror_states": {"used": load.mirrored_states, "total": load.mirror_states},
        "kv_store": load.store and asdict(load.store),
        "generated_tokens": load.generated_tokens,
        "speculation": {
            "enabled": bool(group.placement and group.placement.limits.spare_tokens),
            "guessed_tokens": load.acceptance.guessed,
            "accepted_tokens": sum(load.acceptance.accepted),
        },
        "drafter": _describe_drafter(config, snapshot),
        "preemptions": load.preemptions,
        "last_fault": group.last_fault and group.last_fault.summary,
        "timeline": _describe_timeline(snapshot.notes, group.open_fault),
    }


def _describe_drafter(config: Config, snapshot: Snapshot) -> dict[str, Any] | None:
    if not ((placement := snapshot.group.placement) and placement.limits.has_drafter):
        return None
    settings, acceptance = config.batch.speculation_settings, snapshot.load.acceptance
    is_head = settings.method != "draft_model"
    return {
        "method": "mtp" if is_head else "draft_model",
        "model": None if is_head else settings.model,
        "active": snapshot.load.is_drafting,
        "guessed_tokens": acceptance.drafter_guessed,
        "accepted_tokens": acceptance.drafter_accepted,
        "seconds": round(acceptance.drafter_s, 3),
    }


def describe_group(group: GroupSnapshot) -> dict[str, Any]:
    return {
        "state": group.state,
        "epoch": group.epoch,
        "degraded": group.is_degraded,
        "full_size": group.full_size,
        "min_shards": group.fewest_shards,
        "shards": group.shards,
        "standbys": group.standbys,
        "missing": [{**asdict(missing), "message": str(missing)} for missing in group.missing],
    }


def _describe_timeline(timed: Iterable[tuple[str, notes.Note]], open_fault: Fault | None) -> list[dict[str, Any]]:
    """A fault is dated by its fence and blamed by its report, since a teardown may find a better cause."""
    timeline: list[dict[str, Any]] = []
    fence: dict[str, Any] | None = None
    for time, note in timed:
        entry = {"time": time, "epoch": note.epoch}
        match note:
            case notes.Serving():
                timeline.append(entry | {"event": "serving", "after_s": note.after_s})
            case notes.Recovered():
                timeline.append(entry | {"event": "recovered", "after_s": note.after_s})
            case notes.Resumed():
                timeline.append(entry | {"event": "resumed", **note.details})
            case notes.Changed():
                timeline.append(entry | {"event": "changed", **note.details})
            case notes.Shrinking():
                timeline.append(entry | {"event": "shrunk", **note.details})
            case notes.Added():
                event = "shard_drained" if isinstance(note, notes.Removed) else "shard_added"
                timeline.append(entry | {"event": event, "detail": note.address})
            case notes.CacheLost():
                timeline.append(entry | {"event": "cache_lost", "detail": note.message})
            case notes.Fenced():
                fence = {"time": time, "epoch": note.epoch - 1, "event": "fault"}
            case notes.Gone() if fence and note.fault:
                timeline.append(fence | note.fault.summary)
            case notes.Promoted():
                timeline.append(entry | {"event": "standby_promoted", "rank": note.rank})
            case notes.StandbyLost():
                timeline.append(entry | {"event": "standby_lost"})
            case notes.FellBack():
                timeline.append(entry | {"event": "fallback", "path": note.path, "detail": note.reason})
            case notes.PassedOver():
                timeline.append(entry | {"event": "passed_over", "path": note.path, "detail": note.reason})
            case notes.Slow():
                timeline.append(entry | {"event": "slow", "rank": note.rank, "ratio": note.ratio})
            case notes.MirrorDamaged():
                timeline.append(entry | {"event": "mirror_damaged", "rank": note.rank, "pages": note.pages})
            case notes.NoLongerSlow():
                timeline.append(entry | {"event": "no_longer_slow", "rank": note.rank})
            case notes.Updated():
                timeline.append(entry | {"event": "updated", "detail": note.weights_id, "after_s": note.after_s})
            case notes.UpdateRefused():
                # The reason names the operator's files, so only the log and the caller have it.
                timeline.append(entry | {"event": "update_refused"})
            case notes.FellAsleep():
                timeline.append(entry | {"event": "asleep", "after_s": note.after_s})
            case notes.Woke():
                timeline.append(entry | {"event": "awake", "after_s": note.after_s})
            case notes.Draining():
                timeline.append(entry | {"event": "draining"})
    if fence and open_fault:
        timeline.append(fence | open_fault.summary)
    return sorted(timeline, key=lambda entry: entry["time"])
